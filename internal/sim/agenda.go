package sim

import (
	"container/heap"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/model"
)

// A worker is an engine and the routers' records of it.
type worker struct {
	views  []*route.Worker // One for each router.
	engine *model.Engine
	next   time.Duration // When its step ends.
	place  int           // In the agenda.
}

// An agenda is a heap of all the workers, the first to end its step on top.
type agenda []*worker

func (a *agenda) reschedule(w *worker) {
	w.next = w.engine.Next()
	heap.Fix(a, w.place)
}

func (a agenda) Len() int           { return len(a) }
func (a agenda) Less(i, j int) bool { return a[i].next < a[j].next }
func (a *agenda) Push(any)          { panic("sim: the fleet is fixed") }
func (a *agenda) Pop() any          { panic("sim: the fleet is fixed") }

func (a agenda) Swap(i, j int) {
	a[i], a[j] = a[j], a[i]
	a[i].place, a[j].place = i, j
}

// A line holds things that fall due in the order they were pushed.
type line[T any] []entry[T]

type entry[T any] struct {
	due   time.Duration
	value T
}

func (l *line[T]) push(due time.Duration, value T) { *l = append(*l, entry[T]{due, value}) }

func (l line[T]) due() time.Duration {
	if len(l) == 0 {
		return model.Never
	}
	return l[0].due
}

func (l *line[T]) pop() T {
	value := (*l)[0].value
	if (*l)[0] = (entry[T]{}); len(*l) == 1 {
		*l = (*l)[:0] // Keeps the room for the next.
	} else {
		*l = (*l)[1:]
	}
	return value
}
