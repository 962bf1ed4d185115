//go:build e2e

package e2e

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/discovery"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/kubetest"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// The rules of a Role, as docs/reference/kubernetes.md gives them.
const (
	readsPods   = `{apiGroups: [""], resources: [pods], verbs: [list, watch]}`
	patchesPods = `{apiGroups: [""], resources: [pods], verbs: [patch]}`
	readsPool   = `{apiGroups: [inference.networking.k8s.io], resources: [inferencepools], resourceNames: [chat], verbs: [list, watch]}`
)

// A podCluster is a real control plane with a namespace "llm", whose account "router" is all that routers here can act as.
type podCluster struct {
	*kubetest.Cluster
	t    *testing.T
	port string // Of every engine.
}

func startPodCluster(t *testing.T, rules ...string) podCluster {
	c := podCluster{kubetest.Start(t), t, testenv.Port(t)}
	c.Kubectl("create", "namespace", "llm")
	for _, account := range []string{"default", "router"} {
		c.create("v1", "ServiceAccount", account, "")
	}
	c.grant(rules...)
	c.create("rbac.authorization.k8s.io/v1", "RoleBinding", "router",
		`roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: router}, subjects: [{kind: ServiceAccount, name: router, namespace: llm}]`)
	t.Setenv("KUBECONFIG", c.KubeconfigOf("llm", "router"))
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	return c
}

func (c podCluster) create(version, kind, name, fields string) {
	c.t.Helper()
	c.Apply(fmt.Sprintf("---\n{apiVersion: %s, kind: %s, metadata: {name: %s, namespace: llm}, %s}", version, kind, name, fields))
}

func (c podCluster) grant(rules ...string) {
	c.create("rbac.authorization.k8s.io/v1", "Role", "router", "rules: ["+strings.Join(rules, ", ")+"]")
}

func (c podCluster) podSpec() string {
	return `containers: [{name: engine, image: engine, ports: [{name: http, containerPort: ` + c.port + `}]}]`
}

// addPod makes a ready pod that stays, once it is deleted, until it is deleted by force.
func (c podCluster) addPod(name, app, address string) {
	c.t.Helper()
	c.create("v1", "Pod", name, "spec: {nodeName: node, "+c.podSpec()+"}")
	c.Kubectl("label", "-n", "llm", "pod", name, "app="+app)
	c.SetPod("llm", name, address, true)
}

func (c podCluster) startEngine(address string) *mock.Server {
	engine, err := mock.Start(mock.Config{Listen: net.JoinHostPort(address, c.port), APIKey: "secret", Speedup: 10})
	if err != nil {
		c.t.Fatal(err)
	}
	c.t.Cleanup(engine.Close)
	return engine
}

// awaitPodWorkers takes each worker's state by its id.
func (r router) awaitPodWorkers(t *testing.T, want map[string]string) {
	t.Helper()
	testenv.AwaitWithin(t, time.Minute, fmt.Sprint("the workers ", want), func() bool {
		got := map[string]string{}
		for _, w := range r.workers() {
			got[w.ID] = string(w.State)
		}
		return maps.Equal(got, want)
	})
}

func (r router) podFindings() []diagnose.Finding {
	var diagnosis struct{ Findings []diagnose.Finding }
	_ = call(http.MethodGet, r.admin+"/diagnosis", &diagnosis)
	return diagnosis.Findings
}

func (r router) awaitPodFinding(t *testing.T, kind, text string) {
	t.Helper()
	testenv.AwaitWithin(t, time.Minute, kind+": "+text, func() bool {
		return slices.ContainsFunc(r.podFindings(), func(f diagnose.Finding) bool { return f.Kind == kind && strings.Contains(f.Problem+f.Cure, text) })
	})
}

func (r router) chatWithPods(t *testing.T, worker string) *http.Response {
	t.Helper()
	body := `{"model":"` + builtin.Model + `","stream":true,"max_tokens":1000,"ignore_eos":true,"messages":[{"role":"user","content":"Hi"}]}`
	request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, r.url+"/v1/chat/completions", strings.NewReader(body))
	request.Header.Set("X-Stoker-Worker", worker)
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	return reply
}

func TestPodsBySelector(t *testing.T) {
	c := startPodCluster(t, readsPods)
	first, _ := c.startEngine("127.0.0.2"), c.startEngine("127.0.0.3")
	c.addPod("a", "vllm", "127.0.0.2")
	c.addPod("b", "vllm", "127.0.0.3")
	c.addPod("other", "other", "127.0.0.2")
	for i := range 60 { // A list then takes two pages.
		pod := fmt.Sprintf(`{"metadata":{"name":"a%d","labels":{"app":"vllm"}},"spec":{"containers":[{"name":"e","image":"e"}]}}`, i)
		if err := c.Call(http.MethodPost, "/api/v1/namespaces/llm/pods", pod, nil); err != nil {
			t.Fatal(err)
		}
	}
	flags := []string{"--kube-selector", "app in (vllm)", "--engine-api-key", "secret"}
	r := startRouter(t, 2, flags...)

	reply := r.chatWithPods(t, "a")
	defer reply.Body.Close()
	stream := bufio.NewReader(reply.Body)
	if _, err := stream.ReadString('\n'); err != nil {
		t.Fatal(err)
	}
	first.Pause()
	c.SetPod("llm", "a", "127.0.0.2", false)
	r.awaitPodWorkers(t, map[string]string{"a": "down", "b": "ready"})
	c.Kubectl("delete", "-n", "llm", "pod", "a", "--wait=false")
	r.awaitPodWorkers(t, map[string]string{"a": "draining", "b": "ready"})
	first.Resume()
	if rest, err := io.ReadAll(stream); err != nil || !strings.HasSuffix(string(rest), "data: [DONE]\n\n") || strings.Contains(string(rest), `"error"`) {
		t.Errorf("the stream of a deleted pod ends with %s, %v", rest[max(len(rest)-300, 0):], err)
	}
	r.awaitPodWorkers(t, map[string]string{"b": "ready"})

	c.StopAPI()
	late := startRouter(t, 0, flags...)
	r.awaitPodFinding(t, kube.Unreachable, "connection refused")
	late.awaitPodFinding(t, kube.Unreachable, "connection refused")
	for router, want := range map[router]int{r: http.StatusOK, late: http.StatusServiceUnavailable} {
		reply := router.chatWithPods(t, "")
		reply.Body.Close()
		if reply.StatusCode != want {
			t.Errorf("with the API server away, a request gets %d, want %d", reply.StatusCode, want)
		}
	}

	c.StartAPI()
	c.Kubectl("delete", "-n", "llm", "pod", "a", "b", "--force")
	c.addPod("b", "vllm", "127.0.0.2") // With its old name, and a's address.
	for _, router := range []router{r, late} {
		router.await(t, "b at its new address", func() bool {
			workers := router.workers()
			return len(workers) == 1 && workers[0].URL == first.URL() && workers[0].State == "ready" && len(router.podFindings()) == 0
		})
		log := router.output()
		if strings.Count(log, "cannot be read") != 1 || strings.Count(log, "\ntime=")+1 != strings.Count(log, "\n") {
			t.Errorf("the outage has not one line, or the log has lines that are not ours:\n%s", log)
		}
	}
}

func TestPodsByInferencePool(t *testing.T) {
	c := startPodCluster(t)
	c.startEngine("127.0.0.2")
	c.startEngine("127.0.0.3")
	c.addPod("a", "vllm", "127.0.0.2")
	c.addPod("b", "next", "127.0.0.3")
	setPool := func(app, morePorts string) {
		c.create("inference.networking.k8s.io/v1", "InferencePool", "chat", fmt.Sprintf(
			`spec: {selector: {matchLabels: {app: %s}}, targetPorts: [{number: %s}%s], endpointPickerRef: {name: stoker, port: {number: 9002}}}`, app, c.port, morePorts))
	}
	r := startRouter(t, 0, "--inference-pool", "chat", "--engine-api-key", "secret")
	r.awaitPodFinding(t, kube.Forbidden, "list and watch on inferencepools.inference.networking.k8s.io")
	c.grant(readsPool)
	r.awaitPodFinding(t, kube.NoPool, "no definition of InferencePool")
	c.Define("inferencepools")
	r.awaitPodFinding(t, kube.NoPool, "There is no InferencePool chat in the namespace llm")
	setPool("vlm", "")
	r.awaitPodFinding(t, kube.Forbidden, `"system:serviceaccount:llm:router" cannot list resource "pods"`)
	c.grant(readsPool, readsPods)
	r.awaitPodFinding(t, kube.NoPods, "app=vlm")
	setPool("vllm", "")
	r.awaitPodWorkers(t, map[string]string{"a": "ready"})

	c.Kubectl("annotate", "-n", "llm", "pod", "b", "inference.networking.k8s.io/active-ports="+c.port)
	setPool("next", ", {number: "+testenv.Port(t)+"}")
	r.awaitPodWorkers(t, map[string]string{"b:" + c.port: "ready"})
	r.await(t, "the findings to clear", func() bool { return len(r.podFindings()) == 0 })
	if warnings := strings.Count(r.output(), "level=WARN"); warnings != 5 {
		t.Errorf("five mistakes have made %d warnings:\n%s", warnings, r.output())
	}
}

func TestPodsThatAreMarkedGoFirst(t *testing.T) {
	c := startPodCluster(t, readsPods)
	c.StartControllers()
	c.create("apps/v1", "Deployment", "vllm",
		"spec: {replicas: 4, selector: {matchLabels: {app: vllm}}, template: {metadata: {labels: {app: vllm}}, spec: {"+c.podSpec()+"}}}")
	names := func() []string {
		return strings.Fields(c.Kubectl("get", "-n", "llm", "pods", "-o", "jsonpath={.items[*].metadata.name}"))
	}
	testenv.Await(t, "the pods", func() bool { return len(names()) == 4 })
	pods := names()
	for i, name := range pods {
		c.startEngine(fmt.Sprint("127.0.0.", i+2))
		c.SetPod("llm", name, fmt.Sprint("127.0.0.", i+2), true)
	}
	// The routers' own advice would name other pods, so these are watchers alone.
	watchers := []*kube.Watcher{startPodWatcher(t), startPodWatcher(t)}
	testenv.Await(t, "the missing right", func() bool {
		return slices.ContainsFunc(watchers[0].Problems(), func(p kube.Problem) bool { return strings.Contains(p.Text, `cannot patch resource "pods"`) })
	})
	if got := watchers[0].Pods(); len(got) != 4 || got[0].Workload != "vllm" || got[0].Ready.Before(got[0].Created) {
		t.Errorf("the pods are %+v", got)
	}
	c.grant(readsPods, patchesPods)
	c.Kubectl("annotate", "-n", "llm", "pod", pods[3], "controller.kubernetes.io/pod-deletion-cost=5")

	mark := func(want string, leaving ...string) {
		for _, w := range watchers {
			w.MarkLeaving(leaving)
		}
		testenv.Await(t, "the costs "+want, func() bool {
			return c.Kubectl("get", "-n", "llm", "pods", "-o", `jsonpath={range .items[*]}{.metadata.annotations.controller\.kubernetes\.io/pod-deletion-cost};{end}`) == want
		})
	}
	mark("-786537;;;5;", pods[0], pods[3])
	mark(";-786537;;5;", pods[1])
	c.Kubectl("scale", "-n", "llm", "deployment/vllm", "--replicas=3")
	testenv.Await(t, "a pod to go", func() bool { return len(names()) == 3 })
	if slices.Contains(names(), pods[1]) || len(watchers[0].Problems()) > 0 {
		t.Errorf("%s was marked, but %v are left; the problems are %v", pods[1], names(), watchers[0].Problems())
	}
}

func startPodWatcher(t *testing.T) *kube.Watcher {
	log := slog.New(slog.NewTextHandler(t.Output(), nil))
	decider, err := route.New(route.Config{})
	if err != nil {
		t.Fatal(err)
	}
	workers := fleet.New(fleet.Config{}, decider, log)
	t.Cleanup(workers.Close)
	workers.SetEngineKey("secret")
	pods, err := kube.Open(kube.Config{Selector: "app=vllm", DeletionCost: true}, kube.Router{Fleet: workers, Log: log})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(discovery.Start([]discovery.Source{pods}, workers, log).Close)
	return pods
}
