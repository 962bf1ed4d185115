package live

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/observe/scale"
)

// settling is how long a router may take to meet the workers that were there before it.
const settling = minute

// A Size is one entry of GET /scale: the workers of one model and role.
type Size struct {
	Model   string `json:"model"`
	Role    string `json:"role"`
	Workers int    `json:"workers"`
	Wanted  int    `json:"wanted"`
	Why     string `json:"why"`

	Starting       int      `json:"starting"`
	StartupSeconds float64  `json:"startup_seconds,omitempty"`
	WorkersPerPod  int      `json:"workers_per_pod,omitempty"`
	Leaving        []string `json:"leaving,omitempty"`
}

// A row is a Size with what only routers need of it.
type row struct {
	Size
	// Cordon says that those Leaving are kept from new conversations, by the routers that do so.
	Cordon bool   `json:"cordon,omitempty"`
	Home   string `json:"home,omitempty"`
}

// Sizes returns the latest answer, in order of model and role.
func (s *Service) Sizes() []Size {
	s.mu.Lock()
	defer s.mu.Unlock()
	sizes := s.strangerSizes(time.Now())
	for i := range s.rows {
		sizes = append(sizes, s.rows[i].Size)
	}
	slices.SortStableFunc(sizes, func(a, b Size) int { return cmp.Compare(a.Model, b.Model) })
	return sizes
}

// answer repeats the leader's rows, if there is one, and makes those that it lacks.
func (s *Service) answer(now time.Time, due bool, leader *peer) {
	given := s.follow(now, leader)
	s.rows = nil
	for key, g := range s.groups() {
		m := s.models[key.Model]
		r, repeated := given[key]
		if !repeated {
			r = s.size(now, due, key, g)
		}
		g.last, g.slept = r, g.slept || r.Wanted == 0
		// The leader may not have heard of a request yet, or may be unable to. Two intervals allow for rounding between routers.
		if repeated && r.Wanted == 0 && (!s.mayIdle() || now.Sub(m.usedAt) < s.idleLimit(m)-s.span(2)) {
			r.Wanted, r.Why = 1, woken
		}
		s.rows = append(s.rows, r)
	}
}

const woken = "a request has come, so the model needs a worker"

// size is this router's own answer for a group.
func (s *Service) size(now time.Time, due bool, key scale.Group, g *group) row {
	m, workers, last, age := s.models[key.Model], len(g.serving), &g.last, now.Sub(s.started)
	r := row{Home: g.home, Size: Size{
		Model: key.Model, Role: key.Role.String(), Workers: workers, Starting: g.starting,
		StartupSeconds: g.startup().Round(time.Millisecond).Seconds(), WorkersPerPod: g.perPod,
	}}
	present, limit := workers+g.starting, s.idleLimit(m)
	switch a := g.advice; {
	case s.mayIdle() && m.idle(now) >= limit && (due || last.Wanted == 0): // Only the sizing rule sees requests that still run.
		r.Why = fmt.Sprintf("the model has had no request for %v; the next will wake it", rounded(limit))
	case workers == 0 && s.mayIdle() && last.Wanted <= 1 && now.Sub(m.usedAt) < limit:
		r.Wanted, r.Why = 1, woken
	case workers == 0 && last.Wanted <= 1 && g.starting > 0:
		r.Wanted, r.Why = 1, "its first worker is starting"
	case workers == 0:
		r.Wanted, r.Why = max(last.Wanted, 1), "no worker serves now, so the last size stands"
	case g.inherited && last.Wanted > 0 && age < limit && (a == nil || a.Wanted <= max(present, last.Wanted)):
		r.Wanted, r.Why = last.Wanted, "this router is new, and keeps the size that the one before it gave"
		r.Leaving = g.stillLeaving(last.Leaving, last.Workers)
	case a == nil || a.Workers == 0 || age < s.span(settling) && a.Wanted < g.listed+g.early:
		// Later pods do not count. A rollout adds some beyond the size, and each rise would have it add more.
		r.Wanted, r.Why = max(g.listed+g.early, last.Wanted, 1), "too little is known yet to change the size"
	default:
		r.Wanted, r.Why, r.Leaving = a.Wanted, a.Why, s.wholePods(g, g.stillLeaving(a.Leaving, a.Workers))
		g.inherited = false
	}
	r.Why = g.explain(r.Why)
	r.Cordon = s.persists(now, &g.patience, &r.Size)
	return r
}
