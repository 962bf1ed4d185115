package pool

import (
	"errors"
	"flag"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

var seeds = flag.Int("seeds", 40, "how many seeds the model test runs")

func spread(x uint64) uint64 {
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	return x ^ x>>32
}

type copyOf struct {
	tier kv.Tier
	key  uint64
}

// A rig drives a pool at random, and knows from its replies and from Freed what it must hold.
// A key is a path in a ternary tree, two bits a block, so its parent is key>>2.
type rig struct {
	*testing.T
	*Pool[uint64, uint64]
	random  *rand.Rand
	now     time.Duration
	present map[copyOf]bool // whether committed; by ID, since a key can return while its old block is held
	holds   []ID
	writes  []write
	forced  bool
}

type write struct {
	tier kv.Tier
	id   ID
}

func sizeOf(key uint64) uint32 { return uint32(1 + key%3) }

func (r *rig) freed(tier kv.Tier, id ID, committed bool) {
	c := copyOf{tier, uint64(id)}
	if was, ok := r.present[c]; !ok || was != committed || *r.Value(id) != r.Key(id) {
		r.Fatalf("freed %v, committed %v: present %v, committed %v", c, committed, ok, was)
	}
	if committed && slices.Contains(r.holds, id) {
		r.Fatalf("freed the held %v", c)
	}
	delete(r.present, c)
}

func (r *rig) prompt() (keys []uint64) {
	for key := uint64(0); len(keys) == 0 || len(keys) < 8 && r.random.IntN(5) > 0; {
		key = key<<2 | uint64(1+r.random.IntN(3)*r.random.IntN(2))
		keys = append(keys, key)
	}
	return keys
}

func (r *rig) find(key uint64) ID {
	if !r.config.Chained {
		return r.Find(key)
	}
	if key <= 3 {
		return r.Child(None, key)
	}
	if parent := r.find(key >> 2); parent != None {
		return r.Child(parent, key)
	}
	return None
}

func (r *rig) stored(id ID) bool { return r.Stored(kv.Host, id) || r.Stored(kv.Disk, id) }

func (r *rig) step() {
	r.now += time.Duration(r.random.IntN(1e9))
	tier, keys := kv.Host+kv.Tier(r.random.IntN(2)), r.prompt()
	last := r.find(keys[len(keys)-1])
	safe := slices.DeleteFunc(slices.Clone(r.holds), func(id ID) bool { return !r.stored(id) })
	r.forced = false
	switch n := r.random.IntN(100); {
	case n < 15:
		ids := r.Match(r.now, keys, nil)
		if len(ids) < len(keys) && r.stored(r.find(keys[len(ids)])) {
			r.Fatalf("matched only %d of %x", len(ids), keys)
		}
		for i, id := range ids {
			if r.Key(id) != keys[i] || !r.stored(id) {
				r.Fatalf("matched %x for %x", r.Key(id), keys[i])
			}
		}
		r.holds = append(r.holds, ids...)
	case n < 40:
		r.begin(tier, keys)
	case n < 65:
		r.finish()
	case n < 85:
		for len(r.holds) > 0 && r.random.IntN(8) > 0 {
			i := r.random.IntN(len(r.holds))
			id := r.holds[i]
			r.holds = slices.Delete(r.holds, i, i+1)
			r.Release(id)
		}
		return
	case n < 89 && last != None:
		r.Hold(last)
		r.holds = append(r.holds, last)
	case n < 93:
		r.Evict(r.now, tier)
	case n < 96:
		r.forced = true
		r.Remove(tier, last)
	case n < 99 && r.Stored(tier, last):
		if inUse := r.ResetBlocks(tier, []ID{last}); inUse[0] != r.Stored(tier, last) {
			r.Fatalf("in use: %v, but stored: %v", inUse[0], !inUse[0])
		}
	case n == 99:
		r.forced = true
		active := r.Status(tier).Active
		if ok := r.Reset(tier); ok != (active == 0) || ok && r.Status(tier).Used != 0 {
			r.Fatalf("reset with %d active: %v, leaving %+v", active, ok, r.Status(tier))
		}
	}
	for _, id := range safe {
		if !r.forced && !r.stored(id) {
			r.Fatalf("lost the active %x", r.Key(id))
		}
	}
}

func (r *rig) begin(tier kv.Tier, keys []uint64) {
	parent := None
	for _, key := range keys {
		if id := r.find(key); id != None && r.random.IntN(2) == 0 {
			parent = id
			continue
		}
		id, err := r.Begin(r.now, tier, key, parent, sizeOf(key))
		if errors.Is(err, ErrFull) {
			return
		}
		if parent = id; err == nil {
			*r.Value(id), r.present[copyOf{tier, uint64(id)}] = key, false
			r.writes = append(r.writes, write{tier, id})
		}
	}
}

func (r *rig) finish() {
	r.forced = true
	for len(r.writes) > 0 && r.random.IntN(12) > 0 {
		w := r.writes[0]
		r.writes = r.writes[1:]
		if r.random.IntN(12) == 0 {
			r.Abort(w.tier, w.id)
		} else if r.Commit(w.tier, w.id) {
			r.present[copyOf{w.tier, uint64(w.id)}] = true
		}
		r.Release(w.id)
	}
}

func (r *rig) check() {
	var want [tierCount]Status
	for c := range r.present {
		id, s := ID(c.key), &want[c.tier]
		key := r.Key(id)
		s.Used += int64(sizeOf(key))
		if slices.Contains(r.holds, id) || slices.ContainsFunc(r.writes, func(w write) bool { return w.id == id }) {
			s.Active++
		} else {
			s.Inactive++
			if !r.Stored(c.tier, id) {
				r.Fatalf("%x takes space in %v for nothing", key, c.tier)
			}
		}
		if r.Stored(c.tier, id) && (r.find(key) != id || key > 3 && !r.stored(r.find(key>>2))) {
			r.Fatalf("%x is stored twice, or without its prefix", key)
		}
	}
	for tier := kv.Host; tier <= kv.Disk; tier++ {
		want[tier].Empty = r.config.Capacity[tier] - want[tier].Used
		if got := r.Status(tier); got != want[tier] || got.Empty < 0 {
			r.Fatalf("%v has %+v, want %+v", tier, got, want[tier])
		}
	}
}

func TestRandomUseKeepsEveryPromise(t *testing.T) {
	for seed := range uint64(*seeds) {
		r := &rig{T: t, random: rand.New(rand.NewPCG(seed, 0)), present: map[copyOf]bool{}}
		r.Pool = New[uint64, uint64](Config[uint64]{
			Capacity: [...]int64{0, 5 + r.random.Int64N(60), 5 + r.random.Int64N(120)},
			Eviction: Eviction(seed % 2), Chained: seed%4 < 2, Hash: spread, Freed: r.freed,
		})
		for range 1000 {
			r.step()
			r.check()
		}
		for len(r.writes) > 0 {
			r.finish()
		}
		holds := r.holds
		r.holds = nil
		r.Release(holds...)
		for r.Evict(r.now, kv.Host) || r.Evict(r.now, kv.Disk) {
			r.check()
		}
		if len(r.present) > 0 {
			t.Fatalf("seed %d: eviction cannot reach %v", seed, r.present)
		}
	}
}
