package roster_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// carry passes on an agent's reports for a while: all of them, or those on the one subject that older routers read.
func (b *bench) carry(a *agent.Reporter, d time.Duration, older bool) {
	for end := b.now.Add(d); b.now.Before(end); b.now = b.now.Add(50 * time.Millisecond) {
		reports, _ := a.Due(b.now)
		b.hear(slices.DeleteFunc(reports, func(report []byte) bool { return older && wire.SubjectOf(report) != wire.ReportSubject })...)
		b.Tick(b.now, true)
		b.settle()
	}
}

func withHealth(health gauge.Health) wire.Registration {
	r := registration("a", 1)
	r.Health = health
	return r
}

func TestAWorkerWithAFaultStaysAndAnOlderRouterDropsIt(t *testing.T) {
	fault := gauge.Health{Fault: gauge.Unhealthy, Problem: "503"}
	b, a := newBench(t)
	a.Register(withHealth(fault))
	b.carry(a, time.Minute, false)
	if w := b.workers["a"]; w == nil || w.health != fault || w.joins != 1 || b.Stats().Left != 0 {
		t.Errorf("the worker is %+v, with %+v", w, b.Stats())
	}
	a.Register(withHealth(gauge.Health{}))
	if b.carry(a, 100*time.Millisecond, false); b.workers["a"].health != (gauge.Health{}) {
		t.Errorf("it has recovered, and is %+v", b.workers["a"].health)
	}

	older, a := newBench(t)
	a.Register(withHealth(gauge.Health{Silent: true}))
	if older.carry(a, time.Minute, true); older.workers["a"] == nil {
		t.Error("an older router dropped a worker that is only silent")
	}
	a.Register(withHealth(fault))
	if older.carry(a, 200*time.Millisecond, true); older.workers["a"] != nil {
		t.Error("an older router kept a worker with a fault")
	}
	older.carry(a, time.Minute, true)
	a.Register(withHealth(gauge.Health{}))
	if older.carry(a, 200*time.Millisecond, true); older.workers["a"] == nil || older.Stats().Joined != 2 {
		t.Errorf("an older router did not take it back once: %+v", older.Stats())
	}
}

func TestLostHealthReportsCostAWorkerOnlyUntilTheNext(t *testing.T) {
	fault := gauge.Health{Fault: gauge.Unresponsive}
	b, a := newBench(t)
	a.Register(withHealth(fault))
	b.carry(a, 2*time.Second, true)
	b.carry(a, 2*time.Second, false)
	if w := b.workers["a"]; w == nil || w.health != fault {
		t.Errorf("the worker is %+v", w)
	}
	a.Withdraw()
	if b.carry(a, 100*time.Millisecond, false); b.workers["a"] != nil {
		t.Error("a worker on standby cannot leave")
	}
}

func TestAChangeOfHealthNeedsNoQueryAndIsNoNewRegistration(t *testing.T) {
	for _, older := range []bool{false, true} {
		b, a := newBench(t)
		for _, health := range []gauge.Health{{Silent: true}, {}, {Restarts: 1}, {Silent: true, Restarts: 1}, {Restarts: 1}} {
			a.Register(withHealth(health))
			queries := a.Stats().Queries
			b.carry(a, 20*time.Second, older)
			if w := b.workers["a"]; w == nil || w.joins != 1 || a.Stats().Queries != queries || !older && w.health != health {
				t.Fatalf("older %v: after %+v the worker is %+v, with the queries %v", older, health, w, a.Stats().Queries)
			}
		}
	}
}

func TestALateRouterLearnsOfAFaultWithTheWorker(t *testing.T) {
	b, _ := newBench(t)
	sick := registration("b", 1)
	sick.Health = gauge.Health{Fault: gauge.Unhealthy, Problem: strings.Repeat("é", 2000)}
	b.carry(b.newAgent(2, sick), 50*time.Millisecond, false)
	if w := b.workers["b"]; w == nil || w.health.Fault != gauge.Unhealthy {
		t.Errorf("the worker is %+v", w)
	}
}

func TestASoundEngineTakesTheIDOfAFaultyOne(t *testing.T) {
	b, sick := newBench(t)
	sick.Register(withHealth(gauge.Health{Fault: gauge.Unresponsive}))
	b.carry(sick, time.Second, false)
	elsewhere := registration("a", 1)
	elsewhere.URL = "http://elsewhere.invalid"
	sound := b.newAgent(2, elsewhere)
	for range 5 {
		b.carry(sound, time.Second, false)
		b.carry(sick, time.Second, false)
		if w := b.workers["a"]; !w.health.Sound() || w.joins != 2 || strings.Contains(b.log.String(), "ERROR") {
			t.Fatalf("the worker is %+v, and the log has %s", w, &b.log)
		}
	}
}

func TestAFaultThatBeganWhileTheBusWasAwayIsNoLeave(t *testing.T) {
	b, a := newBench(t)
	a.Register(withHealth(gauge.Health{Fault: gauge.Unhealthy}))
	for range 3 {
		b.now = b.now.Add(time.Second)
		a.Due(b.now)
	}
	a.Greet()
	for range 3 {
		reports, next := a.Due(b.now)
		slices.Reverse(reports) // The two subjects are read side by side.
		b.hear(reports...)
		b.now = next
	}
	if w := b.workers["a"]; w == nil || w.health.Fault != gauge.Unhealthy {
		t.Errorf("the worker is %+v", w)
	}
}
