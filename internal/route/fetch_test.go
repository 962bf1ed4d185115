package route

import (
	"fmt"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

// A sharingFleet has workers that compute 10,000 tokens a second, each with a store of its own.
type sharingFleet struct {
	*fleet
	hints map[string][]gauge.Prefetch
}

func newSharingFleet(t *testing.T, policy string, workers int, linkSpeed float64) *sharingFleet {
	f := &sharingFleet{hints: map[string][]gauge.Prefetch{}}
	f.fleet = newFleet(t, policy, workers, func(c *WorkerConfig) {
		id := c.ID
		c.Prefetch = func(hint gauge.Prefetch) { f.hints[id] = append(f.hints[id], hint) }
	})
	for i := range 60 {
		f.run(pinned(f.w[i%workers].id, ask(text(1000+i, 1000*(1+i%9)))))
	}
	for _, w := range f.w {
		f.report(w, func(s *gauge.Store) { s.Link.Speed = linkSpeed })
	}
	return f
}

func (f *sharingFleet) report(w *Worker, edit func(*gauge.Store)) {
	s := gauge.Store{Host: 1e6, ID: "store of " + w.id, Namespace: "n", Serves: true, Link: gauge.Link{Speed: 100_000}}
	edit(&s)
	w.ReportStore(f.clock, s)
}

// keep puts a prompt in a worker's store, under other names than its device has for it.
func (f *sharingFleet) keep(w *Worker, tier kv.Tier, hashes []kv.LocalHash) {
	e := kv.Event{Source: kv.Source{Worker: w.IndexID()}, Kind: kv.Stored, Tier: tier, Hashes: hashes}
	for _, h := range kv.AppendSequence(nil, hashes) {
		e.Blocks = append(e.Blocks, ^kv.EngineHash(h))
	}
	w.Apply(f.clock, []kv.Event{e})
}

// busy gives a worker a prefill of about so many seconds.
func (f *sharingFleet) busy(w *Worker, seconds float64) *Reservation {
	return f.mustReserve(pinned(w.id, ask(text(int(2000+w.indexID>>32), int(seconds*10_000)))))
}

func (f *sharingFleet) hinted() (n int) {
	for _, hints := range f.hints {
		n += len(hints)
	}
	return n
}

var earlier = text(1, 16_000)

func TestATurnLeavesItsBusyHolderAndFetchesItsHistory(t *testing.T) {
	f := newSharingFleet(t, "", 2, 100_000)
	f.store(f.w[0], earlier)
	f.keep(f.w[0], kv.Host, earlier)
	turn := ask(earlier, text(2, 160))
	equal(t, "while the holder is free", f.chosen(turn), "w0")

	f.busy(f.w[0], 1)
	c := f.candidate("w1", turn)
	equal(t, "explained", [...]any{c.Fetched, c.FetchedFrom, f.hinted()}, [...]any{16_000, "w0", 0})
	res := f.submit(turn).res
	equal(t, "placed", [...]any{res.Worker.id, res.FetchedTokens, res.FetchedFrom, res.ExpectedTokens(), f.hinted()}, [...]any{"w1", 16_000, "w0", 16_000, 1})
	hint := f.hints["w1"][0]
	equal(t, "the hint", [...]any{hint.From, hint.Tip}, [...]any{"store of w0", kv.AppendSequence(nil, earlier)[len(earlier)-1]})
	within(t, "its worth", hint.Worth, 1.6, 0.25)
}

func TestNoFetchIsPlannedThatCannotBeMadeOrWouldNotPay(t *testing.T) {
	for name, spoil := range map[string]func(*sharingFleet){
		"a slow link": func(f *sharingFleet) { f.report(f.w[1], func(s *gauge.Store) { s.Link.Speed = 9000 }) },
		"a far peer":  func(f *sharingFleet) { f.report(f.w[1], func(s *gauge.Store) { s.Link.Latency = 2 }) },
		"a slow load": func(f *sharingFleet) { f.report(f.w[1], func(s *gauge.Store) { s.Host = 9000 }) },
		"a failing peer": func(f *sharingFleet) {
			f.report(f.w[1], func(s *gauge.Store) { s.Links = []gauge.Link{{Peer: "store of w0", Problem: "refused"}} })
		},
		"a stranger": func(f *sharingFleet) {
			f.report(f.w[1], func(s *gauge.Store) { s.Links = []gauge.Link{{Peer: "another store", Speed: 100_000}} })
		},
		"other weights":          func(f *sharingFleet) { f.report(f.w[1], func(s *gauge.Store) { s.Namespace = "other" }) },
		"one store":              func(f *sharingFleet) { f.report(f.w[1], func(s *gauge.Store) { s.ID = "store of w0" }) },
		"a source that is deaf":  func(f *sharingFleet) { f.report(f.w[0], func(s *gauge.Store) { s.Serves = false }) },
		"a source that has gone": func(f *sharingFleet) { f.w[0].ReportStore(f.clock, gauge.Store{}) },
		"a store that has gone":  func(f *sharingFleet) { f.w[1].ReportStore(f.clock, gauge.Store{}) },
		"a copy on the device alone": func(f *sharingFleet) {
			f.publish(f.w[0], 0, kv.Cleared, kv.Host, nil)
		},
		"a copy on a slow disk": func(f *sharingFleet) {
			f.publish(f.w[0], 0, kv.Cleared, kv.Host, nil)
			f.keep(f.w[0], kv.Disk, earlier)
			f.report(f.w[0], func(s *gauge.Store) { s.Disk = 5000 })
		},
	} {
		f := newSharingFleet(t, "", 2, 100_000)
		f.store(f.w[0], earlier)
		f.keep(f.w[0], kv.Host, earlier)
		equal(t, "before "+name, f.candidate("w1", ask(earlier)).Fetched, 16_000)
		spoil(f)
		res := f.mustReserve(pinned("w1", ask(earlier)))
		equal(t, name, [...]int{res.FetchedTokens, res.ExpectedTokens(), f.hinted()}, [3]int{})
	}
}

func TestASlowFetchIsMadeOnlyWhileTheRequestWaitsAnyway(t *testing.T) {
	f := newSharingFleet(t, "", 2, 8000)
	f.keep(f.w[0], kv.Host, earlier)
	equal(t, "on a free worker", f.candidate("w1", ask(earlier)).Fetched, 0)
	f.busy(f.w[1], 3)
	equal(t, "on a busy one", f.candidate("w1", ask(earlier)).Fetched, 16_000)
}

func TestPromisedBytesCountAgainstALink(t *testing.T) {
	f := newSharingFleet(t, "", 4, 16_000)
	other := text(2, 16_000)
	f.keep(f.w[0], kv.Host, earlier)
	f.keep(f.w[0], kv.Host, other)
	equal(t, "the first", f.mustReserve(pinned("w1", ask(earlier))).FetchedTokens, 16_000)
	equal(t, "behind it", f.candidate("w2", ask(other)).Fetched, 0)
	f.keep(f.w[3], kv.Host, other)
	equal(t, "with a second source", f.candidate("w2", ask(other)).FetchedFrom, "w3")
	f.w[3].Remove()
	f.pass(time.Second)
	equal(t, "once the first has passed", f.candidate("w2", ask(other)).FetchedFrom, "w0")
}

func TestAFetchBeginsOnceWhenTheRequestIsPlanned(t *testing.T) {
	for _, tier := range []kv.Tier{kv.Host, kv.Disk} {
		f := newSharingFleet(t, "", 2, 100_000)
		f.w[0].SetRoutable(false) // It drains.
		from, fetched := "store of w0", 16_000
		if tier == kv.Host {
			f.keep(f.w[0], kv.Host, earlier)
		} else {
			f.keep(f.w[1], kv.Disk, earlier)
			from, fetched = "", 0
		}
		ahead := f.busy(f.w[1], 1)
		s := f.submit(ask(earlier, text(2, 3200)))
		equal(t, "while it waits", [...]any{s.res == nil, f.hinted(), f.hints["w1"][0].From}, [...]any{true, 1, from})
		within(t, "the wait", f.hints["w1"][0].Wait, 1, 0.2)
		f.keep(f.w[1], kv.Host, earlier)
		f.prefill(ahead, 10_000)
		equal(t, "once it is sent", [...]int{s.res.FetchedTokens, s.res.ExpectedTokens(), f.hinted()}, [...]int{fetched, 16_000, 1})
	}
}

func TestAnotherRoutersFetchIsBookedAndNotAskedFor(t *testing.T) {
	f := newSharingFleet(t, "", 3, 16_000)
	f.keep(f.w[0], kv.Host, earlier)
	f.Mirror(*ask(earlier)).Place(f.clock, "w1", 0, Whole)
	equal(t, "hints, and a fetch behind it", [...]int{f.hinted(), f.candidate("w2", ask(earlier)).Fetched}, [2]int{})
}

func TestLLMDPullsByItsThreshold(t *testing.T) {
	f := newSharingFleet(t, "llm-d", 2, 100)
	f.keep(f.w[0], kv.Host, earlier)
	equal(t, "just under it", f.candidate("w1", ask(earlier[:2032/testBlock])).Fetched, 0)
	equal(t, "at it, however slow", f.candidate("w1", ask(earlier[:2048/testBlock])).Fetched, 2048)
}

func TestStoresAreForgottenWithTheirWorkers(t *testing.T) {
	f := newSharingFleet(t, "", 3, 100_000)
	f.report(f.w[1], func(s *gauge.Store) { s.ID = "store of w0" })
	f.w[0].Remove()
	f.report(f.w[0], func(*gauge.Store) {})
	equal(t, "stores", len(f.stores), 2)
	f.w[1].Remove()
	f.w[2].ReportStore(f.clock, gauge.Store{})
	equal(t, "stores", len(f.stores), 0)
}

func TestALargeFleetFetchesToo(t *testing.T) {
	for _, policy := range []string{"predictive", "round-robin"} {
		f := newSharingFleet(t, policy, 4*maxFetchers, 100_000)
		f.keep(f.w[7], kv.Host, earlier)
		f.w[7].SetRoutable(false)
		for i := range len(f.w) {
			res := f.mustReserve(ask(earlier, text(2+i, 160)))
			f.prefill(res, 100_000)
			res.Release(f.clock, served)
			if res.ExpectedTokens() < 16_000 {
				t.Fatalf("%s expects %d tokens on %s", policy, res.ExpectedTokens(), res.Worker.id)
			}
		}
	}
}

func TestFetchesThatSaveNothingArePaused(t *testing.T) {
	for _, counted := range []bool{true, false} {
		f := newSharingFleet(t, "", 2, 100_000)
		fetch := func(id int, delivered bool) int {
			f.keep(f.w[0], kv.Host, text(id, 16_000))
			res, outcome, speed := f.mustReserve(pinned("w1", ask(text(id, 16_000)))), Outcome{Served: true, HasCached: counted}, 10_000.0
			if delivered {
				outcome.CachedTokens, speed = 16_000, 80_000
			}
			f.prefill(res, speed)
			res.Release(f.clock, outcome)
			return res.FetchedTokens
		}
		for i, delivered := range []bool{false, false, true, false, false, false} {
			equal(t, "before the pause", fetch(10+i, delivered), 16_000)
		}
		equal(t, "in it", fetch(20, false), 0)
		f.pass(distrustSeconds * time.Second)
		equal(t, "after it", fetch(21, false), 16_000)
		equal(t, "after one more", fetch(22, false), 0)
	}
}

func TestAFailedFetchTeachesNoSpeed(t *testing.T) {
	f := newSharingFleet(t, "", 2, 100_000)
	f.report(f.w[1], func(s *gauge.Store) { s.Host = 0 })
	before := f.w[1].Status().PrefillTokensPerSecond
	for i := range 10 {
		f.keep(f.w[0], kv.Host, text(10+i, 16_000))
		res := f.mustReserve(unstreamed(pinned("w1", ask(text(10+i, 16_000)))))
		equal(t, "tokens to fetch", res.FetchedTokens, 16_000)
		f.prefill(res, 3000)
		res.Release(f.clock, served)
		f.pass(2 * distrustSeconds * time.Second)
	}
	within(t, "the engine's speed", f.w[1].Status().PrefillTokensPerSecond/before, 1, 0.05)
}

func TestADiskIsNoFasterForAPeerThanForItsOwner(t *testing.T) {
	f := newSharingFleet(t, "", 2, 1e6)
	f.keep(f.w[0], kv.Disk, earlier)
	if own, peer := f.candidate("w0", ask(earlier)).CostMS, f.candidate("w1", ask(earlier)).CostMS; peer < 0.95*own {
		t.Errorf("the prefix costs %.0f ms on its own machine, and %.0f ms on another", own, peer)
	}
}

func TestOnlyAQuickFetchMovesATurnAndNotInABacklog(t *testing.T) {
	for _, c := range []struct {
		linkSpeed float64
		waiting   int
		want      string
	}{{100_000, 0, "w1"}, {16_000, 0, "w0"}, {100_000, 3, "w0"}} {
		f := newSharingFleet(t, "", 2, c.linkSpeed)
		f.store(f.w[0], earlier)
		f.keep(f.w[0], kv.Host, earlier)
		f.busy(f.w[0], 1.5)
		for i := range c.waiting {
			req := ask(text(50+i, 1600))
			req.Only = []string{"w0"}
			f.submit(req)
		}
		equal(t, fmt.Sprint(c), f.chosen(ask(earlier, text(2, 160))), c.want)
		equal(t, "tokens that w1 would fetch if it had to", f.candidate("w1", ask(earlier)).Fetched, 16_000)
	}
}
