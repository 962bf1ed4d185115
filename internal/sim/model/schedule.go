package model

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// schedule plans the pass that starts at now, and the quiet passes after it.
func (e *Engine) schedule(now time.Duration) {
	var b batch
	e.now = now
	preemptions := e.totals.Preemptions
	for i := 0; i < len(e.running); i++ {
		e.plan(e.running[i], &b)
	}
	squeezed := e.totals.Preemptions > preemptions
	for skipped := 0; !squeezed && skipped < len(e.waiting) && len(e.running) < e.config.Slots && b.room() > 0; {
		r := e.waiting[skipped]
		if e.match(r); e.store != nil && !r.Received && e.store.awaits(r, len(e.ids)) {
			skipped++
			continue
		}
		if !e.admit(r, &b) {
			break
		}
		copy(e.waiting[1:], e.waiting[:skipped])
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
	b.usage = e.usage()
	scale := float64(time.Millisecond) / e.config.Speed
	now += time.Duration(b.loadMillis * float64(time.Millisecond))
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
		passes = min(passes, (len(r.blocks)+1)*e.config.BlockSize-1-r.computed, r.OutputTokens-r.Generated)
	}
	return passes
}

// plan gives a running request its share of the pass. If the cache has no room
// for it, the newest requests are preempted, and that may be r itself.
func (e *Engine) plan(r *Request, b *batch) {
	left := r.tokens() - r.computed
	r.scheduled = min(left, b.room())
	end := r.computed + r.scheduled
	if slots := len(r.blocks) + r.blank; end > slots*e.config.BlockSize {
		need := e.blocksFor(end) - slots
		for need > e.free() {
			if e.preempt() == r {
				return
			}
		}
		e.grow(r, need)
	}
	if end >= (len(r.blocks)+1)*e.config.BlockSize {
		e.fill(r, end/e.config.BlockSize)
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

// match puts the blocks of a waiting request's cached prefix in e.ids.
func (e *Engine) match(r *Request) {
	hash, id := e.root, pool.None
	e.ids = e.ids[:0]
	for _, contents := range r.Hashes[:min(len(r.Hashes), (r.tokens()-1)/e.config.BlockSize)] {
		hash = child(hash, contents)
		if id = e.device.Child(id, hash); id == pool.None {
			break
		}
		e.ids = append(e.ids, id)
	}
	if e.states != nil {
		e.ids = e.ids[:e.resumable(r, e.ids)]
	}
}

// admit makes the request that was last matched hold its cached prefix, unless
// the rest of it would not fit beside the running requests.
func (e *Engine) admit(r *Request, b *batch) bool {
	need := e.blocksFor(r.tokens())
	for _, id := range e.ids {
		if e.device.Active(id) {
			need--
		}
	}
	if need > e.free() {
		return false
	}
	r.blocks = append(make([]pool.ID, 0, e.blocksFor(r.PromptTokens+r.OutputTokens)), e.ids...)
	for _, id := range r.blocks {
		e.device.Hold(id)
	}
	r.computed = len(r.blocks) * e.config.BlockSize
	received := r.Received && !r.preempted
	if e.host != nil && !received {
		e.load(r, b)
	}
	if !r.preempted {
		r.Started, r.CachedTokens = e.now, r.computed
		e.totals.PromptTokens += r.PromptTokens
		e.totals.CachedTokens += r.CachedTokens
	}
	if received {
		r.computed = r.PromptTokens - 1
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
	e.device.Touch(e.now, r.blocks...)
	e.device.Release(r.blocks...)
	e.blank -= r.blank
	r.blocks, r.blank = nil, 0
}

// grow gives r more blank blocks, which must be free.
func (e *Engine) grow(r *Request, blocks int) {
	r.blank += blocks
	e.blank += blocks
	for _, _, empty := e.Blocks(); empty < 0; empty++ {
		e.device.Evict(e.now, kv.Device)
	}
}

// fill makes r's first blocks findable. As in vLLM, that happens when the pass
// that fills them starts, so a request later in the same batch can share them.
// A block that the cache already has is shared, where vLLM would keep a second copy.
func (e *Engine) fill(r *Request, blocks int) {
	if len(r.Hashes) < blocks {
		e.invent(r)
	}
	parent, first, fresh := pool.None, len(r.blocks), 0
	if first > 0 {
		parent = r.blocks[first-1]
	}
	for _, contents := range r.Hashes[first:blocks] {
		id, added := e.extend(e.device, kv.Device, parent, contents)
		if added {
			fresh++
		}
		parent, r.blocks = id, append(r.blocks, id)
		r.blank--
		e.blank--
	}
	if e.states != nil {
		e.keepStates(r, first)
	}
	e.announce(e.device, kv.Device, r, blocks-fresh, r.blocks[blocks-fresh:])
	if e.host != nil && e.store == nil {
		e.save(r)
	}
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
