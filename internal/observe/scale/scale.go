// Package scale works out how many workers each model needs. It replays recent
// requests on fleets of several sizes, at the rate that it expects once a new
// worker could be ready, and takes the smallest that does nearly as well as any.
//
// It does no I/O and reads no clock, so the router and the simulator share it.
package scale

import (
	"cmp"
	"maps"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
)

// memory is the longest that anything is remembered, in seconds.
const memory = 3600

// A Scaler sizes the groups of one router. Only one goroutine at a time may use it.
type Scaler struct {
	router    *route.Router
	objective route.Objective
	epoch     time.Time
	models    map[string]*model
}

// A model is a base model's traffic, and its groups by role. Times are seconds since the first advice.
type model struct {
	arrivals arrivals
	// own and foreign are the recent means of the requests that engines have from the routers, and from others.
	own, foreign     float64
	seenAt, activeAt float64
	// ended is a decaying count of the requests served.
	ended  float64
	groups [gauge.Roles]*group
}

// New returns a Scaler that knows nothing yet. Where the objective is 0, it takes the default.
func New(router *route.Router, objective route.Objective) *Scaler {
	objective.TTFT = cmp.Or(max(objective.TTFT, 0), route.DefaultObjective.TTFT)
	objective.ITL = cmp.Or(max(objective.ITL, 0), route.DefaultObjective.ITL)
	return &Scaler{router: router, objective: objective, models: map[string]*model{}}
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
			m = &model{seenAt: now, activeAt: now}
			s.models[demand.Model] = m
		}
		m.note(now, &demand)
		for i := range demand.Crews {
			crew := &demand.Crews[i]
			key := Group{demand.Model, crew.Role}
			advice := m.groups[crew.Role].advise(&occasion{now, s.objective, m, &demand, crew, supply(key)})
			advice.Group, advice.Idle = key, seconds(now-m.activeAt)
			all = append(all, advice)
		}
	}
	maps.DeleteFunc(s.models, func(_ string, m *model) bool { return now-m.seenAt > memory })
	return all
}

// note takes in what has happened since the last advice.
func (m *model) note(now float64, demand *route.Demand) {
	kept := decay(now-m.seenAt, 60)
	m.own, m.foreign = m.own*kept+float64(demand.Running), m.foreign*kept+float64(demand.Foreign)
	if demand.Arrivals+demand.Others+demand.Waiting+demand.Running > 0 {
		m.activeAt = now
	}
	m.arrivals.add(now, demand.Arrivals)
	m.ended *= kept
	for i := range demand.Crews {
		crew := &demand.Crews[i]
		if m.groups[crew.Role] == nil {
			m.groups[crew.Role] = &group{since: now}
		}
		m.groups[crew.Role].note(now-m.seenAt, crew)
		for _, job := range crew.Jobs {
			if job.Half != route.PrefillHalf {
				m.ended++
			}
		}
	}
	m.seenAt = now
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
