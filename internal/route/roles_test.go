package route

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// newRoles has a worker for each letter: p, d and b have those roles on vLLM, P and D on SGLang, and - has none.
func newRoles(t *testing.T, config Config, letters string) *fleet {
	config.PredictedTTL = testTTL
	f := newFleetWith(t, config, 0)
	for _, letter := range letters {
		f.add(func(c *WorkerConfig) {
			c.Pairing.Role = map[rune]gauge.Role{'p': gauge.Prefill, 'P': gauge.Prefill, 'd': gauge.Decode, 'D': gauge.Decode, 'b': gauge.Both}[letter]
			c.Pairing.AtOnce = strings.ContainsRune("PD", letter)
		})
	}
	return f
}

// way names where a reservation goes, as "w0>w1" if it is split.
func way(res *Reservation) string {
	if res.Prefill != nil {
		return res.Prefill.Worker.ID() + ">" + res.Worker.ID()
	}
	return res.Worker.ID()
}

// serveWay takes a reservation to its end.
func (f *fleet) serveWay(res *Reservation, transfer time.Duration) {
	if res.Prefill != nil {
		f.pass(time.Duration(res.promptSeconds * float64(time.Second) / 2))
		res.Prefill.FirstToken(f.clock)
		res.Prefill.Release(f.clock, served)
		res.HandOver(f.clock)
	}
	f.pass(transfer)
	res.FirstToken(f.clock)
	res.Release(f.clock, Outcome{Served: true, OutputTokens: 200})
}

func TestRolesDecideWhoMayDoWhat(t *testing.T) {
	plain := func(*Request) {}
	whole := func(r *Request) { r.Whole = true }
	pin := func(id string) func(*Request) { return func(r *Request) { r.Pin = id } }
	retry := func(ids ...string) func(*Request) { return func(r *Request) { r.Resumed, r.Avoid = true, ids } }
	only := func(ids ...string) func(*Request) { return func(r *Request) { r.Only = ids } }
	for i, c := range []struct {
		rule, letters string
		edit          func(*Request)
		want          string
	}{
		{SplitAlways, "pd", plain, "w0>w1"},
		{SplitAlways, "pd", whole, "w1"},
		{SplitAlways, "pd", retry("w0"), "w1"},
		{SplitAlways, "pd", retry("w1"), "w0"},
		{SplitAlways, "pd", pin("w0"), "w0"},
		{SplitAlways, "pd", only("w1"), "w1"},
		{SplitAlways, "pd", func(r *Request) { r.Avoid = []string{"w1"} }, "w0"},
		{SplitAlways, "p", plain, "w0"},
		{SplitAlways, "d", plain, "w0"},
		{SplitAlways, "b", plain, "w0"},
		{SplitAlways, "p-", plain, "w1"},
		{SplitAlways, "pD", plain, "w0"},
		{SplitAuto, "pd", plain, "w1"}, // An idle decoder stalls nobody.
		{SplitThreshold, "pd", plain, "w0>w1"},
		{SplitNever, "pd", retry("w1"), "w0"},
		{SplitNever, "PD", plain, "w0>w1"},
		{SplitAuto, "PD", whole, "w0>w1"},
		{SplitAuto, "PD", pin("w0"), "w0>w1"},
		{SplitAuto, "PDD", pin("w2"), "w0>w2"},
		{SplitAuto, "PDD", only("w2"), "w0>w2"},
		{SplitAuto, "PD", retry("w0"), "w0>w1"},
		{SplitAuto, "PPDD", retry("w0", "w2"), "w1>w3"},
		{SplitAuto, "PD-", pin("w2"), "w2"},
		{SplitAuto, "PD-", retry("w1"), "w2"},
		{SplitAuto, "P-", plain, "w1"},
		{SplitAuto, "PP", plain, ErrNoWorker.Error()},
		{SplitAuto, "D", plain, ErrNoWorker.Error()},
		{SplitAuto, "D", func(r *Request) { r.Light = true }, "w0"},
	} {
		for _, policy := range Policies() {
			f, req := newRoles(t, Config{Policy: policy, Disaggregate: c.rule, SplitTokens: 4096}, c.letters), ask(text(1, 8192))
			c.edit(req)
			res, err := f.Reserve(f.clock, req)
			got := fmt.Sprint(err)
			if err == nil {
				got = way(res)
			}
			if got != c.want {
				t.Errorf("case %d, %s of %s under %s: got %s, want %s", i, c.rule, c.letters, policy, got, c.want)
			}
		}
	}
}

func TestWorkersThatAreKnownToDifferAreNeverPaired(t *testing.T) {
	ours := gauge.Build{Engine: "vllm", Release: "0.32.0", Model: "m", Transfer: "pull"}
	for theirs, want := range map[gauge.Build]string{
		ours: "w0>w1", {}: "w0>w1", {Engine: "other"}: "w1", {Release: "0.36.0"}: "w1", {Model: "n"}: "w1", {Transfer: "push"}: "w1",
	} {
		f := newFleetWith(t, Config{Disaggregate: SplitAlways}, 0)
		f.add(func(c *WorkerConfig) { c.Pairing = gauge.Pairing{Role: gauge.Prefill, Build: ours} })
		f.add(func(c *WorkerConfig) { c.Pairing = gauge.Pairing{Role: gauge.Decode, Build: theirs} })
		if got := way(f.mustReserve(ask(text(1, 1024)))); got != want {
			t.Errorf("%+v: got %s, want %s", theirs, got, want)
		}
	}
}

func TestTheLastOfARoleServesFromStandby(t *testing.T) {
	f := newRoles(t, Config{}, "PD")
	f.w[0].SetStanding(Standing{Standby: true})
	if got := way(f.mustReserve(ask(text(1, 1024)))); got != "w0>w1" {
		t.Errorf("got %s", got)
	}
	f.w[0].SetRoutable(false)
	if _, err := f.Reserve(f.clock, ask(text(1, 1024))); !errors.Is(err, ErrNoWorker) {
		t.Errorf("got %v", err)
	}
}

func TestThePrefillerIsChosenByItsCacheAndTheDecoderTakesWhatItLacks(t *testing.T) {
	for _, holder := range []int{0, 1, 2} {
		f, history := newRoles(t, Config{Disaggregate: SplitAlways}, "pppd"), text(1, 8192)
		f.store(f.w[holder], history)
		f.store(f.w[3], history[:256])
		res := f.mustReserve(ask(history, text(2, 1024)))
		if res.Computes().Worker != f.w[holder] || res.Computes().ExpectedTokens() != 8192 || res.TransferTokens != 8192+1024+3-4096 {
			t.Errorf("holder %d: %s expects %d tokens and moves %d", holder, way(res), res.Computes().ExpectedTokens(), res.TransferTokens)
		}
	}
}

func TestARequestWaitsInTheRouterUntilItsDecoderHasRoom(t *testing.T) {
	f := newRoles(t, Config{Disaggregate: SplitAlways}, "p")
	f.add(func(c *WorkerConfig) { c.Pairing.Role, c.Slots = gauge.Decode, 1 })
	first := f.submit(ask(text(1, 1024))).res
	first.Prefill.Release(f.clock, served)
	second := f.submit(ask(text(2, 1024)))
	if second.res != nil {
		t.Fatal("a prompt was computed that no decoder had room for")
	}
	first.Release(f.clock, served)
	if second.res == nil || way(second.res) != "w0>w1" {
		t.Errorf("got %+v", second)
	}
}

func TestAutoSplitsWhatWouldStallReplies(t *testing.T) {
	f, history := newRoles(t, Config{}, "pd"), text(1, 32768)
	f.store(f.w[1], history)
	for i := range 16 {
		f.mustReserve(pinned("w1", ask(text(100+i, 64)))).FirstToken(f.clock.Add(25 * time.Millisecond))
		f.pass(25 * time.Millisecond)
	}
	for want, req := range map[string]*Request{"w0": ask(text(2, 8192)), "": ask(history, text(3, 256))} {
		if e, _ := f.Peek(f.clock, req); e.Prefiller != want || e.Chosen != "w1" {
			t.Errorf("%d tokens: got %+v, want the prefiller %q", e.PromptTokens, e, want)
		}
	}
}

func TestSpeedsAreLearnedForEachRole(t *testing.T) {
	f := newRoles(t, Config{}, "pd")
	for i := range 8 {
		for w, seconds := range []time.Duration{time.Second, 8 * time.Second} {
			res := f.mustReserve(pinned(f.w[w].ID(), ask(text(2*i+w, 4096))))
			f.serveWay(res, seconds)
		}
	}
	newcomer := f.add(func(c *WorkerConfig) { c.Pairing.Role = gauge.Prefill })
	if p, d := newcomer.Status().PrefillTokensPerSecond, f.w[1].Status().PrefillTokensPerSecond; p < 3500 || p > 4800 || d < 440 || d > 600 {
		t.Errorf("a new prefiller is taken to compute %.0f tokens a second, and the decoder %.0f; want about 4,096 and 512", p, d)
	}
}

func TestTransfersAreTimed(t *testing.T) {
	f := newRoles(t, Config{Disaggregate: SplitAlways}, "pd")
	f.serveWay(f.mustReserve(ask(text(99, 8192))), 4*time.Second)
	if got := f.w[1].Status().TransferTokensPerSecond; got != 0 {
		t.Errorf("the handshake taught a speed of %.0f", got)
	}
	for i := range 60 {
		f.serveWay(f.mustReserve(ask(text(i, 8192))), 2*time.Second)
	}
	if got := f.w[1].Status().TransferTokensPerSecond; got < 3700 || got > 4500 {
		t.Errorf("got %.0f tokens a second, want about 4,096", got)
	}
}

func TestAutoTriesAnUnknownLinkWithOneRequest(t *testing.T) {
	f := newRoles(t, Config{}, "ppd")
	for i := range 16 {
		f.mustReserve(pinned("w2", ask(text(100+i, 64)))).FirstToken(f.clock.Add(25 * time.Millisecond))
		f.pass(25 * time.Millisecond)
	}
	wouldSplit := func() bool { e, _ := f.Peek(f.clock, ask(text(2, 8192))); return e.Prefiller != "" }
	trial := f.mustReserve(ask(text(1, 8192)))
	if trial.Prefill == nil || wouldSplit() {
		t.Fatalf("the first went %s, and a second would be split: %v", way(trial), wouldSplit())
	}
	f.serveWay(trial, 20*time.Second)
	equal(t, "a split over a slow link", wouldSplit(), false)
}

func TestAPairThatKeepsFailingIsKeptApart(t *testing.T) {
	f := newRoles(t, Config{Disaggregate: SplitAlways}, "pd")
	next := func(want string, fails bool) {
		t.Helper()
		res := f.mustReserve(ask(text(1, 1024)))
		if got := way(res); got != want {
			t.Fatalf("got %s, want %s", got, want)
		}
		if !fails {
			f.serveWay(res, time.Millisecond)
			return
		}
		res.Prefill.Release(f.clock, failed)
		res.Release(f.clock, failed)
		res.Unpaired(f.clock)
	}
	for range maxMishaps {
		next("w0>w1", true)
	}
	next("w1", false)
	if got := f.w[0].Status().Unpaired; !slices.Equal(got, []string{"w1"}) {
		t.Errorf("got %v", got)
	}
	f.pass(apartSeconds * time.Second)
	next("w0>w1", true)
	next("w1", false)
	f.pass(apartSeconds * time.Second)
	next("w0>w1", false)
	for range maxMishaps {
		next("w0>w1", true)
		f.pass(time.Hour)
	}
	if got := f.w[0].Status().Unpaired; got != nil {
		t.Errorf("failures an hour apart keep it from %v", got)
	}
}

func TestSGLangAvoidsAPairThatKeepsFailingWhileItHasAnother(t *testing.T) {
	f, history := newRoles(t, Config{}, "PPD"), text(1, 8192)
	f.store(f.w[0], history)
	for _, want := range []string{"w0>w2", "w0>w2", "w0>w2", "w1>w2", "w1>w2", "w1>w2", "w0>w2"} {
		res := f.mustReserve(ask(history))
		if got := way(res); got != want {
			t.Fatalf("got %s, want %s", got, want)
		}
		res.Prefill.Release(f.clock, failed)
		res.Release(f.clock, failed)
		res.Unpaired(f.clock)
	}
}

func TestAPoorPairIsBetterThanNone(t *testing.T) {
	f := newRoles(t, Config{}, "PDD")
	for i, w := range f.w {
		config := w.config
		config.Pairing.Release = []string{"old", "old", "new"}[i]
		w.Update(config)
	}
	f.w[1].SetStanding(Standing{Routable: true, Silent: true})
	if got := way(f.mustReserve(ask(text(1, 1024)))); got != "w0>w1" {
		t.Errorf("got %s", got)
	}
}

func TestAListThatNamesBothRolesIsKeptTo(t *testing.T) {
	f, req := newRoles(t, Config{}, "PPD"), ask(text(1, 1024))
	f.w[0].SetRoutable(false)
	req.Only = []string{"w0", "w2"}
	if _, err := f.Reserve(f.clock, req); !errors.Is(err, ErrNoWorker) {
		t.Errorf("got %v", err)
	}
}

func TestPairsShareTrafficWithWorkersThatHaveNoRole(t *testing.T) {
	for _, policy := range Policies() {
		for _, rule := range []string{SplitAuto, SplitAlways, SplitNever} {
			f, split := newRoles(t, Config{Policy: policy, Disaggregate: rule}, "PD-"), 0
			for i := range 40 {
				if f.mustReserve(ask(text(i, 1024))).Prefill != nil {
					split++
				}
			}
			if split < 8 || split > 32 {
				t.Errorf("%s, %s: the pair got %d of 40", policy, rule, split)
			}
		}
	}
}

func TestWorkersThatMakeOtherTokensOfARequestDoNotShareIt(t *testing.T) {
	f := newFleetWith(t, Config{Disaggregate: SplitAlways}, 0)
	f.add(func(c *WorkerConfig) { c.Pairing.Role, c.Dialect = gauge.Prefill, 1 })
	f.add(func(c *WorkerConfig) { c.Pairing.Role, c.Dialect = gauge.Decode, 2 })
	for name, edit := range map[string]func(*Prompt){
		"same": func(*Prompt) {}, "longer": func(p *Prompt) { p.Tokens++ }, "other": func(p *Prompt) { p.Hashes = text(2, 1024) },
	} {
		req := ask(text(1, 1024))
		req.Prompts = append(req.Prompts, req.Prompts[0])
		req.Prompts[0].Dialect, req.Prompts[1].Dialect = 1, 2
		edit(&req.Prompts[1])
		if got := f.mustReserve(req); (got.Prefill != nil) != (name == "same") {
			t.Errorf("%s: got %s", name, way(got))
		}
	}
}

func TestADecoderThatAwaitsPromptsIsNotFull(t *testing.T) {
	f := newRoles(t, Config{}, "PPPPPD")
	for i := range 4 {
		f.submit(ask(text(i, 8192)))
	}
	f.w[5].ReportLoad(f.clock, gauge.Load{Running: 1, Waiting: 4})
	if f.submit(ask(text(9, 8192))).res == nil {
		t.Error("a request waits while a prefiller is idle")
	}
}

func TestADecoderBorrowsTheSpeedOfPrefillUntilItHasItsOwn(t *testing.T) {
	f := newRoles(t, Config{Disaggregate: SplitAlways}, "pd")
	for i, took := 0, 8*time.Second; i < 30; i, took = i+1, 400*time.Millisecond { // The first finds the engine cold.
		res := f.mustReserve(ask(text(i, 4096)))
		f.pass(took)
		res.Prefill.FirstToken(f.clock)
		res.Prefill.Release(f.clock, served)
		res.FirstToken(f.clock)
		f.pass(time.Second)
		res.Release(f.clock, Outcome{Served: true, OutputTokens: 100})
	}
	if p, d := f.w[0].Status().PrefillTokensPerSecond, f.w[1].Status().PrefillTokensPerSecond; d < 0.8*p || p < 8000 {
		t.Errorf("the prefiller is taken to compute %.0f tokens a second, and the decoder %.0f", p, d)
	}
}

func TestAnotherRoutersDecodeHalfTeachesNothingOfItsWait(t *testing.T) {
	f := newRoles(t, Config{}, "PD")
	half := f.Mirror(*unstreamed(ask(text(1, 8192))))
	half.Place(f.clock, "w1", 0, DecodeHalf)
	f.pass(time.Minute)
	if got := f.w[1].Status().Mirrored; got != 1 {
		t.Errorf("the decoder has %d mirrors", got)
	}
	half.Release(f.clock, Outcome{Served: true, OutputTokens: 100})
	if got := f.w[1].Status().DecodeTokensPerSecond; got != 0 {
		t.Errorf("it taught a speed of %v", got)
	}
}

func TestAnUnseenDecodeHalfIsStuckOnceItsPrefillerHasGone(t *testing.T) {
	f := newRoles(t, Config{Disaggregate: SplitAlways}, "pd")
	res := f.mustReserve(unstreamed(ask(text(1, 1024))))
	res.Prefill.Release(f.clock, served)
	res.HandOver(f.clock)
	f.w[1].ReportLoad(f.clock, gauge.Load{Running: 3, Waiting: 1})
	before := res.Stuck(f.clock, true)
	f.w[0].SetRoutable(false)
	if before || !res.Stuck(f.clock, true) {
		t.Errorf("stuck %v with its prefiller, and %v without", before, res.Stuck(f.clock, true))
	}
}

func TestAFullDecoderIsGivenTime(t *testing.T) {
	f := newRoles(t, Config{Disaggregate: SplitAlways}, "pd")
	res := f.mustReserve(ask(text(1, 1024)))
	res.HandOver(f.clock)
	for _, c := range []struct {
		after time.Duration
		usage float64
		stuck bool
	}{{10 * time.Second, 0.5, true}, {10 * time.Second, 0.99, false}, {3 * time.Minute, 0.99, true}} {
		f.pass(c.after)
		f.w[1].ReportLoad(f.clock, gauge.Load{Running: 3, Waiting: 1, KVUsage: c.usage})
		equal(t, fmt.Sprintf("stuck in %+v", c), res.Stuck(f.clock, false), c.stuck)
	}
}

func TestADecodeHalfIsUnheardUntilItsEngineCountsIt(t *testing.T) {
	f := newRoles(t, Config{Disaggregate: SplitAlways}, "pd")
	f.mustReserve(pinned("w1", ask(text(1, 1024))))
	res := f.mustReserve(ask(text(2, 1024)))
	f.mustReserve(ask(text(3, 1024))) // It is still on its prefiller.
	f.pass(time.Second)
	res.HandOver(f.clock)
	for _, running := range []int{1, 2} {
		f.pass(2 * time.Second)
		f.w[1].ReportLoad(f.clock, gauge.Load{Running: running})
		equal(t, fmt.Sprint("unheard with ", running), res.Unheard(), running == 1)
	}
}

func TestAHandoverThatEndsInAnErrorTeachesNoSpeedAndEndsItsLease(t *testing.T) {
	f := newRoles(t, Config{Disaggregate: SplitAlways}, "pd")
	res := f.mustReserve(ask(text(1, 1024)))
	f.pass(time.Second)
	res.Prefill.Release(f.clock, served)
	res.HandOver(f.clock)
	equal(t, "leased", f.w[0].Status().Leased, 1)
	f.pass(20 * time.Second)
	res.Release(f.clock, Outcome{Failed: true})
	equal(t, "leased", f.w[0].Status().Leased, 0)
	equal(t, "speed", f.w[1].Status().TransferTokensPerSecond, 0)
}
