package agent

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

// defaultLogBlocks bounds a rank's event log. It is half a minute of a busy GPU.
const defaultLogBlocks = 1 << 16

// linger is the least time between two batches of a rank that hold only removals
// and single blocks. Decoding makes these at every step, and no decision waits
// for them as it does for the end of a prefill.
const linger = 100 * time.Millisecond

// olderRoutersDelay is how soon after a first health report older routers get their beat or leave.
const olderRoutersDelay = 100 * time.Millisecond

// A Reporter is an agent's side of the protocol. It does no I/O and reads no
// clock, and is not safe for concurrent use.
type Reporter struct {
	instance  wire.Instance
	logBlocks int

	registration wire.Registration
	packed       [2]packed // For older routers and for newer, once one has asked.
	revision     uint64
	serving      bool
	serial       uint64
	newHealth    bool      // It has changed since the last beat.
	healthSerial uint64    // That of the last beat, if it was a health report, or 0.
	began        time.Time // The first call of Due.
	nextBeat     time.Time
	ranks        []*rank
	store        storeNews
	stats        Stats
}

// packed is a registration as it is sent, or why it cannot be.
type packed struct {
	encoded []byte
	err     error
}

type rank struct {
	ledger    ledger
	log       eventLog
	changes   merger
	snapshot  batches   // The last one taken, until the next event.
	published uint64    // The id of the last event that was handed out, or given up.
	urgent    bool      // An event that is not yet published must not linger.
	lingers   time.Time // Until then, others do.
	load      gauge.Load
	newLoad   bool
}

// Stats describes a Reporter.
type Stats struct {
	// Blocks is how many the local index has.
	Blocks int
	// Events counts those handed out to publish, and Skipped those that left the
	// log first. Dropped counts blocks that did not fit the local index.
	Events, Skipped, Dropped uint64
	// Queries counts answers, by kind.
	Queries [wire.Refused + 1]uint64
}

// NewReporter returns the reporter of one instance, which says that it has no worker until Register.
// Each rank's log holds events of up to logBlocks blocks, or a default if that is 0.
func NewReporter(instance wire.Instance, logBlocks int) *Reporter {
	return &Reporter{instance: instance, logBlocks: cmp.Or(logBlocks, defaultLogBlocks)}
}

// Register says that routers should know of the worker, and what it is now.
func (r *Reporter) Register(registration wire.Registration) {
	if !r.serving || !r.registration.Same(registration) || !slices.Equal(r.registration.Partial, registration.Partial) {
		r.revision++
		r.packed = [2]packed{}
		r.Greet()
	}
	was := r.registration.Health
	was.Problem = registration.Health.Problem // Its text may differ at every check, and can wait for a beat.
	if registration.Health != was {
		r.newHealth, r.packed = true, [2]packed{}
		r.Greet()
	}
	r.registration, r.serving = registration, true
	r.rank(uint32(registration.Ranks - 1))
}

// Withdraw says that the worker must get no new requests.
func (r *Reporter) Withdraw() {
	if r.serving {
		r.serving = false
		r.Greet()
	}
}

// Greet makes a heartbeat due now. A router may have missed the last health report, and must
// hear another before the leave that is meant for older routers.
func (r *Reporter) Greet() { r.nextBeat, r.healthSerial = time.Time{}, 0 }

// rank returns a rank below gauge.MaxRanks, which it adds if need be.
func (r *Reporter) rank(n uint32) *rank {
	for len(r.ranks) <= int(n) {
		added := &rank{log: eventLog{maxBlocks: r.logBlocks}}
		added.changes.emit = func(e *wire.Event) {
			added.log.add(e)
			added.snapshot = nil
			added.urgent = added.urgent || e.Op == wire.Clear || len(e.Hashes) > 1
		}
		r.ranks = append(r.ranks, added)
	}
	return r.ranks[n]
}

// Apply takes in an engine's events, and keeps none of their slices.
func (r *Reporter) Apply(events []kv.Event) {
	for i := range events {
		if e := &events[i]; e.Rank < gauge.MaxRanks {
			k := r.rank(e.Rank)
			k.ledger.apply(e, &k.changes)
		}
	}
}

// Reset forgets a rank's blocks.
func (r *Reporter) Reset(rank uint32) {
	if int(rank) < len(r.ranks) {
		r.ranks[rank].ledger.reset(&r.ranks[rank].changes)
	}
}

// SetLoad takes in a reading of a rank's load.
func (r *Reporter) SetLoad(load gauge.Load) {
	if load.Rank < gauge.MaxRanks {
		k := r.rank(load.Rank)
		load.Reading = k.load.Reading
		k.newLoad = k.newLoad || load != k.load || load.Reading == 0
		k.load = load
		k.load.Reading++
	}
}

// Loads returns the latest load of each rank that has one.
func (r *Reporter) Loads() (loads []gauge.Load) {
	for _, k := range r.ranks {
		if k.load.Reading > 0 {
			loads = append(loads, k.load)
		}
	}
	return loads
}

// Due returns the reports to publish now, in order, and the latest time to call
// it again. It does not matter whether they arrive.
func (r *Reporter) Due(now time.Time) (reports [][]byte, next time.Time) {
	add := func(report wire.Report) {
		report.Instance = r.instance
		reports = append(reports, report.Append(make([]byte, 0, 64+len(report.Events))))
	}
	if r.began.IsZero() {
		r.began = now
	}
	beating := !now.Before(r.nextBeat)
	if beating {
		r.nextBeat = now.Add(wire.Heartbeat)
	}
	next = r.nextBeat
	var loads []gauge.Load
	for n, k := range r.ranks {
		k.changes.flush()
		wanted := r.serving && n < r.registration.Ranks
		if wanted && k.newLoad {
			loads = append(loads, k.load)
		}
		k.newLoad = false
		switch {
		case !wanted || k.published == k.log.last:
		case !beating && !k.urgent && now.Before(k.lingers):
			if k.lingers.Before(next) {
				next = k.lingers
			}
			continue
		default:
			first := max(k.published+1, k.log.first())
			r.stats.Skipped += first - k.published - 1
			for _, b := range k.log.read(first, k.log.last) {
				add(wire.Report{Kind: wire.EventsReport, Rank: uint32(n), First: first, Events: b.encoded})
				first += uint64(b.events)
				r.stats.Events += uint64(b.events)
			}
			k.lingers = now.Add(linger)
		}
		k.published, k.urgent = k.log.last, false
	}
	switch {
	case beating && r.serving:
		if all := r.sendBeat(add); !all {
			r.nextBeat = now.Add(olderRoutersDelay)
			next = r.nextBeat
		}
	case beating && (r.revision > 0 || now.Sub(r.began) >= wire.Heartbeat): // Before any registration, it says that an engine is on its way.
		r.serial++
		add(wire.Report{Kind: wire.LeaveReport, Serial: r.serial})
	case len(loads) > 0:
		add(wire.Report{Kind: wire.LoadReport, Loads: loads})
	}
	if store, ok := r.store.due(now); ok {
		add(wire.Report{Kind: wire.StoreReport, Serial: r.store.serial, Store: store})
	}
	return reports, next
}

// sendBeat sends a beat, as a health report if there is anything to say of that. It reports whether older routers were sent something too.
func (r *Reporter) sendBeat(send func(wire.Report)) (all bool) {
	beat, health, previous := r.beat(), r.registration.Health, r.healthSerial
	if !r.newHealth && health.Sound() {
		r.healthSerial = 0
		send(beat)
		return true
	}
	r.newHealth, r.healthSerial = false, beat.Serial
	beat.Kind, beat.Health = wire.HealthReport, health
	send(beat)
	if previous == 0 {
		return false
	}
	// This one has the serial of the round before, because routers read the two subjects side by side.
	beat.Kind, beat.Serial = wire.BeatReport, previous
	if health.Fault != gauge.NoFault {
		beat.Kind = wire.LeaveReport
	}
	send(beat)
	return true
}

func (r *Reporter) beat() wire.Report {
	r.serial++
	beat := wire.Report{Kind: wire.BeatReport, Instance: r.instance, Serial: r.serial, Revision: r.revision, Loads: r.Loads()}
	for _, k := range r.ranks[:r.registration.Ranks] {
		beat.Positions = append(beat.Positions, k.position())
	}
	return beat
}

func (k *rank) position() wire.Position {
	k.changes.flush()
	return wire.Position{Last: k.log.last, Digest: k.ledger.digest}
}

// Answer returns the parts of the reply to a query, of which there is at least one.
func (r *Reporter) Answer(message []byte) (parts [][]byte, err error) {
	var query wire.Query
	if err := query.Decode(message); err != nil {
		return nil, err
	}
	reply := wire.Reply{Instance: r.instance, Rank: query.Rank}
	bodies := r.answer(query, &reply)
	if len(bodies) == 0 {
		bodies = batches{{}}
	}
	r.stats.Queries[reply.Answer]++
	for i, body := range bodies {
		reply.Part, reply.Parts, reply.Body = i, len(bodies), body.encoded
		parts = append(parts, reply.Append(nil))
	}
	return parts, nil
}

func (r *Reporter) answer(query wire.Query, reply *wire.Reply) (bodies batches) {
	refuse := func(format string, args ...any) batches {
		reply.Answer = wire.Refused
		return batches{{encoded: fmt.Appendf(nil, format, args...)}}
	}
	switch {
	case !r.serving:
		return refuse("the worker is not serving")
	case query.Topic == wire.AboutWorker:
		encoded, err := r.pack(query.First == wire.TakesParts)
		if err != nil {
			return refuse("%v", err)
		}
		reply.Answer, r.store.next = wire.WorkerAnswer, time.Time{} // The router may be new, and have none.
		for _, part := range wire.Describe(new(r.beat()), encoded) {
			bodies = append(bodies, batch{encoded: part})
		}
		return bodies
	case int(query.Rank) >= r.registration.Ranks:
		return refuse("the worker has %d ranks", r.registration.Ranks)
	}
	k := r.ranks[query.Rank]
	reply.Position = k.position()
	switch {
	case query.Last != 0 && query.Last < query.First:
		reply.Answer = wire.InvalidRange
	case query.First > k.log.last:
		reply.Answer = wire.TooNew
	case query.First < k.log.first():
		reply.Answer, bodies = wire.SnapshotAnswer, k.takeSnapshot()
	default:
		if query.Last != 0 && query.Last < k.log.last {
			reply.Position = wire.Position{Last: query.Last}
		}
		reply.Answer, bodies = wire.EventsAnswer, k.log.read(query.First, reply.Position.Last)
	}
	return bodies
}

// pack encodes each revision of the registration once, however many routers ask.
func (r *Reporter) pack(inParts bool) ([]byte, error) {
	p, pack := &r.packed[0], r.registration.PackWhole
	if inParts {
		p, pack = &r.packed[1], r.registration.Pack
	}
	if p.encoded == nil && p.err == nil {
		p.encoded, p.err = pack()
	}
	return p.encoded, p.err
}

// Unsendable returns why the registration could not be sent to a router of this release, or nil.
func (r *Reporter) Unsendable() error { return r.packed[1].err }

// Partial reports whether a rank may still hold blocks from before the first event, given its capacity in blocks or 0.
func (r *Reporter) Partial(rank uint32, capacity int) bool {
	return r.rank(rank).ledger.partial(capacity)
}

func (k *rank) takeSnapshot() batches {
	if k.snapshot == nil {
		out := merger{emit: func(e *wire.Event) {
			to := k.snapshot.room(e.Blocks())
			to.encoded = e.Append(to.encoded)
		}}
		k.ledger.snapshot(&out)
		out.flush()
	}
	return k.snapshot
}

// Stats returns the figures so far.
func (r *Reporter) Stats() Stats {
	stats := r.stats
	for _, k := range r.ranks {
		stats.Blocks += k.ledger.size
		stats.Dropped += k.ledger.dropped
	}
	return stats
}
