package roster_test

import (
	"strconv"
	"sync"
	"testing"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

// Only a loss may stop the other lanes, and the race detector checks that nothing else needs to.
func TestLanesFollowSideBySide(t *testing.T) {
	const agents, rounds = 4, 50
	b, _ := newBench(t)
	reports := make([][][]byte, agents)
	for i := range agents {
		a := b.newAgent(wire.Instance(10+i), registration("w"+strconv.Itoa(i), 1))
		b.hear(b.beat(a)...)
		b.settle()
		for n := range rounds {
			b.stored++
			a.Apply([]kv.Event{{Blocks: []kv.EngineHash{b.stored}, Hashes: []kv.LocalHash{kv.LocalHash(n)}}})
			a.SetLoad(gauge.Load{Running: n})
			a.SetStore(sharing(float64(1000 * (n + 1))))
			if due := b.beat(a); i%2 == 0 || n != rounds/2 {
				reports[i] = append(reports[i], due...)
			}
		}
	}

	var lock sync.RWMutex
	var threads sync.WaitGroup
	finished := make([]int, agents)
	for i := range agents {
		lane := b.NewLane()
		threads.Go(func() {
			for _, report := range reports[i] {
				lock.RLock()
				done, err := lane.Follow(b.now, report)
				lock.RUnlock()
				if err != nil {
					t.Error(err)
				}
				if !done {
					lock.Lock()
					lane.Finish()
					lock.Unlock()
					finished[i]++
				}
			}
		})
	}
	threads.Wait()
	b.settle()
	for i := range agents {
		if got := b.workers["w"+strconv.Itoa(i)].Status().IndexedBlocks; got != rounds || finished[i] != i%2 {
			t.Errorf("agent %d has %d of %d blocks, and stopped the other lanes %d times", i, got, rounds, finished[i])
		}
	}
	if s := b.Stats(); s.Gaps != agents/2 || s.Divergences != 0 || s.Recovering != 0 {
		t.Errorf("after %d losses: %+v", agents/2, s)
	}
}
