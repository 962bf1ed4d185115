package engine

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

// A stuckSink takes no events until it is opened.
type stuckSink struct {
	*reader
	open  chan struct{}
	stuck *atomic.Bool
}

func (s stuckSink) Apply(events []kv.Event) {
	s.stuck.Store(true)
	<-s.open
	s.reader.Apply(events)
}

// A stream has no queue of its own, so an index that falls behind holds up the
// publisher, whose high-water mark is then the bound.
func TestFaultMemoryGrowthBehindASlowIndex(t *testing.T) {
	const flood = 48 << 20 // Far more bytes than a socket's buffers take.
	f, open, stuck := newFakeRank(t), make(chan struct{}), new(atomic.Bool)
	r := f.read(noReplay, func(r *reader) { r.config.Sink = stuckSink{r, open, stuck} })
	payload := encode(nil, list{0, list{removed(1), stored(0, 1, promptP[:4], 4, "padding", make([]byte, 1<<18))}})
	batches := flood / len(payload)

	var sent atomic.Int64
	var sending sync.WaitGroup
	f.sendFrames(nil, sequenceFrame(0), payload)
	sending.Go(func() {
		for sequence := 1; sequence < batches; sequence++ {
			f.sendFrames(nil, sequenceFrame(sequence), payload)
			sent.Store(int64(sequence))
		}
	})
	testenv.Await(t, "the index to stick", stuck.Load)
	// The stream has had its chance once another, whose index keeps up, has taken the flood twice.
	other := newFakeRank(t)
	unhindered := other.read(noReplay)
	for sequence := range 2 * batches {
		other.sendFrames(nil, sequenceFrame(sequence), payload)
	}
	unhindered.waitFor(StreamStats{Batches: uint64(2 * batches)})
	if taken := int(sent.Load()) * len(payload); taken > flood*3/4 {
		t.Errorf("the stream took in %d MiB while its index was stuck", taken>>20)
	}

	close(open)
	sending.Wait()
	r.waitFor(StreamStats{Batches: uint64(batches)})
	r.wantOverlap(promptP, 1)
}
