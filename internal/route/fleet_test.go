package route

import (
	"fmt"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

const (
	testModel = "m"
	testBlock = 16
	testTTL   = 5 * time.Second
)

var (
	testSpace = Space{Model: testModel, BlockSize: testBlock}
	served    = Outcome{Served: true, OutputTokens: 1}
	failed    = Outcome{}
)

// A fleet is a router, its workers w0, w1, … and a clock that the test moves.
type fleet struct {
	*testing.T
	*Router
	w     []*Worker
	clock time.Time
	// sent and refused list what has come out of the queue, in order.
	sent, refused []*submission
}

type submission struct {
	req    *Request
	res    *Reservation
	waiter *Waiter
	err    error
}

func workerConfig(id string) WorkerConfig {
	return WorkerConfig{ID: id, Models: []string{testModel}, Space: testSpace, CapacityTokens: 1 << 20, Events: true}
}

func noEvents(c *WorkerConfig) { c.Events = false }

func newFleet(t *testing.T, policy string, workers int, edits ...func(*WorkerConfig)) *fleet {
	return newFleetWith(t, Config{Policy: policy, PredictedTTL: testTTL}, workers, edits...)
}

func newFleetWith(t *testing.T, config Config, workers int, edits ...func(*WorkerConfig)) *fleet {
	t.Helper()
	r, err := New(config)
	if err != nil {
		t.Fatal(err)
	}
	f := &fleet{T: t, Router: r, clock: time.Unix(1_700_000_000, 0)}
	for range workers {
		f.add(edits...)
	}
	return f
}

func (f *fleet) add(edits ...func(*WorkerConfig)) *Worker {
	f.Helper()
	config := workerConfig(fmt.Sprint("w", len(f.w)))
	for _, edit := range edits {
		edit(&config)
	}
	w, err := f.Add(config)
	if err != nil {
		f.Fatal(err)
	}
	w.SetRoutable(true)
	f.w = append(f.w, w)
	return w
}

// pass moves the clock, ticking as often as the router asks.
func (f *fleet) pass(d time.Duration) {
	end := f.clock.Add(d)
	for next := f.Tick(f.clock); !next.IsZero() && next.Before(end); next = f.Tick(f.clock) {
		f.clock = next
	}
	f.clock = end
	f.Tick(end)
}

// text returns the blocks of a passage of so many tokens. Equal ids give equal passages.
func text(id, tokens int) []kv.LocalHash {
	hashes := make([]kv.LocalHash, tokens/testBlock)
	for i := range hashes {
		hashes[i] = kv.LocalHash(id)<<32 | kv.LocalHash(i)
	}
	return hashes
}

// ask returns a streamed request for the passages, one after another.
func ask(passages ...[]kv.LocalHash) *Request {
	var hashes []kv.LocalHash
	for _, p := range passages {
		hashes = append(hashes, p...)
	}
	return &Request{Model: testModel, Stream: true, Prompts: []Prompt{{
		Space: testSpace, Tokens: len(hashes)*testBlock + 3, Counted: true, Hashes: hashes, Exact: len(hashes),
	}}}
}

func pinned(id string, req *Request) *Request {
	req.Pin = id
	return req
}

func unstreamed(req *Request) *Request {
	req.Stream = false
	return req
}

func (f *fleet) mustReserve(req *Request) *Reservation {
	f.Helper()
	res, err := f.Reserve(f.clock, req)
	if err != nil {
		f.Fatal(err)
	}
	return res
}

func (f *fleet) submit(req *Request) *submission {
	s := &submission{req: req}
	s.res, s.waiter, s.err = f.Submit(f.clock, req, func(res *Reservation, err error) {
		if s.res != nil || s.err != nil {
			f.Error("ready was called twice")
		}
		s.res, s.err = res, err
		if err == nil {
			f.sent = append(f.sent, s)
		} else {
			f.refused = append(f.refused, s)
		}
	})
	return s
}

// publish applies one event for a run of blocks that starts a prompt.
func (f *fleet) publish(w *Worker, rank uint32, kind kv.EventKind, tier kv.Tier, hashes []kv.LocalHash) {
	e := kv.Event{Source: kv.Source{Worker: w.IndexID(), Rank: rank}, Kind: kind, Tier: tier, Repeat: true}
	for _, h := range kv.AppendSequence(nil, hashes) {
		e.Blocks = append(e.Blocks, kv.EngineHash(h))
	}
	if kind == kv.Stored {
		e.Hashes = hashes
	}
	w.Apply(f.clock, []kv.Event{e})
}

func (f *fleet) store(w *Worker, hashes []kv.LocalHash) {
	f.publish(w, 0, kv.Stored, kv.Device, hashes)
}

// prefill plays an engine that computes the request's prompt at so many tokens a second.
func (f *fleet) prefill(res *Reservation, tokensPerSecond float64) {
	f.pass(time.Duration((float64(res.PromptTokens-res.PredictedTokens) + 100) / tokensPerSecond * float64(time.Second)))
	if res.Worker.config.Events {
		f.publish(res.Worker, res.Rank, kv.Stored, kv.Device, res.prompt.Hashes)
	}
	if res.stream {
		res.FirstToken(f.clock)
	}
}

// run serves one request from start to end, at the speed of the router's first guess.
func (f *fleet) run(req *Request) *Reservation {
	f.Helper()
	res := f.mustReserve(req)
	f.prefill(res, 10_000)
	res.Release(f.clock, served)
	return res
}

// candidate returns what Peek says of a worker's first rank.
func (f *fleet) candidate(id string, req *Request) Candidate {
	f.Helper()
	e, err := f.Peek(f.clock, req)
	for _, c := range e.Workers {
		if c.ID == id {
			return c
		}
	}
	f.Fatalf("%s is no candidate: %v", id, err)
	return Candidate{}
}

// checkIdle fails unless every count of load is back at zero.
func (f *fleet) checkIdle() {
	f.Helper()
	f.pass(time.Minute)
	for _, w := range f.w {
		for _, t := range w.ranks {
			if w.inFlight+w.leased+t.space.transfers.watched != 0 || t.inFlight != 0 || t.held != 0 || t.context != 0 || t.work != 0 ||
				t.prefillTokens != 0 || t.wanted != 0 || t.planned != 0 || len(t.prefilling)+len(t.watched)+len(t.open)+t.own+t.streams+t.prefillHalves != 0 {
				f.Errorf("%s is not idle: %+v", w.id, t)
			}
		}
	}
	if f.queue.length+f.queue.spareLength != 0 || len(f.queue.lanes)+len(f.queue.spareLanes)+len(f.queue.byKey)+len(f.timers) != 0 {
		f.Errorf("%d requests wait in %d lanes, with %d timers", f.queue.length, len(f.queue.lanes), len(f.timers))
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
