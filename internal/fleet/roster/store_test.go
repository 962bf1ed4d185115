package roster_test

import (
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/roster"
)

func sharing(speed float64) gauge.Store {
	return gauge.Store{ID: "s", Serves: true, Host: 1000, Link: gauge.Link{Speed: speed}}
}

// storeReports carries an agent's reports for a while, and counts those about its store. Before each step it calls change.
func (b *bench) storeReports(a *agent.Reporter, d time.Duration, change func()) (n int) {
	for end := b.now.Add(d); b.now.Before(end); b.wait(wire.Heartbeat, true) {
		change()
		reports, _ := a.Due(b.now)
		for _, report := range reports {
			if wire.SubjectOf(report) == wire.SpeedsSubject {
				n++
			}
		}
		b.hear(reports...)
		b.settle()
	}
	return n
}

func TestOnlyAStoresLargeChangesCrossTheBusAtOnce(t *testing.T) {
	b, a := newBench(t)
	w := b.workers["a"]
	if n := b.storeReports(a, time.Minute, func() {}); n != 0 {
		t.Errorf("an agent with no store sent %d reports of one", n)
	}
	speed := 5000.0
	if n := b.storeReports(a, time.Minute, func() { speed++; a.SetStore(sharing(speed)) }); n != 12 || w.store.Link.Speed != 5056 {
		t.Errorf("a minute of small changes took %d reports, and left %+v", n, w.store)
	}
	failing := sharing(100)
	failing.Links = []gauge.Link{{Peer: "p", Problem: "refused"}}
	for _, store := range []gauge.Store{sharing(5000), sharing(100), failing, sharing(100), {}} {
		a.SetStore(store)
		if b.carry(a, 50*time.Millisecond, false); w.store.Link != store.Link || len(w.store.Links) != len(store.Links) {
			t.Errorf("the store said %+v, and the router has %+v", store, w.store)
		}
	}
}

func TestRepeatsDoNotMakeOldLoadSpeedsNew(t *testing.T) {
	b, a := newBench(t)
	a.SetStore(sharing(5000))
	b.carry(a, time.Second, false)
	b.workers["a"].store = gauge.Store{}
	if n := b.storeReports(a, 2*time.Minute, func() {}); n == 0 || b.workers["a"].store.ID != "" {
		t.Errorf("after %d repeats the router has been told %+v", n, b.workers["a"].store)
	}

	late, _ := newBench(t)
	late.now, late.agents[2] = b.now, b.newAgent(2, registration("b", 1))
	late.agents[2].SetStore(sharing(5000))
	late.agents[2].Due(b.now.Add(-2 * time.Minute))
	late.agents[2].Due(b.now.Add(-time.Second)) // The next repeat is far off.
	late.carry(late.agents[2], 100*time.Millisecond, false)
	if got := late.workers["b"].store; got.Link.Speed != 5000 || got.Host != 0 {
		t.Errorf("a router that joins late has %+v", got)
	}
}

func TestAnOrphansStoreIsOnlyASource(t *testing.T) {
	b, a := newBench(t)
	a.SetStore(sharing(5000))
	b.carry(a, time.Second, false)
	w := b.workers["a"]
	if b.wait(2*roster.Lease, true); !w.store.Serves || w.store.Link.Speed != 0 {
		t.Errorf("an orphan's store is %+v", w.store)
	}
	if b.carry(a, time.Second, false); w.store.Link.Speed != 5000 {
		t.Errorf("its agent is back, and its store is %+v", w.store)
	}
}

func TestAWithdrawnWorkersStoreIsFollowedWhileItsAgentSpeaks(t *testing.T) {
	b, a := newBench(t)
	w := b.workers["a"]
	w.parks = true
	a.SetStore(sharing(5000))
	b.carry(a, time.Second, false)
	a.Withdraw()
	b.carry(a, time.Minute, false)
	a.SetStore(sharing(100))
	if b.carry(a, time.Second, false); b.Stats().Left != 1 || w.store.Link.Speed != 100 {
		t.Errorf("the store is %+v, with %+v", w.store, b.Stats())
	}
	if b.wait(2*roster.Lease, true); !w.store.Serves {
		t.Errorf("its agent has gone, and its store is %+v", w.store)
	}
}
