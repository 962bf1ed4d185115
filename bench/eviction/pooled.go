package main

import (
	"fmt"
	"math/bits"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// A cutTrace is a trace with its prompts cut into blocks.
type cutTrace struct {
	name      string
	blockSize int
	requests  workload.Trace
	keys      [][]uint64
}

func newWorkload(name string, requests workload.Trace, blockSize int) *cutTrace {
	w := &cutTrace{name: name, blockSize: blockSize, requests: requests}
	for _, r := range requests {
		var keys []uint64
		var key uint64
		for _, contents := range r.AppendHashes(nil, blockSize) {
			hi, lo := bits.Mul64(key^uint64(contents), 0xd6e8feb86659fd93)
			key = hi ^ lo
			keys = append(keys, key)
		}
		w.keys = append(w.keys, keys)
	}
	return w
}

// hitRate serves the requests one at a time from one cache.
func (w *cutTrace) hitRate(eviction pool.Eviction, blocks int) float64 {
	config := pool.Config[uint64]{Eviction: eviction, Chained: true, Hash: func(key uint64) uint64 { return key }}
	config.Capacity[kv.Host] = int64(blocks)
	p := pool.New[uint64, struct{}](config)
	var ids []pool.ID
	hits, tokens := 0, 0
	for i, r := range w.requests {
		ids = p.Match(r.Arrival, w.keys[i], ids[:0])
		hits, tokens = hits+len(ids)*w.blockSize, tokens+r.InputTokens
		ids = store(p, r.Arrival, w.keys[i], ids)
		p.Release(ids...)
	}
	return float64(hits) / float64(tokens)
}

// store adds as much as fits of the rest of a prompt whose first blocks are held.
func store[K comparable, V any](p *pool.Pool[K, V], now time.Duration, keys []K, ids []pool.ID) []pool.ID {
	for _, key := range keys[len(ids):] {
		parent := pool.None
		if len(ids) > 0 {
			parent = ids[len(ids)-1]
		}
		id, err := p.Begin(now, kv.Host, key, parent, 1)
		if err != nil {
			break
		}
		p.Commit(kv.Host, id)
		ids = append(ids, id)
	}
	return ids
}

// sweep compares the two rules at sizes from 125 to 64,000 blocks of 512 tokens.
func (w *cutTrace) sweep() (rows []measure.Row) {
	for _, size := range []int{125, 250, 500, 1000, 2000, 3000, 4000, 6000, 8000, 12_000, 16_000, 32_000, 64_000} {
		rows = append(rows, w.compare(size*512/w.blockSize, 0.98))
	}
	return rows
}

func (w *cutTrace) compare(blocks int, target float64) measure.Row {
	learned, lru := w.hitRate(pool.Learned, blocks), w.hitRate(pool.LRU, blocks)
	name := fmt.Sprintf("%s, %d blocks of %d", w.name, blocks, w.blockSize)
	return measure.Rate(name, "% hit", measure.Samples{100 * learned}, measure.Samples{100 * lru}, target)
}
