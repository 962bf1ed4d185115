package engine

import (
	"math"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

// sglangStateGrain is the chunk of SGLang's linear attention kernels, which give a state only after whole chunks.
const sglangStateGrain = 64

// vllmHybrid reads a sample of vllm:cache_config_info. Releases that do not name a
// retention interval keep states all along a prompt, and so behave as a dense model does.
func vllmHybrid(s sample, ranks int) gauge.Hybrid {
	interval := string(s.label("prefix_cache_retention_interval"))
	if interval == "" {
		return gauge.Hybrid{}
	}
	if s.count("mamba_block_size") > 0 && string(s.label("mamba_cache_mode")) != "all" {
		return gauge.Hybrid{Layers: gauge.Linear}
	}
	found := gauge.Hybrid{Interval: s.count("prefix_cache_retention_interval")}
	if interval == "None" {
		found.Interval = 1
	}
	// No label names windows. But a request of the greatest length takes more blocks than its
	// tokens fill only if the cache has several groups. The blocks of several ranks are summed.
	requests, _ := strconv.ParseFloat(string(s.label("kv_cache_max_concurrency")), 64)
	filled := math.Ceil(float64(s.count("kv_cache_size_tokens")) / requests / float64(s.count("block_size")))
	if ranks <= 1 && filled > 0 && float64(s.count("num_gpu_blocks"))/requests > filled+1 {
		found.Layers = gauge.Windowed
	}
	return found
}

// sglangHybrid reads /server_info.
func sglangHybrid(server gjson.Result) (found gauge.Hybrid) {
	memory := server.Get("internal_states.0.memory_usage")
	switch {
	case server.Get("uses_mamba_radix_cache").Bool():
		found.Layers = gauge.Linear
		found.Latest = server.Get("hybrid_cache_checkpoints_level").Num == 2 && server.Get("mamba_max_states_per_path").Type == gjson.Null
		if server.Get("mamba_radix_cache_strategy").Str != "no_buffer" { // That one keeps a state wherever a reply ends.
			found.Grain = sglangStateGrain
		}
	case count(memory.Get("token_capacity_swa")) > 0:
		found.Layers = gauge.Windowed
		for pool := range memory.Get("token_capacity_window").Map() {
			tokens, _ := strconv.ParseFloat(strings.TrimPrefix(pool, "window_"), 64)
			found.Window = max(found.Window, plausible(tokens))
		}
	}
	return found
}

// A stateGroup is the cache group whose blocks stand for a hybrid model's states. vLLM fills all
// groups at once and frees them in order, so of those that are alike the first is evicted first.
type stateGroup struct {
	index  int
	hybrid gauge.Hybrid // Zero until there is such a group.
}

// hybrid returns what the events so far show of the model, or else what probing found.
func (s *shape) hybrid() gauge.Hybrid {
	switch {
	case s.groupWorth == 0: // No event has named a group.
		if s.probedHybrid.Layers != "" {
			return s.probedHybrid
		}
	case s.group != s.states.index && s.groupWorth > windowWorth:
		return s.states.hybrid
	}
	return gauge.Hybrid{}
}

// learnStates follows the group that has fewest states: a linear one, or else the widest window.
// Every group is in the batch of a prompt's first blocks, so no later batch changes the choice.
func (d *decoder) learnStates(r *record) {
	seen := gauge.Hybrid{Layers: gauge.Linear, Grain: r.blockSize, Reported: true}
	switch string(r.groupKind) {
	case "mamba":
	case "sliding_window", "sliding_window_mla":
		seen.Layers, seen.Window, seen.Interval = gauge.Windowed, max(r.window, 0), d.shape.probedHybrid.Interval
	default:
		return
	}
	known := &d.shape.states.hybrid
	fewer := known.Layers == "" || known.Layers == gauge.Windowed && (seen.Layers == gauge.Linear || seen.Window > known.Window)
	if r.group >= 0 && fewer && !d.statesSettled {
		d.shape.states, d.announced = stateGroup{r.group, seen}, len(d.states)
	}
}

// ofStates reports whether an event is of the group of states.
func (d *decoder) ofStates(r *record, tier kv.Tier) bool {
	return tier == kv.Device && d.shape.states.hybrid.Layers != "" && r.group == d.shape.states.index
}

// infersStates reports whether the engine keeps states and its events name none. SGLang
// stores a prompt's blocks only as far as a state, so there is one where each store ends.
func (d *decoder) infersStates(r *record, tier kv.Tier) bool {
	return tier == kv.Device && r.group < 0 && d.shape.probedHybrid.Layers != ""
}

// inferState notes the state at the end of a store whose blocks were the last read.
func (d *decoder) inferState(r *record) {
	switch n := len(d.states); {
	case !r.hasParent:
	case n > d.announced && d.states[n-1] == r.parent: // Older releases send each page apart.
		d.states = d.states[:n-1]
	case d.shape.probedHybrid.Latest:
		d.announceStates()
		d.states = append(d.states, r.parent)
		d.events, d.announced = append(d.events, kv.Event{Kind: kv.Removed, Tier: kv.State, Blocks: d.states[n : n+1 : n+1]}), n+1
	}
	d.states = append(d.states, d.blocks[len(d.blocks)-1])
}

// announceStates adds the event for the states that wait. They wait because their
// group's event may come before that of the blocks which they belong to.
func (d *decoder) announceStates() {
	if waiting := d.states[d.announced:]; len(waiting) > 0 && d.shape.hybrid().Layers != "" {
		d.events, d.announced = append(d.events, kv.Event{Kind: kv.Stored, Tier: kv.State, Blocks: waiting}), len(d.states)
	}
}
