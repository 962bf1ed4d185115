package diagnose

import (
	"fmt"
	"strings"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
	"github.com/stoker-llm/stoker/internal/fleet/rules"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

// A Finding is a fault with its cure. It may hold names and errors that came from engines.
type Finding struct {
	Kind string `json:"kind"`
	// Workers is empty when the fault is not of particular workers.
	Workers []string `json:"workers"`
	Model   string   `json:"model"`
	// Problem and Cure are a sentence each.
	Problem string `json:"problem"`
	Cure    string `json:"cure"`
	// Flag is what to add to the engine's command line, as a shell takes it.
	Flag string `json:"flag,omitempty"`
}

// The kinds of Finding, beside those of packages kube and rules.
const (
	Overloaded        = "overloaded"
	ModelDown         = "model_down"
	RequestsRefused   = "requests_refused"
	WorkerDown        = "worker_down"
	WorkerSilent      = "worker_silent"
	WorkerFailing     = "worker_failing"
	OtherFleet        = "other_fleet"
	NoPair            = "no_pair"
	HandoverFails     = "handover_fails"
	RoleRefused       = "role_refused"
	PrefixCacheOff    = "prefix_cache_off"
	PromptsDiffer     = "prompts_differ"
	EventsOff         = "events_off"
	EventsUnreachable = "events_unreachable"
	EventsUndecodable = "events_undecodable"
	SilentRank        = "silent_rank"
	EventsLost        = "events_lost"
	EventsUnmatched   = "events_unmatched"
	TokenizerDiffers  = "tokenizer_differs"
	TemplateDiffers   = "template_differs"
	NoTokenizer       = "no_tokenizer"
	TemplateFails     = "template_fails"
	TokensUnconfirmed = "tokens_unconfirmed"
	BlockSizeChanged  = "block_size_changed"
	IndexFull         = "index_full"
	PageBroken        = "page_broken"
	RouteMissing      = "route_missing"
	RankIgnored       = "rank_ignored"
	CannotShare       = "cannot_share"
	CacheTooSmall     = "cache_too_small"
	Mispredicted      = "mispredicted"
	NoCachedCounts    = "no_cached_counts"
)

// kinds lists them, gravest first.
var kinds = []string{
	ModelDown, Overloaded, RequestsRefused, kube.Forbidden, kube.Unreachable, kube.NoPool, kube.NoPods, kube.PodUnusable,
	rules.AliasAbsent, rules.FileRefused, rules.ClassMissing, rules.RuleUnused,
	WorkerDown, WorkerSilent, WorkerFailing,
	OtherFleet, NoPair, HandoverFails, RoleRefused, PrefixCacheOff, PromptsDiffer, PageBroken, RouteMissing, RankIgnored,
	EventsOff, EventsUnreachable, EventsUndecodable, SilentRank, EventsLost, EventsUnmatched,
	TokenizerDiffers, TemplateDiffers, NoTokenizer, TemplateFails, TokensUnconfirmed, BlockSizeChanged, IndexFull, CannotShare, CacheTooSmall, Mispredicted, NoCachedCounts,
}

// eventsFlag returns the flag that makes an engine publish events, with any further settings.
func eventsFlag(kind engine.Kind, further string) string {
	settings := `"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"` + further
	return strings.Replace(kind.Traits().EventsFlag, "%s", settings, 1)
}

const overloadCure = "Add workers or send less. To let requests wait however long it takes, give --slo-ttft 0."

func overloaded(o route.Overload) Finding {
	return Finding{
		Kind: Overloaded, Model: o.Model, Workers: o.Workers,
		Problem: fmt.Sprintf("The workers have been overloaded since %s, and this router has refused %d requests with 429.", o.Since.UTC().Format("15:04:05 MST"), o.Refused),
		Cure:    overloadCure,
	}
}

func otherFleet(ours, theirs string) Finding {
	return Finding{
		Kind:    OtherFleet,
		Problem: fmt.Sprintf("No agent has joined this router's fleet %q, but agents on its bus report to the fleet %q.", ours, theirs),
		Cure:    "Give the router and its agents the same --bus-fleet.",
	}
}

func prefixCacheOff(kind engine.Kind, stated bool) Finding {
	f := Finding{Kind: PrefixCacheOff, Problem: "Prefix caching is off, so no request can reuse another's work.", Cure: "Switch on the engine's prefix cache."}
	if !stated {
		f.Problem = "Prefix caching seems to be off, since the engine reports no cached tokens for prompts that it has just served."
	}
	if cure := kind.Traits().PrefixCacheOn; cure.Text != "" {
		f.Cure, f.Flag = cure.Text, cure.Flag
	}
	return f
}

func promptsDiffer(at int, share float64) Finding {
	where := "in their first tokens"
	if at > 0 {
		where = fmt.Sprintf("just after token %d", at)
	}
	return Finding{
		Kind: PromptsDiffer,
		Problem: fmt.Sprintf("Prompts differ near their start, %s, and then repeat earlier prompts, so at least %s of prompt tokens are computed again for nothing.",
			where, percent(share)),
		Cure: "Move what changes, such as a timestamp or a request id in the system prompt, to the end of the prompt, and keep cache_salt the same between requests.",
	}
}

func eventsOff(kind engine.Kind) Finding {
	return Finding{
		Kind: EventsOff, Flag: eventsFlag(kind, ""),
		Problem: "KV events are off, so Stoker has to guess what the engine's cache holds and never learns of an eviction.",
		Cure:    "Restart the engine with --kv-events-config, or, if it has that, give its socket as events= in the worker's spec.",
	}
}

func eventsUnreachable(kind engine.Kind, worker, cause string) Finding {
	return Finding{
		Kind: EventsUnreachable, Flag: eventsFlag(kind, ""),
		Problem: fmt.Sprintf("KV events are unreachable, so Stoker has to guess what the engine's cache holds (%s: %.400s).", worker, cause),
		Cure:    "Have the engine bind tcp://*:PORT and open that port to Stoker, or give the address that leads there as events= in the worker's spec.",
	}
}

func eventsUndecodable() Finding {
	return Finding{
		Kind:    EventsUndecodable,
		Problem: "KV events arrive that Stoker cannot decode, so its index misses what they say.",
		Cure:    "Check that the event address leads to the engine's KV event socket, and upgrade Stoker if the engine is newer.",
	}
}

func silentRanks(kind engine.Kind, worker string, ranks []uint32, elsewhere bool) Finding {
	const mostNamed = 8
	list := strings.ReplaceAll(strings.Trim(fmt.Sprint(ranks[:min(len(ranks), mostNamed)]), "[]"), " ", ", ")
	if len(ranks) > mostNamed {
		list += fmt.Sprintf(" and %d more", len(ranks)-mostNamed)
	}
	f := Finding{
		Kind: SilentRank, Flag: eventsFlag(kind, ""),
		Problem: fmt.Sprintf("A rank is silent: no KV events come from rank %s of %s, so Stoker has to guess what is cached there.", list, worker),
		Cure:    "Each rank publishes on the event port plus its rank, so see that all those ports are free and open to Stoker, and list the machines of an engine that has several as hosts= in the worker's spec.",
	}
	if elsewhere {
		f.Cure, f.Flag = "Those ranks run on other machines, which the engine does not name, so list all of its machines as hosts=A+B in the worker's spec.", ""
	}
	return f
}

func eventsLost(kind engine.Kind, noReplay bool) Finding {
	f := Finding{
		Kind: EventsLost, Flag: eventsFlag(kind, `,"buffer_steps":100000`),
		Problem: "KV events were lost, so Stoker cannot match the blocks that were stored before, nor any that follow from them.",
		Cure:    "Raise buffer_steps in the engine's --kv-events-config, or run stoker agent beside the engine, and check the network between them.",
	}
	if noReplay {
		f.Cure, f.Flag = "Add a replay_endpoint to the engine's --kv-events-config, so that Stoker can ask for what it missed.", eventsFlag(kind, "")
	}
	return f
}

func eventsUnmatched() Finding {
	return Finding{
		Kind:    EventsUnmatched,
		Problem: "The engine's KV events never match the prompts that it is sent, so Stoker has to guess what its cache holds.",
		Cure:    "Check that the event address is this engine's and not another's, and that --tokenizer has the tokenizer and chat template that it runs.",
	}
}

// tokensDiffer words a difference on every request, or on only some kinds.
func tokensDiffer(fault prompt.Fault, onlySome bool) Finding {
	const cost = ", so Stoker must ask an engine for each prompt's tokens or lose the match."
	scope := ""
	if onlySome {
		scope = " on some requests"
	}
	if fault == prompt.TokenizerDiffers {
		return Finding{
			Kind:    TokenizerDiffers,
			Problem: "Stoker's tokenizer disagrees with the engine's" + scope + cost,
			Cure:    "Restart stoker serve or the worker's agent, and give --tokenizer a folder with the tokenizer.json that the engine runs.",
		}
	}
	return Finding{
		Kind:    TemplateDiffers,
		Problem: "Stoker's chat template disagrees with the engine's" + scope + cost,
		Cure:    "Restart stoker serve, and give --tokenizer a folder whose chat_template.jinja is the engine's --chat-template, and --chat-template-kwargs the engine's --default-chat-template-kwargs.",
	}
}

func noTokenizer(kind engine.Kind, lack error) Finding {
	cost := "so prompts are matched by their text and KV events go unused"
	if kind.Traits().Tokenize != nil {
		cost = "so each request waits while an engine tokenizes it, or else is matched by its text"
	}
	if flag := kind.Traits().RenderFlag; flag != "" {
		cost += "; for gpt-oss the engine's tokens are also wrong unless it runs with " + flag
	}
	return Finding{
		Kind:    NoTokenizer,
		Problem: fmt.Sprintf("Stoker has no tokenizer for the model, %s (%.400v).", cost, lack),
		Cure:    "Give stoker serve --tokenizer the model's name on the hub or a folder with its tokenizer and chat template, or give stoker agent --tokenizer the engine's folder.",
	}
}

func templateFails(cause string) Finding {
	return Finding{
		Kind:    TemplateFails,
		Problem: fmt.Sprintf("Stoker cannot write the prompt of some requests, so it must ask an engine for their tokens or lose the match (%.400s).", cause),
		Cure:    "Restart stoker serve, and give --tokenizer a folder with the engine's template as chat_template.jinja, without any feature that the cause names. Send no chat_template in requests.",
	}
}

func tokensUnconfirmed(kind engine.Kind) Finding {
	const sameDate = "If the model's prompt states the date, as gpt-oss's does, give the router the engine's TZ and any VLLM_SYSTEM_START_DATE. "
	f := Finding{
		Kind:    TokensUnconfirmed,
		Problem: "For some requests the engine counts or stores other tokens than Stoker makes, so Stoker has to guess where their prompts are cached.",
		Cure:    sameDate + "Otherwise give stoker serve --tokenizer the files that the engine runs and --chat-template-kwargs its defaults, and upgrade Stoker if the engine is newer.",
	}
	if flag := kind.Traits().RenderFlag; flag != "" {
		f.Cure, f.Flag = sameDate+"Otherwise restart the engine with "+flag+", so that Stoker can ask it for the tokens of any request, or upgrade Stoker if the engine is newer.", flag
	}
	return f
}

func blockSizeMisstated(worker string, stated, shown int) Finding {
	return Finding{
		Kind:    BlockSizeChanged,
		Problem: fmt.Sprintf("The block size of %s was given as %d, but its events have blocks of %d tokens, so requests match nothing until the first event after each start.", worker, stated, shown),
		Cure:    fmt.Sprintf("Put block-size=%d in the worker's spec.", shown),
	}
}

// blockSizeChanged words a change that has left the model's workers mixed, or that all have made.
func blockSizeChanged(kind engine.Kind, worker string, usual, size int, mixed bool) Finding {
	f := Finding{
		Kind:    BlockSizeChanged,
		Problem: fmt.Sprintf("The block size of %s has changed from %d to %d tokens, so nothing that was cached or stored before can be reused.", worker, usual, size),
		Cure:    fmt.Sprintf("If that was not meant, restart the engine with blocks of %d tokens.", usual),
	}
	if mixed {
		f.Problem = fmt.Sprintf("The block size of %s is %d tokens and that of the model's other workers %d, so each prompt is hashed twice and they can share no stored blocks.", worker, size, usual)
		f.Cure = fmt.Sprintf("Restart the engine with blocks of %d tokens, or give the others its size.", usual)
	}
	if flag := kind.Traits().BlockSizeFlag; flag != "" {
		f.Flag = fmt.Sprintf("%s %d", flag, usual)
	}
	return f
}

// usualBlockSize is the block size for which the index's default cap is meant.
const usualBlockSize = 16

func indexFull(kind engine.Kind, blocks, blockSize int) Finding {
	f := Finding{
		Kind:    IndexFull,
		Problem: fmt.Sprintf("The index is at its cap, with %d blocks, so Stoker forgets blocks that the engines still hold.", blocks),
		Cure:    "Raise --max-index-blocks of stoker serve above the number of blocks in all the model's caches.",
	}
	if flag := kind.Traits().BlockSizeFlag; flag != "" && blockSize < usualBlockSize {
		f.Flag = fmt.Sprintf("%s %d", flag, usualBlockSize)
		f.Cure = fmt.Sprintf("The engines' block size is only %d, so restart them with %s, or raise --max-index-blocks of stoker serve.", blockSize, f.Flag)
	}
	return f
}

func pageBroken(worker string, lines []string) Finding {
	return Finding{
		Kind:    PageBroken,
		Problem: fmt.Sprintf("On %s, %.400s, so Stoker uses the engine with less knowledge of its load, ranks or cache.", worker, strings.Join(lines, " and ")),
		Cure:    "Look for the cause in the engine's log, or in any proxy before it, and meanwhile give events=, block-size= and cache-tokens= in the worker's spec.",
	}
}

func rankIgnored(version string) Finding {
	return Finding{
		Kind:    RankIgnored,
		Problem: fmt.Sprintf("vLLM %.40s serves a Responses request on any of its ranks, so a conversation often misses the rank that holds it.", version),
		Cure:    "Upgrade to vLLM 0.33 or later, or run each rank as an engine of its own.",
	}
}

func cacheTooSmall(kind engine.Kind, hitRate float64, larger misses.Estimate) Finding {
	f := Finding{
		Kind: CacheTooSmall,
		Problem: fmt.Sprintf("The cache is too small for this traffic: the hit rate is %s, and with %d times the cache it would be about %s.",
			percent(hitRate), larger.Factor, percent(larger.HitRate)),
		Cure: "Give the engines more cache, or add workers.",
	}
	if cure := kind.Traits().LargerCache; cure.Text != "" {
		f.Cure, f.Flag = cure.Text, cure.Flag
	}
	return f
}

func mispredicted(worker string, events bool, share float64) Finding {
	if !events {
		return Finding{
			Kind:    Mispredicted,
			Problem: fmt.Sprintf("The engine often lacks prefixes that it was sent before: %s computed %s of those tokens again, and it has no KV events to say why.", worker, percent(share)),
			Cure:    "Remove what changes at the start of the engine's prompts, such as a billing line or a date in its template, or else give it more slots or cache.",
		}
	}
	return Finding{
		Kind:    Mispredicted,
		Problem: fmt.Sprintf("The engine often lacks what its events said it held: %s computed %s of those tokens again.", worker, percent(share)),
		Cure:    "Check that the worker's URL leads to one engine and not to a load balancer, and add duplicates=set to its spec if the engine announces blocks twice.",
	}
}

func noCachedCounts(kind engine.Kind) Finding {
	return Finding{
		Kind: NoCachedCounts, Flag: kind.Traits().CachedCountFlag,
		Problem: "The engine's replies do not count cached tokens, so Stoker cannot check its predictions or report mispredicted tokens.",
		Cure:    "Restart the engine with " + kind.Traits().CachedCountFlag + ".",
	}
}

func percent(share float64) string { return fmt.Sprintf("%.0f%%", 100*share) }
