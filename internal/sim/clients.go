package sim

import (
	"cmp"
	"time"

	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// Clients says how those who send the requests behave. With the zero value, each
// request is sent once at its time in the trace, and awaited for as long as it takes.
type Clients struct {
	// Batch, unless 0, is a number of clients that each wait for their answers. Only their first
	// requests keep the trace's times. Each then takes the trace's next one, Think after an answer.
	Batch int
	Think time.Duration
	// Retries is how often a refused request is sent again. Its sample is of the last try.
	Retries int
	// Backoff, unless 0, is how long a refused client waits, whatever Retry-After says.
	Backoff time.Duration
	// Timeout, unless 0, is how long a client waits for a whole reply before it hangs up.
	Timeout time.Duration
}

// clients sends a trace's requests, which it knows by their places in the trace.
type clients struct {
	trace    workload.Trace
	samples  []report.Sample
	arrived  int         // Those whose time in the trace has come.
	timed    int         // Those that have such a time.
	taken    int         // The rest that a client has taken.
	refusals map[int]int // Of the requests that are being tried again.
	refused  int         // Those of ended.
	ended    int
	open     map[int]*request // Those sent and not yet ended.

	// These are nil in an open loop.
	previous []int
	over     []bool
	waiting  map[int][]int // The requests that wait for each one's reply.
}

func newClients(trace workload.Trace, config Config) clients {
	c := clients{trace: trace, samples: make([]report.Sample, len(trace)), open: map[int]*request{}, timed: len(trace), refusals: map[int]int{}}
	if batch := config.Clients.Batch; batch > 0 {
		c.timed = min(batch, len(trace))
	} else if config.ClosedLoop {
		c.previous, c.over, c.waiting = trace.PreviousTurns(), make([]bool, len(trace)), map[int][]int{}
	}
	return c
}

func (c *clients) done() bool { return c.ended == len(c.trace) }

func (c *clients) nextArrival() time.Duration {
	if c.arrived == c.timed {
		return model.Never
	}
	return c.trace[c.arrived].Arrival
}

// arrive takes the trace's next request.
func (s *simulation) arrive() {
	n := s.arrived
	s.arrived++
	switch {
	case s.previous == nil || s.previous[n] < 0:
		s.submit(n)
	case s.over[s.previous[n]]:
		s.sendNextTurn(n)
	default:
		s.waiting[s.previous[n]] = append(s.waiting[s.previous[n]], n)
	}
}

// sendNextTurn sends a request whose previous turn has ended. It is at least as late as that one was.
func (s *simulation) sendNextTurn(n int) {
	previous := s.previous[n]
	slip := s.samples[previous].Arrival - s.trace[previous].Arrival
	s.at(max(s.trace[n].Arrival+slip, s.samples[previous].Arrival+s.samples[previous].E2E+s.trace[n].Think), func() { s.submit(n) })
}

// await has the client of a request hang up if it takes too long.
func (s *simulation) await(r *request) {
	if s.Clients.Timeout > 0 {
		s.after(s.Clients.Timeout, func() {
			if !r.over {
				s.end(r, statusHungUp)
			}
		})
	}
}

// replyEnded tells the client of a request that it is over, served or not.
func (s *simulation) replyEnded(r *request) {
	n, pause := r.number, s.Clients.Think
	delete(s.open, n)
	if r.retryAfter > 0 {
		pause = cmp.Or(s.Clients.Backoff, r.retryAfter)
		if s.refusals[n] < s.Clients.Retries {
			s.refusals[n]++
			s.after(pause, func() { s.submit(n) })
			return
		}
	}
	s.ended++
	if r.retryAfter > 0 {
		s.refused++
	}
	delete(s.refusals, n)
	if next := s.timed + s.taken; next < len(s.trace) {
		s.taken++
		s.after(pause, func() { s.submit(next) })
	}
	if s.previous != nil {
		s.over[n] = true
		for _, next := range s.waiting[n] {
			s.sendNextTurn(next)
		}
		delete(s.waiting, n)
	}
}
