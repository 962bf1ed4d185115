package activity

import "slices"

// A ring keeps the latest items that were pushed.
type ring[T any] struct {
	items  []T
	oldest int
}

func newRing[T any](size int) ring[T] { return ring[T]{items: make([]T, 0, size)} }

func (r *ring[T]) push(item T) {
	if len(r.items) < cap(r.items) {
		r.items = append(r.items, item)
		return
	}
	r.items[r.oldest] = item
	r.oldest = (r.oldest + 1) % len(r.items)
}

// list returns a copy of the items, oldest first.
func (r *ring[T]) list() []T { return slices.Concat(r.items[r.oldest:], r.items[:r.oldest]) }
