package roster

import (
	"time"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// A Lane is one thread's way into a Roster. Most reports change only their own member, so lanes
// can follow different instances side by side. One instance's reports must keep to one lane.
type Lane struct {
	roster  *Roster
	now     time.Time
	report  wire.Report
	decoder wire.Decoder
	stats   laneStats

	// What is left for Finish: the report itself, and the tasks that it has called for.
	deferred bool
	wanted   []*task
}

// laneStats is a lane's part of the Stats with the same names.
type laneStats struct{ blocks, gaps, divergences, repeated, late uint64 }

// NewLane adds a lane.
func (r *Roster) NewLane() *Lane {
	l := &Lane{roster: r}
	r.lanes = append(r.lanes, l)
	return l
}

// Follow handles as much of an agent's report as concerns its member alone. It may run beside other
// lanes' Follow, but beside no other method. Unless the report is done, Finish must be this lane's
// next call. An error means that the report was malformed, and then it is done.
func (l *Lane) Follow(now time.Time, message []byte) (done bool, err error) {
	l.now = now
	if err := l.report.Decode(message); err != nil {
		return true, err
	}
	err = l.follow()
	return !l.deferred && len(l.wanted) == 0, err
}

func (l *Lane) follow() error {
	r, report := l.roster, &l.report
	l.deferred = false
	m, withdrawn := r.members[report.Instance], r.withdrawn[report.Instance]
	if withdrawn != nil {
		withdrawn.heard = l.now
	}
	if report.Kind == wire.StoreReport {
		m.takeStore(report)
		withdrawn.takeStore(report)
		return nil
	}
	if tombstone, buried := r.tombstones[report.Instance]; buried && report.Serial <= tombstone.serial {
		l.stats.late++
		return nil
	}
	beat := report.Kind == wire.BeatReport || report.Kind == wire.HealthReport
	switch {
	case report.Kind == wire.LeaveReport, beat && m == nil:
		l.deferred = true
	case m == nil:
	case beat && report.Serial > m.serial:
		l.beat(m, report)
	case report.Kind == wire.LoadReport:
		l.takeLoads(m, report.Loads)
	case report.Kind == wire.EventsReport && int(report.Rank) < len(m.ranks):
		return l.live(m.ranks[report.Rank], report.First, report.Events)
	}
	return nil
}

// Finish does what Follow has left: it adds or removes a member, or sends queries. Like
// the Roster's own methods it must run alone.
func (l *Lane) Finish() {
	r := l.roster
	if l.now.After(r.now) { // The lane may have waited for its turn.
		r.now = l.now
	}
	if l.deferred {
		_ = l.follow() // The roster may have changed meanwhile. Only events fail, and they are never deferred.
	}
	if l.deferred {
		l.enrol()
	}
	l.queueWanted()
	r.dispatch()
}

// enrol handles a leave, or the beat of an unknown instance.
func (l *Lane) enrol() {
	r, report := l.roster, &l.report
	switch m := r.members[report.Instance]; {
	case report.Kind == wire.LeaveReport && m == nil:
		t, buried := r.tombstones[report.Instance]
		if !buried {
			t.waiting = l.now
		}
		r.bury(report.Instance, report.Serial, t.waiting)
	case report.Kind == wire.LeaveReport && report.Serial > m.serial:
		m.serial = report.Serial
		r.leave(m)
	case m == nil && len(r.members) < maxInstances:
		m = &member{instance: report.Instance, met: l.now}
		m.describe.member = m
		r.members[m.instance], r.order = m, append(r.order, m)
		l.beat(m, report)
	}
}

// want calls for a task, which queueWanted then queues.
func (l *Lane) want(t *task) {
	if !t.wanted {
		t.wanted, l.wanted = true, append(l.wanted, t)
	}
}

func (l *Lane) queueWanted() {
	for _, t := range l.wanted {
		if !t.queued && len(t.open) == 0 { // Or it was cancelled meanwhile, and has been called for again.
			t.queued, l.roster.queries.ready = true, append(l.roster.queries.ready, t)
		}
	}
	clear(l.wanted)
	l.wanted = l.wanted[:0]
}

// takeHealth takes the health that a beat gives or implies, unless a later one has been heard.
func (m *member) takeHealth(beat *wire.Report) {
	if beat.Serial <= m.serial {
		return
	}
	health := beat.Health
	health.Restarts = max(health.Restarts, m.health.Restarts) // A plain beat has no count.
	if m.worker != nil && (health != m.health || m.standIn) {
		m.worker.Report(health)
	}
	m.health, m.standIn = health, false
}

func (l *Lane) beat(m *member, beat *wire.Report) {
	m.takeHealth(beat)
	m.serial, m.heard = max(m.serial, beat.Serial), l.now
	if m.orphaned { // The router may have given the worker up meanwhile, so it joins again.
		m.orphaned, m.revision = false, 0
		l.roster.log.Info("a silent agent is back", "worker", m.registration.ID, "instance", m.instance)
	}
	if m.worker == nil || beat.Revision > m.revision {
		l.want(&m.describe)
	}
	for i, k := range m.ranks[:min(len(m.ranks), len(beat.Positions))] {
		l.compare(k, beat.Positions[i])
	}
	l.takeLoads(m, beat.Loads)
}

// takeLoads passes on each reading once, as the router compares it with the requests that it had then.
func (l *Lane) takeLoads(m *member, loads []gauge.Load) {
	for _, load := range loads {
		if int(load.Rank) < len(m.ranks) && load.Reading > m.ranks[load.Rank].reading {
			m.ranks[load.Rank].reading = load.Reading
			m.worker.Route().ReportLoad(l.now, load)
		}
	}
}
