//go:build e2e

package e2e

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/util/kubetest"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const (
	chart        = "../deploy/helm/stoker"
	chartModel   = "Qwen/Qwen3-8B"
	frontDoor    = "http://stoker.default.svc:8080"
	chartKey     = "sk-0123456789abcdef"
	chartToken   = "12ab34cd56ef78ab90cd" // NATS would take it for a number, if it were not quoted.
	routerPods   = "app.kubernetes.io/name=stoker"
	rolloutLimit = 5 * time.Minute
)

// example returns Helm's flags for one of the chart's examples, and for further settings.
func example(name string, settings ...string) []string {
	flags := []string{"--set=image=stoker,engineDefaults.image=vllm-stoker", "--values=" + chart + "/examples/" + name + ".yaml"}
	for _, setting := range settings {
		flags = append(flags, "--set="+setting)
	}
	return flags
}

// restrict has the default namespace refuse pods that break the restricted Pod Security Standard.
func restrict(c *kubetest.Cluster) {
	c.Kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted", "pod-security.kubernetes.io/warn=restricted")
}

func addSecret(c *kubetest.Cluster) {
	c.Kubectl("create", "secret", "generic", "stoker", "--from-literal=api-keys="+chartKey+",pin\n", "--from-literal=admin-token="+chartToken,
		"--from-literal=bus-token="+chartToken, "--from-literal=tenant-secret="+chartToken, "--from-literal=peer-secret="+chartToken)
}

// A kubeRig is a node, on which a test installs the release "stoker" in the default namespace.
type kubeRig struct {
	*kubetest.Node
	t *testing.T
}

// onNode runs a test beside others, in namespaces of its own. The flags are for the mock engines.
func onNode(t *testing.T, test func(kubeRig), mockFlags ...string) {
	t.Parallel()
	if onOwnNetwork(t) {
		test(kubeRig{kubetest.StartNode(t, append(mockFlags, "--coalesce=100ms")...), t})
	}
}

func (k kubeRig) install(flags ...string) {
	k.t.Helper()
	k.Helm(append([]string{"install", "stoker", chart, "--wait"}, flags...)...)
}

func (k kubeRig) upgrade(flags ...string) {
	k.t.Helper()
	k.Helm(append([]string{"upgrade", "stoker", chart, "--wait", "--reuse-values"}, flags...)...)
}

// runOwnEngines starts two pods of vLLM as a user would have them, with the guide's advice on stopping.
func (k kubeRig) runOwnEngines(labels string) {
	k.Apply(fmt.Sprintf(`
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  replicas: 2
  selector: {matchLabels: %s}
  template:
    metadata: {labels: %[1]s}
    spec:
      terminationGracePeriodSeconds: 60
      containers:
        - name: vllm
          image: vllm/vllm-openai
          command: [vllm, serve, %s, "--kv-events-config={}"]
          ports: [{containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 1}
          lifecycle: {preStop: {sleep: {seconds: 30}}}`, labels, chartModel))
	k.Kubectl("rollout", "status", "deployment/vllm", "--timeout=2m")
}

// pods includes those that are starting or stopping.
func (k kubeRig) pods(selector string) []kubetest.Pod {
	k.t.Helper()
	pods, err := kubetest.List[kubetest.Pod](k.Cluster, "/api/v1/namespaces/default/pods?labelSelector="+selector)
	if err != nil {
		k.t.Fatal(err)
	}
	return pods
}

// serving returns the names of the pods that are ready, and not stopping.
func (k kubeRig) serving(selector string) (names []string) {
	for _, pod := range k.pods(selector) {
		if pod.Serving() {
			names = append(names, pod.Metadata.Name)
		}
	}
	return names
}

// await is slow to ask again, which spares the API server.
func (k kubeRig) await(limit time.Duration, what string, done func() bool) {
	k.t.Helper()
	testenv.AwaitWithin(k.t, limit, what, func() bool {
		if k.t.Failed() {
			k.t.FailNow()
		}
		time.Sleep(200 * time.Millisecond)
		return done()
	})
}

// replacing runs a change, and waits until none is left of the pods that there were.
func (k kubeRig) replacing(selector string, change func()) {
	k.t.Helper()
	old := k.serving(selector)
	change()
	k.await(rolloutLimit, "the old pods to go", func() bool {
		return !slices.ContainsFunc(k.pods(selector), func(p kubetest.Pod) bool { return slices.Contains(old, p.Metadata.Name) })
	})
}

// get reads a page of a pod's port. Like Prometheus, it has no token for /metrics.
func (k kubeRig) get(pod kubetest.Pod, port int, path string) []byte {
	k.t.Helper()
	req, _ := http.NewRequest(http.MethodGet, fmt.Sprint("http://", pod.Status.PodIP, ":", port, path), nil)
	if path != "/metrics" {
		req.Header.Set("Authorization", "Bearer "+chartToken)
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		k.t.Fatal(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != http.StatusOK {
		k.t.Fatalf("%s: %s: %s %v", req.URL, resp.Status, body, err)
	}
	return body
}

// awaitWorkers waits until the workers of every router are the selector's pods, all ready and with events.
func (k kubeRig) awaitWorkers(selector string) (workers []admin.Worker) {
	k.t.Helper()
	k.await(time.Minute, "the routers to know the pods of "+selector, func() bool {
		want := k.serving(selector)
		for _, router := range k.pods(routerPods) {
			if !router.Serving() {
				continue
			}
			var list struct{ Workers []admin.Worker }
			if err := json.Unmarshal(k.get(router, 8081, "/workers"), &list); err != nil {
				k.t.Fatal(err)
			}
			workers = list.Workers
			if len(workers) != len(want) || slices.ContainsFunc(workers, func(w admin.Worker) bool {
				return w.State != "ready" || w.Index != "events" || !slices.Contains(want, w.ID)
			}) {
				return false
			}
		}
		return len(workers) > 0
	})
	return workers
}

// A chatter is one conversation. It never tries a request again.
type chatter struct {
	client         *http.Client
	url, worker    string // The worker is the router's choice, unless one is given.
	model, key     string // The defaults are chartModel and chartKey.
	messages       []fields
	prompt, cached int // Tokens, of the turns after the first.
}

// turn adds so many random words to the conversation, and reads the whole of a streamed reply.
func (c *chatter) turn(ctx context.Context, words, replyTokens int) error {
	var text strings.Builder
	for range words {
		text.WriteString(rand.Text()[:4] + " ")
	}
	c.messages = append(c.messages, fields{"role": "user", "content": text.String()})
	body, _ := json.Marshal(fields{"model": cmp.Or(c.model, chartModel), "messages": c.messages, "max_tokens": replyTokens, "ignore_eos": true,
		"stream": true, "stream_options": fields{"include_usage": true}})
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, c.url+"/v1/chat/completions", bytes.NewReader(body))
	req.Header.Set("Authorization", "Bearer "+cmp.Or(c.key, chartKey))
	req.Header.Set("Content-Type", "application/json")
	if c.worker != "" {
		req.Header.Set("X-Stoker-Worker", c.worker)
	}
	resp, err := c.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	var event struct {
		Choices []struct{ Delta struct{ Content string } }
		Usage   struct {
			Prompt     int `json:"prompt_tokens"`
			Completion int `json:"completion_tokens"`
			Details    struct {
				Cached int `json:"cached_tokens"`
			} `json:"prompt_tokens_details"`
		}
	}
	text.Reset()
	last, lines := "", bufio.NewScanner(resp.Body)
	for lines.Scan() {
		if event.Choices = nil; lines.Text() != "" && lines.Text() != "data: [DONE]" {
			last = lines.Text()
		}
		if json.Unmarshal(bytes.TrimPrefix(lines.Bytes(), []byte("data: ")), &event) == nil && len(event.Choices) > 0 {
			text.WriteString(event.Choices[0].Delta.Content)
		}
	}
	if lines.Err() != nil || resp.StatusCode != http.StatusOK || event.Usage.Completion != replyTokens {
		return fmt.Errorf("%s with %d of %d tokens, ending in %q (%v)", resp.Status, event.Usage.Completion, replyTokens, last, lines.Err()) //nolint:errorlint // It may be nil.
	}
	c.messages = append(c.messages, fields{"role": "assistant", "content": text.String()})
	if len(c.messages) > 2 {
		c.prompt, c.cached = c.prompt+event.Usage.Prompt, c.cached+event.Usage.Details.Cached
	}
	return nil
}

// runAgents holds conversations until stop is called, and fails the test for each request that is lost.
// Half of the agents keep their connections. One asks for replies that outlast every delay of a shutdown.
func (k kubeRig) runAgents(url string, client func() *http.Client) (stop func()) {
	var stopping atomic.Bool
	var agents sync.WaitGroup
	var turns, prompt, cached atomic.Int64
	for i := range 6 {
		connections, replyTokens := client(), 40
		connections.Transport.(*http.Transport).DisableKeepAlives = i%2 == 1
		if i == 0 {
			replyTokens = 1500
		}
		agents.Go(func() {
			for !stopping.Load() {
				c := chatter{client: connections, url: url}
				for turn := 0; turn < 8 && !stopping.Load(); turn++ {
					if err := c.turn(k.t.Context(), map[bool]int{true: 600, false: 30}[turn == 0], replyTokens); err != nil && k.t.Context().Err() == nil {
						k.t.Errorf("agent %d lost a request at %s: %v", i, time.Now().Format(time.TimeOnly), err)
						return
					}
					turns.Add(1)
					time.Sleep(300 * time.Millisecond) // A tool runs.
				}
				prompt.Add(int64(c.prompt))
				cached.Add(int64(c.cached))
			}
		})
	}
	k.t.Cleanup(func() { stopping.Store(true); agents.Wait() })
	k.await(time.Minute, "the first replies", func() bool { return turns.Load() >= 20 })
	return func() {
		k.t.Helper()
		stopping.Store(true)
		agents.Wait()
		hitRate := float64(cached.Load()) / float64(prompt.Load())
		k.t.Logf("%d requests, and %.2f of the later turns' tokens were cached", turns.Load(), hitRate)
		if !(hitRate > 0.8) {
			k.t.Errorf("the conversations did not find their caches")
		}
	}
}
