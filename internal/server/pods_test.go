package server_test

import (
	"fmt"
	"maps"
	"net"
	"net/http"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

type podStates = map[string]health.State

const (
	readyPath, deletedPath = "status.conditions.0.status", "metadata.deletionTimestamp"
	deletedAt, leavingCost = "2026-01-02T00:00:00Z", "-786537"
)

func portOfURL(url string) int {
	port, _ := strconv.Atoi(url[strings.LastIndexByte(url, ':')+1:])
	return port
}

func (r *rig) awaitFleet(want podStates) {
	r.t.Helper()
	r.await(fmt.Sprint("the fleet to be ", want), func() bool {
		got := podStates{}
		for _, w := range r.Fleet.Workers() {
			got[w.ID] = w.Status().State
		}
		return maps.Equal(got, want)
	})
}

// sitOutPolls gives what must not happen its chance.
func (r *rig) sitOutPolls(n int) {
	r.t.Helper()
	goal := r.Doctor.Polls() + n
	r.await("more polls", func() bool { return r.Doctor.Polls() >= goal })
}

func (r *rig) hasPodFinding(kind, text string) bool {
	return slices.ContainsFunc(r.Doctor.Findings(), func(f diagnose.Finding) bool {
		return f.Kind == kind && strings.Contains(f.Problem+f.Cure, text)
	})
}

func (r *rig) awaitPodFinding(kind, text string) {
	r.t.Helper()
	r.await(kind+": "+text, func() bool { return r.hasPodFinding(kind, text) })
}

// holdStream starts a stream that waits in a paused engine, and returns what lets it finish.
func (r *rig) holdStream(engine *mock.Server, worker string) (finish func()) {
	engine.Pause()
	done := make(chan reply)
	go func() { done <- r.post(chatPath, with(chat(words(9, 20)), "stream", true), "X-Stoker-Worker", worker) }()
	r.await("the stream", func() bool { return engine.Stats().Running+engine.Stats().Waiting > 0 })
	return func() {
		r.t.Helper()
		engine.Resume()
		if got := <-done; got.worker() != worker || !strings.HasSuffix(got.body, "data: [DONE]\n\n") || strings.Contains(got.body, `"error"`) {
			r.t.Errorf("the stream on %s ended on %s with %d %s", worker, got.worker(), got.status, got.body)
		}
	}
}

func TestPodsAreFollowedThroughTheirLives(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 3, mock.Config{APIKey: "secret"})
	c := startCluster(t)
	c.set("pods/a", podAt(urls[0]))
	c.set("pods/b", podAt(urls[1]))
	c.set("pods/c", podAt(urls[2], readyPath, "False"))
	c.set("pods/evicted", podAt(urls[2], "status.phase", "Failed"))
	r := startCold(t, nil, c.following(kube.Config{}), func(c *server.Config) { c.EngineKey = "secret" })
	r.awaitFleet(podStates{"a": health.Ready, "b": health.Ready})
	body := chat(words(1, 500))
	r.store(body, "a")
	if got := r.post(chatPath, with(chat("Hi"), "model", "typo")); got.status != http.StatusNotFound {
		t.Errorf("a wrong model gets %d while one more pod of a known workload starts", got.status)
	}

	finish := r.holdStream(engines[0], "a")
	c.edit("pods/a", readyPath, "False")
	r.awaitFleet(podStates{"a": health.Down, "b": health.Ready})
	if got := r.ok(chatPath, body).worker(); got != "b" || r.workers()["a"].IndexedBlocks == 0 {
		t.Errorf("with a not ready, its conversation went to %s, and it has %+v", got, r.workers()["a"])
	}
	finish()
	c.edit("pods/b", readyPath, "False") // As all are when the control plane loses touch with the nodes.
	r.awaitFleet(podStates{"a": health.Down, "b": health.Down})
	r.ok(chatPath, body)
	c.edit("pods/a", readyPath, "True", "status.conditions.0.lastTransitionTime", deletedAt)
	c.edit("pods/b", readyPath, "True")
	r.awaitFleet(podStates{"a": health.Ready, "b": health.Ready})
	if pod := r.Pods.Pods()[0]; r.cached(body, "a").Device < 480 || pod.Ready.Sub(pod.Created) != 90*time.Second {
		t.Errorf("a has lost its index or its first readiness: %+v, %+v", r.cached(body, "a"), pod)
	}

	finish = r.holdStream(engines[0], "a")
	c.edit("pods/a", deletedPath, deletedAt)
	r.awaitFleet(podStates{"a": health.Draining, "b": health.Ready})
	c.set("pods/d", podAt(urls[0])) // It has a's address.
	r.awaitFleet(podStates{"a": health.Draining, "b": health.Ready, "d": health.Ready})
	finish()
	c.edit("pods/b", "metadata.labels.app", "debugging")
	r.awaitFleet(podStates{"d": health.Ready})
}

func TestPodsThatComeBackUnderTheirNamesAreNewEngines(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 1, mock.Config{})
	listen := "[::1]:" + testenv.Port(t)
	if probe, err := net.Listen("tcp", listen); err != nil {
		listen = ""
		t.Log("there is no IPv6 here, so the new address is IPv4")
	} else {
		probe.Close()
	}
	_, next := startMocks(t, 1, mock.Config{Listen: listen})
	c := startCluster(t)
	c.set("pods/vllm-0", podAt(urls[0]))
	r := startCold(t, nil, c.following(kube.Config{}))
	r.awaitFleet(podStates{"vllm-0": health.Ready})
	body := chat(words(1, 500))
	r.store(body, "vllm-0")

	c.set("pods/vllm-0", podAt(next[0])) // The router has missed all that came between.
	r.await("the new address, and an empty index", func() bool {
		return r.workers()["vllm-0"].URL == next[0] && r.cached(body, "vllm-0").Device == 0
	})
	engines[0].Close()
	r.awaitFleet(podStates{"vllm-0": health.Ready})
	r.store(body, "vllm-0")
	c.set("pods/vllm-0", podAt(next[0], readyPath, "False"))
	r.awaitFleet(podStates{})
}

func TestPodsGetARotatedEngineKey(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{APIKey: "new"})
	c := startCluster(t)
	c.set("pods/a", podAt(urls[0]))
	r := startCold(t, nil, c.following(kube.Config{}), func(c *server.Config) { c.EngineKey = "old" })
	r.await("the refusal", func() bool { return strings.Contains(r.workers()["a"].Problem, "401") })
	r.Fleet.SetEngineKey("new")
	r.awaitFleet(podStates{"a": health.Ready})
	c.edit("pods/a", "metadata.labels.stoker/role", "both")
	r.await("the new settings", func() bool { return strings.Contains(r.log.String(), "role=both") })
	r.ok(chatPath, chat("Hi"))
}

func TestPodsStayWhileTheAPIServerIsAway(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 3, mock.Config{})
	c := startCluster(t)
	c.set("pods/a", podAt(urls[0]))
	c.refuse(http.StatusServiceUnavailable, "list pods", "watch pods")
	r := start(t, []string{urls[2] + ",id=typed"}, c.following(kube.Config{}))
	typo := with(chat("Hi"), "model", "typo")
	if got := r.post(chatPath, typo); got.status != http.StatusServiceUnavailable || !strings.Contains(got.body, "Kubernetes has not listed") {
		t.Errorf("before the first list, a model gets %d %s", got.status, got.body)
	}
	c.refuse(0, "list pods", "watch pods")
	before := podStates{"a": health.Ready, "typed": health.Ready}
	r.awaitFleet(before)
	r.await("a wrong name to be unknown", func() bool { return r.post(chatPath, typo).status == http.StatusNotFound })

	c.refuse(http.StatusServiceUnavailable, "list pods", "watch pods")
	c.set("pods/a", "")
	c.set("pods/b", podAt(urls[1]))
	c.set("pods/also-typed", podAt(urls[2]))
	c.compact()
	r.await("the finding", func() bool {
		return r.hasPodFinding(kube.Unreachable, "last list") && r.metric("stoker_discovery_failing_sources") == 1
	})
	r.awaitFleet(before)
	c.refuse(0, "list pods", "watch pods")
	r.awaitFleet(podStates{"b": health.Ready, "typed": health.Ready})
	r.await("the finding to clear", func() bool {
		return !r.hasPodFinding(kube.Unreachable, "") && r.metric("stoker_discovery_failing_sources") == 0
	})
}

func TestPodsAreListedAgainWhenAWatchHasExpired(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	c := startCluster(t)
	c.set("pods/a", podAt(urls[0]))
	r := startCold(t, nil, c.following(kube.Config{}))
	r.await("the watch", func() bool { return c.count("watch pods") == 1 })
	c.change(func() {
		c.write("pods/b", edited(c.objects["pods/a"], "metadata.name", "b"))
		c.write("pods/a", "")
		c.expired = len(c.history)
	})
	r.awaitFleet(podStates{"b": health.Ready})
	if strings.Contains(r.log.String(), kube.Unreachable) {
		t.Error("an expired watch was taken for a fault")
	}
}

func poolOf(app string, ports ...int) string {
	pool := `{"apiVersion":"inference.networking.k8s.io/v1","kind":"InferencePool","spec":{"selector":{"matchLabels":{"app":"` + app + `"}}}}`
	for _, port := range ports {
		pool = edited(pool, "spec.targetPorts.-1", object{"number": port})
	}
	return pool
}

func TestPodsFollowTheirInferencePool(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 2, mock.Config{})
	one, two := portOfURL(urls[0]), portOfURL(urls[1])
	first, second := fmt.Sprint("a:", one), fmt.Sprint("a:", two)
	c := startCluster(t)
	c.set("pods/a", podAt(urls[0]))
	c.set("pods/b", podAt(urls[0], "metadata.labels.app", "next"))
	c.set("inferencepools/another", poolOf("next", one))
	r := startCold(t, nil, c.following(kube.Config{Pool: "chat"}))
	r.awaitPodFinding(kube.NoPool, "There is no InferencePool chat in the namespace llm.")

	c.set("inferencepools/chat", poolOf("vllm", one, two))
	r.awaitFleet(podStates{first: health.Ready, second: health.Ready})
	c.edit("pods/a", `metadata.annotations.inference\.networking\.k8s\.io/active-ports`, fmt.Sprint("9, ", two))
	r.awaitFleet(podStates{second: health.Ready})
	c.edit("pods/a", `metadata.annotations.llm-d\.ai/active-ports`, strconv.Itoa(one))
	r.awaitFleet(podStates{first: health.Ready})

	c.set("inferencepools/chat", poolOf("next", two))
	r.awaitFleet(podStates{"b": health.Ready})
	c.set("inferencepools/chat", "")
	r.awaitPodFinding(kube.NoPool, "its last selector and ports stay")
	if got := r.workers()["b"]; got.URL != urls[1] || got.State != health.Ready {
		t.Errorf("with its pool gone, b is %+v", got)
	}
}

func TestPodsThatCannotBeUsedAreNamedOnce(t *testing.T) {
	t.Parallel()
	host, _ := os.Hostname()
	selector, pool := kube.Config{}, kube.Config{Pool: "chat"}
	closed := "http://127.0.0.1:" + testenv.Port(t)
	refusing := func(status int, call string) func(*cluster, *rig) {
		return func(c *cluster, _ *rig) { c.set("pods/a", podAt("")); c.refuse(status, call) }
	}
	having := func(pod string) func(*cluster, *rig) { return func(c *cluster, _ *rig) { c.set("pods/a", pod) } }
	tests := map[string]struct {
		settings   kube.Config
		arrange    func(*cluster, *rig)
		kind, text string
	}{
		"no match":      {kube.Config{Selector: "app=vlm"}, having(podAt("")), kube.NoPods, "No pod in the namespace llm matches"},
		"no list":       {selector, refusing(403, "list pods"), kube.Forbidden, "cannot list pods"},
		"no watch":      {selector, refusing(403, "watch pods"), kube.Forbidden, "list and watch on pods"},
		"no patch":      {kube.Config{DeletionCost: true}, refusing(403, "patch pods"), kube.Forbidden, "patch on pods"},
		"no pool right": {pool, refusing(403, "list inferencepools"), kube.Forbidden, "on inferencepools.inference.networking.k8s.io"},
		"bad token":     {selector, refusing(401, "list pods"), kube.Forbidden, "credentials"},
		"no definition": {pool, refusing(404, "list inferencepools"), kube.NoPool, "no definition of InferencePool"},
		"wrong port": {
			kube.Config{Port: portOfURL(closed)}, having(podAt(closed, "spec.containers.0.ports.0.containerPort", 30000)),
			kube.PodUnusable, fmt.Sprintf("no engine answers on its port %d, and it declares 30000", portOfURL(closed)),
		},
		"which port": {
			selector, having(podAt(closed, "spec.containers.0.ports", []object{{"containerPort": 1}, {"containerPort": 2}})),
			kube.PodUnusable, "declares the ports 1, 2 and none",
		},
		"bad role":     {selector, having(podAt("", "metadata.labels.stoker/role", "decoder")), kube.PodUnusable, "stoker/role=decoder"},
		"silent agent": {selector, having(podAt(closed, agentContainer...)), kube.PodUnusable, "no agent has registered"},
		"h2c": {pool, func(c *cluster, _ *rig) {
			c.set("inferencepools/chat", edited(poolOf("vllm", portOfURL(closed)), "spec.appProtocol", "kubernetes.io/h2c"))
			c.set("pods/a", podAt(closed))
		}, kube.PodUnusable, "kubernetes.io/h2c"},
		"routers": {selector, func(c *cluster, r *rig) { c.set("pods/"+host, podAt(r.URL)) }, kube.PodUnusable, "matches routers"},
	}
	routers := map[string]*rig{} // They wait side by side.
	for name, test := range tests {
		c := startCluster(t)
		if name != "routers" { // A refusal must come before the router's first call.
			test.arrange(c, nil)
		}
		routers[name] = startCold(t, nil, c.following(test.settings), func(c *server.Config) {
			if name == "silent agent" {
				c.Bus.Listen = "127.0.0.1:0"
			}
		})
		if name == "routers" {
			test.arrange(c, routers[name])
		}
	}
	for name, test := range tests {
		routers[name].awaitPodFinding(test.kind, test.text)
	}
	routers["routers"].sitOutPolls(5)
	for name, test := range tests {
		r := routers[name]
		if lines, count := strings.Count(r.log.String(), test.text), r.metric("stoker_findings", test.kind); lines != 1 || count == 0 {
			t.Errorf("%s: %q has %d lines in the log, and a count of %v", name, test.text, lines, count)
		}
	}
	if workers := routers["routers"].workers(); len(workers) > 0 {
		t.Errorf("a router has itself as a worker: %v", workers)
	}
}

func TestPodsAreDescribedForScaling(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 2, mock.Config{Role: gauge.Both})
	const llmdRole = `metadata.labels.llm-d\.ai/role`
	c := startCluster(t)
	c.set("pods/a", podAt(urls[0], llmdRole, "decode", "status.containerStatuses", []object{{"restartCount": 1}}))
	c.set("pods/b", podAt("", "status.conditions", []object{{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}}))
	c.set("pods/c", podAt("", "status.initContainerStatuses.0.state.waiting.reason", "ImagePullBackOff", deletedPath, deletedAt))
	c.set("pods/d", podAt("", "status.containerStatuses.0.restartCount", 3, "metadata.ownerReferences", nil))
	c.set("pods/encoder", podAt(urls[1], llmdRole, "encode"))
	r := startCold(t, nil, c.following(kube.Config{}))
	created := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC).Local()
	want := []kube.Pod{
		{Name: "a", Workload: "vllm", Workers: []string{"a"}, Created: created, Ready: created.Add(90 * time.Second), Restarted: true},
		{Name: "b", Workload: "vllm", Created: created, Stuck: "Unschedulable"},
		{Name: "c", Workload: "vllm", Created: created, Stuck: "ImagePullBackOff", Deleting: true},
		{Name: "d", Workload: "d", Created: created, Restarted: true, Stuck: "CrashLoopBackOff"},
	}
	r.await("the pods", func() bool { return len(r.Pods.Pods()) > 0 })
	if got := r.Pods.Pods(); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}

	r.awaitFleet(podStates{"a": health.Ready})
	c.set("pods/new", podAt("", "metadata.ownerReferences.0.name", "embed-5d8f", "metadata.creationTimestamp", time.Now()))
	r.await("the new workload's model to be awaited", func() bool {
		return strings.Contains(r.post(chatPath, with(chat("Hi"), "model", "embed")).body, "the pod new has not yet said")
	})

	c.set("pods/p", podAt(urls[1], llmdRole, "prefill")) // Only now does a's label count.
	r.await("the roles", func() bool {
		p := r.Fleet.Worker("p")
		return p != nil && p.Pairing().Role == gauge.Prefill && r.Fleet.Worker("a").Pairing().Role == gauge.Decode
	})
}

var agentContainer = []any{"spec.containers.1", object{"args": []string{"agent"}, "env": []object{{"name": "STOKER_WORKER"}}}}

func TestPodsWithAgentsAreOneWorkerEach(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 3, mock.Config{})
	c := startCluster(t)
	c.set("pods/a", podAt(urls[0], agentContainer...))
	c.set("pods/b", podAt(urls[1])) // The agents of b and c do not show in their specs.
	c.set("pods/c", podAt(urls[2]))
	r := startCold(t, nil, c.following(kube.Config{DeletionCost: true}), func(c *server.Config) { c.Bus.Listen = "127.0.0.1:0" })
	r.awaitFleet(podStates{"b": health.Ready, "c": health.Ready})
	startAgent(t, r.Bus.URL(), urls[0]+",id=a")
	finish := r.holdStream(engines[1], "b")
	leaver := startAgent(t, r.Bus.URL(), urls[1]+",id=b")
	startAgent(t, r.Bus.URL(), urls[2]+",id=named-otherwise")
	r.await("the agents", func() bool { return r.Roster.Stats().Workers == 3 })
	r.awaitFleet(podStates{"a": health.Ready, "b": health.Ready, "named-otherwise": health.Ready})
	finish()
	r.await("the cost", func() bool {
		r.Pods.MarkLeaving([]string{"named-otherwise"})
		return c.cost("c") == leavingCost
	})

	leaver.Drain(t.Context())
	r.awaitFleet(podStates{"a": health.Ready, "named-otherwise": health.Ready})
	c.edit("pods/a", readyPath, "False") // As when an agent has lost its bus.
	r.sitOutPolls(7)
	r.awaitFleet(podStates{"a": health.Ready, "named-otherwise": health.Ready})

	finish = r.holdStream(engines[0], "a")
	c.edit("pods/a", deletedPath, deletedAt)
	r.awaitFleet(podStates{"a": health.Draining, "named-otherwise": health.Ready})
	finish()
	r.awaitFleet(podStates{"named-otherwise": health.Ready})
	if strings.Contains(r.log.String(), "level=ERROR") {
		t.Error("an agent was refused")
	}
}

func TestPodsThatShouldLeaveGetADeletionCost(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{})
	c := startCluster(t)
	c.set("pods/a", podAt(urls[0]))
	c.set("pods/b", podAt(urls[0]))
	c.set("pods/priced", podAt(urls[0], costPath, "100"))
	c.set("pods/stateful", podAt(urls[0], "metadata.ownerReferences.0.kind", "StatefulSet"))
	c.set("pods/stray", podAt(urls[0], costPath, leavingCost))
	quickly := func(c *server.Config) { c.Fleet.PollInterval = 40 * time.Millisecond }
	one, two := startCold(t, nil, c.following(kube.Config{DeletionCost: true}), quickly), startCold(t, nil, c.following(kube.Config{DeletionCost: true}), quickly)
	without := startCold(t, nil, c.following(kube.Config{}))
	without.Pods.MarkLeaving([]string{"a", "b"})
	mark := func(byOne, byTwo []string, want ...string) {
		t.Helper()
		one.await(fmt.Sprintf("the costs %q", want), func() bool {
			one.Pods.MarkLeaving(byOne) // Again and again, since a router's own advice names nobody once.
			two.Pods.MarkLeaving(byTwo)
			return slices.Equal([]string{c.cost("a"), c.cost("b"), c.cost("priced"), c.cost("stateful"), c.cost("stray")}, want)
		})
	}
	one.await("the dry runs", func() bool { return c.count("dry run") == 2 })
	first, second := []string{"a", "priced", "stateful"}, []string{"b"}
	mark(first, first, leavingCost, "", "100", "", "")
	mark(second, second, "", leavingCost, "100", "", "")
	if writes, said := c.count("write"), strings.Count(one.log.String(), "StatefulSet ignores"); writes > 6 || said != 1 {
		t.Errorf("four changes took %d writes, and the StatefulSet was named %d times", writes, said)
	}

	c.edit("pods/b", costPath, "7") // Somebody else's choice.
	one.sitOutPolls(3)
	mark(nil, []string{"a"}, leavingCost, "7", "100", "", "")
	writes, began := c.count("write"), time.Now()
	one.sitOutPolls(10)
	if more, turns := c.count("write")-writes, 1+int(time.Since(began)/(30*40*time.Millisecond)); more > 2*turns {
		t.Errorf("routers that disagree have made %d writes", more)
	}
}
