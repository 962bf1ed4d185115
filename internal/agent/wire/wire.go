package wire

import (
	"encoding/binary"
	"encoding/json/v2"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// Subjects, under the fleet's prefix.
const (
	ReportSubject = "report" // Agents to every router.
	HealthSubject = "health" // The same, for a kind of report that older routers do not know.
	SpeedsSubject = "speeds" // The same, for another.
	HelloSubject  = "hello"  // A router to every agent: send a heartbeat now.
	QuerySubject  = "query"  // A router to one agent, whose Instance is a further token.
	// PrefetchSubject is from a router to one agent too, for its store. The payload is the JSON of a gauge.Prefetch.
	PrefetchSubject = "prefetch"
)

// Heartbeat is the time between an agent's beats.
const Heartbeat = time.Second

// An Instance is one life of an agent. It is random.
type Instance uint64

func (i Instance) String() string { return fmt.Sprintf("%016x", uint64(i)) }

// A Kind is a kind of Report.
type Kind uint8

// The kinds of Report.
const (
	BeatReport   Kind = 1 // The worker can serve.
	LeaveReport  Kind = 2 // It cannot, or it is draining.
	EventsReport Kind = 3
	LoadReport   Kind = 4
	// A HealthReport is a beat with the engine's health, which a plain beat says is sound. Older routers
	// need a beat or a leave in its place, so one follows with the same serial, which newer routers take for stale.
	HealthReport Kind = 5
	StoreReport  Kind = 6
)

// SubjectOf returns where an encoded report is published.
func SubjectOf(report []byte) string {
	switch Kind(report[0]) {
	case HealthReport:
		return HealthSubject
	case StoreReport:
		return SpeedsSubject
	default:
		return ReportSubject
	}
}

// InstanceOf returns whose an encoded report is, or 0 if it is too short to say.
func InstanceOf(report []byte) Instance {
	r := reader{data: report}
	r.byte()
	return Instance(r.uint64())
}

// A Report is what an agent tells every router.
type Report struct {
	Kind     Kind
	Instance Instance

	// Serial orders an instance's beats and leaves. Its store reports have a series of their own.
	Serial uint64
	// A beat has the Revision of the worker's registration, and each rank's Position.
	Revision  uint64
	Positions []Position
	// Health is in a health report.
	Health gauge.Health
	// Loads is in a beat and in a load report.
	Loads []gauge.Load
	// Store is in a store report.
	Store gauge.Store

	// Events holds a rank's encoded events, of which the first has the id First.
	Rank   uint32
	First  uint64
	Events []byte
}

// A Position is the id of a rank's last event, and the digest of its blocks after it.
type Position struct{ Last, Digest uint64 }

// Append appends the report's encoding.
func (m *Report) Append(dst []byte) []byte {
	dst = binary.LittleEndian.AppendUint64(append(dst, byte(m.Kind)), uint64(m.Instance))
	switch m.Kind {
	case EventsReport:
		return append(appendNumbers(dst, uint64(m.Rank), m.First), m.Events...)
	case LeaveReport:
		return appendNumbers(dst, m.Serial)
	case StoreReport:
		text, _ := json.Marshal(&m.Store) // What ParseStore has passed cannot fail.
		return append(appendNumbers(dst, m.Serial), text...)
	case BeatReport, HealthReport:
		dst = appendNumbers(dst, m.Serial, m.Revision, uint64(len(m.Positions)))
		for _, p := range m.Positions {
			dst = p.append(dst)
		}
	}
	dst = appendNumbers(dst, uint64(len(m.Loads)))
	for _, l := range m.Loads {
		dst = appendNumbers(dst, uint64(l.Rank), l.Reading, uint64(l.Running), uint64(l.Slots),
			uint64(l.ActiveBlocks), uint64(l.TotalBlocks), uint64(l.Waiting), fromShare(l.KVUsage), fromShare(l.HitRate))
	}
	if m.Kind == HealthReport {
		dst = appendHealth(dst, m.Health)
	}
	return dst
}

// maxText bounds each text of a health report. A longer one is cut.
const maxText = 1024

func appendHealth(dst []byte, h gauge.Health) []byte {
	var silent uint64
	if h.Silent {
		silent = 1
	}
	dst = appendNumbers(dst, silent, uint64(h.Restarts))
	for _, text := range []string{string(h.Fault), h.Problem} {
		text = text[:min(len(text), maxText)]
		dst = append(appendNumbers(dst, uint64(len(text))), text...)
	}
	return dst
}

func (r *reader) health() gauge.Health {
	text := func() string { return strings.ToValidUTF8(string(r.bytes(r.count(maxText))), "") }
	return gauge.Health{Silent: r.count(1) == 1, Restarts: r.count(math.MaxInt32), Fault: gauge.Fault(text()), Problem: text()}
}

// Decode replaces the report, and reuses its slices. Events refers to data.
func (m *Report) Decode(data []byte) error {
	r := reader{data: data}
	*m = Report{Kind: Kind(r.byte()), Instance: Instance(r.uint64()), Positions: m.Positions[:0], Loads: m.Loads[:0]}
	switch m.Kind {
	case EventsReport:
		m.Rank, m.First, m.Events = r.rank(), r.id(), r.rest()
	case LeaveReport:
		m.Serial = r.id()
	case StoreReport:
		m.Serial = r.id()
		store, err := gauge.ParseStore(r.rest())
		if err != nil {
			return err
		}
		m.Store = store
	case BeatReport, HealthReport:
		m.Serial, m.Revision = r.id(), r.id()
		for range r.count(gauge.MaxRanks) {
			m.Positions = append(m.Positions, r.position())
		}
		fallthrough
	case LoadReport:
		const most = math.MaxInt32
		for range r.count(gauge.MaxRanks) {
			m.Loads = append(m.Loads, gauge.Load{
				Rank: r.rank(), Reading: r.id(), Running: r.count(most), Slots: r.count(most),
				ActiveBlocks: r.count(most), TotalBlocks: r.count(most), Waiting: r.count(most), KVUsage: r.share(), HitRate: r.share(),
			})
		}
		if m.Kind == HealthReport {
			m.Health = r.health()
		}
	default:
		return fmt.Errorf("unknown kind of report %d", m.Kind)
	}
	return r.finish()
}

// A Topic is what a Query asks for.
type Topic uint8

// The topics.
const (
	AboutWorker Topic = 1 // The registration, and a beat with the latest load.
	AboutEvents Topic = 2
)

// A Query is a router's question to one agent.
type Query struct {
	Topic Topic
	Rank  uint32
	// First and Last bound the event ids wanted, and are 0 when not given.
	First, Last uint64
}

// Append appends the query's encoding.
func (q Query) Append(dst []byte) []byte {
	return appendNumbers(append(dst, byte(q.Topic)), uint64(q.Rank), q.First, q.Last)
}

// Decode replaces the query.
func (q *Query) Decode(data []byte) error {
	r := reader{data: data}
	*q = Query{Topic(r.byte()), r.rank(), r.id(), r.id()}
	if q.Topic != AboutWorker && q.Topic != AboutEvents {
		return fmt.Errorf("unknown topic %d", q.Topic)
	}
	return r.finish()
}

// An Answer is a kind of Reply.
type Answer uint8

// The answers.
const (
	WorkerAnswer   Answer = 1 // Body is a Description.
	EventsAnswer   Answer = 2 // Body holds events that follow on from the query's First.
	SnapshotAnswer Answer = 3 // Body holds events that build the rank from nothing.
	TooNew         Answer = 4
	InvalidRange   Answer = 5
	Refused        Answer = 6 // Body is the reason, as text.
)

func (a Answer) String() string {
	if names := [...]string{"", "worker", "events", "snapshot", "too new", "invalid range", "refused"}; a > 0 && int(a) < len(names) {
		return names[a]
	}
	return "answer " + strconv.Itoa(int(a))
}

// A Reply is one part of the answer to a Query.
type Reply struct {
	Answer   Answer
	Instance Instance
	Rank     uint32
	// Part counts from 0 to Parts-1.
	Part, Parts int
	// Position is where the rank stands once every part is applied.
	Position Position
	Body     []byte
}

// Append appends the reply's encoding.
func (m *Reply) Append(dst []byte) []byte {
	dst = binary.LittleEndian.AppendUint64(append(dst, byte(m.Answer)), uint64(m.Instance))
	return append(m.Position.append(appendNumbers(dst, uint64(m.Rank), uint64(m.Part), uint64(m.Parts))), m.Body...)
}

// Decode replaces the reply. Body refers to data.
func (m *Reply) Decode(data []byte) error {
	// In a snapshot a block appears at most once for each tier, and once for its state.
	const maxParts = 4 * MaxRankBlocks / MaxBatchBlocks
	r := reader{data: data}
	*m = Reply{Answer(r.byte()), Instance(r.uint64()), r.rank(), r.count(maxParts), r.count(maxParts), r.position(), r.rest()}
	if m.Part >= m.Parts {
		r.fail()
	}
	return r.finish()
}

func appendNumbers(dst []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		dst = binary.AppendUvarint(dst, n)
	}
	return dst
}

func (p Position) append(dst []byte) []byte {
	return binary.LittleEndian.AppendUint64(appendNumbers(dst, p.Last), p.Digest)
}

func (r *reader) position() Position { return Position{r.id(), r.uint64()} }
func (r *reader) rank() uint32       { return uint32(r.count(gauge.MaxRanks - 1)) }

// A share travels as 0 for unknown, or else as one more than its ten-thousandths.
const shareSteps = 10000

func fromShare(share float64) uint64 {
	if !(share >= 0) {
		return 0
	}
	return uint64(math.Round(min(share, 1)*shareSteps)) + 1
}

func (r *reader) share() float64 {
	if n := r.count(shareSteps + 1); n > 0 {
		return float64(n-1) / shareSteps
	}
	return -1
}
