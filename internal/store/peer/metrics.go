package peer

import "github.com/prometheus/client_golang/prometheus"

type metrics struct {
	fetches        *prometheus.CounterVec
	received, sent prometheus.Counter
}

var peersDesc = prometheus.NewDesc("stoker_store_peers", "Peers by state: up, draining, connecting or failing.", []string{"state"}, nil)

func newMetrics() *metrics {
	m := &metrics{
		fetches: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "stoker_store_peer_fetches_total",
			Help: "Fetches from peers, for a request, a peer's drain or to warm, by outcome: done, missing (the peer lacked blocks), " +
				"declined (it would be too late), abandoned, no_room, damaged, failed or unreachable.",
		}, []string{"purpose", "outcome"}),
		received: prometheus.NewCounter(prometheus.CounterOpts{Name: "stoker_store_peer_received_bytes_total", Help: "Bytes of sound blocks that came from peers."}),
		sent:     prometheus.NewCounter(prometheus.CounterOpts{Name: "stoker_store_peer_sent_bytes_total", Help: "Bytes of blocks sent to peers."}),
	}
	for _, why := range []purpose{forRequest, forDrain, forWarming} {
		for _, result := range []outcome{done, missing, declined, abandoned, noRoom, damaged, failed, unreachable} {
			if why == forRequest || result != declined && result != unreachable {
				m.fetches.WithLabelValues(string(why), string(result))
			}
		}
	}
	return m
}

// Describe is part of prometheus.Collector.
func (n *Node) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(n, out) }

// Collect is part of prometheus.Collector.
func (n *Node) Collect(out chan<- prometheus.Metric) {
	n.metrics.fetches.Collect(out)
	out <- n.metrics.received
	out <- n.metrics.sent
	counts := map[string]float64{Up: 0, Draining: 0, Connecting: 0, Failing: 0}
	for _, s := range n.Status() {
		counts[s.State]++
	}
	for state, count := range counts {
		out <- prometheus.MustNewConstMetric(peersDesc, prometheus.GaugeValue, count, state)
	}
}
