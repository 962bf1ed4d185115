package model

import (
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// The host tier works as stoker store does with an engine's connector: it sees
// each prompt once, is offered every block that the engine fills, and knows
// nothing of what the device holds. A disk tier below it takes every block too.

// load looks up a request that is being admitted, and counts as computed what the
// host tier adds to its prefix, if loading that is faster than computing it.
func (e *Engine) load(r *Request, b *batch) {
	keys := e.hostKeys(r)
	e.ids = e.host.Match(e.now, keys, e.ids[:0])
	e.host.Release(e.ids...)
	r.saved = len(e.ids)
	if r.saved > 0 {
		r.savedTip, r.savedHash = e.ids[r.saved-1], keys[r.saved-1]
	}
	first, end := r.computed/e.config.BlockSize, min(r.saved, (r.tokens()-1)/e.config.BlockSize)
	for i := first; i < end; i++ {
		if !e.host.Stored(kv.Host, e.ids[i]) {
			end = i
		}
	}
	if end > first && e.gain(first, end) > 0 {
		b.loadMillis += e.loadMillis(end - first)
		r.computed = end * e.config.BlockSize
	}
	if e.store != nil {
		e.store.collect(keys)
	}
}

// hostKeys returns the host tier's names for a request's blocks, in a slice that is valid until the next call.
func (e *Engine) hostKeys(r *Request) []kv.EngineHash {
	e.keys = e.keys[:0]
	var key kv.EngineHash
	for i, contents := range r.Hashes[:min(len(r.Hashes), r.tokens()/e.config.BlockSize)] {
		key = e.key(kv.Host, i == 0, key, contents)
		e.keys = append(e.keys, key)
	}
	return e.keys
}

func (e *Engine) loadMillis(blocks int) float64 {
	return 1e3 * float64(blocks*e.config.BlockSize) / e.config.HostSpeed
}

// gain returns the milliseconds that loading a prompt's blocks from first up to end saves over computing them.
func (e *Engine) gain(first, end int) float64 {
	size := e.config.BlockSize
	work := batch{prefillTokens: (end - first) * size}
	work.prefillContext = float64(work.prefillTokens) * float64((first+end)*size) / 2
	computing := (e.config.Profile.millis(&work) - e.config.Profile.millis(&batch{prefillTokens: 1})) / e.config.Speed
	return computing - e.loadMillis(end-first)
}

// save copies r's full blocks to the host tier as far as they fit, unless the tier has dropped those before them.
func (e *Engine) save(r *Request) {
	parent := pool.None
	e.ids = e.ids[:0]
	if r.saved > 0 {
		if parent = r.savedTip; !e.kept(parent) || e.host.Key(parent) != r.savedHash {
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
		if added && e.store != nil {
			e.store.added(id)
		} else if added {
			fresh++
		}
		parent, e.ids = id, append(e.ids, id)
		r.savedTip, r.savedHash = id, e.host.Key(id)
	}
	e.announce(e.host, kv.Host, r, r.saved-fresh, e.ids[len(e.ids)-fresh:])
	e.host.Release(e.ids...)
}

// kept reports whether the host tier or the disk has a block.
func (e *Engine) kept(id pool.ID) bool {
	return e.host.Stored(kv.Host, id) || e.host.Stored(kv.Disk, id)
}
