// Package scale works out how many workers each model needs. It replays recent requests
// on fleets of several sizes, with the speeds that the router has learned, and takes the
// smallest that does nearly as well as any, and that could bear what may come before another worker starts.
//
// It does no I/O and reads no clock, so the router and the simulator share it.
package scale

import (
	"maps"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// memory is the longest that anything is remembered, and meanSeconds about the time that a mean covers.
	memory, meanSeconds = 3600, 60
	// Other senders' requests count once they are foreignShare of the routers' own. At mostForeign times as many, nothing can be told.
	foreignShare, mostForeign = 0.2, 16
)

// A Scaler sizes the groups of one router. Only one goroutine at a time may use it.
type Scaler struct {
	router *route.Router
	epoch  time.Time
	models map[string]*model
}

// A model is a base model's traffic, and its groups by role. Times are in seconds since the Scaler's epoch.
type model struct {
	arrivals arrivals
	waiting  int
	// own and foreign are the mean requests that engines have from the routers, and from other senders. Others is the rate of those that generate nothing.
	own, foreign, others    float64
	since, seenAt, activeAt float64
	clearAt                 float64 // When last no request waited or was being refused.
	// generates says that some request has been for text, and embeds that some has not.
	generates, embeds bool
	// ended is a count of the requests served, which decays in meanSeconds.
	ended  float64
	groups [gauge.Roles]group
}

// New returns a Scaler that knows nothing yet.
func New(router *route.Router) *Scaler {
	return &Scaler{router: router, models: map[string]*model{}}
}

// Advise returns an Advice for each group that has a worker, in order of model and role. Call it every Interval.
func (s *Scaler) Advise(at time.Time, supply func(Group) Supply) (all []Advice) {
	if len(s.models) == 0 {
		s.epoch = at
	}
	now := at.Sub(s.epoch).Seconds()
	for _, demand := range s.router.Demand(at) {
		m := s.models[demand.Model]
		if m == nil {
			m = &model{since: now, seenAt: now, activeAt: now, clearAt: now}
			s.models[demand.Model] = m
		}
		var supplies [gauge.Roles]Supply
		for i := range demand.Crews {
			role := demand.Crews[i].Role
			supplies[role] = supply(Group{demand.Model, role})
			if supplies[role].Woken { // Its arrivals are of all the time that it took to start.
				demand.Arrivals, m.groups[role].release.awaited = 0, true
			}
		}
		m.note(now, &demand)
		for i := range demand.Crews {
			crew := &demand.Crews[i]
			key := Group{demand.Model, crew.Role}
			advice := m.groups[crew.Role].advise(now, m, crew, supplies[crew.Role])
			advice.Group, advice.Idle = key, seconds(now-m.activeAt)
			all = append(all, advice)
		}
	}
	maps.DeleteFunc(s.models, func(_ string, m *model) bool { return now-m.seenAt > memory })
	return all
}

// note takes in what has happened since the last advice.
func (m *model) note(now float64, demand *route.Demand) {
	elapsed, running := now-m.seenAt, 0
	kept := decay(elapsed, meanSeconds)
	m.seenAt, m.waiting, m.ended = now, demand.Waiting, m.ended*kept
	for i := range demand.Crews {
		crew := &demand.Crews[i]
		m.groups[crew.Role].note(elapsed, crew)
		running += crew.Running
		for _, job := range crew.Jobs {
			if job.Half != route.PrefillHalf {
				m.ended++
			}
		}
	}
	if m.waiting == 0 && !demand.Overloaded {
		m.clearAt = now
	}
	m.own += (float64(running) - m.own) * (1 - kept)
	m.foreign += (float64(demand.Foreign) - m.foreign) * (1 - kept)
	m.others = m.others*kept + float64(demand.Others)/meanSeconds
	m.generates, m.embeds = m.generates || demand.Arrivals+demand.Yielding > 0, m.embeds || demand.Others > 0
	arrived := float64(demand.Arrivals)
	if m.foreign > max(foreignShare*m.own, 0.5) { // Routers with no bus each see a part of the traffic.
		arrived *= 1 + min(m.foreign/m.own, mostForeign)
	}
	m.arrivals.add(now, arrived)
	if demand.Arrivals+demand.Others+demand.Yielding+demand.Waiting+running > 0 || m.bypassed() {
		m.activeAt = now
	}
}

// bypassed reports whether the engines are at work, and almost all of it for other senders.
func (m *model) bypassed() bool { return m.foreign > max(mostForeign*m.own, 0.5) }

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
