package admin

import (
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// A collector reads the fleet's own counts at each scrape, so that no hot path
// keeps a second set and a removed worker leaves no series behind.
type collector struct {
	fleet    *fleet.Fleet
	recorder *workload.Recorder
}

// Describe sends nothing, which registers the collector unchecked.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(ch chan<- prometheus.Metric) {
	out := emitter{ch: ch}
	stats := c.fleet.Router.Stats()
	out.emit("queue_held_requests", "Requests that are held now so that other conversations keep their cache. Routers on a bus all count the same ones.", float64(stats.Held))
	out.emit("queue_requests", "Requests that wait at the router now.", float64(stats.Queued))
	out.emit("queue_waited_total", "Requests that have waited at the router.", float64(stats.Waited))
	out.emit("queue_refused_total", "Requests refused because the queue was full or the fleet overloaded.", float64(stats.Refused))
	for _, s := range stats.Spaces {
		space := out.with("model", s.Space.Model).with("block_size", strconv.Itoa(s.Space.BlockSize)).with("eagle", strconv.FormatBool(s.Space.Eagle))
		collectIndex(space.with("index", "events"), s.Index)
		collectIndex(space.with("index", "predicted"), s.Predictions)
	}
	for _, w := range c.fleet.Workers() {
		collectWorker(out.with("worker", w.ID), w.Status())
	}
	c.collectPrompts(out)
	if c.recorder != nil {
		written, dropped := c.recorder.Counts()
		out.each("recorded_requests_total", "Requests written to the --record file, or dropped.", "result", map[string]uint64{"written": written, "dropped": dropped})
	}
}

func collectIndex(out emitter, s index.Stats) {
	out.emit("index_blocks", "Blocks in the index of events or the predicted one, counted once for each rank that holds them.", float64(s.Blocks))
	out.emit("index_orphan_blocks", "Blocks that wait for an ancestor that no event has named.", float64(s.Orphans))
	out.emit("index_bytes", "Memory that the index uses.", float64(s.Bytes))
	out.each("index_changes_total", "Blocks stored, removed, unknown at removal or dropped at the cap, and invalid events.", "kind", map[string]uint64{
		"stored": s.Stored, "removed": s.Removed, "unknown": s.Unknown, "dropped": s.Dropped, "invalid": s.Invalid,
	})
}

func collectWorker(out emitter, s fleet.Status) {
	out.emit("worker_ready", "1 when the worker gets requests.", one(s.State == health.Ready))
	out.emit("worker_events", "1 when events feed the worker's index, 0 when it is routed by prediction.", one(s.Events))
	out.emit("worker_in_flight_requests", "Requests that this router has on the worker.", float64(s.InFlight))
	out.emit("worker_mirrored_requests", "Requests that other routers have on the worker.", float64(s.Mirrored))
	out.emit("worker_foreign_requests", "Requests that the engine reports beyond those of any known router.", float64(s.Foreign))
	out.emit("worker_ejections_total", "Times that the worker was ejected for failing requests or for stalling.", float64(s.Ejections))
	out.emit("worker_silent_ranks", "Ranks that serve requests and publish no events.", float64(len(s.SilentRanks)))
	out.emit("worker_mismatched_ranks", "Ranks whose events never match the prompts sent to them.", float64(len(s.MismatchedRanks)))
	out.emit("worker_prefill_tokens_per_second", "Learned prefill speed.", s.PrefillTokensPerSecond)
	out.emit("worker_decode_tokens_per_second", "Learned decode speed of one request.", s.DecodeTokensPerSecond)
	if s.Events {
		tokens := func(blocks int) uint64 { return uint64(max(blocks, 0) * s.BlockSize) }
		out.each("worker_cached_tokens", "Tokens that events place on the worker, by the fastest tier that holds them: device, host or disk.", "tier", map[string]uint64{
			"device": tokens(s.IndexedBlocks - s.HostBlocks - s.DiskBlocks), "host": tokens(s.HostBlocks), "disk": tokens(s.DiskBlocks),
		})
	}
	for i, e := range s.Streams {
		stream := out.with("stream", strconv.Itoa(i))
		stream.emit("event_stream_connected", "1 when the event socket is connected.", one(e.Connected))
		stream.emit("event_blocks_total", "Blocks that events stored or removed.", float64(e.Blocks))
		stream.emit("event_ignored_total", "Events of other cache groups, partial blocks or unknown kinds.", float64(e.Ignored))
		stream.each("event_batches_total", "Batches of KV events: applied, undecodable or duplicate.", "result", map[string]uint64{
			"applied": e.Batches, "undecodable": e.Undecodable, "duplicate": e.Duplicates,
		})
		stream.each("event_incidents_total", "Faults of the event stream: gap, replay (a gap filled), loss (for good) or restart (of the engine).", "kind", map[string]uint64{
			"gap": e.Gaps, "replay": e.Replays, "loss": e.Losses, "restart": e.Restarts,
		})
	}
}

func (c collector) collectPrompts(out emitter) {
	for model, s := range c.fleet.Catalog.HasherStats() {
		out := out.with("model", model)
		out.each("prompts_total", "Prompts by how they were hashed: local, engine or bytes. Any but local means that the tokenizer is missing or disagrees with the engine.", "method", map[string]uint64{
			"local": s.Local, "engine": s.Engine, "bytes": s.Bytes,
		})
		out.emit("tokenizer_checks_total", "Comparisons of local tokens with the engine's.", float64(s.Checks))
		out.each("tokenizer_faults_total", "Tokenizer faults: mismatch with the engine's tokens, failed template, or failed call to the engine.", "kind", map[string]uint64{
			"mismatch": s.Mismatches, "template": s.TemplateFailures, "engine": s.EngineFailures,
		})
	}
	cache := c.fleet.Catalog.CacheStats()
	out.emit("prompt_cache_bytes", "Memory that remembers the hashes of recent prompts.", float64(cache.Bytes))
	out.emit("prompt_cache_skipped_tokens_total", "Tokens that the prompt cache saved from being tokenized again.", float64(cache.SkippedTokens))
}

// An emitter sends metrics with a set of labels.
type emitter struct {
	ch            chan<- prometheus.Metric
	names, values []string
}

func (e emitter) with(name, value string) emitter {
	n := len(e.names)
	return emitter{e.ch, append(e.names[:n:n], name), append(e.values[:n:n], strings.ToValidUTF8(value, "\uFFFD"))}
}

// emit sends a counter if the name ends in _total, and else a gauge.
func (e emitter) emit(name, help string, value float64) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	e.ch <- prometheus.MustNewConstMetric(prometheus.NewDesc("stoker_"+name, help, e.names, nil), kind, value, e.values...)
}

func (e emitter) each(name, help, label string, counts map[string]uint64) {
	for value, count := range counts {
		e.with(label, value).emit(name, help, float64(count))
	}
}

func one(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
