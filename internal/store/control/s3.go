package control

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/store/object"
)

// s3Status returns nil for a store with no S3 tier.
func (c *Controller) s3Status() *object.S3Status {
	if c.S3 == nil {
		return nil
	}
	status, _ := c.S3.Status()
	return &status
}

// An s3Collector reads the S3 tier's counts at each scrape.
type s3Collector struct{ tier *object.Tier }

// Describe describes nothing, which tells the registry not to check.
func (s3Collector) Describe(chan<- *prometheus.Desc) {}

func (c s3Collector) Collect(out chan<- prometheus.Metric) {
	if c.tier == nil {
		return
	}
	emit := func(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("stoker_store_s3_"+name, help, nil, labels), kind, value)
	}
	const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue
	s, n := c.tier.Status()
	failing := 0.0
	if s.Problem != "" {
		failing = 1
	}
	emit(gauge, "failing", "1 while the bucket cannot be read, listed or written. /pools says why.", failing, nil)
	emit(gauge, "objects", "Objects known to exist in the namespaces of the store's engines.", float64(s.Objects), nil)
	emit(gauge, "queued_prefixes", "Reused prefixes that wait to be written.", float64(s.Queued), nil)
	emit(gauge, "latency_seconds", "Measured time of a small request.", s.Latency, nil)
	emit(gauge, "speed_bytes_per_second", "Measured speed of one of the reads that run in parallel.", s.Speed, nil)
	emit(counter, "read_blocks_total", "Blocks read from the bucket that passed their checks.", float64(n.ReadBlocks), nil)
	emit(counter, "read_bytes_total", "Bytes of objects read.", float64(n.ReadBytes), nil)
	emit(counter, "written_objects_total", "Objects written.", float64(n.WrittenObjects), nil)
	emit(counter, "written_bytes_total", "Bytes of objects written.", float64(n.WrittenBytes), nil)
	emit(counter, "errors_total", "Reads, listings and writes that failed.", float64(n.Errors), nil)
	emit(counter, "damaged_objects_total", "Objects that failed a check, or had another version of the format.", float64(n.Damaged), nil)
	emit(counter, "dropped_prefixes_total", "Reused prefixes not written, since the queue was full.", float64(n.Dropped), nil)
	for outcome, count := range map[string]int64{"complete": n.Complete, "incomplete": n.Incomplete, "declined": n.Declined} {
		emit(counter, "fetches_total", "Lookups for which the bucket had blocks: complete, incomplete, or declined as slower than computing.", float64(count), prometheus.Labels{"outcome": outcome})
	}
}
