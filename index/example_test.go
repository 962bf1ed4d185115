package index_test

import (
	"fmt"
	"time"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/kv"
)

func Example() {
	prompt := kv.Hasher{BlockSize: 2}.Append(nil, []uint32{1, 2, 3, 4, 5, 6})
	one, two := kv.Source{Worker: 1}, kv.Source{Worker: 2}

	x := index.New(index.Config{})
	x.Apply([]kv.Event{
		{Source: one, Kind: kv.Stored, Blocks: []kv.EngineHash{11, 12}, Hashes: prompt[:2]},
		{Source: two, Kind: kv.Stored, Blocks: []kv.EngineHash{21, 22, 23}, Hashes: prompt},
		// Worker 2 moves its last two blocks to host memory.
		{Source: two, Kind: kv.Stored, Tier: kv.Host, Blocks: []kv.EngineHash{22, 23}},
		{Source: two, Kind: kv.Removed, Blocks: []kv.EngineHash{23, 22}},
	})

	for _, m := range x.Match(nil, prompt) {
		fmt.Printf("worker %d: %d on the device, %d more on the host\n", m.Worker, m.Device, m.Host)
	}
	// Output:
	// worker 1: 2 on the device, 0 more on the host
	// worker 2: 1 on the device, 2 more on the host
}

func ExamplePredictions() {
	prompt := kv.Hasher{BlockSize: 2}.Append(nil, []uint32{1, 2, 3, 4, 5, 6})
	now := time.Now()

	p := index.NewPredictions(index.Config{})
	ticket := p.Record(kv.Source{Worker: 1}, prompt[:2])
	p.Expire(ticket, now.Add(5*time.Second))

	for _, later := range []time.Duration{time.Second, time.Minute} {
		fmt.Printf("after %v: %+v\n", later, p.Match(nil, now.Add(later), prompt))
	}
	// Output:
	// after 1s: [{Source:{Worker:1 Rank:0} Blocks:2}]
	// after 1m0s: []
}
