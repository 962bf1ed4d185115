package agent

import (
	"runtime"
	"slices"
	"testing"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/kv"
)

// Nothing is published while half a million blocks pass through a cache of fixed size.
func TestFaultMemoryGrowthBehindASlowBus(t *testing.T) {
	const length, live, prompts = 256, 64, 2048
	r := newReporter(0)
	var heaps []uint64
	for i := range prompts {
		r.Apply([]kv.Event{chain(i*length, length)})
		if i >= live {
			evicted := chain((i-live)*length, length).Blocks
			slices.Reverse(evicted)
			r.Apply([]kv.Event{{Kind: kv.Removed, Blocks: evicted}})
		}
		if (i+1)%(prompts/4) == 0 {
			var memory runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&memory)
			heaps = append(heaps, memory.HeapAlloc)
		}
	}
	// Keeping even the hashes of the later three quarters would take 3 MiB.
	if slices.Max(heaps) > heaps[0]+1<<20 {
		t.Errorf("the heap grows: %v", heaps)
	}

	due(t, r, epoch.Add(wire.Heartbeat))
	if s := r.Stats(); s.Blocks != live*length || s.Events == 0 || s.Events*length > defaultLogBlocks || s.Events+s.Skipped != 2*prompts-live {
		t.Errorf("want the live blocks, a bounded backlog and every other event counted as skipped: %+v", s)
	}
	if reply, _ := ask(t, r, wire.Query{First: 1}); reply.Answer != wire.SnapshotAnswer {
		t.Errorf("a router that lacks the skipped events got the answer %v", reply.Answer)
	}
}
