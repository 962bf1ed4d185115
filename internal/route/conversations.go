package route

import (
	"math"
	"slices"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

const (
	// A conversation is active while a turn runs, and for activeSeconds after it.
	activeSeconds = 30
	// A prompt under 1/smallShare of a cache is not followed, and one that adds less is never held.
	smallShare = 128
	// A turn is known by a block at a multiple of anchorTokens, at least tailTokens
	// from its end. A template may write the tokens that open a reply differently in the next turn.
	anchorTokens, tailTokens = 256, 128
	// Turns are remembered for two generations, each of generationSeconds or generationTurns.
	generationSeconds, generationTurns = 300, 1 << 15

	// Caches thrash when, over about the last thrashSeconds, two things are true. The workers spent
	// lostShare of their time computing active conversations' histories again. And with no history cached,
	// the turns that they served would have taken more than all of it. Below that, the cache can be spared.
	thrashSeconds, lostShare = 60, 0.1
)

// A turn is a conversation's latest request.
type turn struct {
	anchor   uint64
	target   *target
	tokens   float64
	until    float64 // When the conversation stops being active.
	tenant   string
	priority int
	// own is the tokens that no other conversation shares. They count in the footprint's period.
	own    float64
	period int
}

// conversations follows those of a space. A prompt continues one if it begins with its latest turn.
type conversations struct {
	young, old map[uint64]*turn // By anchor.
	youngSince float64

	// These sums of seconds decay, and were right at summedAt.
	lost, cold, summedAt float64
	thrashUntil          float64

	footprint footprint
}

// anchor names the first blocks of a prompt.
func (p *Prompt) anchor(blocks int) uint64 {
	return (uint64(p.Hashes[0])*31+uint64(p.Hashes[blocks-1]))*31 + uint64(blocks)
}

// beginTurn notes that the surveyed request has gone to its target.
func (res *Reservation) beginTurn(c *choice) {
	t, p, now := res.target, &res.prompt, c.router.now
	size := max(p.Space.BlockSize, 1)
	step := max(anchorTokens/size, 1)
	blocks := (len(p.Hashes) - tailTokens/size) / step * step
	cs, learned, tokens := &t.space.conversations, t.speed, float64(p.Tokens)
	period, own := cs.footprint.advance(now), tokens-res.reuse.Held
	if res.yields {
		cs.footprint.yielded[period%periods] += own
	} else {
		cs.footprint.requests++
	}
	if blocks <= 0 || tokens < t.capacity/smallShare {
		cs.footprint.add(period, own)
		return
	}
	cs.age(now)
	if last := cs.previous(p, blocks, step); last != nil {
		cs.forget(last)
		res.reuse.History, res.reuse.Distance = min(last.tokens, tokens), cs.footprint.since(last.period)
		if ttft := res.aim.TTFT.Seconds(); !res.yields && learned.Prefill(res.reuse.Common, tokens) > ttft && learned.Prefill(res.reuse.History, tokens) < ttft {
			cs.footprint.returns[min(period-last.period, periods-1)]++
		}
		own = max(last.own+tokens-last.tokens, 0)
		cs.footprint.add(last.period, -last.own)
		if now-c.waited < last.until { // No holding would have kept the history of one that came back later.
			kept := min(float64(res.ExpectedTokens()), last.tokens)
			if t.held > t.capacity { // It will wait in the engine for memory, and be evicted meanwhile.
				kept = 0
			}
			cs.lost += learned.Prefill(kept, last.tokens) * t.prefillPace.Factor
		}
	}
	// What two targets hold is a shared prefix, which outlasts any thrashing.
	cs.cold += learned.Prefill(min(float64(c.longest.next), tokens), tokens)*t.prefillPace.Factor +
		t.space.traffic.outputTokens*learned.Seconds[speed.PerStepContext]*tokens*t.decodePace.Factor
	if over := min(cs.lost/lostShare, cs.cold) / (thrashSeconds * float64(len(c.pool.targets))); over > 1 {
		cs.thrashUntil = now + thrashSeconds*math.Log(over)
	}

	res.turn = &turn{anchor: p.anchor(blocks), target: t, tokens: tokens, until: math.Inf(1), tenant: c.req.Tenant, priority: c.req.Priority, own: own, period: period}
	cs.footprint.add(period, own)
	cs.young[res.turn.anchor] = res.turn
	t.turns = slices.DeleteFunc(t.turns, func(u *turn) bool { return u.until <= now })
	t.turns = append(t.turns[max(len(t.turns)-2*smallShare, 0):], res.turn) // So many are twice the cache.
}

// endTurn starts the wait for the conversation's next turn. A failed request leaves no history.
func (res *Reservation) endTurn(served bool) {
	switch {
	case res.turn == nil:
	case served:
		res.turn.until = res.Worker.router.now + activeSeconds
	default:
		res.space.conversations.forget(res.turn)
	}
}

// age brings the sums and the generations up to now.
func (cs *conversations) age(now float64) {
	kept := math.Exp((cs.summedAt - now) / thrashSeconds)
	cs.lost, cs.cold, cs.summedAt = cs.lost*kept, cs.cold*kept, now
	if cs.young == nil || now > cs.youngSince+generationSeconds || len(cs.young) >= generationTurns {
		cs.young, cs.old, cs.youngSince = map[uint64]*turn{}, cs.young, now
	}
}

// previous returns the longest turn that the first blocks of a prompt begin with, or nil.
func (cs *conversations) previous(p *Prompt, blocks, step int) *turn {
	for ; blocks > 0; blocks -= step {
		if u := cs.young[p.anchor(blocks)]; u != nil {
			return u
		} else if u := cs.old[p.anchor(blocks)]; u != nil {
			return u
		}
	}
	return nil
}

func (cs *conversations) forget(u *turn) {
	u.target.turns = remove(u.target.turns, u)
	for _, generation := range [...]map[uint64]*turn{cs.young, cs.old} {
		if generation[u.anchor] == u {
			delete(generation, u.anchor)
		}
	}
}

// activeTokens sums the prompts of the target's active conversations that a request has to
// make way for: those of its own tenant, at no lower priority.
func (t *target) activeTokens(req *Request) (tokens float64) {
	for _, u := range t.turns {
		if u.until > t.worker.router.now && u.tenant == req.Tenant && u.priority >= req.Priority {
			tokens += u.tokens
		}
	}
	return tokens
}
