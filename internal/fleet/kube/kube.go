// Package kube finds workers among the pods of a Kubernetes namespace.
//
// Followers (follow.go) keep the selected pods, and the InferencePool if one selects them. At each
// change, and twice a second, a survey (survey.go) compares the pods with the fleet. It gives the list
// of workers, the pods as scaling sees them, and the problems that the diagnosis names.
package kube

import (
	"context"
	"log/slog"
	"net/url"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/dynamic"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/discovery"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// A Pod is one that is selected as an engine and has not ended, whether or not it serves yet.
type Pod struct {
	// Workload names its Deployment, StatefulSet or other owner, and is the same across revisions.
	Name, Workload string
	// Workers has the ids of those of the fleet's workers that are in the pod, whoever added them.
	Workers []string
	// Role is what its labels say.
	Role gauge.Role
	// Ready is zero until it has been ready, and then stays as this router first saw it.
	Created, Ready time.Time
	// Restarted says that a container had restarted by then, so that Ready says little of how long a start takes.
	Restarted bool
	// Stuck says why it will not start, or is empty.
	Stuck    string
	Deleting bool
}

// A Router is what a Watcher works for.
type Router struct {
	Fleet *fleet.Fleet
	// URL is the front door's.
	URL string
	// HearsAgents says that it is on a bus.
	HearsAgents bool
	Log         *slog.Logger
}

// A Watcher is the discovery.Source of pods. It is safe for concurrent use.
type Watcher struct {
	config    Config
	router    Router
	pattern   engine.Spec
	client    dynamic.Interface
	namespace string
	opened    time.Time
	// ownName and ownPort tell the router's own pod, if it has one.
	ownName string
	ownPort int

	changed chan struct{}
	view    atomic.Pointer[view] // Never nil.
	marker  marker

	// Only Run uses the rest.
	pools    *follower[pool] // Nil without an InferencePool.
	wanted   *pool           // The last good one, or nil.
	follower *follower[pod]  // That of wanted's selector.
	unfollow context.CancelFunc
	// pool and records are as of the latest list of pods.
	pool    *pool
	records map[string]*record // By name.
	matched bool               // The pool's selector has had a pod.
}

// A view is the outcome of a survey. It never changes.
type view struct {
	pods     []Pod
	sources  []*pod // Those of pods, in the same order.
	problems []Problem
}

// Open returns a watcher that does nothing until it is run. A cluster that does not answer is no error.
func Open(config Config, router Router) (*Watcher, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	client, namespace, err := config.connect()
	if err != nil {
		return nil, err
	}
	w := &Watcher{config: config, router: router, client: client, namespace: namespace, opened: time.Now(), changed: make(chan struct{}, 1)}
	w.pattern, _ = parsePattern(config.Overrides) // Check has tried it.
	w.ownName, _ = os.Hostname()                  // With none, no pod is taken for the router's.
	if front, err := url.Parse(router.URL); err == nil {
		w.ownPort, _ = strconv.Atoi(front.Port())
	}
	w.marker = marker{pods: client.Resource(podResource).Namespace(namespace), interval: router.Fleet.PollInterval, log: router.Log, wake: make(chan struct{}, 1)}
	w.view.Store(new(view))
	return w, nil
}

// Pods returns the latest list, in order of name. The caller must not change it. A nil Watcher has none.
func (w *Watcher) Pods() []Pod {
	if w == nil {
		return nil
	}
	return w.view.Load().pods
}

// Problems returns what is wrong now. The watcher logs none of it. The caller must not change the list.
func (w *Watcher) Problems() []Problem { return w.view.Load().problems }

// MarkLeaving names the workers whose pods should be deleted first, in place of those named before.
// It never blocks, and does nothing without Config.DeletionCost or on a nil Watcher.
func (w *Watcher) MarkLeaving(workerIDs []string) {
	if w != nil {
		w.marker.name(workerIDs)
	}
}

// Run follows the pods until ctx ends.
func (w *Watcher) Run(ctx context.Context, send func(discovery.List)) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx = logr.NewContext(ctx, ClientLog(w.router.Log))
	if w.config.Pool != "" {
		w.pools = &follower[pool]{
			resource: w.client.Resource(poolResource).Namespace(w.namespace), fields: "metadata.name=" + w.config.Pool, read: readPool, changed: w.changed,
		}
		tasks.Go(func() { w.pools.run(ctx) })
	} else {
		w.wanted = &pool{selector: w.config.Selector}
		if w.config.Port != 0 {
			w.wanted.ports = []int{w.config.Port}
		}
	}
	if w.config.DeletionCost {
		tasks.Go(func() { w.marker.run(ctx, w.view.Load) })
	}
	for live := true; live; live = pause.OrWake(ctx, w.router.Fleet.PollInterval/2, w.changed) {
		s := survey{Watcher: w, now: time.Now()}
		s.readPool()
		w.followWanted(ctx, &tasks)
		s.readPods()
		s.locate()
		send(s.list())
		s.locate() // The fleet now has the list's workers.
		w.view.Store(s.finish())
		pause.Wake(w.marker.wake)
	}
}

// followWanted starts to follow the pods of a new selector.
func (w *Watcher) followWanted(ctx context.Context, tasks *sync.WaitGroup) {
	if w.wanted == nil || w.follower != nil && w.follower.labels == w.wanted.selector {
		return
	}
	if w.follower != nil {
		w.unfollow()
	}
	w.router.Log.Info("following pods", "namespace", w.namespace, "selector", w.wanted.selector)
	next := &follower[pod]{resource: w.marker.pods, labels: w.wanted.selector, read: readPod, changed: w.changed}
	ctx, w.unfollow = context.WithCancel(ctx)
	w.follower, w.matched = next, false
	tasks.Go(func() { next.run(ctx) })
}
