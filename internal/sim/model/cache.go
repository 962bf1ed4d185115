package model

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// A cache is one tier's blocks, each of size 1, with their contents.
type cache = pool.Pool[kv.EngineHash, kv.LocalHash]

// newCache returns a cache whose evictions become events.
func (e *Engine) newCache(tier kv.Tier, tokens int, eviction pool.Eviction) (c *cache) {
	config := pool.Config[kv.EngineHash]{Eviction: eviction, Chained: true, Hash: func(hash kv.EngineHash) uint64 { return uint64(hash) }}
	config.Capacity[tier] = int64(tokens / e.config.BlockSize)
	config.Freed = func(_ kv.Tier, id pool.ID, _ bool) {
		step, event := e.open, e.event(kv.Removed, tier)
		step.blocks = append(step.blocks, c.Key(id))
		event.Blocks = slices.Clip(step.blocks[len(step.blocks)-1:])
		step.Events = append(step.Events, event)
	}
	c = pool.New[kv.EngineHash, kv.LocalHash](config)
	return c
}

// extend holds the block with these contents after a held parent, and reports
// whether the cache lacked it. It returns None if there is no room.
func (e *Engine) extend(c *cache, tier kv.Tier, parent pool.ID, contents kv.LocalHash) (id pool.ID, added bool) {
	id, err := c.Begin(e.now, tier, e.key(tier, parent == pool.None, c.Key(parent), contents), parent, 1)
	if err == nil {
		*c.Value(id) = contents
		c.Commit(tier, id)
	} else if id != pool.None {
		c.Hold(id)
	}
	return id, err == nil
}

// key returns a tier's name for a block: the engine's own hash, or in a Store the sequence hash.
func (e *Engine) key(tier kv.Tier, first bool, parent kv.EngineHash, contents kv.LocalHash) kv.EngineHash {
	switch own := tier == kv.Device || e.store == nil; {
	case own && first:
		return child(e.root, contents)
	case own:
		return child(parent, contents)
	case first:
		return kv.EngineHash(contents)
	}
	return kv.EngineHash(kv.SequenceHash(parent).Next(contents))
}

// announce adds the event for blocks that a cache gained, which start at one of r's.
func (e *Engine) announce(c *cache, tier kv.Tier, r *Request, first int, ids []pool.ID) {
	if len(ids) == 0 {
		return
	}
	step, event, end := e.open, e.event(kv.Stored, tier), first+len(ids)
	if first > 0 {
		event.HasParent, event.Parent = true, c.Key(c.Parent(ids[0]))
	}
	for _, id := range ids {
		step.blocks = append(step.blocks, c.Key(id))
	}
	event.Blocks, event.Hashes = slices.Clip(step.blocks[len(step.blocks)-len(ids):]), r.Hashes[first:end:end]
	step.Events = append(step.Events, event)
	step.Origins = append(step.Origins, Origin{r, first, end})
}

// Blocks counts the device's blocks. Active ones include those that are partly filled.
func (e *Engine) Blocks() (active, inactive, empty int) {
	status := e.device.Status(kv.Device)
	return status.Active + e.blank, status.Inactive, int(status.Empty) - e.blank
}

// free returns how many of the device's blocks no request holds.
func (e *Engine) free() int {
	_, inactive, empty := e.Blocks()
	return inactive + empty
}

func (e *Engine) usage() float64 {
	return 1 - float64(e.free())/float64(e.config.CacheTokens/e.config.BlockSize)
}

// Reset empties the device's cache and returns the event that says so. Like
// vLLM, it refuses while the engine is busy, and leaves the host tier alone.
func (e *Engine) Reset() (cleared kv.Event, ok bool) {
	if len(e.ends) > 0 {
		return kv.Event{}, false
	}
	e.device = e.newCache(kv.Device, e.config.CacheTokens, pool.LRU)
	e.clearStates()
	return e.event(kv.Cleared, kv.Device), true
}

// ResetBlocks takes blocks out of the device's cache, with those that follow
// them, unless a request holds them. The result has the hashes that were found,
// and whether each was in use. An idle engine returns the events; a busy one
// gives them with the pass in progress. The time is as for Add.
func (e *Engine) ResetBlocks(now time.Duration, hashes []kv.SequenceHash) (inUse map[kv.SequenceHash]bool, events []kv.Event) {
	// Nothing else needs sequence hashes, so they are worked out here and not kept.
	sequences, named := map[pool.ID]kv.SequenceHash{}, map[kv.SequenceHash]pool.ID{}
	for id := range e.device.All(kv.Device) {
		contents := *e.device.Value(id)
		sequence := kv.SequenceHash(contents)
		if parent := e.device.Parent(id); parent != pool.None {
			sequence = sequences[parent].Next(contents)
		}
		sequences[id], named[sequence] = sequence, id
	}
	var ids []pool.ID
	for _, hash := range hashes {
		if id, found := named[hash]; found {
			ids = append(ids, id)
		}
	}
	inUse = map[kv.SequenceHash]bool{}
	for i, held := range e.device.ResetBlocks(kv.Device, ids) {
		inUse[sequences[ids[i]]] = held
	}
	if len(e.ends) == 0 {
		events, e.open = e.open.Events, new(Step)
	}
	e.Interrupt(now)
	return inUse, events
}
