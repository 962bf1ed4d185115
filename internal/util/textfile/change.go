package textfile

// A Change follows the readings of a polled file. It lets a change through once
// two readings in a row agree, and so passes over a file that is being written.
type Change[T comparable] struct {
	latest, passed T
}

// Since returns a Change that starts from a reading which is already in use.
func Since[T comparable](first T) Change[T] { return Change[T]{first, first} }

// Settled takes the next reading. It reports true once for each change.
func (c *Change[T]) Settled(now T) bool {
	steady := now == c.latest
	c.latest = now
	if !steady || now == c.passed {
		return false
	}
	c.passed = now
	return true
}
