package live

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/observe/scale"
)

const (
	// A group that has no worker is kept for absence. If its model may idle and has no
	// other workers, it is kept for dormancy from when an autoscaler last asked about it.
	absence, dormancy = hour, 7 * 24 * hour
	// maxDormant bounds the models that are kept with no worker.
	maxDormant = 256
	// A model wants no workers once it has been idle for leastIdle, and for idleStarts times its start-up time.
	leastIdle, idleStarts = 5 * minute, 2
)

// A model is a catalog.Family that has workers, or has had some.
type model struct {
	entries []engine.Model
	groups  [gauge.Roles]*group
	// listed says that it has a worker now, in any state.
	listed bool
	// usedAt is when some router last had a request for it, and cameAt when it last began to be served.
	usedAt, cameAt time.Time
	// keptAt is when it last had a worker, or an autoscaler asked about it.
	keptAt time.Time
	// advisedAt is when the sizing rule first knew it.
	advisedAt time.Time
	// borrowed says that only the leader has seen its workers.
	borrowed bool
}

// A group is the workers of one model and role.
type group struct {
	// serving has the ids of those that may be sent requests. Listed also counts those that are down.
	serving []string
	listed  int
	seenAt  time.Time
	// home is where its workers come from: their pods' workload, or else one worker that stays listed.
	home string
	pipeline
	// wokenAt is when it last began to serve, if requests may have been held until then.
	wokenAt time.Time
	slept   bool          // Whether it has wanted no workers since its last advice.
	advice  *scale.Advice // Of the latest interval, or nil.
	// last is the latest answer. Inherited says that another router gave it.
	last      row
	inherited bool
	patience
}

func (s *Service) group(now time.Time, key scale.Group) *group {
	m := s.models[key.Model]
	if m == nil {
		m = &model{cameAt: now, keptAt: now}
		s.models[key.Model] = m
	}
	if m.groups[key.Role] == nil {
		m.groups[key.Role] = &group{seenAt: now}
	}
	return m.groups[key.Role]
}

// groups yields every group, in order of model and role.
func (s *Service) groups() iter.Seq2[scale.Group, *group] {
	return func(yield func(scale.Group, *group) bool) {
		for _, name := range slices.Sorted(maps.Keys(s.models)) {
			for role, g := range s.models[name].groups {
				if g != nil && !yield(scale.Group{Model: name, Role: gauge.Role(role)}, g) {
					return
				}
			}
		}
	}
}

// survey takes in the fleet's workers and pods.
func (s *Service) survey(now time.Time) {
	workers, served := s.fleet.Catalog.Workers(), map[*group]bool{}
	for key, g := range s.groups() {
		served[g] = len(g.serving) > 0
		g.serving, g.listed, s.models[key.Model].listed = g.serving[:0], 0, false
	}
	type entry struct{ family, id string }
	entered, groupOf := map[entry]bool{}, make(map[string]*group, len(workers))
	for i := range workers {
		w := &workers[i]
		family := w.Family()
		if family == "" {
			continue
		}
		g := s.group(now, scale.Group{Model: family, Role: w.Info.Pairing.Role})
		m := s.models[family]
		if !m.listed {
			m.entries, m.listed, m.borrowed, m.keptAt = nil, true, false, now
		}
		for _, e := range w.Info.Models {
			if s.mayIdle() && !entered[entry{family, e.ID}] {
				entered[entry{family, e.ID}], m.entries = true, append(m.entries, e)
			}
		}
		groupOf[w.Config.ID], g.seenAt = g, now
		if w.Usable {
			g.serving = append(g.serving, w.Config.ID)
		}
		if !w.Draining && !w.Starting {
			g.listed++
		}
	}
	s.surveySupply(now, workers, groupOf)
	for key, g := range s.groups() {
		came := len(g.serving) > 0 && !served[g]
		if came && s.mayIdle() {
			g.wokenAt = now
		}
		// However long a start takes, the worker then has the whole idle time in which to be used.
		if came || len(g.serving) == 0 && g.hopeful {
			s.models[key.Model].cameAt = now
		}
		if g.starting > 0 || g.obstacle != "" {
			g.seenAt, s.models[key.Model].keptAt = now, now
		}
	}
}

// advise asks the sizing rule.
func (s *Service) advise(now time.Time) {
	all := s.config.Advise(now, func(key scale.Group) scale.Supply {
		g := s.group(now, key)
		return scale.Supply{Starting: g.starting, Startup: g.startup(), Woken: now.Sub(g.wokenAt) < s.span(2), Slept: g.slept}
	})
	for _, g := range s.groups() {
		g.advice = nil
	}
	for i := range all {
		a := &all[i]
		g := s.group(now, a.Group)
		g.advice, g.slept = a, false
		m := s.models[a.Model]
		m.advisedAt = cmp.Or(m.advisedAt, now)
		// The rule counts idleness from when it first knew the model, which is no sign of a request.
		if at := now.Add(-a.Idle); at.Sub(m.advisedAt) > s.config.Interval/2 {
			s.noteUse(a.Model, at, 0)
		}
	}
}

// noteUse takes the time of a request for a family, unless one is known that is at most slack older.
func (s *Service) noteUse(name string, at time.Time, slack time.Duration) {
	if m := s.models[name]; m != nil {
		advance(&m.usedAt, at, slack)
	} else if st := s.stranger(name); st != nil {
		advance(&st.calledAt, at, slack)
	}
}

func advance(t *time.Time, to time.Time, slack time.Duration) {
	if to.After(t.Add(slack)) {
		*t = to
	}
}

// idle returns how long the model has been served and had no request.
func (m *model) idle(now time.Time) time.Duration {
	return max(min(now.Sub(m.usedAt), now.Sub(m.cameAt)), 0)
}

// idleLimit returns the idle time after which the model wants no workers.
func (s *Service) idleLimit(m *model) time.Duration {
	limit := s.span(leastIdle)
	for _, g := range m.groups {
		if g != nil {
			limit = max(limit, idleStarts*g.startup())
		}
	}
	return limit
}

// forget drops the groups that seem to have been removed for good, and the models that have none left.
func (s *Service) forget(now time.Time) {
	taken := map[string]bool{}
	for _, g := range s.groups() {
		if g.home != "" && len(g.serving) > 0 {
			taken[g.home] = true
		}
	}
	var dormant []string
	for name, m := range s.models {
		for role, g := range m.groups {
			if g == nil || g.seenAt.Equal(now) {
				continue
			}
			expired := now.Sub(g.seenAt) > s.span(absence)
			if s.mayIdle() {
				// A role is missed only while its model is served, or it would be lost on every wake.
				expired = now.Sub(m.keptAt) > s.span(dormancy) || expired && m.listed && now.Sub(m.cameAt) > s.span(absence)
			}
			if expired || taken[g.home] {
				m.groups[role] = nil
			}
		}
		if m.groups == [gauge.Roles]*group{} {
			delete(s.models, name)
		} else if !m.listed {
			dormant = append(dormant, name)
		}
	}
	slices.SortFunc(dormant, func(a, b string) int {
		return cmp.Or(s.models[b].keptAt.Compare(s.models[a].keptAt), cmp.Compare(a, b))
	})
	for _, name := range dormant[min(len(dormant), maxDormant):] {
		delete(s.models, name)
	}
	s.forgetStrangers(now)
}

// remember tells the catalog which requests to hold.
func (s *Service) remember() {
	if !s.mayIdle() {
		return
	}
	var families []catalog.Family
	for _, name := range slices.Sorted(maps.Keys(s.strangers)) {
		if name != anyModel && s.models[name] == nil {
			families = append(families, catalog.Family{Name: name})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.models)) {
		families = append(families, catalog.Family{Name: name, Models: s.models[name].entries})
	}
	s.fleet.Catalog.Remember(families)
}
