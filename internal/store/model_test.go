package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// blockSizes are those of three models that share a store: a part of a page, whole pages, and neither.
var blockSizes = map[string]int{"small": 100, "medium": 2 * pageSize, "large": 4*pageSize + 1}

func randomModel(rng *rand.Rand) string { return []string{"small", "medium", "large"}[rng.IntN(3)] }

// randomPrompt draws from few enough prompts that they often share a prefix.
func randomPrompt(rng *rand.Rand) string {
	prompt := make([]byte, 1+rng.IntN(6))
	for i := range prompt {
		prompt[i] = "aaabc"[rng.IntN(5)]
	}
	return string(prompt)
}

func randomConfig(rng *rand.Rand, folder disk.Folder) Config {
	config := pagesConfig(10+rng.IntN(50), 8+rng.IntN(120), folder)
	config.Eviction = []pool.Eviction{pool.LRU, pool.Learned}[rng.IntN(2)]
	return config
}

// forSeeds runs a test for each seed, and fails if the runs together never hit the disk.
func forSeeds(t *testing.T, run func(t *testing.T, rng *rand.Rand) Stats) {
	var total Stats
	for seed := *firstSeed; seed < *firstSeed+*seeds && !t.Failed(); seed++ {
		stats := run(t, rand.New(rand.NewPCG(uint64(seed), 0)))
		total.Onboarded, total.Damaged = total.Onboarded+stats.Onboarded, total.Damaged+stats.Damaged
		if t.Failed() {
			t.Fatalf("replay with -seed=%d -seeds=1", seed)
		}
	}
	if t.Logf("%d blocks came from disk, and %d were damaged", total.Onboarded, total.Damaged); *seeds >= 25 && (total.Onboarded == 0 || total.Damaged == 0) {
		t.Error("the workload misses what it is meant to test")
	}
}

// TestConcurrentModel runs engines that abort, cancel and die, beside resets, arrivals, loans
// and a failing disk. The model is that a key has one value, and that a leased block
// keeps it. TestFleetModel in the peer package does the same for several stores.
func TestConcurrentModel(t *testing.T) {
	forSeeds(t, func(t *testing.T, rng *rand.Rand) Stats {
		folder := newMemFolder()
		config := randomConfig(rng, folder)
		s := must(Open(config))
		defer s.Close()
		var calls atomic.Int64
		every := int64(20 + rng.IntN(300))
		folder.setHook(func(op, _ string, _ int64) error {
			runtime.Gosched()
			if calls.Add(1)%every == 0 {
				return map[string]error{"read": syscall.EIO, "write": syscall.ENOSPC}[op]
			}
			return nil
		})
		mirror := newMirror(t, s, "medium")
		var engines sync.WaitGroup
		for range 4 {
			rng := rand.New(rand.NewPCG(rng.Uint64(), 0))
			engines.Go(func() {
				for range 3 {
					model := randomModel(rng)
					c := connect(t, s, model, blockSizes[model])
					c.work(rng)
					c.Close()
				}
			})
		}
		engines.Wait()
		folder.setHook(nil)
		idle(t, s)
		mirror.compare()
		if int64(folder.peak) > config.DiskBytes {
			t.Errorf("the files held %d bytes, over the cap of %d", folder.peak, config.DiskBytes)
		}
		return s.Stats()
	})
}

// work makes random requests, and leaves some leases open.
func (c client) work(rng *rand.Rand) {
	s := c.store
	var open []func() error // Each ends a lease.
	for range 30 {
		prompt := randomPrompt(rng)
		blocks := c.chain(prompt)
		var err error
		switch n := rng.IntN(100); {
		case n < 35:
			from := rng.IntN(len(prompt)) * rng.IntN(2)
			if id, _, _ := c.write(prompt, from); id != 0 {
				end := []func(LeaseID) error{c.Commit, c.Commit, c.Commit, c.Commit, c.Release}[rng.IntN(5)]
				open = append(open, func() error { return end(id) })
			}
		case n < 45:
			open = append(open, c.bring(rng, prompt)...)
		case n < 50:
			loan := s.Lend(c.itsSpace(), keysOf(blocks))
			giveBack := sync.OnceFunc(loan.Return)
			defer giveBack()
			open = append(open, func() error {
				defer giveBack()
				for i, lent := range loan.Blocks {
					if !bytes.Equal(lent, contents(blocks[i].Key, len(lent))) {
						return fmt.Errorf("block %d of a loan has wrong bytes", i)
					}
				}
				return nil
			})
		case n < 54:
			s.prefetch(c.itsSpace(), blocks[len(blocks)-1].Sequence, rng.IntN(3), time.Now().Add(time.Duration(rng.IntN(2000))*time.Microsecond))
		case n < 80:
			id, tiers := c.Lookup(keysOf(blocks))
			if id == 0 {
				break
			}
			first, cancel := rng.IntN(len(tiers)), rng.IntN(5) == 0
			load := must(c.Load(id, first, len(tiers)-first))
			open = append(open, func() error {
				if cancel {
					defer load.Wait()
				} else {
					c.verify(blocks[first:], load.Wait())
				}
				return c.Release(id)
			})
		case n < 84:
			err = s.Reset(context.Background(), []kv.Tier{kv.Host, kv.Host, kv.Host, kv.Disk}[rng.IntN(4)])
		case n < 90:
			_, err = s.ResetBlocks(context.Background(), kv.Host+kv.Tier(rng.IntN(2)), []kv.SequenceHash{blocks[len(blocks)-1].Sequence})
		case n < 97:
			err = s.Flush(context.Background())
		default:
			check(c.t, s)
		}
		if err != nil && !errors.Is(err, ErrInUse) && !errors.Is(err, syscall.ENOSPC) {
			c.t.Error(err)
		}
		for len(open) > 0 && rng.IntN(4) > 0 {
			i := rng.IntN(len(open))
			if err := open[i](); err != nil {
				c.t.Error(err)
			}
			open = slices.Delete(open, i, i+1)
		}
	}
}

// bring starts an arrival whose batches are late, in any order, and often cut short. Each function waits for one of them.
func (c client) bring(rng *rand.Rand, prompt string) (waits []func() error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond) // It may be waiting for this engine's own lease.
	defer cancel()
	a, err := c.store.Expect(ctx, Want{Space: c.itsSpace(), Live: rng.IntN(4) > 0, Keep: time.Now().Add(time.Duration(rng.IntN(2000)) * time.Microsecond)})
	if err != nil {
		return nil
	}
	defer a.End()
	a.Name(keysOf(c.chain(prompt)), pool.Past(rng.IntN(1<<17)))
	for {
		b, _ := a.Reserve(1 + rng.IntN(3))
		if b == nil {
			return waits
		}
		good, done := min(len(b.Buffers), rng.IntN(8)), make(chan struct{})
		time.AfterFunc(time.Duration(rng.IntN(500))*time.Microsecond, func() {
			defer close(done)
			c.deliver(b, prompt, good)
		})
		waits = append(waits, func() error { <-done; return nil })
	}
}

// TestCrash stops the store at a random write, several times over. The file
// system then loses some of the sectors that were not synced: none, as after
// kill -9, or most, as after a loss of power.
func TestCrash(t *testing.T) {
	forSeeds(t, func(t *testing.T, rng *rand.Rand) (total Stats) {
		folder := newMemFolder()
		for range 4 {
			config := randomConfig(rng, folder) // The cap changes too.
			config.HostBytes = 64 * pageSize
			survival := []float64{1, 0.98, 0.9, 0.5, 0}[rng.IntN(5)]
			crashed, power := make(chan *memFolder, 1), rand.New(rand.NewPCG(rng.Uint64(), 0))
			running := folder
			crash := sync.OnceFunc(func() { crashed <- running.crash(power, survival) })
			var writes atomic.Int64
			writes.Store(int64(1 + rng.IntN(150)))
			folder.setHook(func(op, _ string, _ int64) error {
				if op != "read" && writes.Add(-1) == 0 {
					crash()
				}
				return nil
			})

			s := must(Open(config))
			clients := map[string]client{}
			for model, size := range blockSizes {
				clients[model] = connect(t, s, model, size)
			}
			readAll(t, s, clients)
			for len(crashed) == 0 {
				c, prompt := clients[randomModel(rng)], randomPrompt(rng)
				if id, _, _ := c.write(prompt, 0); id != 0 {
					ok(t, c.Commit(id))
				}
				c.get(randomPrompt(rng))
				switch rng.IntN(40) {
				case 0:
					_ = s.Reset(t.Context(), kv.Disk) // It fails only if a block is in use.
				case 1, 2:
					ok(t, s.Flush(t.Context()))
				default: // As the background does, but on the seed's schedule.
					ok(t, s.whileWriting(t.Context(), func() error { s.writeBatch(); return nil }))
				}
			}
			idle(t, s)
			stats := s.Stats()
			total.Onboarded, total.Damaged = total.Onboarded+stats.Onboarded, total.Damaged+stats.Damaged
			ok(t, s.Close())
			folder = <-crashed
		}
		return total
	})
}

// readAll loads every block on disk, and verifies those that come.
func readAll(t *testing.T, s *Store, clients map[string]client) {
	check(t, s)
	var visit func(c client, prompt string)
	visit = func(c client, prompt string) {
		for _, letter := range "abc" {
			if longer := fmt.Sprintf("%s%c", prompt, letter); len(c.get(longer)) == len(longer) {
				visit(c, longer)
			}
		}
	}
	for _, model := range []string{"small", "medium", "large"} {
		visit(clients[model], "")
	}
}

// TestCrashKeepsWhatWasSynced also shows that a reset is not undone.
func TestCrashKeepsWhatWasSynced(t *testing.T) {
	folder := newMemFolder()
	s := open(t, pagesConfig(32, 32, folder))
	c := connect(t, s, "m", pageSize)
	afterPowerLoss := func() client {
		return connect(t, open(t, pagesConfig(32, 32, folder.crash(rand.New(rand.NewPCG(0, 0)), 0))), "m", pageSize)
	}
	c.put("abc", "xy")
	afterPowerLoss().want("abc", "ddd")

	must(s.ResetBlocks(t.Context(), kv.Disk, []kv.SequenceHash{c.chain("ab")[1].Sequence}))
	afterPowerLoss().want("abc", "d")

	ok(t, s.Reset(t.Context(), kv.Disk))
	afterPowerLoss().want("xy", "")
}
