package agent

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

var epoch = time.Unix(1e9, 0)

func newReporter(logBlocks int) *Reporter {
	r := NewReporter(1, logBlocks)
	r.Register(wire.Registration{ID: "a", URL: "http://a.invalid", Ranks: 1, BlockSize: 1, Models: []wire.Model{{ID: "m", Entry: []byte("{}")}}})
	r.Due(epoch)
	return r
}

func chain(first, n int) kv.Event {
	var e kv.Event
	for i := first; i < first+n; i++ {
		e.Blocks, e.Hashes = append(e.Blocks, kv.EngineHash(i)), append(e.Hashes, kv.LocalHash(i))
	}
	return e
}

func due(t *testing.T, r *Reporter, now time.Time) (reports []wire.Report) {
	messages, _ := r.Due(now)
	for _, message := range messages {
		var report wire.Report
		if err := report.Decode(message); err != nil {
			t.Fatal(err)
		}
		reports = append(reports, report)
	}
	return reports
}

func ask(t *testing.T, r *Reporter, query wire.Query) (reply wire.Reply, events []kv.Event) {
	query.Topic = wire.AboutEvents
	parts, err := r.Answer(query.Append(nil))
	var d wire.Decoder
	for _, part := range parts {
		if err = reply.Decode(part); err == nil && reply.Answer != wire.Refused {
			err = d.Decode(reply.Body)
		}
		if err != nil || len(part) >= 1<<20-2 {
			t.Fatalf("a part of %d bytes: %v", len(part), err)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	return reply, d.Events
}

func TestQueries(t *testing.T) {
	r := newReporter(4)
	for i := range 10 { // The log keeps 7 to 10.
		r.Apply([]kv.Event{chain(i, 1)})
	}
	for _, c := range []struct {
		query  wire.Query
		answer wire.Answer
		events int
		last   uint64
	}{
		{wire.Query{}, wire.SnapshotAnswer, 10, 10},
		{wire.Query{Last: 8}, wire.SnapshotAnswer, 10, 10},
		{wire.Query{First: 6}, wire.SnapshotAnswer, 10, 10},
		{wire.Query{First: 7}, wire.EventsAnswer, 4, 10},
		{wire.Query{First: 8, Last: 9}, wire.EventsAnswer, 2, 9},
		{wire.Query{First: 10, Last: 99}, wire.EventsAnswer, 1, 10},
		{wire.Query{First: 11}, wire.TooNew, 0, 10},
		{wire.Query{First: 9, Last: 8}, wire.InvalidRange, 0, 10},
		{wire.Query{Rank: 1}, wire.Refused, 0, 0},
	} {
		if reply, events := ask(t, r, c.query); reply.Answer != c.answer || len(events) != c.events || reply.Position.Last != c.last {
			t.Errorf("%+v got %v with %d events up to %d", c.query, reply.Answer, len(events), reply.Position.Last)
		}
	}
	if reports := due(t, r, epoch); len(reports) != 1 || reports[0].First != 7 || r.Stats().Skipped != 6 {
		t.Errorf("a full queue gave %+v, %+v", reports, r.Stats())
	}
}

func TestASnapshotIsStreamed(t *testing.T) {
	r := newReporter(0)
	for i := range 100_000 { // Blocks that share no event cost the most bytes.
		r.Apply([]kv.Event{chain(i, 1)})
	}
	if reply, events := ask(t, r, wire.Query{}); reply.Parts != 4 || len(events) != 100_000 {
		t.Errorf("%d events in %d parts", len(events), reply.Parts)
	}
}

func TestEvictingATailIsOneEvent(t *testing.T) {
	r := newReporter(0)
	r.Apply([]kv.Event{chain(0, 100), chain(0, 100)})
	for range 2 {
		for i := 99; i >= 0; i-- {
			r.Apply([]kv.Event{{Kind: kv.Removed, Blocks: []kv.EngineHash{kv.EngineHash(i)}}})
		}
	}
	if reports := due(t, r, epoch); len(reports[0].Events) > 8*100+12 || r.Stats().Events != 2 || r.Stats().Blocks != 0 {
		t.Errorf("%d bytes, %+v", len(reports[0].Events), r.Stats())
	}
}

func TestOnlyDecodingLingers(t *testing.T) {
	r := newReporter(0)
	for i, c := range []struct {
		after           time.Duration
		blocks, reports int
	}{{0, 1, 1}, {0, 1, 0}, {0, 2, 1}, {linger / 2, 1, 0}, {linger, 0, 1}} {
		if r.Apply([]kv.Event{chain(10*i, c.blocks)}); len(due(t, r, epoch.Add(c.after))) != c.reports {
			t.Errorf("step %d: want %d reports", i, c.reports)
		}
	}
}

func TestLoadIsSentOnChangeAndServedOnRequest(t *testing.T) {
	r := newReporter(0)
	load := gauge.Load{Running: 1, Slots: 2, ActiveBlocks: 3, TotalBlocks: 4, Waiting: 5, KVUsage: 0.75, HitRate: 0.5}
	for _, c := range []struct{ waiting, reports int }{{5, 1}, {5, 0}, {6, 1}} {
		load.Waiting = c.waiting
		if r.SetLoad(load); len(due(t, r, epoch)) != c.reports {
			t.Errorf("want %d reports", c.reports)
		}
	}
	parts, _ := r.Answer(wire.Query{Topic: wire.AboutWorker}.Append(nil))
	var reply wire.Reply
	var d wire.Description
	load.Reading = 3
	if reply.Decode(parts[0]) != nil || d.Decode(reply.Body) != nil || d.Beat.Loads[0] != load {
		t.Errorf("the answer is %+v", d)
	}
}

// Engines that reuse hashes, or name a descendant as a parent, must not make
// the live events, the snapshot and the digest disagree.
func TestTheLedgerAgreesWithAnIndexWhateverTheEvents(t *testing.T) {
	for seed := range uint64(100) {
		random, r, live := rand.New(rand.NewPCG(seed, 0)), newReporter(0), index.New(index.Config{})
		for step := range 100 {
			e := kv.Event{Kind: kv.EventKind(random.IntN(41) / 20), Tier: kv.Tier(random.IntN(3) * random.IntN(2))}
			e.HasParent, e.Parent = random.IntN(3) > 0, kv.EngineHash(random.IntN(12))
			for range random.IntN(4) {
				e.Blocks, e.Hashes = append(e.Blocks, kv.EngineHash(random.IntN(12))), append(e.Hashes, kv.LocalHash(random.IntN(2)))
			}
			r.Apply([]kv.Event{e})
			for _, report := range due(t, r, epoch.Add(time.Duration(step)*linger)) {
				var d wire.Decoder
				if err := d.Decode(report.Events); err != nil {
					t.Fatal(err)
				}
				live.Apply(d.Events)
			}
			reply, events := ask(t, r, wire.Query{})
			fresh := index.New(index.Config{})
			fresh.Apply(events)
			for _, x := range []*index.Index{live, fresh} {
				if digest, _ := x.Digest(kv.Source{}); digest != reply.Position.Digest || x.Stats().Orphans+int(x.Stats().Unknown) > 0 {
					t.Fatalf("seed %d, step %d, live %v: after %+v the index is %+v", seed, step, x == live, e, x.Stats())
				}
			}
		}
	}
}

func FuzzPush(f *testing.F) {
	f.Add(`{"events":[{"type":"stored","parent_block_hash":"1","block_hashes":[2,-3],"token_ids":[1,2],"cache_salt":"s"},{"type":"removed","block_hashes":[2]}]}`)
	f.Add(`{"rank":0,"waiting":1,"cache_usage":0.5}`)
	f.Fuzz(func(t *testing.T, body string) {
		r := newReporter(0)
		if p, err := parsePush([]byte(body), false); err == nil {
			r.Apply(p.events)
		}
		if load, err := parseLoad([]byte(body)); err == nil {
			r.SetLoad(load)
		}
		due(t, r, epoch.Add(time.Hour)) // Whatever is accepted makes reports that routers can read.
		ask(t, r, wire.Query{})
	})
}
