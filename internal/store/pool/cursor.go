package pool

import "slices"

// A Cursor walks a pool's blocks, parents before children, while the pool changes.
// It comes once to every block that is in the pool from its opening on. It comes
// to a newer block if it has yet to come to the block's parent, and otherwise may not.
type Cursor[K comparable, V any] struct {
	pool *Pool[K, V]
	next ID
}

// OpenCursor returns a cursor at the first block. Removals cost a little more until it is closed.
func (p *Pool[K, V]) OpenCursor() *Cursor[K, V] {
	c := &Cursor[K, V]{p, p.after(None, None)}
	p.cursors = append(p.cursors, c)
	return c
}

// Next returns a block that is stored or being written, or None at the end.
func (c *Cursor[K, V]) Next() ID {
	id := c.next
	if id != None {
		c.next = c.pool.after(id, None)
	}
	return id
}

// Close ends the walk. It may be called more than once.
func (c *Cursor[K, V]) Close() {
	c.next = None
	c.pool.cursors = slices.DeleteFunc(c.pool.cursors, func(other *Cursor[K, V]) bool { return other == c })
}
