package roster

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/agent/wire"
)

const (
	// maxActive bounds the queries that are awaited at once, and so the
	// snapshots on their way to this router.
	maxActive = 32
	// queryTimeout is how long a query may go without a part before another is sent.
	// The first stays open, so that a slow agent still gets through.
	queryTimeout = wire.Heartbeat
	// maxOpen bounds the open queries of one task. The oldest gives way.
	maxOpen = 8
	// admitAfter is how many queries for a rank may fail before a new worker gets requests regardless.
	admitAfter = 4
	// The time from a failed query to the next doubles from firstBackoff to lastBackoff.
	firstBackoff = wire.Heartbeat / 20
	lastBackoff  = wire.Heartbeat
)

// A task is something to ask a member until it answers: about itself, or about a rank.
type task struct {
	member *member
	mirror *mirror // Nil for the member itself.

	wanted   bool
	queued   bool // It is in queries.ready or queries.delayed.
	failures int
	due      time.Time
	open     []*query
}

type query struct {
	id    uint64
	task  *task
	first uint64
	sent  time.Time
	heard time.Time

	head    wire.Reply // The first part, less its body.
	parts   int
	decoder wire.Decoder
	body    []byte // Of a description.
}

type queries struct {
	open           map[uint64]*query
	active         []*query // Those that are open and not overdue.
	ready, delayed []*task
	lastID         uint64
	paused         bool
}

// cancel ends a task, and returns how many queries it had open.
func (r *Roster) cancel(t *task) uint64 {
	n := len(t.open)
	for len(t.open) > 0 {
		r.close(t.open[0])
	}
	t.wanted, t.failures, t.due = false, 0, time.Time{}
	return uint64(n)
}

func (r *Roster) close(q *query) {
	delete(r.queries.open, q.id)
	q.task.open = without(q.task.open, q)
	r.queries.active = without(r.queries.active, q)
}

func without(list []*query, q *query) []*query {
	return slices.DeleteFunc(list, func(other *query) bool { return other == q })
}

// dispatch sends the queries that there is room for.
func (r *Roster) dispatch() {
	r.own.queueWanted()
	s := &r.queries
	for len(s.ready) > 0 && len(s.active) < maxActive && !s.paused {
		t := s.ready[0]
		s.ready[0], s.ready, t.queued = nil, s.ready[1:], false
		if !t.wanted {
			continue
		}
		ask := wire.Query{Topic: wire.AboutWorker, First: wire.TakesParts}
		if k := t.mirror; k != nil {
			ask = wire.Query{Topic: wire.AboutEvents, Rank: k.rank}
			if k.based {
				ask.First = k.cursor + 1
			}
		}
		if len(t.open) == maxOpen {
			r.close(t.open[0])
		}
		s.lastID++
		q := &query{id: s.lastID, task: t, first: ask.First, sent: r.now, heard: r.now}
		s.open[q.id], s.active, t.open = q, append(s.active, q), append(t.open, q)
		if err := r.host.Ask(t.member.instance, q.id, ask); err != nil {
			r.fail(q, err)
			r.close(q)
		}
	}
}

// retry gives up waiting for overdue queries, and readies the tasks whose back-off has ended.
func (r *Roster) retry() {
	s := &r.queries
	for _, q := range slices.Clone(s.active) {
		switch {
		case r.now.Sub(q.heard) < queryTimeout:
		case q.parts > 0:
			r.fail(q, fmt.Errorf("the reply was cut off after %d of %d parts", q.parts, q.head.Parts))
		default:
			r.fail(q, errSilent)
		}
	}
	s.delayed = slices.DeleteFunc(s.delayed, func(t *task) bool {
		if r.now.Before(t.due) {
			return false
		}
		s.ready = append(s.ready, t)
		return true
	})
}

var (
	errSilent    = errors.New("no reply")
	errMalformed = errors.New("the reply is malformed")
	errNobody    = errors.New("the agent is not on the bus")
)

// fail stops awaiting a query, and arranges another. It leaves the query open.
func (r *Roster) fail(q *query, cause error) {
	s, t, m := &r.queries, q.task, q.task.member
	if !slices.Contains(s.active, q) {
		return // It was overdue, and has failed already.
	}
	s.active = without(s.active, q)
	r.stats.Failed++
	t.failures++
	if t.failures&(t.failures-1) == 0 { // Ever more rarely.
		about := []any{"worker", m.registration.ID, "instance", m.instance, "attempts", t.failures, "error", cause}
		if t.mirror != nil {
			about = append(about, "rank", t.mirror.rank)
		}
		r.log.Warn("a query to an agent failed; trying again", about...)
	}
	t.due = q.sent.Add(min(firstBackoff<<min(t.failures-1, 8), lastBackoff))
	if !t.queued {
		t.queued, s.delayed = true, append(s.delayed, t)
	}
	if t.mirror != nil && t.failures >= admitAfter {
		t.mirror.tried = true
		m.admit()
	}
}

// Reply handles one part of the reply to a query. A nil message is the bus's
// notice that nobody took the query. An error means that it was malformed.
func (r *Roster) Reply(now time.Time, id uint64, message []byte) error {
	r.now, r.own.now = now, now
	defer r.dispatch()
	q := r.queries.open[id]
	if q == nil {
		return nil
	}
	err := errNobody
	if message != nil {
		err = r.take(q, message)
	}
	if err != nil {
		r.fail(q, err)
		r.close(q)
	}
	if errors.Is(err, errMalformed) {
		return err
	}
	return nil
}

// take takes in a part. An error ends the query.
func (r *Roster) take(q *query, message []byte) error {
	m, k, reply := q.task.member, q.task.mirror, new(wire.Reply)
	switch err := reply.Decode(message); {
	case len(message) == 0:
		return fmt.Errorf("%w: it is empty", errMalformed)
	case err != nil:
		return fmt.Errorf("%w: %w", errMalformed, err)
	case reply.Instance != m.instance || k != nil && reply.Rank != k.rank:
		return fmt.Errorf("%w: it is from instance %s, rank %d", errMalformed, reply.Instance, reply.Rank)
	case reply.Answer == wire.Refused:
		return fmt.Errorf("refused: %.300q", reply.Body)
	case k == nil && reply.Answer != wire.WorkerAnswer, k != nil && reply.Answer != wire.EventsAnswer && reply.Answer != wire.SnapshotAnswer:
		if k != nil {
			k.invalidate()
		}
		return fmt.Errorf("the agent answered %q", reply.Answer)
	case reply.Part < q.parts:
		return nil // A repeat.
	case reply.Part > q.parts || q.parts > 0 && (reply.Answer != q.head.Answer || reply.Parts != q.head.Parts || reply.Position != q.head.Position):
		return fmt.Errorf("the reply was cut off after %d of %d parts", q.parts, reply.Parts)
	}
	if err := q.add(reply.Body); err != nil {
		return fmt.Errorf("%w: %w", errMalformed, err)
	}
	q.head, q.heard = *reply, r.now
	q.head.Body = nil
	q.parts++
	if q.parts < reply.Parts {
		return nil
	}
	if k == nil {
		d := new(wire.Description)
		if err := d.Decode(q.body); err != nil {
			return fmt.Errorf("%w: %w", errMalformed, err)
		}
		r.cancel(q.task)
		r.described(m, d)
		return nil
	}
	if err := r.recovered(k, q, reply); err != nil {
		return err
	}
	k.tried = true
	m.admit()
	return nil
}

func (q *query) add(body []byte) error {
	if q.task.mirror != nil {
		return q.decoder.Decode(body)
	}
	if len(q.body) > wire.MaxPacked {
		return fmt.Errorf("the registration is over the limit of %d MiB", wire.MaxPacked>>20)
	}
	q.body = append(q.body, body...)
	return nil
}
