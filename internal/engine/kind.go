package engine

import (
	"context"
	"fmt"
	"slices"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// A Kind is a family of engines.
type Kind string

// The kinds. Generic is anything else that lists its models at /v1/models.
const (
	VLLM     Kind = "vllm"
	SGLang   Kind = "sglang"
	LlamaCpp Kind = "llama.cpp"
	Ollama   Kind = "ollama"
	Generic  Kind = "generic"
)

// Traits says what a kind of engine can do, and how. Code elsewhere asks for a
// trait and never compares kinds, so a new engine is a new row of the table
// below. The zero value describes an engine of which nothing is known.
type Traits struct {
	// Tokenize returns what asks the engine for a request's tokens. It is nil if the engine cannot be asked.
	Tokenize func(prompt.PostFunc, prompt.Rules) prompt.Remote
	// EndsStreams says that a sound stream always has its API's last event, so one without it was cut.
	EndsStreams bool
	// RoleAfterPrefill says that a chat's first chunk, which holds only the role, is sent with the first token.
	RoleAfterPrefill bool
	// UsageChunk says that asking a stream for usage adds one chunk and changes no other.
	// llama.cpp would move its timings there.
	UsageChunk bool
	// JoinsAdapters says that a request names an adapter as BASE:ADAPTER, or in lora_path.
	JoinsAdapters bool

	Continuation
	Advice

	// server says how it makes prompts.
	server prompt.Server
	// owners are the engine's names for itself in /v1/models, which select probe.
	owners []string
	probe  func(*Client, context.Context, *Info) []publisher
	// loads lists the ways to read its load, cheapest first.
	loads []loadReader
	// sleepPages say whether it has been put to sleep.
	sleepPages []sleepPage
}

// Continuation says how an engine goes on with a reply that another began.
type Continuation struct {
	// Continues says that it extends a chat's last message, and does not begin a new one.
	Continues bool
	// ContinuesUnasked says that it extends any last message of the assistant's, with no continue_final_message.
	ContinuesUnasked bool
	// MayRepeat says that some builds send the text that they were given before the new text.
	MayRepeat bool
	// TokensField returns the fields that make a list of tokens a chat's prompt, or is nil if there are none.
	// Answering says that the tokens hold the end of the reply's reasoning.
	TokensField func(list string, answering bool) []prompt.Field
	// CountsMarkers says that its count of reasoning tokens includes those that open and close the reasoning.
	CountsMarkers bool
	// AlwaysCompletes, unless nil, says whether a release ends an incomplete Responses stream with response.completed too.
	AlwaysCompletes func(prompt.Rules) bool
	// NamesPhases says that it gives a response's messages a phase.
	NamesPhases bool
	// CutsWords says that it holds back a fixed number of characters for stop strings, and so cuts words in two.
	CutsWords bool
	// LimitField is a field of its own that overrides max_tokens, or empty.
	LimitField string
}

// Advice holds the engine's own flags, for findings to name. A field is empty if the engine has none.
type Advice struct {
	// CachedCountFlag makes replies count their cached tokens, and BlockSizeFlag sets the size of a block.
	CachedCountFlag, BlockSizeFlag string
	// RenderFlag makes the engine tokenize any request by the code that serves it.
	RenderFlag string
	// EventsFlag switches cache events on. Its %s stands for the settings of the sockets.
	EventsFlag string
	// PrefixCacheOn switches the prefix cache on, and LargerCache makes it hold more.
	PrefixCacheOn, LargerCache Cure
}

// A Cure is a sentence for an operator, with the flag to add if there is just one.
type Cure struct{ Text, Flag string }

// rustOwner is what vLLM's Rust front end calls itself.
const rustOwner = "vllm-frontend-rs"

var kinds = map[Kind]Traits{
	VLLM: {
		server: prompt.VLLM, owners: []string{"vllm", rustOwner}, probe: (*Client).probeVLLM, sleepPages: vllmSleepPages,
		loads:    []loadReader{vllmLoads.from(vllmLoads.filteredPath()), vllmLoads.from("/metrics")},
		Tokenize: prompt.VLLMRemote, EndsStreams: true, RoleAfterPrefill: true, UsageChunk: true,
		Continuation: Continuation{Continues: true, CutsWords: true, TokensField: vllmTokens, AlwaysCompletes: func(r prompt.Rules) bool { return r.Before(36) }},
		Advice: Advice{
			CachedCountFlag: "--enable-prompt-tokens-details", BlockSizeFlag: "--block-size", RenderFlag: "--enable-scale-out",
			EventsFlag:    `--kv-events-config '{"enable_kv_cache_events":true,%s}'`,
			PrefixCacheOn: Cure{"Restart the engine with --enable-prefix-caching, and without --no-enable-prefix-caching.", "--enable-prefix-caching"},
			LargerCache:   Cure{Text: "Keep evicted blocks in host memory, with stoker store or the engine's --kv-offloading-size, or add workers."},
		},
	},
	SGLang: {
		server: prompt.SGLang, owners: []string{"sglang"}, probe: (*Client).probeSGLang, sleepPages: sglangSleepPages,
		loads:    []loadReader{{sglangLoadsPage, readSGLangLoads}, sglangLoads.from("/metrics")},
		Tokenize: prompt.SGLangRemote, EndsStreams: true, RoleAfterPrefill: true, UsageChunk: true, JoinsAdapters: true,
		Continuation: Continuation{Continues: true, TokensField: sglangTokens, CountsMarkers: true, NamesPhases: true},
		Advice: Advice{
			CachedCountFlag: "--enable-cache-report", BlockSizeFlag: "--page-size",
			EventsFlag:    `--kv-events-config '{%s}'`,
			PrefixCacheOn: Cure{Text: "Restart the engine without --disable-radix-cache."},
			LargerCache:   Cure{"Keep evicted blocks in host memory with --enable-hierarchical-cache, or add workers.", "--enable-hierarchical-cache"},
		},
	},
	LlamaCpp: {
		server: prompt.LlamaCpp, owners: []string{"llamacpp"}, probe: (*Client).probeLlamaCpp,
		loads:    []loadReader{llamaLoads.from("/metrics"), {"/slots", readSlots}},
		Tokenize: prompt.LlamaCppRemote, EndsStreams: true, RoleAfterPrefill: true,
		Continuation: Continuation{Continues: true, ContinuesUnasked: true, MayRepeat: true, LimitField: "n_predict", AlwaysCompletes: func(prompt.Rules) bool { return true }},
		Advice: Advice{
			PrefixCacheOn: Cure{`Restart the engine with --cache-prompt, and send no "cache_prompt":false in requests.`, "--cache-prompt"},
			LargerCache:   Cure{Text: "Raise the engine's --cache-ram, which is in MiB, or add workers."},
		},
	},
	Ollama: {EndsStreams: true},
}

// vllmTokens uses the field by which a decoder gets its prefiller's tokens. vLLM's parsers start in the state that the prompt ends in.
func vllmTokens(list string, _ bool) []prompt.Field {
	return []prompt.Field{{Name: "kv_transfer_params", Value: `{"prompt_token_ids":` + list + "}"}}
}

// sglangTokens switches off a parser that would take the answer for more reasoning.
func sglangTokens(list string, answering bool) []prompt.Field {
	fields := []prompt.Field{{Name: "input_ids", Value: list}}
	if answering {
		fields = append(fields, prompt.Field{Name: "separate_reasoning", Value: "false"})
	}
	return fields
}

// Traits returns the kind's row of the table.
func (k Kind) Traits() Traits { return kinds[k] }

// Remote returns what asks an engine of this kind for tokens, or nil if it cannot be asked.
func (k Kind) Remote(post prompt.PostFunc, rules prompt.Rules) prompt.Remote {
	if tokenize := k.Traits().Tokenize; tokenize != nil {
		return tokenize(post, rules)
	}
	return nil
}

// Rules returns how this version of the engine makes prompts, when it is started with no options.
func (k Kind) Rules(version string) prompt.Rules {
	traits := kinds[k]
	if traits.owners == nil { // Its version must not pass for one of vLLM's.
		return prompt.Rules{}
	}
	return prompt.Rules{Server: traits.server, Release: version}
}

// ResponsesAnyRank reports whether the engine has several ranks and passes over RankHeader on
// /v1/responses, as vLLM does before 0.33.
func (i *Info) ResponsesAnyRank() bool {
	var major, minor int
	_, err := fmt.Sscanf(i.Version, "%d.%d", &major, &minor)
	return i.Ranks > 1 && i.Kind == VLLM && err == nil && major == 0 && minor > 1 && minor < 33 // A build with no tag calls itself 0.1.
}

// kindOf returns the kind that gives this name as the owner of its models.
func kindOf(owner string) Kind {
	for kind, traits := range kinds {
		if slices.Contains(traits.owners, owner) {
			return kind
		}
	}
	return Generic
}
