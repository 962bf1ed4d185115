package server_test

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/server"
)

// A cluster is an API server with the pods and InferencePools of the namespace "llm". It gives lists
// in pages of two. The tests in e2e/pods_test.go hold the router to the real one.
type cluster struct {
	t          *testing.T
	kubeconfig string

	mu       sync.Mutex
	objects  map[string]string // By "resource/name".
	history  []clusterChange   // An object's version is its place here, from 1.
	expired  int               // The first version from which one may watch.
	refusals map[string]int    // Statuses, by "verb resource".
	calls    map[string]int    // Likewise.
	news     chan struct{}
	epoch    int // Watches end when it changes.
}

type clusterChange struct{ key, before, after string }

func startCluster(t *testing.T) *cluster {
	c := &cluster{
		t: t, kubeconfig: filepath.Join(t.TempDir(), "kubeconfig"),
		objects: map[string]string{}, refusals: map[string]int{}, calls: map[string]int{}, news: make(chan struct{}),
	}
	api := httptest.NewServer(c)
	t.Cleanup(func() { api.CloseClientConnections(); api.Close() })
	config := `{"current-context":"c","clusters":[{"name":"c","cluster":{"server":%q}}],"contexts":[{"name":"c","context":{"cluster":"c","namespace":"llm"}}]}`
	if err := os.WriteFile(c.kubeconfig, fmt.Appendf(nil, config, api.URL), 0o600); err != nil {
		t.Fatal(err)
	}
	c.set("pods/other", podAt("", "metadata.labels.app", "other"))
	return c
}

// following has a router follow the pods with the label app=vllm, unless the settings select others.
func (c *cluster) following(settings kube.Config) func(*server.Config) {
	if !settings.Enabled() {
		settings.Selector = "app=vllm"
	}
	settings.Kubeconfig = c.kubeconfig
	return func(config *server.Config) { config.Kube = settings }
}

// podAt returns a pod that is ready at an engine's URL, or pending if that is empty. Edits come as path, value pairs.
func podAt(url string, edits ...any) string {
	pod := `{"apiVersion":"v1","kind":"Pod","metadata":{"labels":{"app":"vllm","pod-template-hash":"5d8f"},"creationTimestamp":"2026-01-01T00:00:00Z",
		"ownerReferences":[{"kind":"ReplicaSet","name":"vllm-5d8f","controller":true}]},"spec":{"containers":[{"name":"engine"}]},"status":{"phase":"Pending"}}`
	if host, port, err := net.SplitHostPort(id(url)); err == nil {
		pod = edited(pod, "spec.containers.0.ports", json.RawMessage(`[{"name":"http","containerPort":`+port+`}]`), "status", object{
			"phase": "Running", "podIP": host, "conditions": []object{{"type": "Ready", "status": "True", "lastTransitionTime": "2026-01-01T00:01:30Z"}},
		})
	}
	return edited(pod, edits...)
}

func edited(text string, edits ...any) string {
	for i := 0; i < len(edits); i += 2 {
		if edits[i+1] == nil {
			text, _ = sjson.Delete(text, edits[i].(string))
		} else {
			text, _ = sjson.Set(text, edits[i].(string), edits[i+1])
		}
	}
	return text
}

func (c *cluster) change(edit func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	edit()
	close(c.news)
	c.news = make(chan struct{})
}

// set creates an object in place of any that has its name, or deletes that if the text is empty.
func (c *cluster) set(key, text string) {
	c.change(func() {
		if text != "" {
			text = edited(text, "metadata.name", path.Base(key), "metadata.uid", fmt.Sprint("uid-", len(c.history)))
		}
		c.write(key, text)
	})
}

func (c *cluster) edit(key string, edits ...any) {
	c.change(func() { c.write(key, edited(c.objects[key], edits...)) })
}

func (c *cluster) write(key, text string) {
	before := c.objects[key]
	delete(c.objects, key)
	if text != "" {
		text = edited(text, "metadata.resourceVersion", strconv.Itoa(len(c.history)+1))
		c.objects[key] = text
	}
	c.history = append(c.history, clusterChange{key, before, text})
}

// refuse ends all watches, and answers calls such as "list pods" with a status from now on, or serves them again if that is 0.
func (c *cluster) refuse(status int, calls ...string) {
	c.change(func() {
		for _, call := range calls {
			c.refusals[call] = status
		}
		c.epoch++
	})
}

// compact forgets the changes so far, as etcd does.
func (c *cluster) compact() { c.change(func() { c.expired = len(c.history) }) }

func (c *cluster) count(call string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.calls[call]
}

const costPath = `metadata.annotations.controller\.kubernetes\.io/pod-deletion-cost`

func (c *cluster) cost(pod string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return gjson.Get(c.objects["pods/"+pod], costPath).String()
}

func clusterStatus(code int, message string) string {
	reason := map[int]string{401: "Unauthorized", 403: "Forbidden", 404: "NotFound", 409: "Conflict", 410: "Expired"}[code]
	return fmt.Sprintf(`{"kind":"Status","apiVersion":"v1","status":"Failure","code":%d,"reason":%q,"message":%q}`, code, reason, message)
}

func (c *cluster) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, key, ours := strings.Cut(r.URL.Path, "/namespaces/llm/")
	resource, _, named := strings.Cut(key, "/")
	verb, query := "list", r.URL.Query()
	if r.Method == http.MethodPatch {
		verb = "patch"
	} else if query.Has("watch") {
		verb = "watch"
	}
	if !ours || named != (verb == "patch") || query.Has("sendInitialEvents") {
		c.t.Errorf("the router has no right to %s %s, or an old cluster cannot", r.Method, r.URL)
	}
	selector, _ := labels.Parse(query.Get("labelSelector"))
	selects := func(key, text string) bool {
		set := labels.Set{}
		_ = json.Unmarshal([]byte(gjson.Get(text, "metadata.labels").Raw), &set)
		fields := query.Get("fieldSelector")
		return text != "" && path.Dir(key) == resource && selector.Matches(set) && (fields == "" || fields == "metadata.name="+path.Base(key))
	}
	w.Header().Set("Content-Type", "application/json")
	c.mu.Lock()
	c.calls[verb+" "+resource]++
	refusal, epoch := c.refusals[verb+" "+resource], c.epoch
	c.mu.Unlock()
	switch {
	case refusal != 0:
		w.WriteHeader(refusal)
		_, _ = io.WriteString(w, clusterStatus(refusal, "cannot "+verb+" "+resource))
	case verb == "list":
		c.list(w, query.Get("continue"), selects)
	case verb == "watch":
		c.watch(w, r, epoch, selects)
	default:
		c.patch(w, r, key)
	}
}

func (c *cluster) list(w http.ResponseWriter, token string, selects func(key, text string) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	version, after, continued := strings.Cut(token, " ")
	if !continued {
		version = strconv.Itoa(len(c.history))
	}
	var items []string
	for _, key := range slices.Sorted(maps.Keys(c.objects)) {
		if key > after && len(items) < 2 && selects(key, c.objects[key]) {
			items, after = append(items, c.objects[key]), key
		}
	}
	next := ""
	if len(items) == 2 {
		next = version + " " + after
	}
	fmt.Fprintf(w, `{"kind":"List","apiVersion":"v1","metadata":{"resourceVersion":%q,"continue":%q},"items":[%s]}`, version, next, strings.Join(items, ","))
}

func (c *cluster) watch(w http.ResponseWriter, r *http.Request, epoch int, selects func(key, text string) bool) {
	version, _ := strconv.Atoi(r.URL.Query().Get("resourceVersion"))
	send := func(kind, object string) { fmt.Fprintf(w, `{"type":%q,"object":%s}`+"\n", kind, object) }
	for {
		c.mu.Lock()
		changes, news, expired, ended := c.history[version:], c.news, version < c.expired, c.epoch != epoch
		c.mu.Unlock()
		if ended {
			return
		}
		if expired {
			send("ERROR", clusterStatus(http.StatusGone, "too old resource version"))
			return
		}
		for _, change := range changes {
			version++
			switch was, is := selects(change.key, change.before), selects(change.key, change.after); {
			case was && is:
				send("MODIFIED", change.after)
			case is:
				send("ADDED", change.after)
			case was:
				send("DELETED", edited(change.before, "metadata.resourceVersion", strconv.Itoa(version)))
			}
		}
		w.(http.Flusher).Flush()
		select {
		case <-news:
		case <-r.Context().Done():
			return
		}
	}
}

func (c *cluster) patch(w http.ResponseWriter, r *http.Request, key string) {
	body, _ := io.ReadAll(r.Body)
	c.change(func() {
		switch pod := c.objects[key]; {
		case r.URL.Query().Has("dryRun"):
			c.calls["dry run"]++
		case gjson.GetBytes(body, "metadata.resourceVersion").String() != gjson.Get(pod, "metadata.resourceVersion").String():
			w.WriteHeader(http.StatusConflict)
			_, _ = io.WriteString(w, clusterStatus(http.StatusConflict, "the object has been modified"))
			return
		default:
			c.calls["write"]++
			c.write(key, edited(pod, costPath, gjson.GetBytes(body, costPath).Value()))
		}
		_, _ = io.WriteString(w, c.objects[key])
	})
}
