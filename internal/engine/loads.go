package engine

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// A loadReader asks an engine for its loads in one way. The zero value stands for an engine that reports none.
type loadReader struct {
	path string
	read func(context.Context, *Client) ([]gauge.Load, error)
}

// Loads returns the load of each rank, in order of rank. It returns none, at no
// cost, for an engine that reports none. It probes first if Probe has not succeeded.
func (c *Client) Loads(ctx context.Context) ([]gauge.Load, error) {
	if c.loads.Load() == nil {
		if _, err := c.Probe(ctx); err != nil {
			return nil, err
		}
	}
	if reader := c.loads.Load(); reader != nil && reader.read != nil {
		loads, err := reader.read(ctx, c)
		if err != nil {
			c.loadsFail.Store(true)
		}
		return loads, err
	}
	return nil, nil
}

// chooseLoads picks the first way of reading loads that gives any. While they fail, the last choice stands.
func (c *Client) chooseLoads(ctx context.Context, info *Info) {
	var broken string
	for _, reader := range info.Kind.Traits().loads {
		if info.isBroken(reader.path) {
			broken = ""
			continue
		}
		var loads []gauge.Load
		broken = cmp.Or(c.try(ctx, reader.path, func(ctx context.Context) (err error) {
			loads, err = reader.read(ctx, c)
			return err
		}), broken)
		if len(loads) > 0 {
			c.loads.Store(&reader)
			c.loadsFail.Store(false)
			info.Started = cmp.Or(loads[0].Started, info.Started)
			if info.Ranks == 0 && len(info.Broken) > 0 {
				info.Ranks = len(loads)
			}
			return
		}
	}
	info.addBroken(broken)
	c.loadsFail.Store(len(info.Broken) > 0)
	if len(info.Broken) == 0 || c.loads.Load() == nil {
		c.loads.Store(new(loadReader))
	}
}

// loadMetrics names an engine's gauges of load.
type loadMetrics struct {
	rankLabel        string
	running, waiting string
	usage, oldUsage  string
	// hits is a share, or a count of which queries is the whole.
	hits, queries string
	// generated and prompted are counters that move while the engine computes, and not only when a request ends.
	generated, prompted string
}

var (
	vllmLoads = loadMetrics{
		rankLabel: "engine", running: "vllm:num_requests_running", waiting: "vllm:num_requests_waiting",
		usage: "vllm:kv_cache_usage_perc", oldUsage: "vllm:gpu_cache_usage_perc",
		hits: "vllm:prefix_cache_hits_total", queries: "vllm:prefix_cache_queries_total",
		generated: "vllm:generation_tokens_total", prompted: "vllm:prompt_tokens_total",
	}
	sglangLoads = loadMetrics{rankLabel: "dp_rank", running: "sglang:num_running_reqs", waiting: "sglang:num_queue_reqs", usage: "sglang:token_usage", hits: "sglang:cache_hit_rate"}
	llamaLoads  = loadMetrics{running: "llamacpp:requests_processing", waiting: "llamacpp:requests_deferred", generated: "llamacpp:n_decode_total"}
)

// filteredPath asks Python's Prometheus client for these gauges alone, which
// spares the engine from writing out its histograms. In vLLM that handler is
// behind the trailing slash. With several API servers it gives an empty page.
func (m loadMetrics) filteredPath() string {
	return "/metrics/?" + url.Values{"name[]": {m.running, m.waiting, m.usage, m.oldUsage, m.hits, m.queries, m.generated, m.prompted, sleepMetric, startMetric}}.Encode()
}

func (m loadMetrics) from(path string) loadReader {
	return loadReader{path, func(ctx context.Context, c *Client) (loads []gauge.Load, err error) {
		asleep := false
		err = c.get(ctx, path, func(header http.Header, page []byte) {
			started := startTime(page)
			// Despite its name, llama.cpp's header counts microseconds from the machine's boot.
			if stamp, err := strconv.ParseInt(header.Get("Process-Start-Time-Unix"), 10, 64); err == nil {
				started = time.UnixMicro(stamp)
			}
			loads, asleep = m.read(page, started), readSleepMetric(page)
		})
		c.sleep.edit(func() { c.sleep.metric = asleep })
		return loads, err
	}}
}

// read returns the loads on a page. Where a rank has several samples, as with
// one for each tensor-parallel process or priority, the largest is its total.
func (m loadMetrics) read(page []byte, started time.Time) []gauge.Load {
	var loads []gauge.Load
	find := func(s sample) *gauge.Load {
		rank := uint32(min(s.count(m.rankLabel), gauge.MaxRanks-1))
		i, found := slices.BinarySearchFunc(loads, rank, func(l gauge.Load, rank uint32) int { return cmp.Compare(l.Rank, rank) })
		if !found {
			loads = slices.Insert(loads, i, gauge.Load{Rank: rank, KVUsage: -1, Started: started})
		}
		return &loads[i]
	}
	for s := range samples(page, m.running) {
		load := find(s)
		load.Running = max(load.Running, plausible(s.value))
	}
	for s := range samples(page, m.waiting) {
		load := find(s)
		load.Waiting = max(load.Waiting, plausible(s.value))
	}
	for _, name := range []string{m.usage, m.oldUsage} {
		for s := range samples(page, name) {
			load := find(s)
			load.KVUsage = max(load.KVUsage, share(s.value))
		}
		if len(loads) > 0 && loads[0].KVUsage >= 0 {
			break
		}
	}
	for s := range samples(page, m.hits) {
		find(s).HitRate = s.value
	}
	for s := range samples(page, m.queries) {
		find(s).HitRate /= max(s.value, 1)
	}
	for _, name := range []string{m.generated, m.prompted} {
		for s := range samples(page, name) {
			if len(loads) > 0 { // A counter alone is no load, and one at 0 is still a counter.
				find(s).Computed += 1 + uint64(min(max(s.value, 0), 1<<53))
			}
		}
	}
	for i := range loads {
		loads[i].HitRate = share(loads[i].HitRate)
	}
	if m == vllmLoads { // Its ranks need not start at 0: see probeVLLM.
		for i := range slices.Backward(loads) {
			loads[i].Rank -= loads[0].Rank
		}
	}
	return loads
}

// A life is one run of an SGLang server. That may have several HTTP processes,
// each of which gives its own start, but all of them start before any answers.
type life struct {
	started  time.Time // Of the process that answered first.
	answered time.Time // When it did, by the engine's clock.
}

// lifeOf returns the start that stands for the life of a process, which answered at now.
func (c *Client) lifeOf(started, now time.Time) time.Time {
	if started.IsZero() || now.IsZero() {
		return started
	}
	if known := c.life.Load(); known != nil && !started.After(known.answered) {
		return known.started
	}
	c.life.Store(&life{started, now})
	return started
}

const sglangLoadsPage = "/v1/loads?include=core"

func readSGLangLoads(ctx context.Context, c *Client) ([]gauge.Load, error) {
	page := sglangLoadsPage
	if c.hasMode.Load() {
		page += ",disagg"
	}
	reply, err := c.getJSON(ctx, page)
	if err != nil {
		return nil, err
	}
	started := c.lifeOf(unixTime(reply.Get("process_start_time").Num), reply.Get("timestamp").Time())
	var loads []gauge.Load
	for _, rank := range reply.Get("loads").Array() {
		load := gauge.Load{
			Rank: uint32(count(rank.Get("dp_rank"))), Running: count(rank.Get("num_running_reqs")),
			Waiting: count(rank.Get("num_waiting_reqs")), KVUsage: -1, HitRate: share(rank.Get("cache_hit_rate").Num), Started: started,
			Role: sglangRole(rank.Get("disaggregation.mode").Str),
		}
		if capacity := count(rank.Get("max_total_num_tokens")); capacity > 0 {
			load.KVUsage = share(float64(count(rank.Get("num_used_tokens"))) / float64(capacity))
		}
		if load.Rank < gauge.MaxRanks {
			loads = append(loads, load)
		}
	}
	slices.SortFunc(loads, func(a, b gauge.Load) int { return cmp.Compare(a.Rank, b.Rank) })
	return loads, nil
}

// readSlots counts the busy slots of a llama.cpp server that has no --metrics.
func readSlots(ctx context.Context, c *Client) ([]gauge.Load, error) {
	slots, err := c.getJSON(ctx, "/slots")
	if err != nil || !slots.IsArray() {
		return nil, err
	}
	return []gauge.Load{{Running: len(slots.Get("#(is_processing==true)#").Array()), KVUsage: -1}}, nil
}

func share(x float64) float64 { return min(max(x, 0), 1) }
