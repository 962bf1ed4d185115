package sim

import (
	"errors"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/model"
)

const (
	// lease is how long a prefiller keeps blocks that no decoder has asked for.
	lease = 30 * time.Second
	// A transfer moves runTokens in one step, after transferLatency. While either engine is frozen, it looks again every stallTime.
	runTokens, transferLatency, stallTime = 2048, time.Millisecond, 100 * time.Millisecond
)

var errUnpaired = errors.New("the decoder could not get the prompt")

// A pair is the two halves of a split attempt, and the blocks that pass between them.
type pair struct {
	prefill, decode *attempt
	// holder is the engine that has been given the prefill, until it frees the blocks.
	holder *model.Engine
	// joined says that the decoder has its request, and so renews the lease.
	joined, asked, moving, arrived bool
	orphaned                       bool // Its decoder was gone when the router would have had it free the blocks.
	left                           int  // Tokens that have yet to move.
}

// pairing returns the role of the worker at this place in the fleet.
func (c Config) pairing(place int) gauge.Pairing {
	p := gauge.Pairing{Role: gauge.Decode, Build: gauge.Build{AtOnce: c.AtOnce}}
	switch {
	case place < c.PrefillWorkers:
		p.Role = gauge.Prefill
	case c.PrefillWorkers > 0:
	case c.Disaggregate == "" || c.Disaggregate == route.SplitNever:
		return gauge.Pairing{}
	default:
		p.Role = gauge.Both
	}
	return p
}

// split sends the prefill half of an attempt, and the decode half too if its engine wants both at once.
func (s *simulation) split(a *attempt) {
	p := &pair{decode: a}
	p.prefill = &attempt{Attempt: a.Attempt, request: a.request, view: a.Prefill.Worker.(*view), pair: p}
	p.prefill.work = model.Request{PromptTokens: a.work.PromptTokens, OutputTokens: 1, Hashes: a.work.Hashes, Pinned: true, Owner: p.prefill}
	a.pair, a.work.Received = p, true
	s.send(p.prefill)
	if s.AtOnce {
		a.work.Hashes = nil // Such a decoder keeps no prefix.
		s.send(a)
		s.watchPair(a, dispatch.HandoverTimeout(0), a.Unmet())
	}
}

func (a *attempt) prefills() bool { return a.pair != nil && a.pair.prefill == a }

// awaiting counts the router's decode halves that the engine has, and whose prompts have not come. It reports them as waiting.
func (v *view) awaiting() (n int) {
	if !v.worker.pairing.Role.Decodes() {
		return 0
	}
	for _, a := range v.attempts {
		if a.pair != nil && !a.prefills() && a.pair.joined && !a.pair.arrived {
			n++
		}
	}
	return n
}

// startHalf is called when an engine has taken its half.
func (s *simulation) startHalf(a *attempt) {
	p := a.pair
	if a.prefills() {
		p.asked = true
	} else {
		p.joined = true
	}
	switch w := p.prefill.view.worker; {
	case !s.AtOnce && !a.prefills():
		s.transfer(p, a.work.PromptTokens-a.view.worker.engine.Cached(&a.work))
	case s.AtOnce && (!p.asked || !p.joined), w.engine == nil:
	default:
		p.holder = w.engine
		s.run(p.prefill)
	}
}

// computed is called when the prefiller has finished the prompt.
func (s *simulation) computed(p *pair) {
	if s.AtOnce {
		s.transfer(p, p.decode.work.PromptTokens)
		return
	}
	s.replies.push(s.now+hop, reply{attempt: p.prefill, kind: lastToken})
	s.after(lease, func() {
		if p.holder == p.prefill.view.worker.engine && p.holder != nil && !p.joined {
			if !p.orphaned {
				s.expiredLeases++
			}
			s.free(p)
		}
	})
}

// prefilled is called when the router has the prefiller's reply.
func (s *simulation) prefilled(p *pair) {
	a := p.decode
	expected := a.Prefill.Done(s.clock(), -1)
	p.prefill.disconnect()
	if s.AtOnce {
		return
	}
	s.send(a)
	s.watchPair(a, dispatch.HandoverTimeout(expected), func(now time.Time) bool { return a.Reservation.Stuck(now, s.NoStream) })
}

// watchPair gives up a split attempt that is stuck, as the proxy does.
func (s *simulation) watchPair(a *attempt, wait time.Duration, stuck func(now time.Time) bool) {
	s.after(wait, func() {
		switch {
		case !a.current() || a.streaming:
		case stuck(s.clock()):
			s.fail(a, dispatch.Failure{Fault: dispatch.Unpaired, Cause: errUnpaired})
		default:
			s.watchPair(a, time.Second, stuck)
		}
	})
}

func (s *simulation) transfer(p *pair, tokens int) {
	p.left, p.moving = tokens, true
	p.prefill.view.worker.sending++
	p.decode.view.worker.receiving++
	s.after(transferLatency, func() { s.carry(p) })
}

// carry moves the next run of a transfer. Transfers that use one machine's link in one direction share it equally.
func (s *simulation) carry(p *pair) {
	from, to := p.prefill.view.worker, p.decode.view.worker
	switch {
	case !p.moving, to.engine == nil:
	case from.engine == nil || from.engine != p.holder:
		p.stop()
		s.failLater(p.decode, dispatch.Unpaired, errUnpaired)
	case from.frozen() || to.frozen():
		s.after(stallTime, func() { s.carry(p) })
	case p.left > 0:
		run := min(p.left, runTokens)
		s.after(time.Duration(float64(run*max(from.sending, to.receiving))/s.transferSpeed()*float64(time.Second)), func() {
			p.left -= run
			s.carry(p)
		})
	default:
		s.free(p)
		if s.AtOnce {
			s.replies.push(s.now+hop, reply{attempt: p.prefill, kind: lastToken})
		}
		p.arrived = true
		s.run(p.decode)
	}
}

func (p *pair) stop() {
	if p.moving {
		p.moving = false
		p.prefill.view.worker.sending--
		p.decode.view.worker.receiving--
	}
}

// free has the prefiller let go of the prompt, whether or not it has finished it.
func (s *simulation) free(p *pair) {
	p.stop()
	if w, work := p.prefill.view.worker, &p.prefill.work; p.holder != nil && p.holder == w.engine {
		if !w.engine.Abort(w.time(s.now), work) {
			w.engine.Unpin(w.time(s.now), work)
		}
		s.reschedule(w)
	}
	p.holder = nil
}

// closePair is called when the router has done with a split attempt. Only a decoder can free blocks that are leased.
func (s *simulation) closePair(p *pair) {
	p.prefill.disconnect()
	p.stop()
	joined := p.joined
	p.joined = false
	if d := p.decode.view.worker; s.AtOnce || joined || p.prefill.work.Generated == 0 || d.engine != nil && !d.closed {
		s.free(p)
	} else {
		p.orphaned = true
	}
}
