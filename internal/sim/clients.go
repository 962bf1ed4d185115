package sim

import (
	"time"

	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// clients sends a trace's requests, which it knows by their places in the trace.
type clients struct {
	trace   workload.Trace
	samples []report.Sample
	arrived int // Those whose time in the trace has come.
	ended   int
	open    map[int]*request // Those sent and not yet ended.

	// These are nil in an open loop.
	previous []int
	over     []bool
	waiting  map[int][]int // The requests that wait for each one's reply.
}

func newClients(trace workload.Trace, closedLoop bool) clients {
	c := clients{trace: trace, samples: make([]report.Sample, len(trace)), open: map[int]*request{}}
	if closedLoop {
		c.previous, c.over, c.waiting = trace.PreviousTurns(), make([]bool, len(trace)), map[int][]int{}
	}
	return c
}

func (c *clients) done() bool { return c.ended == len(c.trace) }

func (c *clients) nextArrival() time.Duration {
	if c.arrived == len(c.trace) {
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
	s.at(s.trace[n].Arrival+slip, func() { s.submit(n) })
}

// replyEnded tells the client of a request that it is over, served or not.
func (s *simulation) replyEnded(n int) {
	s.ended++
	delete(s.open, n)
	if s.previous != nil {
		s.over[n] = true
		for _, next := range s.waiting[n] {
			s.sendNextTurn(next)
		}
		delete(s.waiting, n)
	}
}
