package live

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
)

const (
	// A worker is given up on after leastGiveUp, and giveUpStarts times the usual start-up time.
	leastGiveUp, giveUpStarts = 15 * minute, 3
	// The start-up time is the median of the last keptStarts. One of over longestStart teaches nothing.
	keptStarts, longestStart = 5, time.Hour
)

// A pipeline is a group's workers that do not serve yet.
type pipeline struct {
	count
	// perPod is how many workers a pod has, or 0 if that is unknown.
	perPod int
	// starts are those that this router saw from their beginning. hearsay is the shortest that it has only read of,
	// since a pod that lost its readiness for a while seems to have taken longer than it did.
	starts  []time.Duration
	hearsay time.Duration
}

// A count is made anew in each round.
type count struct {
	// early counts those of the starting that are older than this router.
	starting, early int
	// obstacle says why one that is not counted will not start. hopeful says that some worker,
	// stuck or not, has not been given up on: a pod may be waiting for a machine that is being added.
	obstacle string
	hopeful  bool
}

// explain adds the obstacle, if there is one, to a reason.
func (c *count) explain(why string) string {
	if c.obstacle == "" {
		return why
	}
	return why + "; " + c.obstacle
}

// startup returns how long a worker takes to start, or 0 if that is unknown.
func (p *pipeline) startup() time.Duration {
	if len(p.starts) == 0 {
		return p.hearsay
	}
	return slices.Sorted(slices.Values(p.starts))[len(p.starts)/2]
}

func (p *pipeline) learn(took time.Duration, seen bool) {
	switch {
	case took <= 0 || took > longestStart:
	case seen:
		p.starts = append(p.starts[max(len(p.starts)+1-keptStarts, 0):], took)
	case p.hearsay == 0 || took < p.hearsay:
		p.hearsay = took
	}
}

// A birth names one life of a pod or a worker.
type birth struct {
	name string
	at   int64
}

// supply is what is kept of pods and workers from one round to the next.
type supply struct {
	// readyAt has when each worker was first ready, and served the pods that have had a ready one.
	readyAt map[birth]time.Time
	served  map[birth]bool
	// podOf has the workers of each worker's pod.
	podOf map[string][]string
	// unplaced is of the workers that cannot be told to be of any group.
	unplaced pipeline
}

// surveySupply counts the workers that are on their way, and learns from those that have arrived.
func (s *Service) surveySupply(now time.Time, workers []catalog.Worker, groupOf map[string]*group) {
	pods, before := s.config.Pods.Pods(), s.supply
	s.supply = supply{readyAt: map[birth]time.Time{}, served: map[birth]bool{}, podOf: map[string][]string{}}
	for _, g := range s.groups() {
		g.count = count{}
	}
	readyAt := map[string]time.Time{}
	for i := range workers {
		w := &workers[i]
		id, g := w.Config.ID, groupOf[w.Config.ID]
		life := birth{id, w.Added.UnixNano()}
		first, was := before.readyAt[life]
		if was || w.Ready {
			readyAt[id] = cmp.Or(first, now)
			s.supply.readyAt[life] = readyAt[id]
		}
		switch {
		case len(pods) > 0:
		case w.Starting:
			s.expect(now, cmp.Or(g, s.onlyGroup(gauge.NoRole)), "worker "+id, "", w.Added, 1)
		case g != nil && w.Ready && !was:
			// It may have been running already if it was listed from the first, or answered at once.
			if took := now.Sub(w.Added); w.Added.Sub(s.started) > s.config.Interval && took > s.config.Interval {
				g.learn(took, true)
			}
		}
		if g != nil && len(pods) == 0 && w.Ready {
			g.home = fmt.Sprint(life)
		}
	}
	byWorkload := s.surveyServedPods(pods, before.served, readyAt, groupOf)
	for i := range pods {
		pod := &pods[i]
		if pod.Deleting || s.supply.served[birth{pod.Name, pod.Created.UnixNano()}] {
			continue
		}
		g, since := cmp.Or(byWorkload[pod.Workload], s.onlyGroup(pod.Role)), pod.Created
		if !pod.Ready.IsZero() { // It may only be waiting for this router to reach it.
			advance(&since, s.started, 0)
		}
		s.expect(now, g, "pod "+pod.Name, pod.Stuck, since, len(pod.Workers))
	}
	// An agent's worker joins a moment before the list of pods shows it. Until then, its pod seems to be starting.
	for i := range workers {
		w := &workers[i]
		if g := groupOf[w.Config.ID]; g != nil && w.Ready && len(pods) > 0 && s.supply.podOf[w.Config.ID] == nil && now.Sub(w.Added) < s.config.Interval {
			g.starting, g.early = max(g.starting-1, 0), max(g.early-1, 0)
		}
	}
}

// surveyServedPods learns from the pods that have had a ready worker. It returns the group of each workload.
func (s *Service) surveyServedPods(pods []kube.Pod, before map[birth]bool, readyAt map[string]time.Time, groupOf map[string]*group) map[string]*group {
	byWorkload := map[string]*group{}
	for _, g := range s.groups() {
		byWorkload[g.home] = g
	}
	for i := range pods {
		pod := &pods[i]
		life := birth{pod.Name, pod.Created.UnixNano()}
		s.supply.served[life] = before[life]
		for _, id := range pod.Workers {
			s.supply.podOf[id] = pod.Workers
			g, ready := groupOf[id], readyAt[id]
			if g == nil || ready.IsZero() {
				continue
			}
			if !pod.Deleting {
				g.home, byWorkload[pod.Workload], g.perPod = pod.Workload, g, 0
				for _, other := range pod.Workers {
					if cmp.Or(groupOf[other], g) == g {
						g.perPod++
					}
				}
			}
			switch {
			case s.supply.served[life], pod.Restarted:
			case pod.Created.After(s.started):
				g.learn(ready.Sub(pod.Created), true)
			case !pod.Ready.IsZero():
				g.learn(pod.Ready.Sub(pod.Created), false)
			}
			s.supply.served[life] = true
		}
	}
	delete(byWorkload, "")
	return byWorkload
}

// onlyGroup returns the group that a worker of this role must be of, or nil if there is a choice. A role may be unknown.
func (s *Service) onlyGroup(role gauge.Role) *group {
	if len(s.models) != 1 {
		return nil
	}
	var all []*group
	for key, g := range s.groups() {
		if role == gauge.NoRole || key.Role == role {
			all = append(all, g)
		}
	}
	if len(all) != 1 {
		return nil
	}
	return all[0]
}

// expect counts a pod or a worker that has never served. Its group may be nil, and its number of workers 0 if that is unknown.
func (s *Service) expect(now time.Time, g *group, name, obstacle string, since time.Time, workers int) {
	p := &s.supply.unplaced
	if g != nil {
		p = &g.pipeline
	}
	workers = cmp.Or(p.perPod, workers, 1)
	if limit := max(s.span(leastGiveUp), giveUpStarts*p.startup()); now.Sub(since) > limit {
		obstacle = cmp.Or(obstacle, fmt.Sprintf("not ready within %v", rounded(limit)))
	} else {
		p.hopeful = true
	}
	if obstacle == "" {
		p.starting += workers
		if since.Sub(s.started) < s.config.Interval {
			p.early += workers
		}
		return
	}
	p.obstacle = cmp.Or(p.obstacle, fmt.Sprintf("%.253s is not counted as starting: %.200s", name, obstacle))
}

func rounded(d time.Duration) time.Duration { return cmp.Or(d.Round(time.Second), d) }
