package kube

import (
	"cmp"
	"maps"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/discovery"
	"github.com/stoker-llm/stoker/internal/fleet/health"
)

// agentPatience is for how many poll intervals a ready pod's agent may go unheard before that is a problem.
const agentPatience = 10

// A record is a pod's latest version, and what must be remembered of the earlier ones.
type record struct {
	*pod
	firstReady time.Time
	restarted  bool      // By firstReady.
	agentSeen  bool      // An agent has registered a worker in it.
	agentDue   time.Time // When one should have.

	// The rest is as of the latest survey.
	ports   []int // Those of its engines.
	role    gauge.Role
	workers []*fleet.Worker
}

// A survey is one look at the pods and the fleet.
type survey struct {
	*Watcher
	now      time.Time
	engines  []*record // In order of name.
	failing  int
	fresh    bool // The pods are as the API server has them.
	problems []Problem
}

// readPool takes up the InferencePool, unless it is missing or unusable.
func (s *survey) readPool() {
	if s.pools == nil {
		return
	}
	pools, err := s.pools.latest()
	found := pools[s.config.Pool]
	usable := found != nil && found.selector != "" && len(found.ports) > 0
	if usable {
		s.wanted = found
	}
	switch {
	case err != nil:
		s.fail(s.poolUnread(err))
	case pools != nil && !usable:
		s.fail(s.noPool(found != nil))
	}
}

// readPods takes up the latest list of pods, and finds the engines among them.
func (s *survey) readPods() {
	if s.follower == nil {
		return
	}
	pods, err := s.follower.latest()
	if err != nil {
		s.fail(s.unread(podResource, err))
	}
	if pods != nil {
		s.remember(pods)
		s.pool, s.fresh, s.matched = s.wanted, err == nil, s.matched || len(s.records) > 0
	}
	if s.fresh && !s.matched { // Once there have been some, none is a fleet scaled to zero.
		s.note(s.noPods())
	}
	for _, name := range slices.Sorted(maps.Keys(s.records)) {
		r := s.records[name]
		r.ports = s.portsOf(r)
		if s.isEngine(r) {
			s.engines = append(s.engines, r)
		}
	}
	s.giveRoles()
}

func (s *survey) remember(pods map[string]*pod) {
	records := make(map[string]*record, len(pods))
	for name, p := range pods {
		if p.ended {
			continue
		}
		r := s.records[name]
		if r == nil || r.uid != p.uid { // A StatefulSet's new pod has the name of its old one.
			r = new(record)
		}
		r.pod, records[name] = p, r
		if r.firstReady.IsZero() {
			r.firstReady, r.restarted = p.ready, p.restarts > 0
			r.agentDue = s.now.Add(agentPatience * s.router.Fleet.PollInterval)
		}
	}
	s.records = records
}

// locate finds the fleet's workers that are in each pod.
func (s *survey) locate() {
	byAddress := map[netip.Addr][]*record{}
	for _, r := range s.engines {
		r.workers = nil
		for _, address := range r.addresses {
			byAddress[address] = append(byAddress[address], r)
		}
	}
	for _, worker := range s.router.Fleet.Workers() {
		name, _, _ := strings.Cut(worker.ID, ":")
		r := s.records[name]
		if at := addressOf(worker); at.IsValid() && !worker.InPod() {
			r = likeliest(byAddress[at.Addr()], name, int(at.Port()))
		}
		if r != nil && s.isEngine(r) {
			r.workers = append(r.workers, worker)
			r.agentSeen = r.agentSeen || worker.HasAgent() && !r.ready.IsZero() && worker.Status().State != health.Draining
		}
	}
}

// addressOf returns the zero value for a worker whose URL has a name.
func addressOf(worker *fleet.Worker) (at netip.AddrPort) {
	if base, err := url.Parse(worker.URL()); err == nil {
		at, _ = netip.ParseAddrPort(base.Host)
	}
	return at
}

// likeliest returns the pod that a worker is in, of those that have its address, or nil. Pods on
// the host's network share one, and so does a pod that is on its way out with the next to get its address.
func likeliest(pods []*record, name string, port int) (best *record) {
	most := 0
	for _, r := range pods {
		fit := 0
		switch {
		case r.name == name:
			return r
		case slices.Contains(r.ports, port):
			fit = 4
		case !r.hostNetwork:
			fit = 2
		}
		if r.deleting {
			fit--
		}
		if fit > most {
			best, most = r, fit
		}
	}
	return best
}

func (s *survey) isEngine(r *record) bool { return len(r.ports) > 0 || s.leftToAgent(r) }

// leftToAgent reports whether the pod's workers are for an agent to add.
func (s *survey) leftToAgent(r *record) bool {
	return s.router.HearsAgents && (r.hasAgent || r.agentSeen)
}

// list returns the workers that the router should watch itself.
func (s *survey) list() discovery.List {
	list := discovery.List{Failing: s.failing, Blind: s.pool == nil}
	serving := map[string]bool{} // By workload.
	for _, r := range s.engines {
		serving[r.workload] = serving[r.workload] || len(r.workers) > 0
		if r.deleting || r.firstReady.IsZero() || len(r.addresses) == 0 || s.leftToAgent(r) {
			continue
		}
		for _, port := range r.ports {
			worker := discovery.Worker{Spec: s.specOf(r, port), InPod: true}
			if r.ready.IsZero() {
				worker.Unready = "its pod is not ready"
			}
			// An engine that a flag or a file also names would count twice.
			if !slices.ContainsFunc(r.workers, func(w *fleet.Worker) bool { return !w.InPod() && !w.HasAgent() && w.URL() == worker.Spec.URL }) {
				list.Workers, serving[r.workload] = append(list.Workers, worker), true
			}
		}
	}
	if list.Blind {
		list.Awaited, list.AwaitedSince = "a pod that Kubernetes has not listed", s.opened
	}
	for _, r := range s.engines { // A workload that has workers has shown what it serves.
		if since := cmp.Or(r.firstReady, r.created); !serving[r.workload] && !r.deleting && since.After(list.AwaitedSince) {
			list.Awaited, list.AwaitedSince = "the pod "+r.name, since
		}
	}
	return list
}

// finish drains the workers that agents have in deleted pods, and returns what the survey has found.
func (s *survey) finish() *view {
	v := new(view)
	for _, r := range s.engines {
		p := Pod{Name: r.name, Workload: r.workload, Role: r.role, Created: r.created, Ready: r.firstReady, Restarted: r.restarted, Stuck: r.stuck, Deleting: r.deleting}
		if p.Stuck == "" && p.Ready.IsZero() && r.restarts >= crashLoop {
			p.Stuck = "CrashLoopBackOff"
		}
		for _, worker := range r.workers {
			p.Workers = append(p.Workers, worker.ID)
			// In an old list, the name and the address may be those of a newer pod by now.
			if r.deleting && s.fresh && worker.HasAgent() && worker.Status().State != health.Draining {
				s.router.Log.Info("worker's pod is being deleted, so it drains", "worker", worker.ID, "pod", r.name)
				worker.Drain()
			}
		}
		s.checkWorkers(r)
		v.pods, v.sources = append(v.pods, p), append(v.sources, r.pod)
	}
	if err := s.marker.refusal.Load(); err != nil {
		s.note(s.cannotPatch(*err))
	}
	v.problems = s.problems
	return v
}
