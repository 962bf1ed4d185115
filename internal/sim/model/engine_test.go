package model

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

func newEngine(tb testing.TB, config Config) *Engine {
	tb.Helper()
	e, err := New(config)
	if err != nil {
		tb.Fatal(err)
	}
	return e
}

// request makes a prompt that shares every block with others of its family.
func request(family, prompt, output, blockSize int) *Request {
	r := &Request{PromptTokens: prompt, OutputTokens: output}
	for i := range prompt / blockSize {
		r.Hashes = append(r.Hashes, kv.LocalHash(family<<20+i))
	}
	return r
}

// A transcript records what an engine does. It names blocks by the order in
// which they were first stored.
type transcript struct {
	*Engine
	now             time.Duration
	first, finished map[*Request]time.Duration
	names           []kv.EngineHash
	events          []string
}

func record(tb testing.TB, config Config) *transcript {
	return &transcript{Engine: newEngine(tb, config), first: map[*Request]time.Duration{}, finished: map[*Request]time.Duration{}}
}

func (tr *transcript) step() {
	step := tr.Step()
	tr.now = step.End
	for _, r := range step.First {
		tr.first[r] = step.End
	}
	for _, r := range step.Finished {
		tr.finished[r] = step.End
	}
	for _, event := range step.Events {
		var names []int
		for _, block := range event.Blocks {
			if !slices.Contains(tr.names, block) {
				tr.names = append(tr.names, block)
			}
			names = append(names, slices.Index(tr.names, block))
		}
		tr.events = append(tr.events, fmt.Sprint(event.Kind, names))
	}
}

// serve runs requests that arrive together, and returns the events they cause.
func (tr *transcript) serve(tb testing.TB, requests ...*Request) string {
	tb.Helper()
	tr.events = nil
	for _, r := range requests {
		if err := tr.Add(tr.now, r); err != nil {
			tb.Fatal(err)
		}
	}
	for tr.Next() != Never {
		tr.step()
	}
	return strings.Join(tr.events, ", ")
}

func TestStepTimes(t *testing.T) {
	const usage = 157.0 / 16384 // 10,000 tokens in blocks of 64
	const mockerDecode = -25.74*usage*usage + 54.01*usage + 5.74
	const referenceTTFT = 6 + 8192*(0.05+4096e-6) + 6 + 1808*(0.05+9096e-6)
	const referenceDecode = 2*6.05 + (10001+10002)*4e-5
	for _, c := range []struct {
		config       Config
		ttft, decode float64
	}{
		{Config{}, referenceTTFT, referenceDecode},
		{Config{Speed: 4}, referenceTTFT / 4, referenceDecode / 4},
		{
			Config{Profile: DynamoMocker},
			4.209989e-7*(8192*8192+1808*1808) + 1.518344e-2*10000 + 2*16.50142 + mockerDecode, 2 * mockerDecode,
		},
	} {
		tr, r := record(t, c.config), request(1, 10000, 3, 64)
		tr.serve(t, r)
		near := func(got time.Duration, ms float64) bool { return (got - time.Duration(ms*1e6)).Abs() < 10 }
		if !near(tr.first[r], c.ttft) || !near(tr.finished[r], c.ttft+c.decode) {
			t.Errorf("%+v: first token at %v and last at %v, want %v and %v ms", c.config, tr.first[r], tr.finished[r], c.ttft, c.ttft+c.decode)
		}
	}
}

func TestEventsAreVLLMs(t *testing.T) {
	const block = 4096
	tr := record(t, Config{BlockSize: block, CacheTokens: 5 * block})
	for _, c := range []struct {
		name                   string
		family, prompt, output int
		cached                 int
		events                 string
	}{
		{"stores come chunk by chunk", 1, 3*block + 1, 1, 0, "stored [0 1], stored [2]"},
		{"a hit stores nothing", 1, 3*block + 1, 1, 3 * block, ""},
		{"the last token is recomputed, and its block shared", 1, 3 * block, 1, 2 * block, ""},
		{"the last output token fills no block", 2, block - 2, 2, 0, ""},
		{"decoding fills a block", 2, block - 2, 3, 0, "stored [3]"},
		{"eviction is by block, tail first", 3, 4 * block, 1, 0, "removed [2], stored [4 5], removed [1], removed [0], stored [6 7]"},
	} {
		r := request(c.family, c.prompt, c.output, block)
		if got := tr.serve(t, r); got != c.events || r.CachedTokens != c.cached {
			t.Errorf("%s: got %q and %d cached, want %q and %d", c.name, got, r.CachedTokens, c.events, c.cached)
		}
	}
}

func TestRunningRequestsGoFirst(t *testing.T) {
	tr, decoding, long := record(t, Config{}), request(1, 10, 4, 64), request(2, 3*stepTokens, 1, 64)
	tr.serve(t, decoding, long)
	// The three passes that decode leave three tokens of the long prompt over.
	if wait := tr.first[long] - tr.finished[decoding]; wait < 6*time.Millisecond || wait > 7*time.Millisecond {
		t.Errorf("the long prompt was answered %v after the other request ended, want one short pass", wait)
	}
}

func TestBatchIsLimited(t *testing.T) {
	tr := record(t, Config{})
	for i := range defaultSlots + 10 {
		if err := tr.Add(0, request(i, 10, 50, 64)); err != nil {
			t.Fatal(err)
		}
	}
	tr.step()
	if s := tr.Stats(); s.Running != defaultSlots || s.Waiting != 10 {
		t.Errorf("got %+v, want %d running and 10 waiting", s, defaultSlots)
	}
}

func TestNewestIsPreempted(t *testing.T) {
	tr, old, young := record(t, Config{BlockSize: 4, CacheTokens: 40}), request(1, 8, 24, 4), request(2, 8, 24, 4)
	tr.serve(t, old, young)
	want := Stats{PromptTokens: 16, OutputTokens: 48, Preemptions: 1}
	if got := tr.Stats(); got != want || !young.preempted || young.CachedTokens != 0 || tr.finished[young] <= tr.finished[old] {
		t.Errorf("got %+v and %+v, want %+v with the younger request preempted", got, young, want)
	}
}

func TestAbortAndReset(t *testing.T) {
	tr, r := record(t, Config{}), request(1, 1000, 1000, 64)
	if err := tr.Add(0, r); err != nil {
		t.Fatal(err)
	}
	tr.step()
	if _, ok := tr.Reset(); ok {
		t.Error("a busy engine was reset")
	}
	if !tr.Abort(tr.now, r) || tr.Abort(tr.now, r) {
		t.Error("want only the first Abort to find the request")
	}
	again := request(1, 1000, 1, 64)
	if tr.serve(t, again); again.CachedTokens != 960 || r.Generated != 1 || tr.Stats().KVUsage != 0 {
		t.Errorf("after an abort: %d cached, %d generated, %+v", again.CachedTokens, r.Generated, tr.Stats())
	}
	if event, ok := tr.Reset(); !ok || event.Kind != kv.Cleared || event.ID != 2 {
		t.Errorf("Reset() = %+v, %v", event, ok)
	}
	again = request(1, 1000, 1, 64)
	if tr.serve(t, again); again.CachedTokens != 0 {
		t.Errorf("%d tokens cached after a reset", again.CachedTokens)
	}
}

func TestSeedsChangeHashes(t *testing.T) {
	a, b := record(t, Config{Seed: 1}), record(t, Config{Seed: 2})
	a.serve(t, request(1, 64, 1, 64))
	b.serve(t, request(1, 64, 1, 64))
	if a.names[0] == b.names[0] {
		t.Error("two seeds gave one hash")
	}
}

func TestBadInput(t *testing.T) {
	for _, config := range []Config{{BlockSize: -1}, {CacheTokens: 63}, {CacheTokens: 1 << 40}, {Speed: -1}, {HostTokens: 63}, {HostTokens: 1 << 40}, {HostSpeed: -1}} {
		if _, err := New(config); err == nil {
			t.Errorf("New(%+v) succeeded", config)
		}
	}
	if err := newEngine(t, Config{CacheTokens: 130}).Add(0, request(1, 100, 29, 64)); !errors.Is(err, ErrTooLong) {
		t.Errorf("got %v, want ErrTooLong", err)
	}
	var p Profile
	if err := p.UnmarshalText([]byte("h100")); err == nil || p.UnmarshalText([]byte("dynamo-mocker")) != nil || p != DynamoMocker {
		t.Errorf("profile names: %v, %v", err, p)
	}
}

// randomRun drives a small, crowded engine and returns all that a caller could
// see. At every step the events so far must add up to the cache.
func randomRun(t *testing.T, seed uint64, passByPass bool) (seen []string) {
	random := rand.New(rand.NewPCG(seed, 0))
	const block = 8
	e := newEngine(t, Config{
		Profile: []Profile{Reference, DynamoMocker}[seed%2], BlockSize: block, CacheTokens: 60 * block,
		HostTokens: int(seed%3) * 45 * block, Eviction: pool.Eviction(seed / 2 % 2),
	})
	type copyOf struct {
		tier kv.Tier
		hash kv.EngineHash
	}
	copies, lastID, now := map[copyOf]int{}, uint64(0), time.Duration(0)
	apply := func(copies map[copyOf]int, event kv.Event) {
		if event.HasParent && copies[copyOf{event.Tier, event.Parent}] == 0 {
			t.Fatalf("seed %d: %+v has no parent", seed, event)
		}
		for _, hash := range event.Blocks {
			if c := (copyOf{event.Tier, hash}); event.Kind == kv.Stored {
				copies[c]++
			} else if copies[c]--; copies[c] == 0 {
				delete(copies, c)
			}
		}
	}
	advance := func(until time.Duration) {
		for {
			if passByPass {
				e.Interrupt(0)
			}
			if e.Next() > until {
				return
			}
			step := e.Step()
			for _, event := range step.Events {
				if lastID++; event.ID != lastID {
					t.Fatalf("seed %d: event %d follows %d", seed, event.ID, lastID-1)
				}
				apply(copies, event)
				seen = append(seen, fmt.Sprint(step.End, event))
			}
			for _, r := range slices.Concat(step.First, step.Finished) {
				seen = append(seen, fmt.Sprint(step.End, r.Owner, r.CachedTokens, r.Generated))
			}
			told, held := maps.Clone(copies), map[copyOf]int{}
			for _, event := range e.open.Events {
				apply(told, event)
			}
			for tier, c := range map[kv.Tier]*cache{kv.Device: e.device, kv.Host: cmp.Or(e.host, e.device)} {
				for id := range c.All(tier) {
					held[copyOf{tier, c.Key(id)}]++
				}
			}
			if !maps.Equal(told, held) {
				t.Fatalf("seed %d: events give %v, the cache has %v", seed, told, held)
			}
		}
	}
	var requests []*Request
	aborted := map[*Request]bool{}
	for i := range 60 {
		now += time.Duration(random.ExpFloat64() * float64(150*time.Millisecond))
		advance(now)
		r := request(random.IntN(4), 1+random.IntN(200), 1+random.IntN(100), block)
		r.Owner, requests = i, append(requests, r)
		if err := e.Add(now, r); err != nil {
			t.Fatal(err)
		}
		if victim := requests[random.IntN(len(requests))]; e.Abort(now, victim) {
			aborted[victim] = true
		}
	}
	advance(Never - 1)
	for _, r := range requests {
		if !aborted[r] && r.Generated != r.OutputTokens {
			t.Errorf("seed %d: request %v got %d of %d tokens", seed, r.Owner, r.Generated, r.OutputTokens)
		}
	}
	if s := e.Stats(); s.KVUsage != 0 || s.Running+s.Waiting != 0 {
		t.Errorf("seed %d: idle with %+v", seed, s)
	}
	return seen
}

func TestRunsOfPassesChangeNoOutcome(t *testing.T) {
	for seed := range uint64(12) {
		if !slices.Equal(randomRun(t, seed, false), randomRun(t, seed, true)) {
			t.Errorf("seed %d: stepping pass by pass gave another result", seed)
		}
	}
}

func BenchmarkRequest(b *testing.B) {
	e, now := newEngine(b, Config{}), time.Duration(0)
	for i := 0; b.Loop(); i++ {
		for now += 1500 * time.Millisecond; e.Next() <= now; {
			e.Step()
		}
		if err := e.Add(now, request(i, 12000, 340, 64)); err != nil {
			b.Fatal(err)
		}
	}
}
