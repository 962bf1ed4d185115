package roster_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/fleet/roster"
	"github.com/stoker-llm/stoker/kv"
)

var (
	seeds     = flag.Uint64("seeds", 99, "how many seeds TestFaults runs")
	firstSeed = flag.Uint64("first-seed", 0, "the first of them")
)

func newWorld(seed uint64) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1e9, 0)}
	w.calm = w.now.Add(time.Duration(2+w.IntN(20)) * time.Second).Add(time.Duration(w.Int64N(1e9)))
	w.loss, w.repeats, w.delays = w.Float64()*w.Float64(), w.Float64()/3, w.Float64()/2
	for bits := range 8 {
		w.prompts = append(w.prompts, []kv.LocalHash{1, kv.LocalHash(bits & 1), 2, kv.LocalHash(bits & 2), kv.LocalHash(bits & 4), 3})
	}
	if seed%100 == 99 { // Its replies come in several parts.
		long := make([]kv.LocalHash, wire.MaxBatchBlocks+5000)
		for i := range long {
			long[i] = kv.LocalHash(w.Uint64())
		}
		w.prompts = append(w.prompts, long)
	}
	for i := range 3 {
		e := &simEngine{world: w, id: "w" + strconv.Itoa(i)}
		e.boot()
		e.startAgent()
		w.engines = append(w.engines, e)
	}
	for range 2 {
		r := &simRouter{world: w}
		r.start()
		w.soon(roster.TickInterval, r.tick)
		w.routers = append(w.routers, r)
	}
	return w
}

// disturb starts a fault, which ends by the time that all do.
func (w *world) disturb() {
	e, r := w.engines[w.IntN(len(w.engines))], w.routers[w.IntN(len(w.routers))]
	outage := []time.Duration{time.Millisecond, time.Second, 3 * roster.Lease}[w.IntN(3)]
	switch n := w.IntN(7); {
	case n == 0 && !e.down:
		e.down = true
		e.tell((*agent.Reporter).Withdraw)
		w.soon(outage, e.boot)
	case n == 1 && e.agent != nil:
		e.agent = nil
		w.soon(outage, e.startAgent)
	case n == 2 && r.roster != nil:
		r.roster = nil
		w.soon(outage, r.start)
	case n == 3 && !e.cutOff:
		e.cutOff = true
		w.soon(outage, func() { e.cutOff = false })
	case n == 4 && !r.cutOff:
		r.cutOff = true
		w.soon(outage, func() { r.cutOff = false; r.hello() })
	case n == 5 && r.workers[e.id] != nil: // The index goes wrong, and no event id shows it.
		r.workers[e.id].ResetRank(0)
	case n == 6 && r.workers[e.id] != nil:
		worker, prompt := r.workers[e.id], w.prompts[w.IntN(8)]
		worker.Apply(w.now, []kv.Event{{Source: kv.Source{Worker: worker.IndexID()}, Blocks: e.hashes(prompt), Hashes: prompt}})
	}
}

// verify compares what each router would answer with what each engine has.
func (w *world) verify() error {
	for i, r := range w.routers {
		for _, prompt := range w.prompts {
			explanation, err := r.router.Peek(w.now, request(prompt))
			if err != nil {
				return fmt.Errorf("router %d: %w", i, err)
			}
			got := map[string][3]int{}
			for _, c := range explanation.Workers {
				got[fmt.Sprint(c.ID, "/", c.Rank)] = [3]int{c.Device, c.Host, c.Disk}
			}
			want := map[string][3]int{}
			for _, e := range w.engines {
				for rank := range uint32(len(e.caches)) {
					want[fmt.Sprint(e.id, "/", rank)] = e.overlap(rank, prompt)
				}
			}
			if fmt.Sprint(got) != fmt.Sprint(want) {
				return fmt.Errorf("router %d has %v of prompt %v, and the engines %v; %+v", i, got, prompt[:6], want, r.roster.Stats())
			}
		}
		for _, worker := range r.all {
			if n := worker.Status().InFlight; n != 0 {
				return fmt.Errorf("router %d has %d reservations on %s", i, n, worker.ID())
			}
		}
		if stats := r.roster.Stats(); stats.Recovering != 0 || stats.Workers != len(w.engines) {
			return fmt.Errorf("router %d has not settled: %+v", i, stats)
		}
	}
	return w.err
}

func simulate(seed uint64) (*world, error) {
	w := newWorld(seed)
	span := w.calm.Sub(w.now)
	for range w.IntN(20) {
		w.soon(span, w.disturb)
	}
	for range 30 {
		w.soon(span, w.routers[w.IntN(len(w.routers))].serve)
		w.soon(span, w.engines[w.IntN(len(w.engines))].measure)
	}
	// The last of the faults hit the last of the events, unless the engines work on.
	deadline, busy := w.calm.Add(2*wire.Heartbeat), span
	if seed%2 == 0 {
		busy = deadline.Sub(w.now) - 150*time.Millisecond
	}
	for range 20 + w.IntN(300) {
		w.at(w.now.Add(time.Duration(w.Int64N(int64(busy)))), w.engines[w.IntN(len(w.engines))].work)
	}
	w.run(deadline)
	if err := w.verify(); err != nil {
		return w, err
	}
	// With no faults, a router needs no repair unless an agent's small queue overflows.
	skipped := func() (n uint64) {
		for _, e := range w.engines {
			n += e.agent.Stats().Skipped
		}
		return n
	}
	before, skippedBefore := w.routers[0].roster.Stats(), skipped()
	for range 30 {
		w.at(w.now.Add(time.Duration(w.Int64N(1e9))), w.engines[w.IntN(len(w.engines))].work)
	}
	w.run(w.now.Add(2 * wire.Heartbeat))
	if after := w.routers[0].roster.Stats(); after.Divergences != before.Divergences || after.Gaps != before.Gaps && skipped() == skippedBefore {
		return w, fmt.Errorf("a calm fleet was repaired: %+v, then %+v", before, after)
	}
	w.run(w.calm.Add(7 * wire.Heartbeat)) // A store's report is repeated less often than a beat.
	for i, r := range w.routers {
		for _, e := range w.engines {
			if got := r.workers[e.id].store; got.ID != e.store.ID || got.Link != e.store.Link {
				return w, fmt.Errorf("router %d has %+v for the store of %s, which reports %+v", i, got, e.id, e.store)
			}
		}
	}
	return w, w.verify()
}

func TestFaults(t *testing.T) {
	seen := map[string]uint64{}
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		w, err := simulate(seed)
		if err != nil {
			t.Fatalf("%v (replay with -first-seed=%d -seeds=1)", err, seed)
		}
		for _, r := range w.routers {
			for _, life := range r.totals {
				s := life.Stats()
				for name, n := range map[string]uint64{
					"gaps": s.Gaps, "divergences": s.Divergences, "repeats": s.Repeated, "late reports": s.Late, "expiries": s.Expired,
					"leaves": s.Left, "snapshots": s.Snapshots, "replays": s.Replays, "failed queries": s.Failed, "cancelled queries": s.Cancelled,
				} {
					seen[name] += n
				}
			}
		}
	}
	t.Log(seen)
	for name, n := range seen {
		if n == 0 && *seeds >= 99 {
			t.Errorf("no seed had %s", name)
		}
	}
}

func TestASeedRepeatsExactly(t *testing.T) {
	for seed := range uint64(10) {
		a, _ := simulate(seed)
		b, _ := simulate(seed)
		if x, y := a.routers[0].roster.Stats(), b.routers[0].roster.Stats(); x != y || a.Uint64() != b.Uint64() {
			t.Errorf("seed %d gave %+v, then %+v", seed, x, y)
		}
	}
}
