package route

import (
	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

// A retention is a gauge.Hybrid in blocks: where a worker's engine can resume a prompt.
type retention struct {
	hybrid, reported, latest bool
	window, stride           int // As in index.Resume.
	span                     int // A state this near a prompt's start has a window that covers every position before it.
	interval                 int // 0 for none.
}

func newRetention(h gauge.Hybrid, blockSize int) retention {
	if h.Layers == "" || blockSize <= 0 {
		return retention{}
	}
	k := retention{hybrid: true, reported: h.Reported, latest: h.Latest, stride: max(h.Grain/blockSize, 1)}
	if h.Window > 1 { // A window counts the token that is being computed.
		k.span = ((h.Window-2)/(k.stride*blockSize) + 1) * k.stride
	}
	if h.Reported { // A state that is inferred stands for its whole window.
		k.window = k.span / k.stride
	}
	if h.Interval > 0 {
		k.interval = h.Interval / blockSize
		if k.interval <= max(k.span, k.stride) { // The windows leave no gap.
			k.interval = k.stride
		}
	}
	return k
}

// last returns the furthest position at which a prompt can be resumed. Its last token is always computed.
func (k *retention) last(prompt *Prompt) int {
	blocks := len(prompt.Hashes)
	if blocks > 0 && prompt.upTo(blocks) >= prompt.Tokens {
		blocks--
	}
	return k.align(blocks)
}

func (k *retention) align(blocks int) int { return blocks - blocks%k.stride }

// throughout is the source, in space.states, of the prompts that a target can resume at any position.
func (t *target) throughout() kv.Source {
	return kv.Source{Worker: t.source.Worker | bufferBit, Rank: t.source.Rank}
}

// resume cuts the overlap of each hybrid target back to where its engine can resume the prompt.
func (c *choice) resume(prompt *surveyed) {
	s, r := prompt.space, c.router
	hybrids, confirmed, predicted := c.hybrids[:0], c.confirmed[:0], c.expected[:0]
	for _, t := range c.pool.hybrids {
		if t.prompt != prompt || t.device|t.host|t.disk|t.predicted == 0 {
			continue
		}
		k := &t.worker.retention
		last := k.last(&prompt.Prompt)
		t.blocks = int32(min(int(max(t.device, t.predicted)), last))
		t.shared = 0
		hybrids = append(hybrids, t)
		confirmed = append(confirmed, index.Resume{Source: t.indexed(), Blocks: min(int(t.device), last), Window: k.window, Stride: k.stride})
		predicted = append(predicted, index.Resume{Source: t.source, Blocks: int(t.blocks)})
	}
	c.hybrids, c.confirmed, c.expected = hybrids, confirmed, predicted
	c.predicted = s.states.Match(c.predicted[:0], r.clock(r.now), prompt.Hashes)
	for _, p := range c.predicted {
		if t := r.target(p.Source); t != nil && p.Source == t.throughout() {
			t.shared = p.Blocks
		}
	}
	s.index.Resume(confirmed, prompt.Hashes)
	s.states.Resume(predicted, prompt.Hashes)

	for i, t := range hybrids {
		k, device := &t.worker.retention, int32(confirmed[i].Blocks)
		expected := max(predicted[i].Blocks, k.align(min(t.shared, int(t.blocks))))
		if k.interval > 0 {
			expected = max(expected, min(int(t.predicted), int(t.blocks))/k.interval*k.interval)
		}
		// A store has the state of every block. No engine says what states its own lower tiers have, so a prefix that ends there counts whole.
		if t.host+t.disk > 0 {
			t.host += t.device - device
		} else {
			host := max(int32(confirmed[i].Host)-device, 0)
			t.host, t.disk = host, max(int32(confirmed[i].Host+confirmed[i].Disk)-device-host, 0)
		}
		t.device, t.predicted = device, int32(expected)
		c.stateless = max(c.stateless, prompt.upTo(int(t.blocks)))
		held := int(t.device + t.host + t.disk)
		if t.blind() {
			held = max(held, expected)
		}
		c.notePrefix(t, prompt.upTo(held))
	}
}

// A stateClaim is a reservation's claim that its target will keep a state.
type stateClaim struct {
	ticket index.Ticket
	kept   bool // No event will tell of the state.
}

// predictStates records where the engine will keep states for the request: where it resumes,
// where the prompt leaves the cached blocks, and at the prompt's end.
func (res *Reservation) predictStates() {
	t, k, r, last := res.target, &res.Worker.retention, res.Worker.router, res.blocks
	claim := func(blocks int, inEvents bool) {
		source, blind := t.source, t.blind() || blocks > res.exact
		if blocks <= k.span {
			source, inEvents = t.throughout(), k.reported
		}
		wanted := r.config.PredictedTTL > 0 && (blind || blocks > int(t.device) && !r.policy.trustsEvents)
		if blocks > 0 && (wanted || !blind && !inEvents) {
			res.states = append(res.states, stateClaim{res.space.states.Record(source, res.prompt.Hashes[:blocks]), blind || !inEvents})
		}
	}
	resumed, fork := int(max(t.device, t.predicted)), k.align(int(t.blocks))
	claim(resumed, k.reported || resumed == int(t.device) || k.latest)
	// A latest state at the prompt's own end may go with the next turn, and no event would tell.
	if fork > resumed && (!k.latest || fork == int(t.blocks) && last > fork) {
		claim(fork, k.reported)
	}
	if last > fork {
		claim(last, true)
	}
}

// lacksState reports whether events should yet tell of the state at the end of the request's prompt.
func (res *Reservation) lacksState() bool {
	k := &res.Worker.retention
	if !k.reported || res.exact < res.blocks {
		return false
	}
	query := [1]index.Resume{{Source: res.target.indexed(), Blocks: res.blocks, Window: k.window, Stride: k.stride}}
	res.space.index.Resume(query[:], res.prompt.Hashes)
	return query[0].Blocks < res.blocks
}

// expireStates ends the claims that events stand in for, at a time.
func (res *Reservation) expireStates(at float64) {
	for _, claim := range res.states {
		if !claim.kept {
			res.space.states.Expire(claim.ticket, res.Worker.router.clock(at))
		}
	}
}

// dropStates ends the claims that events stand in for, or all of them.
func (res *Reservation) dropStates(all bool) {
	for _, claim := range res.states {
		if all || !claim.kept {
			res.space.states.Drop(claim.ticket)
		}
	}
}

// keepStates makes the other claims last until newer ones push them out.
func (res *Reservation) keepStates() {
	for _, claim := range res.states {
		if claim.kept {
			res.space.states.Keep(claim.ticket)
		}
	}
}
