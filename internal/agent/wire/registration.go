package wire

import (
	"encoding/json/jsontext"
	"reflect"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// A Registration is all that a router needs to know of a worker. It holds no credentials.
type Registration struct {
	ID  string `json:"id"`
	URL string `json:"url"`
	// Started is when the agent started, in Unix nanoseconds. Of two agents for one URL, the later has the worker.
	Started   int64        `json:"started,string"`
	Engine    engine.Kind  `json:"engine"`
	Version   string       `json:"version,omitzero"`
	Models    []Model      `json:"models"`
	Tokenizer string       `json:"tokenizer,omitzero"`
	Ranks     int          `json:"ranks"`
	BlockSize int          `json:"block_size"`
	Eagle     bool         `json:"eagle,omitzero"`
	Hybrid    gauge.Hybrid `json:"hybrid,omitzero"`
	// Rust, Defaults and Template say how prompts are made, beside Engine and Version.
	Rust       bool   `json:"rust_front_end,omitzero"`
	Defaults   string `json:"chat_template_kwargs,omitzero"`
	Template   string `json:"chat_template,omitzero"`
	HeaderRank int    `json:"header_rank,omitzero"`
	// ToolParser and ReasoningParser are SGLang's.
	ToolParser      string `json:"tool_call_parser,omitzero"`
	ReasoningParser string `json:"reasoning_parser,omitzero"`
	// CacheTokens, RecallTokens and Slots are for each rank, and 0 when unknown.
	RecallTokens int `json:"recall_tokens,omitzero"`
	CacheTokens  int `json:"cache_tokens,omitzero"`
	Slots        int `json:"slots,omitzero"`
	// Pairing is absent for a worker with no role.
	Pairing     Pairing `json:"pairing,omitzero"`
	RoleRefused string  `json:"role_refused,omitzero"`
	// Events is false when routers must rely on prediction.
	Events   bool     `json:"events"`
	Warnings []string `json:"warnings,omitempty"`
	Broken   []string `json:"broken_pages,omitempty"`

	// EngineStarted changes when the engine restarts. It is 0 when unknown.
	EngineStarted int64 `json:"engine_started,string,omitzero"`
	// Partial lists the ranks that may hold blocks from before the agent started, which it does not know.
	Partial []uint32 `json:"partial,omitempty"`
	// Guessed says that neither the engine nor its events have given BlockSize.
	Guessed bool `json:"block_size_guessed,omitzero"`

	NoPrefixCache bool              `json:"no_prefix_cache,omitzero"`
	Feed          engine.FeedHealth `json:"feed,omitzero"`
	// Health is as of the answer that carries the registration. A change of it makes no new revision, since
	// a router takes that as a reason to bring back a worker that its operator has removed.
	Health gauge.Health `json:"health,omitzero"`
}

// A Pairing is a gauge.Pairing, with the port at which an SGLang prefiller's decoders find it on the host of the worker's URL.
type Pairing struct {
	Role          string `json:"role"`
	AtOnce        bool   `json:"at_once,omitzero"`
	Model         string `json:"model,omitzero"`
	Transfer      string `json:"transfer,omitzero"`
	BootstrapPort uint16 `json:"bootstrap_port,omitzero"`
}

// A Model is an engine.Model.
type Model struct {
	ID         string         `json:"id"`
	Aliases    []string       `json:"aliases,omitempty"`
	Root       string         `json:"root,omitzero"`
	Parent     string         `json:"parent,omitzero"`
	MaxContext int            `json:"max_context,omitzero"`
	Entry      jsontext.Value `json:"entry"`
}

// Register describes a worker.
func Register(spec engine.Spec, d monitor.Description) Registration {
	info := &d.Info
	r := Registration{
		ID: spec.ID, URL: spec.Advertise, Engine: info.Kind, Version: info.Version, Tokenizer: info.Tokenizer,
		Ranks: info.Ranks, BlockSize: d.BlockSize, Eagle: d.Eagle, CacheTokens: info.CapacityTokens, RecallTokens: info.RecallTokens, Slots: info.Slots,
		Hybrid: d.Hybrid, Events: d.Events, Warnings: info.Warnings, NoPrefixCache: info.NoPrefixCache, Feed: info.Feed,
		Rust: info.Rules.Server == prompt.VLLMRust, Defaults: info.Rules.Defaults, Template: info.Template,
		HeaderRank: info.HeaderRank, Broken: info.Broken, ToolParser: info.Rules.ToolParser, ReasoningParser: info.Rules.ReasoningParser,
	}
	p := &info.Pairing
	r.Pairing, r.RoleRefused = Pairing{p.Role.String(), p.AtOnce, p.Model, p.Transfer, uint16(info.BootstrapPort)}, info.RoleRefused
	if !info.Started.IsZero() {
		r.EngineStarted = info.Started.UnixNano()
	}
	for _, m := range info.Models {
		r.Models = append(r.Models, Model{m.ID, m.Aliases, m.Root, m.Parent, m.MaxContext, m.JSON})
	}
	return r
}

// Described is the reverse of Register.
func (r *Registration) Described() monitor.Description {
	info := engine.Info{
		Kind: r.Engine, Version: r.Version, Tokenizer: r.Tokenizer, Ranks: r.Ranks, BlockSize: r.BlockSize, Eagle: r.Eagle,
		CapacityTokens: r.CacheTokens, RecallTokens: r.RecallTokens, Slots: r.Slots, Warnings: r.Warnings, NoPrefixCache: r.NoPrefixCache, Feed: r.Feed,
		Rules: r.Engine.Rules(r.Version), Template: r.Template, HeaderRank: r.HeaderRank, Broken: r.Broken, RoleRefused: r.RoleRefused,
	}
	p := &r.Pairing
	if role, err := gauge.ParseRole(p.Role); err == nil { // A role from a later release counts as none.
		build := gauge.Build{AtOnce: p.AtOnce, Engine: string(r.Engine), Release: r.Version, Model: p.Model, Transfer: p.Transfer}
		info.Pairing, info.BootstrapPort = gauge.Pairing{Role: role, Build: build}, int(p.BootstrapPort)
	}
	info.Rules.Defaults, info.Rules.ToolParser, info.Rules.ReasoningParser = r.Defaults, r.ToolParser, r.ReasoningParser
	if r.EngineStarted != 0 {
		info.Started = time.Unix(0, r.EngineStarted)
	}
	if r.Guessed {
		info.BlockSize = 0
	}
	if r.Rust {
		info.Rules.Server = prompt.VLLMRust
	}
	for _, m := range r.Models {
		info.Models = append(info.Models, m.described())
	}
	return monitor.Description{Info: info, BlockSize: r.BlockSize, Eagle: r.Eagle, Hybrid: r.Hybrid, Events: r.Events}
}

// Spec returns the spec with which a router reaches the worker.
func (r *Registration) Spec() (engine.Spec, error) {
	return engine.NewSpec(r.URL, r.ID)
}

// Same reports whether two registrations differ at most in their health, in the
// ranks that are partial, and in the models' entries, which vLLM stamps anew each time that it is asked.
func (r Registration) Same(other Registration) bool {
	sameModels := slices.EqualFunc(r.Models, other.Models, func(a, b Model) bool { return a.described().Same(b.described()) })
	r.Health, r.Partial, r.Models = other.Health, other.Partial, nil
	other.Models = nil
	return sameModels && reflect.DeepEqual(r, other)
}

func (m *Model) described() engine.Model {
	return engine.Model{ID: m.ID, Aliases: m.Aliases, Root: m.Root, Parent: m.Parent, MaxContext: m.MaxContext, JSON: m.Entry}
}
