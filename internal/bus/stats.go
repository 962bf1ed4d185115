package bus

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
)

type counters struct {
	malformed, oversized, foreign, newer, overflows, unsent atomic.Uint64
}

// Stats counts a connection's traffic.
type Stats struct {
	// Messages that were received and dropped, by cause.
	Malformed, Oversized, Foreign, Newer uint64
	// Overflows counts the times that a subscription fell behind and lost messages.
	Overflows uint64
	// Unsent counts messages that could not be published.
	Unsent                               uint64
	BytesSent, BytesReceived, Reconnects uint64
}

// Stats returns the counts so far.
func (b *Bus) Stats() Stats {
	c, traffic := &b.counts, b.conn.Stats()
	return Stats{
		Malformed: c.malformed.Load(), Oversized: c.oversized.Load(), Foreign: c.foreign.Load(), Newer: c.newer.Load(),
		Overflows: c.overflows.Load(), Unsent: c.unsent.Load(),
		BytesSent: traffic.OutBytes, BytesReceived: traffic.InBytes, Reconnects: traffic.Reconnects,
	}
}

var (
	connectedDesc  = prometheus.NewDesc("stoker_bus_connected", "Whether the connection to the bus is up.", nil, nil)
	reconnectsDesc = prometheus.NewDesc("stoker_bus_reconnects_total", "Times that the connection to the bus was made again.", nil, nil)
	bytesDesc      = prometheus.NewDesc("stoker_bus_bytes_total", "Bytes sent or received on the bus.", []string{"direction"}, nil)
	droppedDesc    = prometheus.NewDesc("stoker_bus_dropped_total", "Bus messages dropped: malformed, oversized, foreign, newer, unsent, or overflow (a run of messages).", []string{"cause"}, nil)
)

// Describe makes a Bus a prometheus.Collector.
func (b *Bus) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(b, out) }

// Collect makes a Bus a prometheus.Collector.
func (b *Bus) Collect(out chan<- prometheus.Metric) {
	stats, up := b.Stats(), 0.0
	if b.Connected() {
		up = 1
	}
	count := func(desc *prometheus.Desc, n uint64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(n), labels...)
	}
	out <- prometheus.MustNewConstMetric(connectedDesc, prometheus.GaugeValue, up)
	count(reconnectsDesc, stats.Reconnects)
	count(bytesDesc, stats.BytesSent, "sent")
	count(bytesDesc, stats.BytesReceived, "received")
	for cause, n := range map[string]uint64{
		"malformed": stats.Malformed, "oversized": stats.Oversized, "foreign": stats.Foreign,
		"newer": stats.Newer, "overflow": stats.Overflows, "unsent": stats.Unsent,
	} {
		count(droppedDesc, n, cause)
	}
}
