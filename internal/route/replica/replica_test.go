package replica

import (
	"bytes"
	"errors"
	"flag"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/kv"
)

var seeds = flag.Int("seeds", 30, "how many seeds the test of faults runs")

var (
	space  = route.Space{Model: "m", BlockSize: 16}
	served = route.Outcome{Served: true, OutputTokens: 10}
)

// A world is routers, whose workers publish no events, on a bus that the test drives.
type world struct {
	t       testing.TB
	now     time.Time
	workers int
	nodes   []*node
	started uint64
	mail    []letter

	objective route.Objective // Of the routers that start from now on.
}

type node struct {
	*Replica
	workers []*route.Worker
}

type letter struct {
	to   *node
	data []byte
}

func newWorld(t testing.TB, routers, workers int) *world {
	w := &world{t: t, now: time.Unix(0, 0), workers: workers}
	for range routers {
		w.nodes = append(w.nodes, w.newNode())
	}
	w.pass(BeatInterval)
	return w
}

func (w *world) newNode() *node {
	w.started++
	router, err := route.New(route.Config{PredictedTTL: 5 * time.Second, Seed: w.started, Objective: w.objective})
	if err != nil {
		w.t.Fatal(err)
	}
	n := &node{New(router, w.started, func() {}), make([]*route.Worker, w.workers)}
	// Each router hears of the workers in an order of its own.
	for _, i := range rand.New(rand.NewPCG(w.started, 0)).Perm(w.workers) {
		n.workers[i], err = router.Add(route.WorkerConfig{ID: strconv.Itoa(i), Models: []string{"m"}, Space: space})
		if err != nil {
			w.t.Fatal(err)
		}
		n.workers[i].SetRoutable(true)
	}
	return n
}

// post turns the routers' news into mail.
func (w *world) post() {
	for _, from := range w.nodes {
		from.Flush(func(message []byte) {
			for _, to := range w.nodes {
				w.mail = append(w.mail, letter{to, bytes.Clone(message)})
			}
		})
	}
}

func (w *world) deliver(l letter) {
	if err := l.to.Receive(w.now, l.data); err != nil {
		w.t.Fatal(err)
	}
}

// settle delivers everything, in order.
func (w *world) settle() {
	for w.post(); len(w.mail) > 0; w.post() {
		for _, l := range w.mail {
			w.deliver(l)
		}
		w.mail = nil
	}
}

// lose loses all the news so far.
func (w *world) lose() {
	w.post()
	w.mail = nil
}

// pass lets time pass, with a working bus.
func (w *world) pass(d time.Duration) {
	for ; d > 0; d -= BeatInterval {
		w.now = w.now.Add(min(d, BeatInterval))
		for _, n := range w.nodes {
			n.Tick(w.now)
			n.Beat(w.now)
		}
		w.settle()
	}
}

func request(prompt uint64) *route.Request {
	hashes := make([]kv.LocalHash, 256)
	for i := range hashes {
		hashes[i] = kv.LocalHash(prompt<<32 + uint64(i))
	}
	return &route.Request{Model: "m", Stream: true, Prompts: []route.Prompt{{Space: space, Tokens: 4096, Hashes: hashes, Exact: len(hashes)}}}
}

// A call is a client's request.
type call struct {
	*route.Reservation
	node    *node
	cancel  func() bool
	answers int
	err     error
}

// submit does what the fleet does.
func (w *world) submit(n *node, req *route.Request) *call {
	c := &call{node: n}
	ready := func(res *route.Reservation, err error) { c.Reservation, c.err, c.answers = res, err, c.answers+1 }
	if held := n.Hold(w.now, req, ready); held != nil {
		c.cancel = held.Cancel
	} else if res, queued, err := n.router.Submit(w.now, req, ready); queued != nil {
		c.cancel = queued.Cancel
	} else {
		ready(res, err)
	}
	return c
}

func (n *node) status() (sum route.WorkerStatus) {
	for _, worker := range n.workers {
		s := worker.Status()
		sum.InFlight, sum.Mirrored, sum.Foreign = sum.InFlight+s.InFlight, sum.Mirrored+s.Mirrored, sum.Foreign+s.Foreign
		sum.PredictedBlocks += s.PredictedBlocks
	}
	return sum
}

func TestABurstAtSeveralRoutersSpreads(t *testing.T) {
	w := newWorld(t, 3, 9)
	var calls []*call
	for i := range 9 {
		calls = append(calls, w.submit(w.nodes[i%3], request(uint64(i))))
	}
	w.settle()
	for i, c := range calls {
		if c.Reservation == nil || c.Occupancy != 1 {
			t.Fatalf("request %d has no worker to itself", i)
		}
	}
	for _, n := range w.nodes {
		if s, stats := n.status(), n.Stats(); s.InFlight != 3 || s.Mirrored != 6 || stats.Guessed != 6 {
			t.Errorf("a router has %+v and %+v", s, stats)
		}
	}
}

func TestAConversationFindsItsWorkerThroughAnyRouter(t *testing.T) {
	w := newWorld(t, 3, 8)
	var home string
	for turn := range 6 {
		c := w.submit(w.nodes[turn%3], request(1))
		w.settle()
		if turn == 0 {
			home = c.Worker.ID()
		} else if c.Worker.ID() != home || c.PredictedTokens != 4096 {
			t.Errorf("turn %d went to %s with %d tokens predicted; the first went to %s", turn, c.Worker.ID(), c.PredictedTokens, home)
		}
		c.FirstToken(w.now)
		c.Release(w.now, served)
		w.pass(time.Minute)
	}
}

func TestReportedLoadIsNotCountedTwice(t *testing.T) {
	w := newWorld(t, 2, 1)
	pinned := request(1)
	pinned.Pin = "0"
	w.submit(w.nodes[0], pinned)
	w.submit(w.nodes[0], &route.Request{Model: "m", Light: true})
	w.settle()
	w.nodes[1].workers[0].ReportLoad(w.now, gauge.Load{Running: 5})
	if s := w.nodes[1].status(); s.InFlight != 0 || s.Mirrored != 2 || s.Foreign != 3 {
		t.Errorf("with 2 of the engine's 5 requests from another router: %+v", s)
	}
}

func TestRoutersShareOneQueue(t *testing.T) {
	w := newWorld(t, 3, 1)
	first := w.submit(w.nodes[0], request(1))
	urgent := request(3)
	urgent.Priority = 1
	low, cancelled, high := w.submit(w.nodes[0], request(2)), w.submit(w.nodes[1], urgent), w.submit(w.nodes[2], urgent)
	w.settle()
	if stats := w.nodes[0].router.Stats(); stats.Queued != 1 || stats.Waited != 1 {
		t.Errorf("a router counts others' waiters as its own: %+v", stats)
	}
	if !cancelled.cancel() {
		t.Fatal("a waiter cannot be cancelled")
	}
	w.settle()
	first.FirstToken(w.now)
	w.settle()
	if high.Reservation == nil || low.answers+cancelled.answers > 0 {
		t.Fatal("the higher priority at another router did not go next, and alone")
	}
	high.FirstToken(w.now)
	w.settle()
	if low.Reservation == nil {
		t.Error("the last request still waits")
	}
}

func TestARefusedRequestLeavesNothingBehind(t *testing.T) {
	w := newWorld(t, 2, 1)
	w.nodes[0].workers[0].SetRoutable(false)
	c := w.submit(w.nodes[0], request(1))
	w.settle()
	if s := w.nodes[1].status(); !errors.Is(c.err, route.ErrNoWorker) || s.Mirrored+s.PredictedBlocks > 0 {
		t.Errorf("the error is %v, and the other router has %+v", c.err, s)
	}
}

func TestTheNextStateMendsALostMessage(t *testing.T) {
	w := newWorld(t, 2, 1)
	c, other := w.submit(w.nodes[0], request(1)), w.nodes[1]
	w.settle()
	c.FirstToken(w.now)
	w.lose()
	next := w.submit(other, request(2))
	if w.settle(); next.answers > 0 {
		t.Fatal("a request did not wait for the prefill before it")
	}
	if w.pass(time.Millisecond); next.Reservation == nil {
		t.Fatal("a request still waits for a prefill that is over")
	}
	c.Release(w.now, served)
	w.lose()
	w.pass(BeatInterval)
	if s, stats := other.status(), other.Stats(); s.Mirrored != 0 || s.PredictedBlocks != 512 || stats.Lost != 2 || stats.Expired != 1 {
		t.Errorf("after a lost end: %+v, %+v", s, stats)
	}
}

func TestADeadRoutersRequestsExpire(t *testing.T) {
	w := newWorld(t, 2, 1)
	w.submit(w.nodes[1], request(1))
	w.submit(w.nodes[1], request(2))
	w.settle()
	w.nodes = w.nodes[:1]
	if w.pass(expiry); w.nodes[0].status().Mirrored == 0 {
		t.Error("they expired early")
	}
	w.pass(BeatInterval)
	if s, stats := w.nodes[0].status(), w.nodes[0].Stats(); s.Mirrored != 0 || stats.Peers+stats.Requests != 0 {
		t.Errorf("%+v, %+v", s, stats)
	}
}

func TestARouterThatLeavesIsForgottenAtOnce(t *testing.T) {
	w := newWorld(t, 2, 1)
	w.submit(w.nodes[1], request(1))
	w.settle()
	w.nodes[1].Leave()
	w.settle()
	alone := w.nodes[0]
	if c := w.submit(alone, request(2)); c.Reservation == nil || alone.status().Mirrored != 0 {
		t.Error("the router still waits for the other")
	}
	alone.Flush(func([]byte) { t.Error("a router with nobody to tell sent news") })
}

func TestADeadBusDelaysOnlyTheFirstRequests(t *testing.T) {
	w := newWorld(t, 2, 2)
	n := w.nodes[0]
	first := w.submit(n, request(1))
	if next := n.Tick(w.now); first.answers > 0 || next != w.now.Add(maxHold) {
		t.Fatalf("the request has %d answers, and the next tick is at %v", first.answers, next)
	}
	w.now = w.now.Add(maxHold)
	n.Tick(w.now)
	if second := w.submit(n, request(2)); first.Reservation == nil || second.Reservation == nil {
		t.Error("a request still waits for the bus")
	}
	if w.settle(); first.answers != 1 || w.nodes[1].status().Mirrored != 2 {
		t.Errorf("once the bus is back: %d answers, and %+v", first.answers, w.nodes[1].status())
	}
}

func TestAStalledBusHoldsBoundedNews(t *testing.T) {
	w := newWorld(t, 2, 1)
	for range maxNotes {
		w.submit(w.nodes[0], &route.Request{Model: "m", Light: true}).Release(w.now, served)
	}
	if stats := w.nodes[0].Stats(); stats.Unsent != maxNotes {
		t.Errorf("%+v", stats)
	}
}

// Messages are lost, repeated, delayed and reordered, and routers die.
func TestFaultsLeaveNoRequestBehind(t *testing.T) {
	for seed := range uint64(*seeds) {
		w, random := newWorld(t, 3, 4), rand.New(rand.NewPCG(seed, 0))
		var calls []*call
		for step := range 1500 {
			calls = w.misbehave(random, calls, step)
		}
		w.settle()
		w.pass(expiry + BeatInterval)
		for round := 0; len(calls) > 0; round++ {
			if round == 1000 {
				t.Fatalf("seed %d: %d requests never get a worker", seed, len(calls))
			}
			calls = slices.DeleteFunc(calls, func(c *call) bool { return c.answers > 0 && w.end(c) })
			w.pass(100 * time.Millisecond)
		}
		for _, n := range w.nodes {
			if s, stats := n.status(), n.Stats(); s.InFlight+s.Mirrored+stats.Requests+n.blocks+len(n.out.live) != 0 || stats.Peers != 2 || !n.Tick(w.now).IsZero() {
				t.Fatalf("seed %d: at rest a router has %+v, %+v", seed, s, stats)
			}
		}
	}
}

func (w *world) end(c *call) bool {
	if c.answers == 0 && !c.cancel() || c.answers > 1 || c.err != nil {
		w.t.Fatalf("a request has %d answers, and the error %v", c.answers, c.err)
	}
	c.Release(w.now, served)
	return true
}

// misbehave takes one random step, and returns the calls that are open.
func (w *world) misbehave(random *rand.Rand, calls []*call, step int) []*call {
	w.now = w.now.Add(time.Duration(random.IntN(4000)) * time.Microsecond)
	i := random.IntN(len(w.nodes))
	n := w.nodes[i]
	n.Tick(w.now)
	switch dice := random.IntN(100); {
	case step%400 == 399:
		w.nodes[i] = w.newNode()
		calls = slices.DeleteFunc(calls, func(c *call) bool { return c.node == n })
	case dice < 2:
		n.Beat(w.now)
	case dice < 10:
		calls = append(calls, w.submit(n, request(random.Uint64N(20))))
	case len(calls) == 0:
	case dice < 30:
		calls[random.IntN(len(calls))].FirstToken(w.now)
	case dice < 37:
		j := random.IntN(len(calls))
		w.end(calls[j])
		calls = slices.Delete(calls, j, j+1)
	}
	w.post()
	w.mail = slices.DeleteFunc(w.mail, func(l letter) bool {
		fate := random.IntN(10)
		if fate >= 3 {
			w.deliver(l)
		}
		return fate == 0 || fate > 3
	})
	return calls
}

// BenchmarkRequest times all the routers' work for one request of 256 blocks.
func BenchmarkRequest(b *testing.B) {
	for _, routers := range []int{1, 3} {
		b.Run(strconv.Itoa(routers)+"routers", func(b *testing.B) {
			w := newWorld(b, routers, 64)
			for turn := 0; b.Loop(); turn++ {
				c := w.submit(w.nodes[turn%routers], request(uint64(turn%512)))
				w.settle()
				w.now = w.now.Add(10 * time.Millisecond)
				c.FirstToken(w.now)
				c.Release(w.now, served)
				w.settle()
			}
		})
	}
}

// One router has a queue that does not grow, and never places the other's requests.
func TestOnlyAPeersLostRequestsShowAnOverload(t *testing.T) {
	for _, ending := range []string{"served", "failed", "cancelled"} {
		w := newWorld(t, 0, 1)
		w.objective.TTFT = time.Second
		w.nodes = []*node{w.newNode(), w.newNode()}
		w.pass(BeatInterval)
		watcher, peer := w.nodes[0], w.nodes[1]
		for i := range uint64(8) {
			w.submit(watcher, request(i))
		}
		w.settle()
		peer.workers[0].Remove()
		unknown, err := peer.router.Add(route.WorkerConfig{ID: "unknown", Models: []string{"m"}, Space: space})
		if err != nil {
			t.Fatal(err)
		}
		unknown.SetRoutable(ending != "failed")
		overloaded := false
		for i := range uint64(600) {
			c := w.submit(peer, request(100+i))
			if ending == "cancelled" {
				c.cancel()
			}
			w.pass(100 * time.Millisecond)
			if (c.Reservation != nil) != (ending == "served") || (c.err != nil) != (ending == "failed") {
				t.Fatalf("request %d was to be %s, and is %+v", i, ending, c)
			}
			c.Release(w.now, served)
			overloaded = overloaded || len(watcher.router.Overloads(w.now)) > 0
		}
		if overloaded != (ending == "cancelled") {
			t.Errorf("with the peer's requests %s, overloaded is %v", ending, overloaded)
		}
	}
}

func TestChoicesTeachEveryRouterTheSameSpeed(t *testing.T) {
	teach := func(choices int) (own, mirrored float64) {
		w := newWorld(t, 2, 1)
		for i := range uint64(30) {
			req := request(i)
			req.Choices = choices
			c := w.submit(w.nodes[0], req)
			w.settle()
			w.pass(400 * time.Millisecond)
			c.FirstToken(w.now)
			w.settle()
			w.pass(2 * time.Second)
			outcome := route.Outcome{Served: true}
			if i%2 == 0 {
				outcome.OutputTokens = 61 * choices
			} else {
				c.Progress(61 * choices)
			}
			c.Release(w.now, outcome)
			w.settle()
		}
		return w.nodes[0].workers[0].Status().DecodeTokensPerSecond, w.nodes[1].workers[0].Status().DecodeTokensPerSecond
	}
	want, _ := teach(1)
	if own, mirrored := teach(8); want < 27 || want > 33 || own != want || mirrored != want {
		t.Errorf("at 30 steps a second, one choice taught %v, and eight taught %v here and %v to the peer", want, own, mirrored)
	}
}

func TestARequestWithAnAllowListIsSharedOnceItHasAWorker(t *testing.T) {
	w := newWorld(t, 2, 4)
	req := request(1)
	req.Only = []string{"2"}
	c := w.submit(w.nodes[0], req)
	if c.Reservation == nil || c.Worker.ID() != "2" {
		t.Fatalf("before the bus has run, the request has %+v", c.Reservation)
	}
	w.settle()
	if peer := w.nodes[1]; peer.workers[2].Status().Mirrored != 1 || peer.Stats().Corrected != 0 {
		t.Errorf("the peer has %+v and %+v", peer.workers[2].Status(), peer.Stats())
	}
}
