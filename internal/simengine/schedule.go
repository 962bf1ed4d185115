package simengine

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// schedule plans the pass that starts at now, and the quiet passes after it.
func (e *Engine) schedule(now time.Duration) {
	var b batch
	preemptions := e.totals.Preemptions
	for i := 0; i < len(e.running); i++ {
		e.plan(e.running[i], &b)
	}
	squeezed := e.totals.Preemptions > preemptions
	for !squeezed && len(e.waiting) > 0 && len(e.running) < maxRunning && b.room() > 0 && e.admit(now, e.waiting[0]) {
		r := e.waiting[0]
		e.waiting[0], e.waiting = nil, e.waiting[1:]
		e.running = append(e.running, r)
		e.plan(r, &b)
	}

	e.ends = e.ends[:0]
	if len(e.running) == 0 {
		return
	}
	passes := 1
	if b.prefillTokens == 0 && len(e.open.Events) == 0 && !squeezed {
		passes = e.quietPasses()
	}
	b.usage = e.cache.usage()
	scale := float64(time.Millisecond) / e.config.Speed
	for range passes {
		now += time.Duration(e.config.Profile.millis(&b) * scale)
		e.ends = append(e.ends, now)
		b.decodeContext += b.decodes
	}
}

func (b *batch) room() int { return stepTokens - b.prefillTokens - b.decodes }

// quietPasses returns how many passes a batch that only decodes can make before
// one fills a block, ending early with a pass that finishes a request.
func (e *Engine) quietPasses() int {
	passes := e.config.BlockSize
	for _, r := range e.running {
		passes = min(passes, (r.stored+1)*e.config.BlockSize-1-r.computed, r.OutputTokens-r.Generated)
	}
	return passes
}

// plan gives a running request its share of the pass. If the cache has no room
// for it, the newest requests are preempted, and that may be r itself.
func (e *Engine) plan(r *Request, b *batch) {
	left := r.tokens() - r.computed
	r.scheduled = min(left, b.room())
	end := r.computed + r.scheduled
	if end > len(r.slots)*e.config.BlockSize {
		need := e.blocksFor(end) - len(r.slots)
		for need > e.cache.free {
			if e.preempt() == r {
				return
			}
		}
		e.grow(r, need)
	}
	if end >= (r.stored+1)*e.config.BlockSize {
		e.store(r, end/e.config.BlockSize)
	}

	b.samples = b.samples || r.scheduled == left
	if r.Generated > 0 && left == 1 && r.scheduled == 1 {
		b.decodes++
		b.decodeContext += end
	} else {
		b.prefillTokens += r.scheduled
		b.prefillContext += float64(r.scheduled) * float64(r.computed+end) / 2
	}
}

// admit makes a waiting request hold its cached prefix, unless the rest of it
// would not fit beside the running requests.
func (e *Engine) admit(now time.Duration, r *Request) bool {
	tip, need := kv.EngineHash(mix(e.config.Seed+1)), e.blocksFor(r.tokens())
	e.prefix = e.prefix[:0]
	for _, contents := range r.Hashes[:min(len(r.Hashes), (r.tokens()-1)/e.config.BlockSize)] {
		hash := child(tip, contents)
		s, held := e.cache.find(hash)
		if s == 0 {
			break
		}
		if held {
			need--
		}
		tip, e.prefix = hash, append(e.prefix, s)
	}
	if need > e.cache.free {
		return false
	}
	r.slots = append(make([]slot, 0, e.blocksFor(r.PromptTokens+r.OutputTokens)), e.prefix...)
	for _, s := range r.slots {
		e.cache.hold(s)
	}
	r.tip, r.stored, r.computed = tip, len(r.slots), len(r.slots)*e.config.BlockSize
	if !r.preempted {
		r.Started, r.CachedTokens = now, r.computed
		e.totals.PromptTokens += r.PromptTokens
		e.totals.CachedTokens += r.CachedTokens
	}
	return true
}

// preempt sends the newest running request back to the head of the queue.
func (e *Engine) preempt() *Request {
	last := len(e.running) - 1
	r := e.running[last]
	e.running = slices.Delete(e.running, last, last+1)
	e.waiting = slices.Insert(e.waiting, 0, r)
	e.release(r)
	r.preempted = true
	e.totals.Preemptions++
	return r
}

func (e *Engine) release(r *Request) {
	e.cache.release(r.slots)
	r.slots = nil
}

// grow gives r more slots.
func (e *Engine) grow(r *Request, slots int) {
	step := e.open
	for range slots {
		s, victim, evicted := e.cache.take()
		r.slots = append(r.slots, s)
		if evicted {
			step.blocks = append(step.blocks, victim)
			event := e.event(kv.Removed)
			event.Blocks = slices.Clip(step.blocks[len(step.blocks)-1:])
			step.Events = append(step.Events, event)
		}
	}
}

// store makes r's first blocks findable. As in vLLM, that happens when the pass
// that fills them starts, so a request later in the same batch can share them.
func (e *Engine) store(r *Request, blocks int) {
	if len(r.Hashes) < blocks {
		e.invent(r)
	}
	step, event := e.open, e.event(kv.Stored)
	if r.stored > 0 {
		event.HasParent, event.Parent = true, r.tip
	}
	event.Hashes = r.Hashes[r.stored:blocks:blocks]
	first := len(step.blocks)
	for i, contents := range event.Hashes {
		r.tip = child(r.tip, contents)
		e.cache.store(r.slots[r.stored+i], r.tip)
		step.blocks = append(step.blocks, r.tip)
	}
	event.Blocks = slices.Clip(step.blocks[first:])
	step.Events = append(step.Events, event)
	step.Origins = append(step.Origins, Origin{r, r.stored})
	r.stored = blocks
}

// invent replaces r.Hashes by a copy that reaches the end of the output.
func (e *Engine) invent(r *Request) {
	hashes := make([]kv.LocalHash, (r.PromptTokens+r.OutputTokens)/e.config.BlockSize)
	for i := copy(hashes, r.Hashes); i < len(hashes); i++ {
		e.madeUp++
		hashes[i] = kv.LocalHash(mix(mix(e.madeUp) ^ e.config.Seed))
	}
	r.Hashes = hashes
}

func (e *Engine) blocksFor(tokens int) int {
	return (tokens + e.config.BlockSize - 1) / e.config.BlockSize
}

func child(parent kv.EngineHash, contents kv.LocalHash) kv.EngineHash {
	return kv.EngineHash(mix(uint64(parent)*0x9e3779b97f4a7c15 + uint64(contents)))
}

// mix is a bijection that spreads each bit of x over the result.
func mix(x uint64) uint64 {
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	return x ^ x>>32
}
