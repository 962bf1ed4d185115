package engine

import "runtime"

// keptScratch is the largest payload after which a decoder keeps its memory.
const keptScratch = 1 << 20

// Threads bounds how many streams decode and apply events at once. The scratch
// memory for decoding is kept here, so it does not grow with the fleet.
type Threads struct {
	idle chan *decoder
}

// NewThreads lets n streams work at once, or one for each processor if n is not positive.
func NewThreads(n int) *Threads {
	if n <= 0 {
		n = runtime.GOMAXPROCS(0)
	}
	t := &Threads{idle: make(chan *decoder, n)}
	for range n {
		t.idle <- new(decoder)
	}
	return t
}

func (t *Threads) acquire() *decoder { return <-t.idle }

func (t *Threads) release(d *decoder, payloadBytes int) {
	if payloadBytes > keptScratch {
		*d = decoder{}
	}
	t.idle <- d
}
