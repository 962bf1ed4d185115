package sim

import (
	"container/heap"
	"time"

	"github.com/stoker-llm/stoker/internal/sim/model"
)

// An agenda is a heap of workers, the first to end its step on top.
type agenda []*worker

func (a agenda) due() time.Duration {
	if len(a) == 0 {
		return model.Never
	}
	return a[0].next
}

func (a *agenda) fix(w *worker) { heap.Fix(a, w.place) }

func (a agenda) Len() int           { return len(a) }
func (a agenda) Less(i, j int) bool { return a[i].next < a[j].next }

func (a *agenda) Push(x any) {
	w := x.(*worker)
	w.place, *a = len(*a), append(*a, w)
}

func (a *agenda) Pop() any {
	last := len(*a) - 1
	w := (*a)[last]
	*a = (*a)[:last]
	return w
}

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

// timers holds things to do, by their time and then in the order they were pushed.
type timers struct {
	heap   timerHeap
	pushed uint64
}

type timer struct {
	due   time.Duration
	order uint64
	do    func()
}

func (t *timers) push(due time.Duration, do func()) {
	t.pushed++
	heap.Push(&t.heap, timer{due, t.pushed, do})
}

func (t *timers) due() time.Duration {
	if len(t.heap) == 0 {
		return model.Never
	}
	return t.heap[0].due
}

func (t *timers) pop() func() { return heap.Pop(&t.heap).(timer).do }

type timerHeap []timer

func (h timerHeap) Len() int      { return len(h) }
func (h timerHeap) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *timerHeap) Push(x any)   { *h = append(*h, x.(timer)) }

func (h timerHeap) Less(i, j int) bool {
	return h[i].due < h[j].due || h[i].due == h[j].due && h[i].order < h[j].order
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h = timer{}, (*h)[:last]
	return t
}
