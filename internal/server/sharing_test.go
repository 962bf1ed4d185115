package server_test

import (
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/store/peer"
	"github.com/stoker-llm/stoker/internal/store/storetest"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

// A history is so long that computing it would take seconds, and no fetch of it is given up on a busy machine.
const historyBlock, historyBlocks = 256, 120

// A machine is a store and an engine. The engine is a mock behind a front, which does for the history what a connector would.
type machine struct {
	id, spec  string
	store     *storetest.Server
	connector storetest.Engine
	front     *httptest.Server
}

// A sharingRig has three machines whose stores are peers.
type sharingRig struct {
	*rig
	machines [3]*machine
	history  []kv.LocalHash
	body     object
	// patience is how long a front waits for the history. A connector's is milliseconds, which a busy machine does not keep to.
	patience atomic.Int64
	lookedUp atomic.Pointer[time.Time]
}

func startSharing(t *testing.T, agents bool, edit func(i int, peers *peer.Config, engine *wire.Engine)) *sharingRig {
	tokens := make([]uint32, historyBlocks*historyBlock+1)
	for i := range tokens {
		tokens[i] = uint32(100 + i%199)
	}
	r := &sharingRig{history: kv.Hasher{BlockSize: historyBlock}.Append(nil, tokens), body: object{"model": builtin.Model, "prompt": tokens, "max_tokens": 1}}
	r.patience.Store(int64(30 * time.Second))
	_, urls := startMocks(t, len(r.machines), mock.Config{BlockSize: historyBlock})
	var listeners []net.Listener
	var addresses, specs []string
	for range r.machines {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		listeners, addresses = append(listeners, listener), append(addresses, listener.Addr().String())
	}
	for i := range r.machines {
		m := new(machine)
		m.front = httptest.NewServer(r.front(m, urls[i]))
		t.Cleanup(m.front.Close)
		m.id = id(m.front.URL)
		peers := peer.Config{Listener: listeners[i], Peers: addresses, Patience: time.Minute, ProbeBytes: 1 << 20, Secret: func() string { return "the secret of the fleet" }}
		engine := wire.Engine{Worker: m.id, Model: "m", BlockTokens: historyBlock, Awaits: true, Traits: []gauge.Trait{{Name: "weights", Value: "m"}}}
		if edit != nil {
			edit(i, &peers, &engine)
		}
		m.store = storetest.StartWithPeers(t, peers)
		m.connector, m.spec = m.store.Connect(engine), m.front.URL+",store="+m.store.Socket
		m.connector.Put(kv.LocalHash(i)) // An empty store would pull the history unasked.
		r.machines[i], specs = m, append(specs, m.spec)
	}
	r.rig = startSpecs(t, agents, specs, []string{r.machines[0].id, r.machines[1].id, r.machines[2].id})
	return r
}

func startSpecs(t *testing.T, agents bool, specs, ids []string) *rig {
	if !agents {
		return start(t, specs)
	}
	busURL := bustest.Start(t).URL
	for _, spec := range specs {
		startAgent(t, busURL, spec)
	}
	r := startCold(t, nil, joining(busURL))
	for _, id := range ids {
		r.awaitState(id, health.Ready)
	}
	return r
}

var cachedCount = regexp.MustCompile(`"cached_tokens":\d+`)

// front looks the history up in the machine's store before the engine gets a completion, and has the reply count what it found.
func (r *sharingRig) front(m *machine, engine string) http.Handler {
	target, _ := url.Parse(engine)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = &http.Transport{DisableKeepAlives: true}
	proxy.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path != "/v1/completions" || req.ContentLength < historyBlocks*historyBlock {
			proxy.ServeHTTP(w, req)
			return
		}
		began, reply := time.Now(), httptest.NewRecorder()
		r.lookedUp.Store(&began)
		found := m.connector.Holds(r.history...)
		for ; found < historyBlocks && time.Since(began) < time.Duration(r.patience.Load()); found = m.connector.Holds(r.history...) {
			time.Sleep(5 * time.Millisecond)
		}
		proxy.ServeHTTP(reply, req)
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(cachedCount.ReplaceAll(reply.Body.Bytes(), []byte(`"cached_tokens":`+strconv.Itoa(found*historyBlock))))
	})
}

// awaitFetch waits until /explain says that one machine would fetch the whole history from another.
func (r *sharingRig) awaitFetch(to, from *machine) {
	r.t.Helper()
	r.await("a fetch in /explain", func() bool {
		c := r.do(http.MethodPost, r.AdminURL+"/explain", r.body).get(`workers.#(id=="` + to.id + `")`)
		return c.Get("cached_tokens.fetched").Int() == historyBlocks*historyBlock && c.Get("fetched_from").Str == from.id
	})
}

// wantAccount waits for the one request to be counted.
func (r *sharingRig) wantAccount(want map[string]int64) {
	r.t.Helper()
	var account reply
	r.await("the account", func() bool {
		account = r.do(http.MethodGet, r.AdminURL+"/misses", nil)
		return account.get("prompt_tokens").Int() > 0
	})
	for _, field := range []string{"hit", "fetched", "elsewhere", "unfetched", "mispredicted", "evicted"} {
		if got := account.get(field).Int(); got != want[field] {
			r.t.Errorf("%s is %d, want %d", field, got, want[field])
		}
	}
	for _, result := range []string{"fetched", "unfetched"} {
		if got := r.metric("stoker_fetch_tokens_total", `"`+result+`"`); got != float64(want[result]) {
			r.t.Errorf("the metric has %v %s, want %d", got, result, want[result])
		}
	}
}

func TestARequestAwayFromItsHistoryFetchesIt(t *testing.T) {
	const tokens = historyBlocks * historyBlock
	bothWays(t, func(t *testing.T, agents bool) {
		r := startSharing(t, agents, nil)
		source, chosen, other := r.machines[0], r.machines[1], r.machines[2]
		source.connector.Put(r.history...)
		r.awaitFetch(chosen, source)
		r.awaitFetch(other, source)
		if w := r.workers()[chosen.id]; !w.ServesPeers || w.FetchSpeed == 0 {
			t.Errorf("the worker is %+v", w)
		}
		var receipts atomic.Int64
		if agents {
			if _, err := r.Bus.Subscribe(r.Bus.Subject("reply.*.hint.*"), func(bus.Message) error { receipts.Add(1); return nil }); err != nil {
				t.Fatal(err)
			}
			defer r.await("the agent's receipt", func() bool { return receipts.Load() > 0 })
		}

		if got := r.ok("/v1/completions", r.body, "X-Stoker-Worker", chosen.id); got.predicted() != tokens {
			t.Errorf("%d tokens were predicted", got.predicted())
		}
		r.wantAccount(map[string]int64{"hit": tokens, "fetched": tokens})
		r.await("the decision", func() bool { return r.do(http.MethodGet, r.AdminURL+"/decisions", nil).get("decisions.#").Int() == 1 })
		if d := r.do(http.MethodGet, r.AdminURL+"/decisions", nil).get("decisions.0"); d.Get("fetched_tokens").Int() != tokens || d.Get("fetched_from").Str != source.id {
			t.Errorf("the decision is %s", d)
		}
		if n := other.connector.Holds(r.history...); n != 0 {
			t.Errorf("a store that got no request has fetched %d blocks", n)
		}
	})
}

func TestAStoreIsASourceAfterItsEngineHasDied(t *testing.T) {
	const tokens = historyBlocks * historyBlock
	bothWays(t, func(t *testing.T, agents bool) {
		r := startSharing(t, agents, nil)
		source, chosen := r.machines[0], r.machines[1]
		source.connector.Put(r.history...)
		r.awaitFetch(chosen, source)
		source.front.CloseClientConnections()
		source.front.Close()
		source.connector.Close()
		r.awaitState(source.id, map[bool]health.State{false: health.Down, true: ""}[agents])
		polls := r.Doctor.Polls()
		r.await("the router's own checks", func() bool { return r.Doctor.Polls() > polls+4 })

		r.awaitFetch(chosen, source)
		r.ok("/v1/completions", r.body, "X-Stoker-Worker", chosen.id)
		r.wantAccount(map[string]int64{"hit": tokens, "fetched": tokens})
	})
}

func TestALostHintHoldsItsRequestBrieflyAndIsToldApart(t *testing.T) {
	t.Parallel()
	const tokens = historyBlocks * historyBlock
	r := startSharing(t, false, nil)
	source, chosen := r.machines[0], r.machines[1]
	source.connector.Put(r.history...)
	r.awaitFetch(chosen, source)
	r.patience.Store(0)
	var heldUntil atomic.Pointer[time.Time]
	r.Fleet.Worker(chosen.id).SetHintPath(func(hint gauge.Prefetch) <-chan struct{} {
		heldUntil.Store(new(time.Now().Add(min(time.Duration(hint.Worth*float64(time.Second))/20, 250*time.Millisecond))))
		return make(chan struct{}) // It never arrives.
	})
	r.ok("/v1/completions", r.body, "X-Stoker-Worker", chosen.id)
	if early := heldUntil.Load().Sub(*r.lookedUp.Load()); early > 0 {
		t.Errorf("the request went ahead of its hint, %v too soon", early)
	}
	r.wantAccount(map[string]int64{"elsewhere": tokens, "unfetched": tokens})
}

func TestStoresThatCannotShareAreNamed(t *testing.T) {
	type fault struct {
		edit  func(*peer.Config, *wire.Engine)
		words string
	}
	together(t, map[string]fault{
		"another secret": {func(p *peer.Config, _ *wire.Engine) {
			p.Secret = func() string { return "the secret of another fleet" }
		}, "secret"},
		"other weights": {func(_ *peer.Config, e *wire.Engine) { e.Model, e.Traits[0].Value = "n", "n" }, `in weights ("n" against "m")`},
		"old connector": {func(_ *peer.Config, e *wire.Engine) { e.Awaits, e.Traits = false, nil }, "too old"},
	}, func(t *testing.T, f fault) {
		r := startSharing(t, false, func(i int, peers *peer.Config, engine *wire.Engine) {
			if i == 0 {
				f.edit(peers, engine)
			}
		})
		r.await("the finding", func() bool {
			return slices.ContainsFunc(r.findings(), func(found diagnose.Finding) bool {
				return found.Kind == diagnose.CannotShare && slices.Contains(found.Workers, r.machines[0].id) && strings.Contains(found.Problem, f.words)
			})
		})
	})
}

func TestAWorkerThatWasHeldForItsStoreComesBack(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	engines, urls := startStoppable(t, 1, mock.Config{})
	store, worker, busURL := storetest.StartWithPeers(t, peer.Config{Listener: listener}), id(urls[0]), bustest.Start(t).URL
	store.Connect(wire.Engine{Worker: worker, Model: "m", Awaits: true}).Put(1, 2, 3)
	startAgent(t, busURL, urls[0]+",store="+store.Socket)
	r := startCold(t, nil, joining(busURL))
	r.await("the store's report", func() bool { return r.workers()[worker].ServesPeers })
	held := r.Fleet.Worker(worker)

	engines[0].Close()
	r.await("the router to find the engine dead", func() bool { return held.Status().Problem != "" || held.Gone() })
	restarted, err := engines[0].Restart()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(restarted.Close)
	r.await("the worker", func() bool {
		w := r.workers()[worker]
		return w.State == health.Ready && w.ServesPeers && w.HostBlocks == 3
	})
	if r.ok(chatPath, chat("Hi")); held.Gone() {
		t.Error("the worker was removed while its store served")
	}
}

func TestADrainedWorkersConversationGoesOnFromItsStore(t *testing.T) {
	tokens := make([]uint32, 20*historyBlock+1)
	for i := range tokens {
		tokens[i] = uint32(100 + i%199)
	}
	body := object{"model": builtin.Model, "prompt": tokens, "max_tokens": 1}
	bothWays(t, func(t *testing.T, agents bool) {
		dir, err := os.MkdirTemp("", "store") // One under t.TempDir can be too long for a socket.
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { os.RemoveAll(dir) })
		network := mock.NewNetwork(1e6, 1)
		var specs, ids []string
		for range 2 {
			socket := filepath.Join(dir, strconv.Itoa(len(specs)))
			engines, urls := startMocks(t, 1, mock.Config{BlockSize: historyBlock, Speedup: 1, HostTokens: 1 << 16, Network: network, StoreSocket: socket})
			specs, ids = append(specs, engines[0].Spec()), append(ids, id(urls[0]))
		}
		r := startSpecs(t, agents, specs, ids)
		r.ok("/v1/completions", body, "X-Stoker-Worker", ids[0])
		r.await("a fetch in /explain", func() bool {
			return r.do(http.MethodPost, r.AdminURL+"/explain", body).get(`workers.#(id=="`+ids[1]+`").fetched_from`).Str == ids[0]
		})
		<-r.Fleet.Worker(ids[0]).Drain()
		if _, listed := r.workers()[ids[0]]; listed {
			t.Error("the drained worker is still listed")
		}
		r.ok("/v1/completions", body)
		r.await("the decision", func() bool { return r.do(http.MethodGet, r.AdminURL+"/decisions", nil).get("decisions.#").Int() == 2 })
		if n := r.do(http.MethodGet, r.AdminURL+"/decisions", nil).get(`decisions.#(worker=="` + ids[1] + `").fetched_tokens`).Int(); n != 20*historyBlock {
			t.Errorf("%d tokens were fetched", n)
		}
	})
}
