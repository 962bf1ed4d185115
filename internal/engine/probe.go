package engine

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// The pages that name an engine's event sockets.
const vllmSourcesPage, sglangInfoPage, oldSGLangInfoPage = "/kv_event_sources", "/server_info", "/get_server_info"

// Info describes an engine. A zero field is unknown.
type Info struct {
	Kind    Kind
	Version string
	// Started changes when the engine's process restarts. It is for comparing:
	// llama.cpp's is no real date.
	Started time.Time
	Models  []Model
	// Tokenizer is a hub name, or a folder on the engine's machine.
	Tokenizer string
	// Rules says how the engine makes prompts. Template is the text of its chat template, if it
	// shows one. TemplateName is what it shows in place of a text: a built-in name, or a file.
	Rules                  prompt.Rules
	Template, TemplateName string
	// BlockSize and CapacityTokens describe the KV cache of each rank.
	BlockSize, CapacityTokens int
	// RecallTokens is how much an engine can reuse that moves idle prompts out of that cache and says nothing of it.
	RecallTokens int
	// Ranks is the number of data-parallel ranks, at least 1.
	Ranks int
	// HeaderRank is the number by which RankHeader knows rank 0.
	HeaderRank int
	// Slots is how many requests a rank runs at once.
	Slots int
	// Eagle is set when each block also covers the next block's first token.
	Eagle  bool
	Hybrid gauge.Hybrid
	// NoPrefixCache is set when the engine is known not to reuse prefixes.
	NoPrefixCache bool
	// Naps is set when the engine may sleep once it is idle, and takes a reading of its load for work.
	Naps bool
	// Pairing says how the engine takes part in split requests. RoleRefused says why its spec's role does not count, or is empty.
	Pairing     gauge.Pairing
	RoleRefused string
	// BootstrapPort is where an SGLang prefiller's decoders find it.
	BootstrapPort int
	// Sources lists the event sockets that can be read, by rank.
	Sources []EventSource
	// Feed starts as probing finds it. Whoever reads the events keeps it up to date.
	Feed FeedHealth
	// Broken has a line for each optional page that fails, so that what it tells may be unknown or old.
	Broken []string
	// Warnings has a line for each thing that will cost cache hits, with its cure.
	Warnings []string
}

func (i *Info) warnf(format string, args ...any) {
	if line := fmt.Sprintf(format, args...); !slices.Contains(i.Warnings, line) {
		i.Warnings = append(i.Warnings, line)
	}
}

// Probe finds out what the engine is and applies the spec's overrides. It fails
// if the engine lists no models, but not for a broken optional page.
func (c *Client) Probe(ctx context.Context) (Info, error) { return c.probe(ctx, nil) }

// Refresh is Probe for an engine that has run since last was found. It keeps no engine from sleeping.
func (c *Client) Refresh(ctx context.Context, last *Info) (Info, error) { return c.probe(ctx, last) }

func (c *Client) probe(ctx context.Context, last *Info) (Info, error) {
	models, owner, err := c.listModels(ctx)
	if err != nil {
		return Info{}, err
	}
	info := Info{Kind: kindOf(owner), Models: models}
	info.Rules = info.Kind.Rules("")
	if owner == rustOwner {
		info.Rules.Server = prompt.VLLMRust
	}
	var publishers []publisher
	if probe := info.Kind.Traits().probe; probe != nil {
		publishers = probe(c, ctx, &info)
	} else {
		c.probeOllama(ctx, &info)
	}
	switch {
	case info.Naps && last != nil && !c.loadsFail.Load():
	case info.Naps && c.Asleep(ctx):
		c.loads.Store(nil)
	default:
		c.chooseLoads(ctx, &info)
	}
	if last != nil {
		info.Started = cmp.Or(info.Started, last.Started)
	}
	info.readTemplate(last)
	if len(info.Broken) > 0 { // It may be the whole engine that has failed meanwhile.
		if _, _, err := c.listModels(ctx); err != nil {
			return Info{}, err
		}
	}
	c.noHealthRoute.Store(false)
	c.sleep.edit(func() { clear(c.sleep.absent) })
	info.Rules.Release = info.Kind.Rules(info.Version).Release
	info.Ranks = min(max(info.Ranks, 1), gauge.MaxRanks)
	info.BlockSize = min(cmp.Or(c.Spec().BlockSize, info.BlockSize), MaxBlockSize)
	info.CapacityTokens = cmp.Or(c.Spec().CacheTokens, info.CapacityTokens)
	info.takeRole(c.Spec().Role)
	if info.NoPrefixCache && !info.OnlyDecodes() {
		info.warnf("the engine's prefix cache is switched off, so no request can reuse another's work")
	}
	if c.settings.Load().usesFormer() {
		info.warnf("the engine refuses the worker's new key, so it still gets the one before")
	}
	c.findSources(ctx, &info, publishers)
	return info, nil
}

func (c *Client) probeVLLM(ctx context.Context, info *Info) []publisher {
	if i := slices.IndexFunc(info.Models, func(m Model) bool { return m.Parent == "" }); i >= 0 {
		info.Tokenizer = cmp.Or(info.Models[i].Root, info.Models[i].ID)
	}
	version := c.optionalJSON(ctx, info, "/version")
	info.Version = version.Get("version").Str
	if version.Get("rust_frontend_version").Exists() {
		info.Rules.Server = prompt.VLLMRust
	}
	info.showsTemplate(c.optionalJSON(ctx, info, "/tokenizer_info").Get("chat_template").Str) // Few engines are started with it.

	// A server that fronts part of a data-parallel group numbers its ranks as the
	// whole group does. Only the Python front end counts from 0 in RankHeader.
	var ranks []int
	var noNIXL bool
	info.addBroken(c.try(ctx, "/metrics", func(ctx context.Context) error {
		return c.get(ctx, "/metrics", func(_ http.Header, page []byte) { ranks, noNIXL = readVLLMCache(page, info), lacksNIXL(page) })
	}))
	info.readVLLMBuild(noNIXL)
	sources := c.optionalJSON(ctx, info, vllmSourcesPage)
	var publishing []int
	for key := range sources.Map() {
		if rank, err := strconv.ParseUint(key, 10, 16); err == nil {
			publishing = append(publishing, int(rank))
		}
	}
	if len(publishing) > 0 { // The metrics go on naming ranks that were scaled away.
		ranks = publishing
	}
	if len(ranks) == 0 {
		return nil
	}
	first := slices.Min(ranks)
	info.Ranks = min(slices.Max(ranks)-first+1, gauge.MaxRanks)
	if info.Rules.Server == prompt.VLLMRust {
		info.HeaderRank = first
	}
	publishers := make([]publisher, info.Ranks)
	for rank := range publishers {
		config := sources.Get(strconv.Itoa(first + rank))
		if config.Get("enable_kv_cache_events").Type == gjson.False || config.Get("publisher").Str == "null" {
			config = gjson.Result{}
		}
		events := config.Get("endpoint").Str
		publishers[rank] = publisher{firstRank: first, events: events, replay: config.Get("replay_endpoint").Str, binds: bindsByName(events)}
	}
	return publishers
}

// readVLLMCache fills in what vLLM's metrics say of its cache, and returns the ranks that they name.
func readVLLMCache(page []byte, info *Info) (ranks []int) {
	const config = "vllm:cache_config_info"
	for _, name := range []string{vllmLoads.running, config} {
		for s := range samples(page, name) {
			if len(s.label(vllmLoads.rankLabel)) > 0 {
				ranks = append(ranks, s.count(vllmLoads.rankLabel))
			}
		}
	}
	slices.Sort(ranks)
	ranks = slices.Compact(ranks)
	for s := range samples(page, config) {
		info.BlockSize = cmp.Or(s.count("effective_attention_block_size"), s.count("block_size"))
		// The number of blocks is summed over the ranks; the number of tokens is not.
		info.CapacityTokens = cmp.Or(s.count("kv_cache_size_tokens"), s.count("num_gpu_blocks")/max(len(ranks), 1)*s.count("block_size"))
		info.NoPrefixCache = string(s.label("enable_prefix_caching")) == "False"
		info.Hybrid = vllmHybrid(s, len(ranks))
	}
	info.Started = startTime(page)
	return ranks
}

func (c *Client) probeSGLang(ctx context.Context, info *Info) []publisher {
	server := c.optionalJSON(ctx, info, sglangInfoPage)
	if !server.Exists() && !info.isBroken(sglangInfoPage) {
		server = c.optionalJSON(ctx, info, oldSGLangInfoPage)
	}
	described := server.Get("kv_events")
	info.Version = server.Get("version").Str
	info.Tokenizer = cmp.Or(server.Get("tokenizer_path").Str, server.Get("model_path").Str, info.Models[0].ID)
	info.showsTemplate(server.Get("chat_template").Str)
	info.Rules.ToolParser, info.Rules.ReasoningParser = setting(server.Get("tool_call_parser").Str), setting(server.Get("reasoning_parser").Str)
	if defaults := server.Get("default_chat_template_kwargs"); defaults.IsObject() && len(defaults.Map()) > 0 {
		info.Rules.Defaults = setting(defaults.Raw)
	}
	info.BlockSize = cmp.Or(count(described.Get("block_size")), count(server.Get("page_size")))
	info.CapacityTokens = count(server.Get("max_total_num_tokens"))
	info.Ranks = min(cmp.Or(count(described.Get("dp_size")), count(server.Get("dp_size")), 1), gauge.MaxRanks)
	if live := count(server.Get("internal_states.#")); live > 0 && server.Get("elastic_ep_backend").Str != "" { // The others are as at its start.
		info.Ranks = min(live, gauge.MaxRanks)
	}
	info.Slots = count(server.Get("internal_states.0.effective_max_running_requests_per_dp"))
	info.Eagle = slices.Contains([]string{"EAGLE", "EAGLE3", "NEXTN", "FROZEN_KV_MTP"}, server.Get("speculative_algorithm").Str)
	info.NoPrefixCache = server.Get("disable_radix_cache").Bool()
	info.Hybrid = sglangHybrid(server)
	info.readSGLangRole(server)
	c.hasMode.Store(info.Pairing.Role != gauge.NoRole)

	// The launch argument says more than the description: which side binds, the
	// replay socket's host, and ipc paths. Older releases have only the argument.
	config := gjson.Parse(server.Get("kv_events_config").String())
	first := publisher{events: config.Get("endpoint").Str, replay: config.Get("replay_endpoint").Str}
	if host := described.Get("endpoint_host").Str; host != "" && first.events == "" {
		first.events = tcpAddress(host, count(described.Get("endpoint_port_base")))
		if port := count(described.Get("replay_endpoint_port_base")); port > 0 && first.replay == "" {
			first.replay = tcpAddress(host, port)
		}
	} else if config.Get("publisher").Str != "zmq" {
		return nil
	}
	first.events = cmp.Or(first.events, "tcp://*:5557")
	first.binds = !config.IsObject() || bindsByName(first.events) || strings.Contains(first.events, "//0.0.0.0:")
	if bind := config.Get("bind"); bind.IsBool() {
		first.binds = bind.Bool()
	}
	// The ranks are dealt in order to the machines of the first pipeline stage.
	machines := count(server.Get("nnodes")) / max(count(server.Get("pp_size")), 1)
	publishers := make([]publisher, info.Ranks)
	for rank := range publishers {
		publishers[rank] = publisher{
			events: forRank(first.events, rank), replay: forRank(first.replay, rank), binds: first.binds, elsewhere: rank*machines >= info.Ranks,
		}
	}
	return publishers
}

// llamaDefaultSlots is how many slots llama.cpp has without --parallel. They then share one context's
// worth of cache, and idle ones go to host memory. No page says whether slots share, so their number must.
const llamaDefaultSlots = 4

func (c *Client) probeLlamaCpp(ctx context.Context, info *Info) []publisher {
	props := c.optionalJSON(ctx, info, "/props")
	slotTokens := count(props.Get("default_generation_settings.n_ctx"))
	info.Version = props.Get("build_info").Str
	info.showsTemplate(props.Get("chat_template").Str)
	info.Slots, info.Naps = count(props.Get("total_slots")), props.Get("is_sleeping").Exists()
	info.CapacityTokens = info.Slots * slotTokens
	if info.Slots == llamaDefaultSlots {
		info.CapacityTokens, info.RecallTokens = slotTokens, info.CapacityTokens
	}
	for i := range info.Models {
		info.Models[i].MaxContext = cmp.Or(slotTokens, info.Models[i].MaxContext)
	}
	return nil
}

// Asleep reports whether an engine that naps has unloaded its model. To ask is no work for it.
func (c *Client) Asleep(ctx context.Context) bool {
	props, _ := c.getJSON(ctx, "/props")
	return props.Get("is_sleeping").Bool()
}

// probeOllama leaves info generic on any failure, since an unknown server may
// answer an unknown route in any way.
func (c *Client) probeOllama(ctx context.Context, info *Info) {
	if reply, err := c.getJSON(ctx, "/api/version"); err == nil && reply.Get("version").Str != "" {
		info.Kind, info.Version = Ollama, reply.Get("version").Str
	}
}

// count returns a JSON number as a count, or 0 if it is not a plausible one.
func count(number gjson.Result) int { return plausible(number.Num) }

func plausible(n float64) int {
	if n >= 0 && n <= math.MaxInt32 {
		return int(n)
	}
	return 0
}
