package store

import (
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

// BenchmarkListing reports how long a resync holds the store's lock at a time,
// with a million blocks on disk and a quarter of them in host memory too.
func BenchmarkListing(b *testing.B) {
	const blocks, promptBlocks = 1 << 20, 256
	config := pool.Config[Key]{Hash: hashKey}
	config.Capacity[kv.Host], config.Capacity[kv.Disk] = blocks, blocks
	s := &Store{pool: pool.New[Key, block](config)}
	parent := pool.None
	for i := range uint64(blocks) {
		if i%promptBlocks == 0 {
			parent = pool.None
		}
		var key Key
		binary.LittleEndian.PutUint64(key[:], i+1)
		id := must(s.pool.Begin(0, kv.Disk, key, parent, 1))
		s.pool.Commit(kv.Disk, id)
		if i/promptBlocks%4 == 0 {
			s.pool.Commit(kv.Host, must(s.pool.Begin(0, kv.Host, key, parent, 1)))
		}
		parent = id
	}
	w := s.watch(wire.Engine{})
	w.ranks = []uint32{0}
	var holds []time.Duration
	for b.Loop() {
		listed := 0
		for w.startOver(); len(w.wake) > 0; {
			start := time.Now()
			_, changes, _ := w.next(b.Context())
			holds, listed = append(holds, time.Since(start)), listed+len(changes)/wire.ChangeSize
		}
		equal(b, "copies listed", listed, blocks+blocks/4)
	}
	slices.Sort(holds)
	for unit, percent := range map[string]int{"µs-median-hold": 50, "µs-p99-hold": 99, "µs-longest-hold": 100} {
		b.ReportMetric(float64(holds[(len(holds)-1)*percent/100].Microseconds()), unit)
	}
}
