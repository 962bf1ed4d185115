package sim

import (
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// hop is the time between router and engine, each way. Without it, holding
// a request until the last moment would look free.
const hop = 500 * time.Microsecond

// A simulation is one run. What happens to every request takes a fixed time, so
// each kind of it waits in a plain first-in, first-out line. The rest has timers.
type simulation struct {
	Config
	tier
	clients
	space  route.Space
	models []string       // The base model, and then its adapters.
	ledger *misses.Ledger // Nil without History.

	workers  []*worker // All that have ever joined, by number.
	agenda   agenda    // Those whose engines have started, and that have not left.
	replaced int       // Workers that a roll has seen leave.
	sizes    []report.Size
	network  model.Network
	// expiredLeases counts those that the router could have ended, and unpaired the handovers that it gave up.
	expiredLeases, unpaired int
	tooLong                 int // Requests that no worker had room for.

	now, tick, poll time.Duration
	requests        line[*attempt]
	replies         line[reply]
	hints           line[hint]
	batches         line[*batch]
	spare           []*batch
	timers          timers
}

func newSimulation(config Config, trace workload.Trace) (*simulation, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	s := &simulation{Config: config, space: route.Space{Model: modelName, BlockSize: config.BlockSize}, tick: model.Never}
	s.clients, s.models = newClients(trace, config), []string{modelName}
	s.network = model.Network{LinkSpeed: config.LinkSpeed, Clock: func() time.Duration { return s.now }}
	for i := range config.Adapters {
		s.models = append(s.models, "adapter-"+strconv.Itoa(i))
	}
	if config.History > 0 {
		s.ledger = misses.New(config.History)
		s.ledger.SetCapacity(modelName, config.FleetTokens())
	}
	if err := s.startRouters(); err != nil {
		return nil, err
	}
	for place := range config.Workers {
		w, err := s.newWorker(place)
		if err != nil {
			return nil, err
		}
		s.enlist(w)
	}
	for _, event := range config.Script {
		s.at(event.At, func() { s.perform(event) })
	}
	if config.Roll {
		s.at(trace.Duration()/4, func() { s.roll(0) })
	}
	if config.Autoscale != "" {
		s.autoscale()
	}
	return s, nil
}

var epoch = time.Unix(0, 0)

func (s *simulation) clock() time.Time { return epoch.Add(s.now) }

// advance does the next thing that is due, and reports false if there is none.
func (s *simulation) advance() bool {
	step, transfer, arrival := s.agenda.due(), s.network.Next(), s.nextArrival()
	next := min(step, transfer, s.hints.due(), s.requests.due(), s.batches.due(), s.replies.due(), s.news.due(), s.messages.due(), s.tick, s.timers.due(), arrival)
	if next == model.Never {
		return false
	}
	defer s.placeWoken()
	if s.poll < next {
		s.pollLoads(next)
		return true
	}
	s.now = next
	switch next {
	case step:
		s.step(s.agenda[0])
	case transfer:
		s.network.Step()
	case s.hints.due():
		s.hints.pop().deliver()
	case s.requests.due():
		s.start(s.requests.pop())
	case s.batches.due():
		s.applyBatch(s.batches.pop())
	case s.replies.due():
		s.relay(s.replies.pop())
	case s.news.due():
		s.publish(s.news.pop())
	case s.messages.due():
		s.deliver(s.messages.pop())
	case s.tick:
		s.tickRouters(nil)
	case s.timers.due():
		s.timers.pop()()
	default:
		s.arrive()
	}
	return true
}

// at has something done at a time that is not past.
func (s *simulation) at(due time.Duration, do func()) { s.timers.push(max(due, s.now), do) }

func (s *simulation) after(wait time.Duration, do func()) { s.at(s.now+wait, do) }

// missed counts the requests that have missed the objective so far. One that was refused may yet come back.
func (s *simulation) missed() (n int) {
	for i, sample := range s.samples {
		if sample.E2E > 0 && !sample.Failed && !s.Objective.Met(sample) || sample.TTFT == 0 && s.open[i] != nil && s.now-sample.Arrival > s.Objective.TTFT {
			n++
		}
	}
	return n
}

// summary is called when the last request has ended.
func (s *simulation) summary() report.Run {
	run := report.Summarize(s.Policy, s.samples, s.Objective)
	run.Simulated, run.Replaced, run.Refused, run.Unpaired = true, s.replaced, s.refused, s.unpaired
	run.Autoscale, run.Sizes, run.Workers, run.TooLong = s.Autoscale, s.sizes, s.Workers, s.tooLong
	if s.ledger != nil {
		run.Misses = new(s.ledger.Summary())
	}
	for _, w := range s.workers {
		run.WorkerHours += (min(w.leftAt, s.now) - w.joinedAt).Hours()
	}
	return run
}
