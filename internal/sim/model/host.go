package model

import (
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// The host tier works as stoker store does with an engine's connector: it sees
// each prompt once, is offered every block that the engine fills, and knows
// nothing of what the device holds.

// load looks up a request that is being admitted, and counts as computed what the
// host tier adds to its prefix, if loading that is faster than computing it.
func (e *Engine) load(r *Request, b *batch) {
	e.keys = e.keys[:0]
	hash := e.root
	for _, contents := range r.Hashes[:min(len(r.Hashes), r.tokens()/e.config.BlockSize)] {
		hash = child(hash, contents)
		e.keys = append(e.keys, hash)
	}
	e.ids = e.host.Match(e.now, e.keys, e.ids[:0])
	e.host.Release(e.ids...)
	r.saved = len(e.ids)
	if r.saved > 0 {
		r.savedTip, r.savedHash = e.ids[r.saved-1], e.keys[r.saved-1]
	}

	end := min(r.saved, (r.tokens()-1)/e.config.BlockSize) * e.config.BlockSize
	tokens := end - r.computed
	if tokens <= 0 {
		return
	}
	work := batch{prefillTokens: tokens, prefillContext: float64(tokens) * float64(r.computed+end) / 2}
	computing := (e.config.Profile.millis(&work) - e.config.Profile.millis(&batch{prefillTokens: 1})) / e.config.Speed
	if loading := 1e3 * float64(tokens) / e.config.HostSpeed; loading < computing {
		b.loadMillis += loading
		r.computed = end
	}
}

// save copies r's full blocks to the host tier as far as they fit, unless the tier has dropped those before them.
func (e *Engine) save(r *Request) {
	parent := pool.None
	e.ids = e.ids[:0]
	if r.saved > 0 {
		if parent = r.savedTip; !e.host.Stored(kv.Host, parent) || e.host.Key(parent) != r.savedHash {
			return
		}
		e.host.Hold(parent)
		e.ids = append(e.ids, parent)
	}
	fresh := 0
	for ; r.saved < len(r.blocks); r.saved++ {
		id, added := e.extend(e.host, kv.Host, parent, r.Hashes[r.saved])
		if id == pool.None {
			break
		}
		if added {
			fresh++
		}
		parent, e.ids = id, append(e.ids, id)
		r.savedTip, r.savedHash = id, e.host.Key(id)
	}
	e.announce(e.host, kv.Host, r, r.saved-fresh, e.ids[len(e.ids)-fresh:])
	e.host.Release(e.ids...)
}
