//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"syscall"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/access/accesstest"
	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/store/object/s3test"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const (
	// tokenBytes is the size of one token's cache: 30 layers of keys and values, with 192 floats each.
	tokenBytes = 30 * 2 * 192 * 4
	// The tokens of first turns. Prefill is slow, so a step that needs no long history takes a short one.
	longTurn, shortTurn = 2100, 600
	// slowRate carries 5 tokens a second, which is far fewer than even a busy CPU computes.
	slowRate = "2mbit"
	// The benchmark's targets: the most that a turn may take of its cold time, with a fetch and with one that fails.
	hitTarget, faultTarget = 0.2, 2
)

// A node is a machine with an engine and a store.
type node struct {
	*machine
	engine storeEngine
	store  server
}

func newNode(t *testing.T, n int) *node {
	m := newMachine(t, n)
	return &node{machine: m, engine: m.startEngine(t)}
}

func (n *node) peerAddress() string { return n.ip + ":7000" }

func (n *node) spec() string { return n.engine.url + ",id=" + n.name + ",store=" + n.path("socket") }

func (n *node) pin() string { return "X-Stoker-Worker: " + n.name }

// startStore starts an empty store, and waits until the engine uses it.
func (n *node) startStore(t *testing.T, args ...string) {
	address := n.ip + ":8082"
	n.store = server{n.stoker(t, s3test.Env, append([]string{
		"store", "--socket", n.path("socket"), "--host-size", "1GiB", "--name", n.name,
		"--admin", address, "--admin-token", "the-admin-token-of-a-test", "--admin-open-metrics",
		"--peer-listen", n.peerAddress(), "--peer-secret-file", accesstest.File(t, "the-stores-secret-in-a-test\n"),
	}, args...)...), "http://" + address}
	n.store.await(t, "the store", func() bool { return call(http.MethodGet, n.store.url+"/live", nil) == nil })
	n.engine.awaitHealth(t)
	n.store.await(t, "the engine's session", func() bool {
		n.engine.complete(t, []int{100, 101}, fields{"max_tokens": 1}) // An idle engine does not look for its store.
		return n.count(t, "sessions") > 0
	})
}

// count sums the store's series that match a pattern.
func (n *node) count(t *testing.T, pattern string) int {
	return n.store.sum(t, "stoker_store_"+pattern)
}

// fetches counts the store's fetches for requests whose outcome matches a pattern.
func (n *node) fetches(t *testing.T, outcome string) int {
	return n.count(t, `peer_fetches_total\{outcome="(?:`+outcome+`)",purpose="request"\}`)
}

// checkBrokenFetch returns a check that the store has since begun a fetch and given it up.
func (n *node) checkBrokenFetch(t *testing.T) func() {
	const broken = "abandoned|failed"
	before := n.fetches(t, broken)
	return func() { testenv.Await(t, "a broken fetch", func() bool { return n.fetches(t, broken) > before }) }
}

// drainStore ends the store as a rollout does.
func (n *node) drainStore(t *testing.T) {
	start := time.Now()
	n.store.signal(t, syscall.SIGTERM)
	if <-n.store.exited; !n.store.cmd.ProcessState.Success() {
		t.Errorf("the drained store ended with %v", n.store.cmd.ProcessState)
	}
	t.Logf("the store of %s drained in %v", n.name, time.Since(start).Round(time.Millisecond))
}

// destroy kills what is left on the machine, and removes it.
func (n *node) destroy(t *testing.T) {
	n.engine.kill()
	n.store.kill()
	n.remove(t)
}

// A dialogue is a conversation that has had its first turn.
type dialogue struct {
	// next is the prompt of the second turn, and history its tokens that the first left in whole blocks.
	next    []int
	history int
	cold    time.Duration
}

// conversations counts those begun, so that each has tokens of its own.
var conversations uint64

func opening(tokens int) []int {
	conversations++
	return randomPrompt(conversations, tokens)
}

// follow returns the conversation that began with a prompt and its answer.
func follow(t *testing.T, prompt []int, first completion) dialogue {
	t.Helper()
	if first.cached != 0 {
		t.Fatalf("%d tokens of a new prompt were cached", first.cached)
	}
	return dialogue{slices.Concat(prompt, first.tokens, randomPrompt(0, 16)), len(prompt) / vllmBlockSize * vllmBlockSize, first.ttft}
}

// begin has a conversation's first turn on a node, and waits until its store has the history and the router knows.
func (r router) begin(t *testing.T, on *node, tokens int, extra fields) dialogue {
	t.Helper()
	prompt, before := opening(tokens), r.worker(on).HostBlocks
	c := follow(t, prompt, r.complete(t, prompt, extra, on.pin()))
	r.awaitStored(t, on, c, before)
	return c
}

func (r router) worker(n *node) admin.Worker {
	for _, w := range r.workers() {
		if w.ID == n.name {
			return w
		}
	}
	return admin.Worker{}
}

// awaitStored waits until the router knows of the history in a store that had so many blocks before.
func (r router) awaitStored(t *testing.T, on *node, c dialogue, before int) {
	t.Helper()
	testenv.Await(t, "the router to hear of the stored history", func() bool { return r.worker(on).HostBlocks >= before+c.history/vllmBlockSize })
}

// awaitFetch waits until the router would have a node fetch the history.
func (r router) awaitFetch(t *testing.T, n *node, c dialogue) {
	t.Helper()
	testenv.Await(t, "the router to plan a fetch", func() bool {
		reply, _, _ := postJSON(r.admin+"/explain", fields{"prompt": c.next})
		return int(gjson.Get(reply, `workers.#(id=="`+n.name+`").cached_tokens.fetched`).Int()) >= c.history
	})
}

// checkHit checks the answer to the next turn, and that the engine counted the history as cached.
func (c dialogue) checkHit(t *testing.T, got, want completion) {
	t.Helper()
	if !got.equals(want) || got.cached < c.history {
		t.Errorf("got %+v, want %d tokens cached and the answer of %+v", got, c.history, want)
	}
}

// A sharingTest follows conversations from machine a to machine b, and then to a third.
type sharingTest struct {
	a, b    *node
	timings []timing
}

// A timing is the TTFT of a turn, beside that of computing its history. The target bounds their ratio.
type timing struct {
	name       string
	tokens     int
	ttft, cold time.Duration
	target     float64
}

// TestSharing moves conversations between real engines, each on a machine of its own with a store.
// It is also their benchmark: it prints times beside their targets, and asserts none of them.
func TestSharing(t *testing.T) {
	if !onOwnNetwork(t) {
		return
	}
	s := &sharingTest{a: newNode(t, 1), b: newNode(t, 2)}
	defer s.report()
	t.Run("listed peers", s.listedPeers)
	t.Run("a slow link", s.slowLink)
	t.Run("agents and a rollout", s.rollout)
}

func (s *sharingTest) time(name string, c dialogue, turn completion, target float64) {
	s.timings = append(s.timings, timing{name, c.history, turn.ttft, c.cold, target})
}

func (s *sharingTest) report() {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "turn\ttokens of history\tTTFT, s\tcold, s\tratio\ttarget\t")
	for _, row := range s.timings {
		ratio, verdict := row.ttft.Seconds()/row.cold.Seconds(), "met"
		if ratio > row.target {
			verdict = "MISSED"
		}
		fmt.Fprintf(table, "%s\t%d\t%.2f\t%.2f\t%.3f\t%g\t%s\n", row.name, row.tokens, row.ttft.Seconds(), row.cold.Seconds(), ratio, row.target, verdict)
	}
	table.Flush()
}

// startListed starts stores that list each other, and a router that follows them itself.
func (s *sharingTest) startListed(t *testing.T) router {
	s.a.startStore(t, "--peer", s.b.peerAddress())
	s.b.startStore(t, "--peer", s.a.peerAddress())
	return s.startRouter(t, "--worker", s.a.spec(), "--worker", s.b.spec())
}

// startRouter waits until the router has heard the speed of b's link.
func (s *sharingTest) startRouter(t *testing.T, args ...string) router {
	r := startRouter(t, 2, args...)
	testenv.Await(t, "the link's speed", func() bool { return r.worker(s.b).FetchSpeed > 0 })
	t.Logf("the link carries %.0f tokens a second", r.worker(s.b).FetchSpeed)
	return r
}

// move sends the next turn, and also returns the tokens' worth of bytes that reached b meanwhile.
func (s *sharingTest) move(t *testing.T, r router, c dialogue, extra fields, headers ...string) (turn completion, crossed int) {
	t.Helper()
	before := s.b.received(t)
	turn = r.complete(t, c.next, extra, headers...)
	if turn.worker != s.b.name {
		t.Fatalf("the turn went to %q", turn.worker)
	}
	return turn, (s.b.received(t) - before) / tokenBytes
}

// moveWarm checks that the next turn goes to b, which fetches its history and answers as a does.
func (s *sharingTest) moveWarm(t *testing.T, r router, c dialogue, extra fields, headers ...string) completion {
	t.Helper()
	turn, crossed := s.move(t, r, c, extra, headers...)
	c.checkHit(t, turn, s.a.engine.complete(t, c.next, extra))
	if crossed < c.history {
		t.Errorf("%d tokens crossed the link during the turn, want %d", crossed, c.history)
	}
	return turn
}

func (s *sharingTest) listedPeers(t *testing.T) {
	r := s.startListed(t)
	t.Run("a pinned turn", func(t *testing.T) {
		c := r.begin(t, s.a, longTurn, nil)
		s.time("pinned to another machine", c, s.moveWarm(t, r, c, nil, s.b.pin()), hitTarget)
	})
	t.Run("salts", func(t *testing.T) {
		own := fields{"cache_salt": "X"}
		c := r.begin(t, s.a, shortTurn, own)
		want := s.moveWarm(t, r, c, own, s.b.pin())
		for _, other := range []fields{{"cache_salt": "Y"}, nil} { // Both stores now hold the blocks of X.
			turn, _ := s.move(t, r, c, other, s.b.pin())
			turn.check(t, fmt.Sprint(other), want, 0)
		}
	})
	t.Run("a frozen source", func(t *testing.T) {
		c := r.begin(t, s.a, shortTurn, nil)
		r.awaitFetch(t, s.b, c)
		defer s.b.checkBrokenFetch(t)()
		s.a.store.signal(t, syscall.SIGSTOP)
		turn, _ := s.move(t, r, c, nil, s.b.pin())
		s.a.store.signal(t, syscall.SIGCONT)
		turn.check(t, "the turn", s.a.engine.complete(t, c.next, nil), 0)
		s.time("from a frozen store", c, turn, faultTarget)
	})
	t.Run("a link that slows down", func(t *testing.T) {
		c := r.begin(t, s.a, shortTurn, nil)
		r.awaitFetch(t, s.b, c) // The thawed store is a source again.
		defer s.b.checkBrokenFetch(t)()
		s.a.throttle(t, slowRate)
		turn, _ := s.move(t, r, c, nil, s.b.pin())
		if want := s.a.engine.complete(t, c.next, nil); !turn.equals(want) || turn.cached >= c.history {
			t.Errorf("got %+v, want a miss and the answer of %+v", turn, want)
		}
		s.time("over a link that has just slowed down", c, turn, faultTarget)
	})
}

// slowLink throttles the link before the stores measure it, so that the fetch is declined.
func (s *sharingTest) slowLink(t *testing.T) {
	s.a.throttle(t, slowRate)
	r := s.startListed(t)
	c := r.begin(t, s.a, shortTurn, nil)
	turn, _ := s.move(t, r, c, nil, s.b.pin())
	turn.check(t, "the turn", s.a.engine.complete(t, c.next, nil), 0)
	if begun := s.b.fetches(t, ".*") - s.b.fetches(t, "declined"); begun != 0 {
		t.Errorf("%d fetches were begun", begun)
	}
	s.time("over a slow link", c, turn, faultTarget)
}

// rollout has stores that find each other on the bus. Only b has S3, so what it gets of a's comes from a.
func (s *sharingTest) rollout(t *testing.T) {
	bucket := s3test.StartOn(t, hubIP)
	port := testenv.Port(t)
	bus := "nats://fleet:secret@" + hubIP + ":" + port
	nats := spawn(t, nil, testenv.Installed(t, "nats", "nats-server"), "--addr", hubIP, "--port", port, "--user", "fleet", "--pass", "secret")
	s.a.startStore(t, "--bus", bus, "--drain-grace", "1m")
	s.b.startStore(t, "--bus", bus, "--drain-grace", "1m", "--s3", bucket.URL("blocks"), "--disk-dir", s.b.path("disk"), "--disk-size", "1GiB")
	agentA, agentB := s.a.stoker(t, nil, "agent", "--worker", s.a.spec(), "--bus", bus), s.b.stoker(t, nil, "agent", "--worker", s.b.spec(), "--bus", bus)
	r := s.startRouter(t, "--bus", bus)

	// While a computes the first turn of another conversation, the router moves the next turn of this one.
	c := r.begin(t, s.a, longTurn, nil)
	prompt, before, first := opening(longTurn), r.worker(s.a).HostBlocks, make(chan completion, 1)
	go func() {
		answer, err := r.stream(t.Context(), prompt, nil, s.a.pin())
		if err != nil {
			t.Error(err)
		}
		first <- answer
	}()
	t.Run("the router's own choice", func(t *testing.T) {
		r.await(t, "a to be busy", func() bool { return r.worker(s.a).InFlight > 0 })
		s.time("moved off a busy machine", c, s.moveWarm(t, r, c, nil), hitTarget)
	})
	c = follow(t, prompt, <-first)
	r.awaitStored(t, s.a, c, before)

	want := s.a.engine.complete(t, c.next, nil)
	t.Run("after a drain", func(t *testing.T) {
		before := s.b.received(t)
		agentA.signal(t, syscall.SIGTERM)
		<-agentA.exited
		s.a.drainStore(t)
		s.a.destroy(t)
		if given := (s.b.received(t) - before) / tokenBytes; given < c.history {
			t.Errorf("%d tokens crossed the link during the drain, want %d", given, c.history)
		}
		turn, _ := s.move(t, r, c, nil)
		c.checkHit(t, turn, want)
		s.time("after its machine was drained", c, turn, hitTarget)
	})

	s.b.drainStore(t)
	for _, p := range []*process{agentB, r.process, nats} {
		p.kill()
	}
	s.b.destroy(t)
	t.Run("from S3", func(t *testing.T) {
		fresh := newNode(t, 3)
		fresh.startStore(t, "--s3", bucket.URL("blocks"))
		// Until it has timed a prefill, an engine allows a read from S3 only a second, which a busy machine can overrun.
		fresh.engine.complete(t, opening(5*vllmBlockSize), fields{"max_tokens": 1})
		testenv.Await(t, "the bucket's listing", func() bool { return fresh.count(t, "s3_objects") > 0 })
		turn := startRouter(t, 1, "--worker", fresh.spec()).complete(t, c.next, nil)
		c.checkHit(t, turn, want)
		testenv.Await(t, "the count of blocks from S3", func() bool { return fresh.count(t, "s3_read_blocks_total") >= c.history/vllmBlockSize })
		s.time("from S3, after all else was wiped", c, turn, hitTarget)
	})
}
