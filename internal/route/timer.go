package route

import "container/heap"

// A timer calls fire, with the router locked, once the time reaches at.
type timer struct {
	at    float64
	place int // One more than its index in the heap; 0 when stopped.
	fire  func()
}

// timers is a heap, earliest first.
type timers []*timer

func (h *timers) set(t *timer, at float64) {
	t.at = at
	if t.place == 0 {
		heap.Push(h, t)
	} else {
		heap.Fix(h, t.place-1)
	}
}

func (h *timers) stop(t *timer) {
	if t.place != 0 {
		heap.Remove(h, t.place-1)
	}
}

func (h timers) Len() int           { return len(h) }
func (h timers) Less(i, j int) bool { return h[i].at < h[j].at }

func (h timers) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i+1, j+1
}

func (h *timers) Push(x any) {
	t := x.(*timer)
	*h = append(*h, t)
	t.place = len(*h)
}

func (h *timers) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], t.place = nil, 0
	*h = (*h)[:last]
	return t
}
