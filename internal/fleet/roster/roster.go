// Package roster is a router's side of the protocol with agents. It keeps the
// list of workers that agents have registered, and keeps the router's index of
// each equal to its agent's, whatever the bus loses, repeats or reorders.
package roster

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// Lease is how long after its agent's last beat a worker becomes an orphan. It
	// allows for an agent to find that its node of the bus has gone silent, and to move.
	Lease = 8 * wire.Heartbeat
	// TickInterval is how often Tick must be called.
	TickInterval = wire.Heartbeat / 20

	// staleAfter is how long an orphan's index is trusted, with nobody to report its evictions.
	staleAfter = 10 * time.Minute
	// tombstoneLife outlasts any message on its way.
	tombstoneLife = time.Minute
	// maxInstances bounds the members, and the tombstones.
	maxInstances = 1 << 15
)

// A Host is what a Roster acts on.
type Host interface {
	// Ask sends a query, whose replies must be given to Roster.Reply with this id.
	Ask(to wire.Instance, id uint64, query wire.Query) error
	// Join adds a worker, or brings up to date or replaces the one that an
	// earlier Join with its id returned. Hints for its store go to that instance from then on.
	Join(wire.Instance, *wire.Registration) (Worker, error)
}

// A Worker is a worker that has joined.
type Worker interface {
	// Route returns the router's record of it.
	Route() *route.Worker
	// Admit lets it have requests.
	Admit()
	// Report gives it the health that its agent has found.
	Report(gauge.Health)
	// ReportStore gives it what its store has measured.
	ReportStore(gauge.Store)
	// StandIn has the router check its health itself, until the next Report.
	StandIn()
	// Withdraw removes it, once its requests have ended.
	Withdraw()
	// Orphan has the router watch the engine itself until the next Report, and remove the worker if that stops answering.
	Orphan()
	// Gone reports whether it has been removed.
	Gone() bool
}

// Stats describes a Roster. The unsigned fields only grow.
type Stats struct {
	Workers, Tombstones int
	// Recovering counts the ranks whose index is known to be behind or wrong.
	Recovering int

	Joined, Left, Expired uint64
	// Blocks counts those in live events that were applied.
	Blocks uint64
	// Gaps counts the times that events were found missing, and Divergences those that a digest differed.
	Gaps, Divergences uint64
	// Repeated counts batches that were already applied, and Late the reports of tombstoned instances.
	Repeated, Late uint64
	// Queries, by how they ended.
	Snapshots, Replays, Failed, Cancelled uint64
}

// A Roster does no I/O and reads no clock. Reports reach it through a Lane. Its methods are not safe for concurrent use.
type Roster struct {
	host Host
	log  *slog.Logger
	now  time.Time
	// ticked is when Tick was last called.
	ticked time.Time

	members    map[wire.Instance]*member
	order      []*member                 // Oldest first, so that no outcome depends on a map's order.
	owners     map[string]*member        // By worker id.
	withdrawn  map[wire.Instance]*member // Those that have left, and whose stores are still followed.
	tombstones map[wire.Instance]tombstone
	queries    queries
	stats      Stats

	lanes []*Lane
	own   *Lane // For what replies bring, and what the roster itself calls for.
}

// A member is an instance that has been heard from. It has no worker until it
// has answered a query, which proves that it is alive: so no late message can
// bring a dead one back.
type member struct {
	instance   wire.Instance
	serial     uint64
	met, heard time.Time // When it was first heard, and last.
	describe   task
	gone       bool
	// orphaned says that its lease has run out, and stale that its index has been dropped since.
	orphaned, stale bool
	// problem is the last reason, already logged, why it has no worker.
	problem string
	// claimed is when it first asked for a worker id that another member has.
	claimed time.Time

	registration wire.Registration
	revision     uint64
	health       gauge.Health
	standIn      bool // The router checks the worker's health itself.
	store        gauge.Store
	storeSerial  uint64
	worker       Worker
	admitted     bool
	ranks        []*mirror
}

// A tombstone marks an instance that left. Reports up to its serial are late.
type tombstone struct {
	serial uint64
	at     time.Time
	// waiting is since when it has said that it has no worker, if it never had one here.
	waiting time.Time
}

// New returns an empty roster.
func New(host Host, log *slog.Logger) *Roster {
	r := &Roster{
		host: host, log: log, queries: queries{open: map[uint64]*query{}},
		members: map[wire.Instance]*member{}, owners: map[string]*member{}, tombstones: map[wire.Instance]tombstone{},
		withdrawn: map[wire.Instance]*member{},
	}
	r.own = r.NewLane()
	return r
}

// described takes in a member's answer about itself.
func (r *Roster) described(m *member, d *wire.Description) {
	d.Beat.Health = d.Registration.Health
	m.takeHealth(&d.Beat)
	if d.Beat.Revision > m.revision {
		if err := r.join(m, d); err != nil {
			if m.problem != err.Error() && !errors.Is(err, errTaken) {
				m.problem = err.Error()
				r.log.Error("an agent's worker is refused", "error", err)
			}
			return // It is asked again at its next beat.
		}
	}
	r.own.beat(m, &d.Beat)
}

var errTaken = errors.New("the id belongs to an instance that may be dead, or to one in better health")

// yieldsTo reports whether a member gives up its worker's id: to any agent if its own is silent, to a later
// agent of the same engine, or to a sound engine that has come to replace its faulty one.
func (m *member) yieldsTo(claimant *member, claim *wire.Registration) bool {
	if m.orphaned {
		return true
	}
	if m.registration.URL == claim.URL {
		return m.registration.Started < claim.Started
	}
	return m.health.Fault != gauge.NoFault && claimant.health.Fault == gauge.NoFault
}

// sharesEngine reports whether a member stands for another's engine, as when an agent restarts with a new id.
func (m *member) sharesEngine(other *member) bool {
	return m != other && !m.gone && m.registration.URL == other.registration.URL
}

// join gives a member its worker, or updates it.
func (r *Roster) join(m *member, d *wire.Description) error {
	old, next := m.registration, &d.Registration
	if m.worker != nil && next.ID != old.ID {
		return fmt.Errorf("instance %s has changed its worker's id from %q to %q", m.instance, old.ID, next.ID)
	}
	owner := r.owners[next.ID]
	if m.worker == nil {
		m.registration = *next
	}
	if owner != nil && owner != m && !owner.yieldsTo(m, next) {
		if m.claimed.IsZero() {
			m.claimed = r.now
		}
		if !owner.heard.After(m.claimed) || m.health.Fault != gauge.NoFault {
			return errTaken
		}
		return fmt.Errorf("two workers have one id: %s (instance %s) and %s (instance %s) are both %q; give one another with id=",
			owner.registration.URL, owner.instance, next.URL, m.instance, next.ID)
	}
	worker := m.worker
	if worker == nil || m.revision == 0 || !old.Same(*next) || slices.Equal(old.Partial, next.Partial) { // An end of Partial is no cause to bring a worker back.
		var err error
		if worker, err = r.host.Join(m.instance, next); err != nil {
			return err
		}
	}
	worker.Report(m.health)
	m.standIn = false
	if owner != nil && owner != m {
		// If the agent has only restarted, its worker serves on with the old index.
		owner.worker = nil
		r.remove(owner)
		r.stats.Left++
	}
	if m.worker == nil {
		r.stats.Joined++
		r.log.Info("an agent has registered a worker", "worker", next.ID, "url", next.URL, "instance", m.instance)
		for _, other := range r.order {
			if other.orphaned && other.sharesEngine(m) {
				r.leave(other)
			}
		}
	}
	reshaped := next.Ranks != old.Ranks || next.BlockSize != old.BlockSize || next.Eagle != old.Eagle || next.EngineStarted != old.EngineStarted
	if m.worker == nil || worker.Route() != m.worker.Route() || reshaped || m.stale {
		heir := (m.worker == nil || old.Guessed) && !swollen(worker.Route(), next)
		r.dropRanks(m)
		m.admitted, m.stale = false, false
		for rank := range uint32(next.Ranks) {
			k := &mirror{rank: rank, heir: heir}
			k.task = task{member: m, mirror: k}
			m.ranks = append(m.ranks, k)
			r.own.want(&k.task)
		}
	}
	for _, k := range m.ranks {
		if !slices.Contains(next.Partial, k.rank) {
			r.disinherit(k)
		}
	}
	m.worker, m.registration, m.revision, m.problem, r.owners[next.ID] = worker, *next, d.Beat.Revision, "", m
	delete(r.tombstones, m.instance)
	maps.DeleteFunc(r.withdrawn, func(_ wire.Instance, left *member) bool { return left.registration.ID == next.ID })
	m.reportStore()
	return nil
}

// Rejoin has a worker join again as soon as its agent has described it, which ends a drain.
func (r *Roster) Rejoin(id string) error {
	m := r.owners[id]
	if m == nil || m.orphaned {
		return fmt.Errorf("the agent of worker %q has withdrawn it or is silent; it returns when the agent does", id)
	}
	m.revision = 0
	r.own.want(&m.describe)
	r.dispatch()
	return nil
}

// swollen reports whether a worker's index holds far more than its engine can, as after many agents have added to it.
func swollen(worker *route.Worker, about *wire.Registration) bool {
	s := worker.Status()
	return about.CacheTokens > 0 && s.IndexedBlocks-s.HostBlocks-s.DiskBlocks > 2*about.Ranks*about.CacheTokens/about.BlockSize
}

// admit lets a worker have requests once each rank has its blocks, or has failed to get them.
func (m *member) admit() {
	if !m.admitted && !slices.ContainsFunc(m.ranks, func(k *mirror) bool { return !k.tried }) {
		m.admitted = true
		m.worker.Admit()
	}
}

// leave removes a member and its worker, if it has one.
func (r *Roster) leave(m *member) {
	r.remove(m)
	if m.worker != nil {
		r.stats.Left++
		delete(r.owners, m.registration.ID)
		r.log.Info("an agent's worker is leaving", "worker", m.registration.ID, "instance", m.instance)
		m.worker.Withdraw()
		if m.storeSerial > 0 {
			r.withdrawn[m.instance] = m
		}
	}
}

// remove cancels a member's queries and tombstones it.
func (r *Roster) remove(m *member) {
	m.gone = true
	r.stats.Cancelled += r.cancel(&m.describe)
	r.dropRanks(m)
	delete(r.members, m.instance)
	var waiting time.Time
	if m.registration.ID == "" {
		waiting = m.met
	}
	r.bury(m.instance, m.serial, waiting)
}

func (r *Roster) dropRanks(m *member) {
	for _, k := range m.ranks {
		r.stats.Cancelled += r.cancel(&k.task)
	}
	m.ranks = nil
}

func (r *Roster) bury(instance wire.Instance, serial uint64, waiting time.Time) {
	if _, buried := r.tombstones[instance]; buried || len(r.tombstones) < maxInstances {
		r.tombstones[instance] = tombstone{serial, r.now, waiting}
	}
}

// Tick ends leases and retries queries. While the router is not connected to the
// bus no lease runs, so it keeps the workers that it knows.
func (r *Roster) Tick(now time.Time, connected bool) {
	// After a pause of this process, beats may be waiting unread.
	cutOff := !connected || now.Sub(r.ticked) > 2*wire.Heartbeat
	if now.Truncate(tombstoneLife) != r.ticked.Truncate(tombstoneLife) {
		maps.DeleteFunc(r.tombstones, func(_ wire.Instance, t tombstone) bool { return now.Sub(t.at) > tombstoneLife })
	}
	r.now, r.ticked, r.queries.paused = now, now, !connected
	for _, m := range r.order {
		if !connected && m.worker != nil && !m.gone && !m.health.Sound() && !m.standIn {
			m.standIn = true // Its agent cannot say when it has recovered.
			m.worker.StandIn()
		}
		if cutOff {
			m.heard = now
		} else if !m.gone && now.Sub(m.heard) > Lease {
			r.expire(m)
		}
	}
	r.order = slices.DeleteFunc(r.order, func(m *member) bool { return m.gone })
	r.tickWithdrawn(cutOff)
	r.retry()
	r.dispatch()
}

// expire looks after a member whose lease has run out. Its engine may be sound, so its worker stays until that fails.
func (r *Roster) expire(m *member) {
	switch {
	case m.worker == nil:
		r.remove(m)
	case m.worker.Gone():
		delete(r.owners, m.registration.ID)
		r.remove(m)
	case !m.orphaned && slices.ContainsFunc(r.order, func(other *member) bool { return other.worker != nil && !other.orphaned && other.sharesEngine(m) }):
		r.leave(m)
	case !m.orphaned:
		m.orphaned, m.standIn = true, true
		r.stats.Expired++
		r.log.Warn("an agent is silent; its worker serves on for as long as the engine answers", "worker", m.registration.ID, "instance", m.instance)
		m.worker.Orphan()
		m.reportStore()
	case !m.stale && r.now.Sub(m.heard) > staleAfter:
		m.stale = true
		for _, k := range m.ranks {
			m.worker.Route().ReplaceRank(k.rank, nil)
		}
	}
}

// Waiting reports whether an agent that was first heard after a time is on the bus, and has yet to say what its engine serves.
func (r *Roster) Waiting(after time.Time) bool {
	for _, t := range r.tombstones {
		if t.waiting.After(after) && r.now.Sub(t.at) <= 3*wire.Heartbeat {
			return true
		}
	}
	return slices.ContainsFunc(r.order, func(m *member) bool { return !m.gone && m.registration.ID == "" && m.met.After(after) })
}

// Stats returns the figures so far.
func (r *Roster) Stats() Stats {
	stats := r.stats
	stats.Workers, stats.Tombstones = len(r.owners), len(r.tombstones)
	for _, l := range r.lanes {
		stats.Blocks += l.stats.blocks
		stats.Gaps += l.stats.gaps
		stats.Divergences += l.stats.divergences
		stats.Repeated += l.stats.repeated
		stats.Late += l.stats.late
	}
	for _, m := range r.order {
		for _, k := range m.ranks {
			if k.wanted {
				stats.Recovering++
			}
		}
	}
	return stats
}
