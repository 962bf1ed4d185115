package dispatch

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A worker that lacks a service is asked again after gapTerm. If nobody asks, it is forgotten after gapMemory.
	gapTerm, gapMemory = 20 * time.Second, 10 * time.Minute
	// For unanimousTerm after all the workers that a request tried have refused it alike, two refusals are enough.
	unanimousTerm = gapTerm
	// maxServices bounds the services whose gaps are remembered, and maxAsked the workers that one request asks for a service.
	maxServices, maxAsked = 4096, 256
)

// A service is one route for one model or adapter.
type service struct{ route, model string }

// gaps remembers which workers lack a service that others give.
type gaps struct {
	used atomic.Bool // The table is not empty.

	mu    sync.Mutex
	table map[service]*gap
}

type gap struct {
	// foundAt holds, for each worker that lacks the service, when it last said so.
	foundAt map[string]time.Time
	// unanimousAt holds when a request last met a fault wherever it went.
	unanimousAt map[Fault]time.Time
}

// forget drops what is too old, and reports whether nothing is left.
func (g *gap) forget(now time.Time) bool {
	maps.DeleteFunc(g.foundAt, func(_ string, at time.Time) bool { return now.Sub(at) > gapMemory })
	maps.DeleteFunc(g.unanimousAt, func(_ Fault, at time.Time) bool { return now.Sub(at) > unanimousTerm })
	return len(g.foundAt)+len(g.unanimousAt) == 0
}

// read calls f with the service's entry, if it has one.
func (g *gaps) read(now time.Time, s service, f func(*gap)) {
	if !g.used.Load() {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch entry := g.table[s]; {
	case entry == nil:
	case entry.forget(now):
		delete(g.table, s)
		g.used.Store(len(g.table) > 0)
	default:
		f(entry)
	}
}

// write calls f with the service's entry, unless there is no room for one.
func (g *gaps) write(now time.Time, s service, f func(*gap)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.table[s] == nil {
		if len(g.table) == maxServices {
			maps.DeleteFunc(g.table, func(_ service, entry *gap) bool { return entry.forget(now) })
		}
		if len(g.table) == maxServices {
			return
		}
		g.table[s] = &gap{foundAt: map[string]time.Time{}, unanimousAt: map[Fault]time.Time{}}
		g.used.Store(true)
	}
	f(g.table[s])
}

// A Lack is a route that a worker does not have for a model, though another has.
type Lack struct{ Worker, Route, Model string }

// Lacks lists those that are remembered, in no order.
func (d *Dispatcher) Lacks(now time.Time) (lacks []Lack) {
	d.gaps.mu.Lock()
	defer d.gaps.mu.Unlock()
	for s, entry := range d.gaps.table {
		entry.forget(now)
		for worker := range entry.foundAt {
			lacks = append(lacks, Lack{worker, s.route, s.model})
		}
	}
	return lacks
}

func (l *Leg) service() service { return service{l.call.route, l.request.Model} }

// lackers lists the workers that lack the request's service: those that are due to be asked again, and the rest.
func (l *Leg) lackers(now time.Time) (due, rest []string) {
	l.call.dispatcher.gaps.read(now, l.service(), func(g *gap) {
		for worker, at := range g.foundAt {
			if now.Sub(at) < gapTerm {
				rest = append(rest, worker)
			} else {
				due = append(due, worker)
			}
		}
	})
	slices.Sort(due)
	slices.Sort(rest)
	return due, rest
}

// noteRefusal counts an answer that may be about the request, and so may be every worker's.
func (l *Leg) noteRefusal(now time.Time, worker string, fault Fault) {
	known, unanimous := false, false
	l.call.dispatcher.gaps.read(now, l.service(), func(g *gap) {
		_, unanimous = g.unanimousAt[fault]
		if _, ok := g.foundAt[worker]; ok && fault == Lacking {
			known, g.foundAt[worker] = true, now
		}
	})
	if fault == Lacking {
		l.lacking = append(l.lacking, worker)
	}
	if !known {
		l.refusals++
	}
	l.refusedAt, l.askedEnough = now, !known && unanimous && l.refusals >= 2
}

// noteUnanimous spares most workers the next requests that are refused as this one was.
func (l *Leg) noteUnanimous() {
	if fault := l.failure.Fault; l.refusals >= 2 && !l.askedEnough && (fault == Lacking || fault == Refused) {
		l.call.dispatcher.gaps.write(l.refusedAt, l.service(), func(g *gap) { g.unanimousAt[fault] = l.refusedAt })
	}
}

// noteGaps is called when a worker gives the service, which proves that those who denied it lack it.
func (l *Leg) noteGaps(now time.Time, giver string) {
	gaps := &l.call.dispatcher.gaps
	var closed bool
	gaps.read(now, l.service(), func(g *gap) {
		_, closed = g.foundAt[giver]
		delete(g.foundAt, giver)
	})
	if closed {
		l.call.Log().Info("worker now serves what it lacked", "worker", giver, "route", l.call.route, "model", l.request.Model)
	}
	for _, worker := range l.lacking {
		known := true
		gaps.write(now, l.service(), func(g *gap) {
			_, known = g.foundAt[worker]
			g.foundAt[worker] = now
		})
		if !known {
			l.call.Log().Warn("worker lacks a route or model that another serves, and such requests avoid it",
				"worker", worker, "route", l.call.route, "model", l.request.Model)
		}
	}
	l.lacking = nil
}
