package picker_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/proxy/picker/envoytest"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

var wrongModes = []struct{ setting, value string }{
	{"request_body_mode", "NONE"}, {"request_body_mode", "BUFFERED"}, {"request_body_mode", "STREAMED"}, {"request_body_mode", "BUFFERED_PARTIAL"},
	{"response_body_mode", "NONE"}, {"response_body_mode", "BUFFERED"}, {"response_body_mode", "STREAMED"},
	{"request_header_mode", "SKIP"}, {"response_header_mode", "SKIP"},
}

func TestAWrongModeIsNamed(t *testing.T) {
	t.Parallel()
	_, id := startRecorder(t)
	ids := []string{id}
	for _, wrong := range wrongModes {
		r := listener(t, wrong.setting+" "+wrong.value).start(ids)
		message := wrong.setting + " set to " + wrong.value
		for _, stream := range []bool{false, true} {
			status := http.StatusInternalServerError
			if wrong.setting == "response_header_mode" { // The engine's status has gone out before the picker hears of a reply.
				status = http.StatusOK
			}
			r.want(r.post(chatPath, with(chat("Hi"), "stream", stream)), status, message)
		}
		if r.awaitEnded(http.StatusInternalServerError, 2); strings.Count(r.log.String(), message) == 0 {
			t.Errorf("the log does not say %q", message)
		}
		r.Close()
	}
	r := listener(t, "observing").start(ids)
	r.post(chatPath, chat("Hi"))
	r.await("the log", func() bool { return strings.Contains(r.log.String(), "observability_mode") })
}

func TestEnvoyItselfRefusesToSkipTrailers(t *testing.T) {
	t.Parallel()
	g := envoytest.Gateway{Modes: object{"response_trailer_mode": "SKIP"}}
	envoy, err := envoytest.Start(venv(t), map[string]envoytest.Gateway{"g": g})
	if err == nil {
		envoy.Close()
	}
	if err == nil || !strings.Contains(err.Error(), "response_trailer_mode") {
		t.Errorf("Envoy said %v", err)
	}
}

func withFallback(c *server.Config) { c.Proxy.Fallbacks = 1 }

func TestFallbacksAreOffBecauseTheyBreakOriginalDestination(t *testing.T) {
	t.Parallel()
	_, ids := startMocks(t, mock.Config{}, "", "")
	start(t, ids).ok(chatPath, chat("Hi"))
	r := start(t, ids, withFallback)
	r.want(r.post(chatPath, chat("Hi")), http.StatusServiceUnavailable)
}

func TestAFallbackServesAndIsCredited(t *testing.T) {
	t.Parallel()
	g := listener(t, "fallbacks")
	engines, ids := startMocks(t, mock.Config{NoEvents: true}, g.Engines...)
	r := g.start(ids, withFallback, unpolled)
	for seed, fail := range []func(){func() { engines[0].FailAll(http.StatusServiceUnavailable) }, engines[0].Close} {
		engines[0].FailAll(0)
		body := chat(words(seed, 600))
		r.ok(chatPath, body, "X-Stoker-Worker", ids[0])
		fail()
		if got := r.ok(chatPath, body); got.worker() != ids[1] || got.predicted() != 0 {
			t.Errorf("credited %s, with %d tokens", got.worker(), got.predicted())
		}
		if got := r.ok(chatPath, body, "X-Stoker-Worker", ids[1]); got.predicted() < 560 {
			t.Errorf("the worker that served is expected to have %d tokens", got.predicted())
		}
	}
	r.await("the dead worker to be found out", func() bool { return r.state(ids[0]) == health.Down })
	r.awaitEnded(http.StatusOK, 6)
}

func TestTheEndpointThatEnvoyChoseInsteadIsCredited(t *testing.T) {
	t.Parallel()
	g := listener(t, "outside")
	engines, ids := startMocks(t, mock.Config{}, g.Engines[0], g.Engines[1], "")
	r := g.start([]string{ids[0], ids[2]}) // Envoy lacks one of these, and has one that the router lacks.
	credited := map[string]int{}
	for seed := range 4 {
		credited[r.ok(chatPath, with(chat(words(seed, 600)), "stream", seed < 2), subset(ids[2])...).worker()]++
	}
	if credited[ids[0]] != 2 || credited[""] != 2 || engines[0].Stats().Served != 2 {
		t.Errorf("credited %v", credited)
	}
	r.awaitEnded(http.StatusOK, 4)
	if account := r.Doctor.Total(); account.PromptTokens != int64(engines[0].Stats().PromptTokens) || account.Hit+account.Mispredicted != 0 {
		t.Errorf("the miss account is %+v", account)
	}
}

func TestAClientThatLeavesIsNotTheEnginesFault(t *testing.T) {
	t.Parallel()
	engines, ids := startMocks(t, mock.Config{Speedup: 2}, "", "")
	r := start(t, ids, unpolled)
	const requests = 12
	for range requests {
		_, hangUp := r.begin(with(with(chat("Hi"), "max_tokens", 100_000), "ignore_eos", true), subset(ids[0])...)
		hangUp()
	}
	r.awaitEnded(499, requests)
	r.await("the engine to stop", func() bool { return engines[0].Stats().Aborted == requests })
	if r.state(ids[0]) != health.Ready || strings.Contains(r.log.String(), "request failed") {
		t.Errorf("the worker is %s", r.state(ids[0]))
	}
}

func TestAnEngineThatDiesIsFoundOutAtOnce(t *testing.T) {
	t.Parallel()
	_, dying, midReply := startFeeder(t)
	dead, before := startStub(t, http.NotFound)
	_, sound := startRecorder(t)
	r := start(t, []string{midReply, before, sound}, unpolled)
	rest, _ := r.begin(chat("Hi"), subset(midReply)...)
	dying.Listener.Close()
	dying.CloseClientConnections()
	if text, err := rest(); err == nil {
		t.Errorf("a cut reply ended cleanly with %q", text)
	}
	r.awaitEnded(http.StatusBadGateway, 1)
	dead.Close()
	r.want(r.post(chatPath, chat("Hi"), subset(before)...), http.StatusServiceUnavailable)
	r.awaitEnded(http.StatusServiceUnavailable, 1)
	if r.state(midReply) != health.Down || r.state(before) != health.Down {
		t.Errorf("the workers are %s and %s", r.state(midReply), r.state(before))
	}
}

func TestAnEngineThatOnlyGivesErrorsIsEjected(t *testing.T) {
	t.Parallel()
	for _, status := range []int{http.StatusInternalServerError, http.StatusOK} {
		engines, ids := startMocks(t, mock.Config{}, "", "")
		r := start(t, ids, func(c *server.Config) { c.Route.Policy = "round-robin" })
		engines[0].FailAll(status)
		seed := 0
		r.await("the ejection", func() bool {
			seed++
			r.post(chatPath, chat(words(seed, 10)))
			return r.state(ids[0]) == health.Ejected
		})
		if got := r.ok(chatPath, chat("Hi")); got.worker() != ids[1] {
			t.Errorf("%s served", got.worker())
		}
	}
}

func TestRepliesPassWholeHoweverTheyAreCut(t *testing.T) {
	t.Parallel()
	feed, _, id := startFeeder(t)
	r := start(t, []string{id}, func(c *server.Config) { c.Proxy.AccessLog = true })
	rest, _ := r.begin(chat("Hi"))
	usage := "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":77,\"completion_tokens\":5}}\n\n"
	pieces := []string{tokenEvent[:9], tokenEvent[9:] + tokenEvent[:20], tokenEvent[20:], strings.Replace(tokenEvent, "Hi", strings.Repeat("x", 2<<20), 1), usage[:40], usage[40:], lastEvent}
	go func() {
		defer close(feed)
		for _, piece := range pieces {
			feed <- piece
			time.Sleep(5 * time.Millisecond)
		}
	}()
	if text, err := rest(); text != strings.Join(pieces, "") || err != nil {
		t.Errorf("got %d bytes: %v", len(text), err)
	}
	r.awaitEnded(http.StatusOK, 1)
	r.await("the usage", func() bool { return strings.Contains(r.log.String(), "prompt_tokens=77") })

	large := strings.Replace(answer, "Hi", strings.Repeat("x", 5<<20), 1)
	_, id = startStub(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, large) })
	r = start(t, []string{id})
	if got := r.ok(chatPath, chat("Hi")); got.body != large {
		t.Errorf("got %d of %d bytes", len(got.body), len(large))
	}
	r.awaitEnded(http.StatusOK, 1)
}

func TestAStalledReplyIsEnded(t *testing.T) {
	t.Parallel()
	idle := func(c *server.Config) { c.Proxy.StreamIdleTimeout = 200 * time.Millisecond }
	_, _, id := startFeeder(t)
	r := start(t, []string{id}, idle)
	rest, _ := r.begin(chat("Hi"))
	if text, err := rest(); !strings.Contains(text, "--stream-idle-timeout") || !strings.HasSuffix(text, lastEvent) || err != nil {
		t.Errorf("the stream ended with %q: %v", text, err)
	}
	r.awaitEnded(http.StatusGatewayTimeout, 1)

	// A reply that has not begun is waited for, until its engine stops answering too.
	arrived := make(chan struct{})
	frozen, id := startStub(t, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.Header.Get(envoytest.Destination) != "" {
			close(arrived)
		}
		<-r.Context().Done()
	})
	r = start(t, []string{id}, idle, patient)
	replies := make(chan reply, 1)
	go func() { replies <- r.post(chatPath, chat("Hi")) }()
	<-arrived
	if time.Sleep(500 * time.Millisecond); len(replies) > 0 {
		t.Fatalf("a slow reply was cut: %v", <-replies)
	}
	frozen.Config.SetKeepAlivesEnabled(false)
	frozen.Listener.Close()
	r.want(<-replies, http.StatusGatewayTimeout, "stream_idle")
	r.awaitEnded(http.StatusGatewayTimeout, 1)
}

func TestADrainWaitsForRepliesThatCannotMove(t *testing.T) {
	t.Parallel()
	feed, _, id := startFeeder(t)
	_, other := startRecorder(t)
	r := start(t, []string{id, other})
	rest, _ := r.begin(chat("Hi"), subset(id)...)
	worker := r.Fleet.Worker(id)
	worker.DrainWithin(time.Millisecond)
	for range 4 {
		if got := r.ok(chatPath, chat("Hi"), subset(id, other)...); got.worker() != other {
			t.Errorf("%s served", got.worker())
		}
		time.Sleep(50 * time.Millisecond)
	}
	feed <- lastEvent
	close(feed)
	if text, err := rest(); text != lastEvent || err != nil {
		t.Errorf("the stream ended with %q: %v", text, err)
	}
	r.await("the worker to leave", worker.Gone)
}

func TestShutdownLetsRepliesEnd(t *testing.T) {
	t.Parallel()
	feed, _, id := startFeeder(t)
	_, other := startRecorder(t)
	r := start(t, []string{id, other}, func(c *server.Config) { c.ShutdownDelay = time.Second })
	rest, _ := r.begin(chat("Hi"), subset(id)...)
	checks := r.dial()
	finished := make(chan bool)
	go func() { finished <- r.Shutdown(t.Context()) }()
	r.await("NOT_SERVING", func() bool { return checks.status("readiness") == "NOT_SERVING" })
	r.ok(chatPath, chat("Hi"), subset(other)...)
	r.await("the port to close", func() bool { return checks.status("liveness") != "SERVING" })
	go func() {
		defer close(feed)
		for range 500 {
			feed <- tokenEvent
		}
		feed <- lastEvent
	}()
	if text, err := rest(); text != strings.Repeat(tokenEvent, 500)+lastEvent || err != nil {
		t.Errorf("got %d events: %v", strings.Count(text, "data:"), err)
	}
	if !<-finished {
		t.Error("the shutdown cut a request")
	}
}

func TestACutReplyNeverSeemsWholeEvenWithFailOpen(t *testing.T) {
	t.Parallel()
	feed, _, id := startFeeder(t)
	g := listener(t, "open")
	r := g.start([]string{id})
	rest, _ := r.begin(chat("Hi"))
	over, cancel := context.WithCancel(t.Context())
	cancel()
	if r.Shutdown(over) {
		t.Error("the shutdown did not report the cut")
	}
	if text, err := rest(); !strings.Contains(text, "shutting_down") || err != nil {
		t.Errorf("at the end of the grace, the stream ended with %q: %v", text, err)
	}

	r = g.start([]string{id})
	rest, _ = r.begin(chat("Hi"))
	r.Close()
	if text, err := rest(); err == nil {
		t.Errorf("when the picker died, the stream ended cleanly with %q", text)
	}
	close(feed)
	// Fail-open does not save a request with a body from a picker that Envoy takes to be healthy.
	if got := g.post(chatPath, chat("Hi")); got.status < http.StatusInternalServerError {
		t.Errorf("got %d", got.status)
	}
}

func TestFailOpenNeedsHealthChecksAndAStrippedHeader(t *testing.T) {
	t.Parallel()
	g := listener(t, "open, checked")
	_, ids := startMocks(t, mock.Config{}, g.Engines...)
	r := g.start(ids)
	g.await("Envoy to use the picker", func() bool { return g.ok(chatPath, chat("Hi")).worker() == ids[0] })
	r.Close()
	g.await("a request to pass without the picker", func() bool { return g.post(chatPath, chat("Hi")).status == http.StatusOK })

	seen, chosen := startRecorder(t)
	g = listener(t, "open, by name")
	if g.want(g.post(chatPath, chat("Hi"), envoytest.Destination, chosen), http.StatusServiceUnavailable); len(seen) > 0 {
		t.Error("a client chose its own destination")
	}
}

func TestTwoPickersActAsOne(t *testing.T) {
	t.Parallel()
	_, ids := startMocks(t, mock.Config{NoEvents: true}, "", "", "", "") // Only the bus can tell a picker of the other's choices.
	g, bus := listener(t, "two pickers"), bustest.Start(t)
	var pickers []*rig
	for _, address := range g.Pickers {
		pickers = append(pickers, g.start(ids, func(c *server.Config) {
			c.Picker.Address, c.Bus.URL, c.ShutdownDelay = address, bus.URL, time.Hour
		}))
	}
	ended := func(p *rig) int { return int(p.metric("stoker_requests_total", chatPath)) }
	g.await("Envoy to use both", func() bool {
		g.do(http.MethodGet, g.url+"/v1/models", nil)
		return pickers[0].metric("stoker_requests_total") > 0 && pickers[1].metric("stoker_requests_total") > 0
	})
	for _, p := range pickers {
		p.await("the other picker", func() bool { return p.metric("stoker_replica_peers") == 1 })
	}
	const conversations = 4
	for seed := range conversations { // Envoy takes the pickers in turn.
		history := words(seed, 800)
		first := g.ok(chatPath, chat(history), subset(ids...)...)
		for _, p := range pickers {
			p.await("the prediction", func() bool {
				return p.do(http.MethodPost, p.AdminURL+"/explain", chat(history)).get(`workers.#(id=="`+first.worker()+`").cached_tokens.predicted`).Int() > 700
			})
		}
		if second := g.ok(chatPath, chat(history, "Yes.", "Go on."), subset(ids...)...); second.worker() != first.worker() || second.predicted() < 700 {
			t.Errorf("went to %s and then %s", first.worker(), second.worker())
		}
	}
	for _, p := range pickers {
		p.await("its half of the turns", func() bool { return ended(p) == conversations })
		// A router works out another's choice only if it heard of the request beforehand, which a list of workers would prevent.
		p.await("the other's requests", func() bool { return p.metric("stoker_replica_guesses_total") == conversations })
	}

	// Envoy's health checks take it off a picker that is about to stop.
	delay, cancel := context.WithCancel(t.Context())
	var stopping sync.WaitGroup
	stopping.Go(func() { pickers[0].Shutdown(delay) })
	g.await("Envoy to use only the other picker", func() bool {
		before := ended(pickers[0])
		for range 6 {
			g.ok(chatPath, chat("Hi"))
		}
		return ended(pickers[0]) == before
	})
	cancel()
	stopping.Wait()
	g.ok(chatPath, chat("Hi"))
}

// A Service sends new connections to the new picker, but leaves Envoy's on the old one.
func TestNoRequestIsLostWhenAPickerIsReplacedBehindOneAddress(t *testing.T) {
	t.Parallel()
	_, ids := startMocks(t, mock.Config{Speedup: 5}, "")
	g := listener(t, "")
	service, err := net.Listen("tcp", g.Pickers[0])
	if err != nil {
		t.Fatal(err)
	}
	defer service.Close()
	behind := func(c *server.Config) { c.Picker.Address, c.ShutdownDelay = "127.0.0.1:0", 0 }
	var current atomic.Pointer[rig]
	current.Store(g.start(ids, behind))
	go func() {
		for {
			front, err := service.Accept()
			if err != nil {
				return
			}
			back, err := net.Dial("tcp", current.Load().Picker.Address)
			if err != nil {
				t.Error(err)
				return
			}
			go func() { _, _ = io.Copy(back, front); back.Close() }()
			go func() { _, _ = io.Copy(front, back); front.Close() }()
		}
	}()
	var done atomic.Bool
	var clients sync.WaitGroup
	next := []*rig{g.start(ids, behind), g.start(ids, behind)}
	for range 4 {
		clients.Go(func() {
			for !done.Load() {
				g.want(g.post(chatPath, with(chat("Hi"), "stream", true)), http.StatusOK, lastEvent)
			}
		})
	}
	for _, r := range append(next, nil) {
		old := current.Load()
		if g.await("traffic", func() bool { return old.metric("stoker_requests_total") >= 8 }); r == nil {
			break
		}
		if current.Store(r); !old.Shutdown(t.Context()) {
			t.Error("the shutdown cut a request")
		}
	}
	done.Store(true)
	clients.Wait()
}
