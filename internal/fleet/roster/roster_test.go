package roster_test

import (
	"encoding/base64"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/roster"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/kv"
)

// A bench is a router whose every message the test carries by hand.
type bench struct {
	table
	*roster.Roster
	lane   *roster.Lane
	t      testing.TB
	now    time.Time
	log    strings.Builder
	asked  []question
	agents map[wire.Instance]*agent.Reporter
	stored kv.EngineHash
}

type question struct {
	wire.Query
	to wire.Instance
	id uint64
}

func (b *bench) Ask(to wire.Instance, id uint64, query wire.Query) error {
	b.asked = append(b.asked, question{query, to, id})
	return nil
}

// newBench returns a router that knows the worker "a" of instance 1, whose log holds 8 blocks.
func newBench(t testing.TB) (*bench, *agent.Reporter) {
	b := &bench{table: newTable(), t: t, now: time.Unix(1e9, 0), agents: map[wire.Instance]*agent.Reporter{}}
	b.Roster = roster.New(b, slog.New(slog.NewTextHandler(&b.log, nil)))
	b.lane = b.NewLane()
	b.Tick(b.now, true)
	a := b.newAgent(1, registration("a", 1))
	b.hear(b.beat(a)...)
	b.settle()
	return b, a
}

func (b *bench) newAgent(instance wire.Instance, about wire.Registration) *agent.Reporter {
	a := agent.NewReporter(instance, 8)
	a.Register(about)
	b.agents[instance] = a
	return a
}

func (b *bench) beat(a *agent.Reporter) [][]byte {
	a.Greet()
	reports, _ := a.Due(b.now)
	return reports
}

// store has the agent store n prompts of one block, and returns the report of each.
func (b *bench) store(a *agent.Reporter, n int) (reports [][]byte) {
	for range n {
		b.stored++
		a.Apply([]kv.Event{{Blocks: []kv.EngineHash{b.stored}, Hashes: []kv.LocalHash{kv.LocalHash(b.stored)}}})
		reports = append(reports, b.beat(a)[0])
	}
	return reports
}

func (b *bench) report(message []byte) error {
	done, err := b.lane.Follow(b.now, message)
	if !done {
		b.lane.Finish()
	}
	return err
}

func (b *bench) hear(reports ...[]byte) {
	for _, report := range reports {
		if err := b.report(report); err != nil {
			b.t.Fatal(err)
		}
	}
}

// next takes the oldest query, and returns it with its agent's answer.
func (b *bench) next() (question, [][]byte) {
	b.t.Helper()
	if len(b.asked) == 0 {
		b.t.Fatal("no query was sent")
	}
	q := b.asked[0]
	b.asked = b.asked[1:]
	parts, err := b.agents[q.to].Answer(q.Append(nil))
	if err != nil {
		b.t.Fatal(err)
	}
	return q, parts
}

func (b *bench) reply(q question, parts [][]byte) {
	for _, part := range parts {
		if err := b.Reply(b.now, q.id, part); err != nil {
			b.t.Fatal(err)
		}
	}
}

func (b *bench) settle() {
	for len(b.asked) > 0 {
		b.reply(b.next())
	}
}

func (b *bench) wait(d time.Duration, connected bool) {
	for end := b.now.Add(d); b.now.Before(end); {
		b.now = b.now.Add(roster.TickInterval)
		b.Tick(b.now, connected)
	}
}

func (b *bench) wantBlocks(n int) {
	b.t.Helper()
	if w := b.workers["a"]; w == nil || w.Status().IndexedBlocks != n || !w.Status().Routable {
		b.t.Fatalf("want a routable worker with %d blocks: %+v\n%s", n, b.Stats(), &b.log)
	}
}

func TestOutOfOrderRecovery(t *testing.T) {
	b, a := newBench(t)
	reports := b.store(a, 120)
	b.hear(reports[:98]...)
	b.hear(reports[99]) // A gap at 100.
	b.wantBlocks(98)
	b.settle() // A snapshot up to 120.
	reports = append(reports, b.store(a, 2)...)
	b.hear(reports[118], reports[120], reports[120], reports[121])
	b.wantBlocks(122)
	if s := b.Stats(); s.Gaps != 1 || s.Snapshots != 2 || s.Repeated != 3 || len(b.asked) != 0 {
		t.Errorf("want one recovery after the first: %+v", s)
	}
}

func TestLiveEventsAreHeldDuringRecovery(t *testing.T) {
	b, a := newBench(t)
	b.hear(b.store(a, 2)[1])
	q, parts := b.next()
	later := b.store(a, 4)
	b.hear(later[1], later[0], later[3])
	b.wantBlocks(0)
	b.reply(q, parts)
	b.wantBlocks(4) // The hole among the held events is asked for too.
	b.settle()
	b.wantBlocks(6)
	if s := b.Stats(); s.Replays != 2 || s.Snapshots != 1 {
		t.Errorf("%+v", s)
	}
}

func TestABeatRevealsALostFinalMessageAndADivergence(t *testing.T) {
	b, a := newBench(t)
	b.store(a, 1)
	b.hear(b.beat(a)...)
	b.settle()
	b.wantBlocks(1)
	b.workers["a"].ResetRank(0)
	b.hear(b.beat(a)...)
	b.settle()
	b.wantBlocks(1)
	if s := b.Stats(); s.Gaps != 1 || s.Divergences != 1 {
		t.Errorf("%+v", s)
	}
}

func TestAnIndexAtItsCapIsNotRepairedForEver(t *testing.T) {
	b, _ := newBench(t)
	b.router, _ = route.New(route.Config{MaxIndexBlocks: 16})
	a := b.newAgent(2, registration("small", 1))
	b.hear(b.beat(a)...)
	b.settle()
	b.hear(b.store(a, 100)...)
	b.hear(b.beat(a)...)
	if n := b.workers["small"].Status().IndexedBlocks; n == 0 || n > 16 || len(b.asked) > 0 {
		t.Errorf("%d blocks, and %d queries", n, len(b.asked))
	}
}

func TestBadRepliesAreNamedAndRetriedWithBackOff(t *testing.T) {
	encode := func(r wire.Reply) []byte { r.Instance, r.Parts = 1, max(r.Parts, 1); return r.Append(nil) }
	for want, part := range map[string][]byte{
		"it is empty":              {},
		"not on the bus":           nil,
		"cut short":                encode(wire.Reply{Answer: wire.SnapshotAnswer})[:12],
		"cut off after 1 of 2":     encode(wire.Reply{Answer: wire.SnapshotAnswer, Parts: 2}),
		"cut off after 0 of 3":     encode(wire.Reply{Answer: wire.SnapshotAnswer, Part: 1, Parts: 3}),
		"out of order":             encode(wire.Reply{Answer: wire.Refused, Body: []byte("out of order")}),
		"too new":                  encode(wire.Reply{Answer: wire.TooNew}),
		"invalid range":            encode(wire.Reply{Answer: wire.InvalidRange}),
		"the reply has 0 events":   encode(wire.Reply{Answer: wire.EventsAnswer, Position: wire.Position{Last: 3}}),
		"an event is malformed":    encode(wire.Reply{Answer: wire.SnapshotAnswer, Body: []byte{0xff}}),
		"0000000000000001, rank 7": encode(wire.Reply{Answer: wire.SnapshotAnswer, Rank: 7}),
	} {
		b, a := newBench(t)
		reports := b.store(a, 3)
		b.hear(reports[0], reports[2])
		var times []time.Time
		for len(times) < 5 {
			if b.wait(roster.TickInterval, true); len(b.asked) > 0 {
				q, _ := b.next()
				_ = b.Reply(b.now, q.id, part)
				b.hear(b.beat(a)...)
				times = append(times, b.now)
			}
		}
		b.wantBlocks(1)
		line, _, _ := strings.Cut(b.log.String()[strings.Index(b.log.String(), "WARN")+1:], "\n")
		for _, part := range []string{want, "worker=a", "rank=0", "instance=0000000000000001"} {
			if !strings.Contains(line, part) {
				t.Errorf("the log lacks %q: %s", part, line)
			}
		}
		if pause := times[4].Sub(times[3]); pause < 8*roster.TickInterval {
			t.Errorf("%s: the fourth retry came after %v", want, pause)
		}
		b.wait(wire.Heartbeat+roster.TickInterval, true)
		b.settle()
		b.wantBlocks(3)
	}
}

func TestAWorkerWhoseSnapshotNeverComesStillServes(t *testing.T) {
	b, _ := newBench(t)
	b.hear(b.beat(b.newAgent(2, registration("b", 1)))...)
	b.reply(b.next())
	before := b.workers["b"].Status().Routable
	if b.wait(5*wire.Heartbeat, true); before || !b.workers["b"].Status().Routable {
		t.Errorf("routable at first: %v; %+v", before, b.Stats())
	}
}

func TestASlowAgentStillGetsThrough(t *testing.T) {
	b, a := newBench(t)
	b.hear(b.store(a, 2)[1])
	q, parts := b.next()
	b.wait(3*wire.Heartbeat, true)
	b.reply(q, parts)
	b.wantBlocks(2)
}

func TestTombstones(t *testing.T) {
	b, a := newBench(t)
	events, lateBeat := b.store(a, 3), b.beat(a)
	b.hear(events[1])
	q, parts := b.next()
	a.Withdraw()
	b.hear(b.beat(a)...)
	b.reply(q, parts)
	b.hear(append(lateBeat, events[2])...)
	if s := b.Stats(); s.Workers != 0 || s.Cancelled != 1 || s.Tombstones != 1 || s.Late != 2 || len(b.asked) != 0 || len(b.workers) != 0 {
		t.Fatalf("after leaving: %+v", s)
	}
	a.Register(registration("a", 1))
	b.hear(b.beat(a)...)
	b.settle()
	b.wantBlocks(3)
	if s := b.Stats(); s.Tombstones != 0 {
		t.Errorf("after returning: %+v", s)
	}

	lateBeat = b.beat(a)
	b.wait(roster.Lease+wire.Heartbeat, true)
	if s := b.Stats(); s.Expired != 1 || !b.workers["a"].orphan {
		t.Errorf("after the lease: %+v", s)
	}
	b.workers["a"].Withdraw() // As when its engine stops answering.
	b.wait(wire.Heartbeat, true)
	b.hear(lateBeat...) // Its agent is dead, and answers no query.
	if s := b.Stats(); s.Workers != 0 || len(b.workers) != 0 {
		t.Errorf("after the worker has gone: %+v", s)
	}
	b.wait(3*time.Minute, true)
	if s := b.Stats(); s.Tombstones != 0 {
		t.Errorf("minutes later: %+v", s)
	}
}

func TestNoLeaseRunsWhileTheBusIsDown(t *testing.T) {
	b, _ := newBench(t)
	b.wait(10*roster.Lease, false)
	b.wait(roster.Lease-wire.Heartbeat, true)
	b.wantBlocks(0)
}

func TestARestartedAgentTakesOverWithNoGap(t *testing.T) {
	b, a := newBench(t)
	b.hear(b.store(a, 3)...)
	about := registration("a", 1)
	about.Started = 1
	again := b.newAgent(2, about)
	b.hear(b.beat(again)...)
	b.store(again, 2)
	b.reply(b.next())
	b.wantBlocks(3)
	b.settle()
	b.wantBlocks(2)
	if len(b.all) != 1 {
		t.Error("the worker left and joined")
	}
}

func TestTwoLiveWorkersWithOneID(t *testing.T) {
	b, a := newBench(t)
	b.hear(b.store(a, 1)...)
	about := registration("a", 1)
	about.URL, about.Started = "http://other.invalid", 1
	other := b.newAgent(2, about)
	round := func(agents ...*agent.Reporter) {
		for range 12 {
			for _, a := range agents {
				b.hear(b.beat(a)...)
			}
			b.settle()
			b.wait(wire.Heartbeat, true)
		}
	}
	round(a, other)
	b.wantBlocks(1)
	if log := b.log.String(); strings.Count(log, "two workers have one id: http://a.invalid (instance 0000000000000001) and http://other.invalid") != 1 {
		t.Errorf("the log is %s", log)
	}
	round(other)
	b.wantBlocks(0)
}

func TestQueriesAtOnceAreBounded(t *testing.T) {
	b, _ := newBench(t)
	for i := range 100 {
		b.hear(b.beat(b.newAgent(wire.Instance(i+2), registration(fmt.Sprint("w", i), 2)))...)
	}
	if len(b.asked) != 32 {
		t.Errorf("%d queries at once", len(b.asked))
	}
	if b.settle(); b.Stats().Snapshots != 201 {
		t.Errorf("%+v", b.Stats())
	}
}

// FuzzMessages checks that an honest agent mends whatever one message did.
func FuzzMessages(f *testing.F) {
	b, a := newBench(f)
	b.hear(b.store(a, 2)[1])
	_, parts := b.next()
	description, _ := a.Answer(wire.Query{Topic: wire.AboutWorker}.Append(nil))
	messages := slices.Concat(parts, description, b.store(a, 1), b.beat(a))
	a.Register(withHealth(gauge.Health{Fault: gauge.Unhealthy, Problem: "503", Silent: true, Restarts: 2}))
	a.SetStore(sharing(1000))
	for _, message := range append(messages, b.beat(a)...) {
		f.Add(message)
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		b, a := newBench(t)
		_ = b.report(message)
		_, _ = a.Answer(message)
		b.hear(b.store(a, 2)[1])
		b.hear(b.beat(b.newAgent(2, registration("b", 1)))...)
		for _, q := range slices.Clone(b.asked) {
			_ = b.Reply(b.now, q.id, message)
		}
		for range 80 { // A false leave lasts as long as its tombstone.
			b.asked = slices.DeleteFunc(b.asked, func(q question) bool { return q.to != 1 })
			b.hear(b.beat(a)...)
			b.settle()
			b.wait(2*wire.Heartbeat, true)
		}
		b.wantBlocks(2)
	})
}

func TestAnOrphanKeepsItsIndexForAWhileAndCanStillBeWithdrawn(t *testing.T) {
	b, a := newBench(t)
	b.hear(b.store(a, 3)...)
	for _, silence := range []struct {
		lasts  time.Duration
		blocks int
	}{{time.Minute, 3}, {11 * time.Minute, 0}} {
		b.wait(silence.lasts, true)
		b.wantBlocks(silence.blocks)
		b.hear(b.beat(a)...)
		b.settle()
		if b.wantBlocks(3); b.workers["a"].orphan || len(b.all) != 1 {
			t.Errorf("after %v the worker is %+v", silence.lasts, b.workers["a"])
		}
	}
	b.wait(time.Minute, true)
	a.Withdraw()
	if b.hear(b.beat(a)...); len(b.workers) != 0 {
		t.Error("the worker stayed")
	}
}

func TestAgentsInheritUntilOneKnowsTheWholeCache(t *testing.T) {
	b, a := newBench(t)
	b.hear(b.store(a, 3)...)
	about := registration("a", 1)
	about.Partial = []uint32{0}
	for life := 1; life <= 3; life++ { // Each numbers its blocks from 1.
		about.Started++
		a = b.newAgent(wire.Instance(1+life), about)
		b.store(a, 1)
		b.hear(b.beat(a)...)
		b.settle()
		b.hear(b.store(a, 2)...)
		a.Apply([]kv.Event{{Kind: kv.Removed, Blocks: []kv.EngineHash{b.stored}}})
		b.hear(b.beat(a)...)
		b.settle()
		b.wantBlocks(3 + 2*life)
	}
	for block := kv.LocalHash(1); block <= 6; block++ {
		if found, _ := b.router.Peek(b.now, request([]kv.LocalHash{block})); (found.Workers[0].Device == 1) != (block != 6) {
			t.Errorf("block %d has %+v", block, found.Workers[0])
		}
	}
	joins := b.workers["a"].joins
	about.Partial = nil
	a.Register(about)
	b.hear(b.beat(a)...)
	b.settle()
	if b.wantBlocks(2); b.Stats().Divergences != 0 || b.workers["a"].joins != joins {
		t.Errorf("%+v", b.Stats())
	}
}

func TestACrashLoopDoesNotSwellTheIndex(t *testing.T) {
	b, _ := newBench(t)
	about := registration("a", 1)
	about.Partial, about.CacheTokens = []uint32{0}, 10
	for life := range 30 {
		about.Started++
		a := b.newAgent(wire.Instance(2+life), about)
		b.store(a, 5)
		b.hear(b.beat(a)...)
		b.settle()
		if n := b.workers["a"].Status().IndexedBlocks; n < 5 || n > 25 {
			t.Fatalf("%d blocks after %d restarts", n, life)
		}
	}
}

func TestAnAgentWithNoEngineYetIsAwaited(t *testing.T) {
	b, known := newBench(t)
	began := b.now.Add(-time.Second)
	known.Withdraw()
	if b.carry(known, 5*time.Second, false); b.Waiting(began) {
		t.Error("an agent whose models are known is awaited")
	}
	a := agent.NewReporter(2, 8)
	b.agents[2] = a
	if b.carry(a, 2*time.Minute, false); !b.Waiting(began) || b.Waiting(b.now.Add(-time.Minute)) {
		t.Error("it is not awaited since it was first heard")
	}
	a.Register(registration("b", 1))
	if b.carry(a, time.Second, false); b.Waiting(began) {
		t.Error("it is awaited after it has joined")
	}
}

func withAdapters(n, nameLength int) wire.Registration {
	about := registration("a", 1)
	about.Started = 1
	for i := range n {
		name := fmt.Sprintf("%0*x", nameLength, uint64(i)*0x9e3779b97f4a7c15)
		about.Models = append(about.Models, wire.Model{ID: name, Parent: model, Entry: fmt.Appendf(nil, `{"id":%q,"permission":%q}`, name, strings.Repeat("x", 450))})
	}
	return about
}

func TestALargeRegistrationComesInParts(t *testing.T) {
	b, _ := newBench(t)
	about := withAdapters(100, 16)
	noise := make([]byte, 2<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	about.Template = base64.StdEncoding.EncodeToString(noise)
	b.hear(b.beat(b.newAgent(2, about))...)
	q, parts := b.next()
	for _, part := range parts {
		if len(part) > bus.MaxPayload {
			t.Errorf("a part has %d bytes", len(part))
		}
	}
	if b.reply(q, slices.Insert(parts, 1, parts[0])); len(parts) < 3 || b.Stats().Joined != 2 {
		t.Errorf("%d parts, and %+v", len(parts), b.Stats())
	}
}

func TestAnOlderRouterGetsOnePartOrTheReason(t *testing.T) {
	for adapters, want := range map[int]wire.Answer{2500: wire.WorkerAnswer, 12000: wire.Refused} {
		a := agent.NewReporter(1, 0)
		a.Register(withAdapters(adapters, 30))
		parts, _ := a.Answer(wire.Query{Topic: wire.AboutWorker}.Append(nil))
		var reply wire.Reply
		if err := reply.Decode(parts[0]); err != nil || len(parts) != 1 || len(parts[0]) > bus.MaxPayload || reply.Answer != want {
			t.Fatalf("%d adapters: %d parts of %v, %v", adapters, len(parts), reply.Answer, err)
		}
		if text := string(reply.Body); !strings.Contains(text, `"models":[`) && !strings.Contains(text, "upgrade this router") {
			t.Errorf("%d adapters: %.200q", adapters, text)
		}
	}
}

func TestARegistrationPastItsLimitSaysWhy(t *testing.T) {
	b, _ := newBench(t)
	about := withAdapters(1, 16)
	about.Models[1].Root = strings.Repeat("a", wire.MaxRegistration)
	a := b.newAgent(2, about)
	b.hear(b.beat(a)...)
	if b.reply(b.next()); a.Unsendable() == nil || !strings.Contains(b.log.String(), "the limit is 64 MiB") {
		t.Errorf("the log is %s", &b.log)
	}
}

func TestAnOrphanLeavesWhenItsEngineHasAnotherID(t *testing.T) {
	for _, pause := range []time.Duration{0, 2 * roster.Lease} {
		b, _ := newBench(t)
		b.wait(pause, true)
		about := registration("a", 1)
		about.ID = "renamed"
		if b.carry(b.newAgent(2, about), 2*roster.Lease, false); len(b.workers) != 1 || b.workers["renamed"] == nil {
			t.Errorf("after %v the workers are %v", pause, b.workers)
		}
	}
}
