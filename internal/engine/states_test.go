package engine

import (
	"fmt"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

func TestProbingFindsHybridModels(t *testing.T) {
	// The labels are those of vLLM 0.32 with a context of 2,048 tokens.
	const (
		gemma = `block_size="32",kv_cache_max_concurrency="4.728682170542636",kv_cache_size_tokens="9684",mamba_block_size="None",num_gpu_blocks="610"`
		dense = `block_size="32",kv_cache_max_concurrency="9.53125",kv_cache_size_tokens="19520",mamba_block_size="None",num_gpu_blocks="610"`
		usual = `,prefix_cache_retention_interval="0"`
	)
	for labels, want := range map[string]gauge.Hybrid{
		dense + usual: {},
		gemma:         {},
		gemma + usual: {Layers: gauge.Windowed},
		gemma + `,prefix_cache_retention_interval="256"`:                         {Layers: gauge.Windowed, Interval: 256},
		`block_size="96",mamba_block_size="96",mamba_cache_mode="align"` + usual: {Layers: gauge.Linear},
	} {
		var info Info
		if readVLLMCache([]byte("vllm:cache_config_info{"+labels+"} 1.0\n"), &info); info.Hybrid != want {
			t.Errorf("%s: got %+v", labels, info.Hybrid)
		}
	}
	for page, want := range map[string]gauge.Hybrid{
		`{"internal_states":[{"memory_usage":{"token_capacity_swa":null}}]}`:                                               {},
		`{"internal_states":[{"memory_usage":{"token_capacity_swa":13104,"token_capacity_window":{"window_127":13104}}}]}`: {Layers: gauge.Windowed, Window: 127},
		`{"uses_mamba_radix_cache":true,"hybrid_cache_checkpoints_level":2,"mamba_max_states_per_path":null}`:              {Layers: gauge.Linear, Grain: 64, Latest: true},
		`{"uses_mamba_radix_cache":true,"hybrid_cache_checkpoints_level":3}`:                                               {Layers: gauge.Linear, Grain: 64},
		`{"uses_mamba_radix_cache":true,"mamba_radix_cache_strategy":"no_buffer"}`:                                         {Layers: gauge.Linear},
	} {
		if got := sglangHybrid(gjson.Parse(page)); got != want {
			t.Errorf("%s: got %+v", page, got)
		}
	}
}

// sparse returns a store of a group that has kept only some of the blocks for tokens 1 to 4.
func sparse(group int, kind string, window int, kept ...any) object {
	return stored(0, 1, span(1, 4), 2, append(inGroup(group, kind), "kv_cache_spec_sliding_window", window, "block_hashes", list(kept))...)
}

func states(kind kv.EventKind, ns ...int) kv.Event {
	return kv.Event{Kind: kind, Tier: kv.State, Blocks: blocks(ns...)}
}

type stateCase struct {
	probed gauge.Hybrid
	in     list
	want   []kv.Event
	hybrid gauge.Hybrid
}

func stateCases() map[string]stateCase {
	full := stored(0, 1, span(1, 4), 2, inGroup(3, "full_attention")...)
	both := kv.Event{Blocks: blocks(1, 2), Hashes: kv.Hasher{BlockSize: 2}.Append(nil, span(1, 4))}
	unreported, latest := gauge.Hybrid{Layers: gauge.Windowed}, gauge.Hybrid{Layers: gauge.Linear, Latest: true}
	return map[string]stateCase{
		"the widest window, and the first of its like": {
			in: list{
				sparse(0, "sliding_window", 3, id(2)), sparse(1, "sliding_window", 5, id(1), id(2)), sparse(2, "sliding_window", 5, id(1), id(2)), full,
				removed(2, "group_idx", 0), removed(2, "group_idx", 1), removed(1, "group_idx", 1), removed(2, "group_idx", 2),
			},
			want:   []kv.Event{both, states(kv.Stored, 1, 2), states(kv.Removed, 2, 1)},
			hybrid: gauge.Hybrid{Layers: gauge.Windowed, Window: 5, Grain: 2, Reported: true},
		},
		"linear layers before a window": {
			in:     list{full, sparse(0, "sliding_window", 5, id(1), id(2)), sparse(1, "mamba", 0, id(2))},
			want:   []kv.Event{both, states(kv.Stored, 2)},
			hybrid: gauge.Hybrid{Layers: gauge.Linear, Grain: 2, Reported: true},
		},
		"events correct a probe": {probed: unreported, in: list{full}, want: []kv.Event{both}},
		"SGLang keeps a path's latest state": {
			probed: latest, hybrid: latest,
			in: list{removed(8), stored(9, 1, span(1, 4), 2), removed(7)},
			want: []kv.Event{
				states(kv.Removed, 8), {Kind: kv.Removed, Blocks: blocks(8)},
				states(kv.Removed, 9), {HasParent: true, Parent: blocks(9)[0], Blocks: both.Blocks, Hashes: both.Hashes}, states(kv.Stored, 2),
				states(kv.Removed, 7), {Kind: kv.Removed, Blocks: blocks(7)},
			},
		},
		"SGLang names no group": {
			probed: unreported, hybrid: unreported,
			in:   list{stored(0, 1, span(1, 2), 2), stored(1, 2, span(3, 2), 2), removed(2)},
			want: []kv.Event{both, states(kv.Stored, 2), states(kv.Removed, 2), {Kind: kv.Removed, Blocks: blocks(2)}},
		},
	}
}

func TestStates(t *testing.T) {
	for name, c := range stateCases() {
		got := must(new(decoder).decode(payload(c.in...), shape{probedHybrid: c.probed}))
		if fmt.Sprintf("%+v", got.events) != fmt.Sprintf("%+v", c.want) || got.shape.hybrid() != c.hybrid {
			t.Errorf("%s: got %+v of %+v", name, got.events, got.shape.hybrid())
		}
	}
}
