package main

import (
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// bookkeeping fills a pool like the store's with a million blocks, in prompts of 100, and then replaces them.
func bookkeeping() []measure.Row {
	const blocks = 1_000_000
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	var bytes, nanoseconds measure.Samples
	for range measure.Runs {
		before, start := heap(), measure.CPU()
		config := pool.Config[[2]uint64]{Eviction: pool.Learned, Hash: func(key [2]uint64) uint64 { return key[0] }}
		config.Capacity[kv.Host], config.Capacity[kv.Disk] = blocks, blocks
		p, random := pool.New[[2]uint64, struct{}](config), rand.New(rand.NewPCG(1, 1))
		keys, ids := make([][2]uint64, 100), []pool.ID(nil)
		for i := range 2 * blocks / len(keys) {
			for j := range keys {
				keys[j] = [2]uint64{random.Uint64(), random.Uint64()}
			}
			now := time.Duration(i) * time.Second
			ids = store(p, now, keys, p.Match(now, keys, ids[:0]))
			p.Release(ids...)
		}
		nanoseconds = append(nanoseconds, float64(measure.CPU()-start)/(2*blocks))
		bytes = append(bytes, (heap()-before)/blocks)
		runtime.KeepAlive(p)
	}
	return []measure.Row{
		measure.Cost("pool and history, a million blocks", "B/block", bytes, measure.Samples{150}, 1),
		measure.Alone("miss, store and evict", "ns/block", nanoseconds),
	}
}
