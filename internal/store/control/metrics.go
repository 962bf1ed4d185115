package control

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/kv"
)

// A collector reads the store's own counts at each scrape.
type collector struct{ store *store.Store }

// Describe describes nothing, which tells the registry not to check.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	emit := func(kind prometheus.ValueType, name, help string, value int64, labels prometheus.Labels) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("stoker_store_"+name, help, nil, labels), kind, float64(value))
	}
	const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue
	for _, tier := range []kv.Tier{kv.Host, kv.Disk} {
		s, ok := c.store.Status(tier)
		if !ok {
			continue
		}
		for state, n := range map[string]int{"active": s.ActiveBlocks, "inactive": s.InactiveBlocks, "empty": s.EmptyBlocks} {
			emit(gauge, "blocks", "Blocks by state: active (in use), inactive (cached and evictable) or empty.", int64(n), prometheus.Labels{"tier": tier.String(), "state": state})
		}
		labels := prometheus.Labels{"tier": tier.String()}
		emit(gauge, "used_bytes", "Space that blocks take.", s.UsedBytes, labels)
		emit(gauge, "capacity_bytes", "Space for blocks.", s.CapacityBytes, labels)
		emit(counter, "hit_blocks_total", "Blocks that lookups found, by their fastest tier.", s.Hits, labels)
		emit(counter, "stored_blocks_total", "Blocks that entered the tier.", s.Stored, labels)
		emit(counter, "evicted_blocks_total", "Blocks that left the tier: evicted, reset or damaged.", s.Evicted, labels)
	}
	s := c.store.Stats()
	emit(gauge, "sessions", "Engines' ranks that are connected.", int64(s.Sessions), nil)
	emit(gauge, "leases", "Leases that sessions hold.", int64(s.Leases), nil)
	emit(gauge, "offload_queue_blocks", "Blocks that wait to be written to disk.", int64(s.Queued), nil)
	emit(counter, "missed_blocks_total", "Blocks that lookups did not find.", s.Misses, nil)
	emit(counter, "onboarded_blocks_total", "Blocks read from disk.", s.Onboarded, nil)
	emit(counter, "disk_prefetches_total", "Hints from routers on which the store began to read a prefix from its disk.", s.Prefetches, nil)
	emit(counter, "damaged_blocks_total", "Reads from disk that failed or had a wrong checksum.", s.Damaged, nil)
	emit(counter, "disk_written_bytes_total", "Bytes of blocks written to disk.", s.WrittenBytes, nil)
	for reason, n := range map[string]int64{"budget": s.OverBudget, "queue_full": s.QueueFull, "write_error": s.WriteErrors} {
		emit(counter, "offload_skipped_blocks_total", "Blocks not written to disk: budget, queue_full or write_error.", n, prometheus.Labels{"reason": reason})
	}
}
