package model

import (
	"container/list"
	"slices"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// states holds the blocks for which a hybrid model's engine has kept the state of its window or
// linear layers. Like vLLM, it keeps a window's worth at the end of each prompt and where a prompt
// leaves the cached blocks, and evicts them apart from the blocks.
type states struct {
	held  map[kv.EngineHash]*list.Element
	order list.List // least recently used first
}

// resumable returns how many of the cached blocks that r starts with have a window of states
// at their end. The place where they end is to have one too.
func (e *Engine) resumable(r *Request, cached []pool.ID) (blocks int) {
	r.fork = len(cached)
	run := 0
	for i, id := range cached {
		if run++; e.states.held[e.device.Key(id)] == nil {
			run = 0
		}
		if run >= min(e.config.StateWindow, i+1) {
			blocks = i + 1
		}
	}
	for _, id := range cached[max(blocks-e.config.StateWindow, 0):blocks] {
		e.states.order.MoveToBack(e.states.held[e.device.Key(id)])
	}
	return blocks
}

// keepStates stores the states of r's blocks from first on, which the pass fills.
func (e *Engine) keepStates(r *Request, first int) {
	var kept []kv.EngineHash
	s, step := e.states, e.open
	ends := []int{r.fork, (r.PromptTokens - 1) / e.config.BlockSize}
	for i := first; i < len(r.blocks); i++ {
		if !slices.ContainsFunc(ends, func(end int) bool { return i < end && i >= end-e.config.StateWindow }) {
			continue
		}
		if hash := e.device.Key(r.blocks[i]); s.held[hash] == nil {
			s.held[hash], kept = s.order.PushBack(hash), append(kept, hash)
		}
	}
	for s.order.Len() > e.config.States {
		removed := e.event(kv.Removed, kv.State)
		removed.Blocks = []kv.EngineHash{s.order.Remove(s.order.Front()).(kv.EngineHash)}
		delete(s.held, removed.Blocks[0])
		step.Events = append(step.Events, removed)
	}
	event := e.event(kv.Stored, kv.State)
	event.Blocks = kept
	if first > 0 {
		event.HasParent, event.Parent = true, e.device.Key(r.blocks[first-1])
	}
	step.Events, step.Origins = append(step.Events, event), append(step.Origins, Origin{r, first, len(r.blocks)})
}

// clearStates leaves a hybrid model's engine with no state.
func (e *Engine) clearStates() {
	if e.config.StateWindow > 0 {
		e.states = &states{held: map[kv.EngineHash]*list.Element{}}
	}
}
