package roster

import "github.com/prometheus/client_golang/prometheus"

var (
	workersDesc    = prometheus.NewDesc("stoker_roster_workers", "Workers that agents have registered.", nil, nil)
	tombstonesDesc = prometheus.NewDesc("stoker_roster_tombstones", "Agent instances that left lately, whose late reports are ignored.", nil, nil)
	recoveringDesc = prometheus.NewDesc("stoker_roster_recovering_ranks", "Ranks whose index awaits an agent's reply.", nil, nil)
	blocksDesc     = prometheus.NewDesc("stoker_roster_blocks_total", "Blocks that agents' live events stored or removed.", nil, nil)
	membersDesc    = prometheus.NewDesc("stoker_roster_changes_total", "Instances that joined, left, or fell silent (expired).", []string{"kind"}, nil)
	incidentsDesc  = prometheus.NewDesc("stoker_roster_incidents_total", "Faults in agents' reports: gap, divergence of digests, repeat, or late.", []string{"kind"}, nil)
	queriesDesc    = prometheus.NewDesc("stoker_roster_queries_total", "Queries to agents, by result: snapshot, events, failed or cancelled.", []string{"result"}, nil)
)

// Describe makes a Service a prometheus.Collector.
func (s *Service) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(s, out) }

// Collect makes a Service a prometheus.Collector.
func (s *Service) Collect(out chan<- prometheus.Metric) {
	n := s.Stats()
	out <- prometheus.MustNewConstMetric(workersDesc, prometheus.GaugeValue, float64(n.Workers))
	out <- prometheus.MustNewConstMetric(tombstonesDesc, prometheus.GaugeValue, float64(n.Tombstones))
	out <- prometheus.MustNewConstMetric(recoveringDesc, prometheus.GaugeValue, float64(n.Recovering))
	out <- prometheus.MustNewConstMetric(blocksDesc, prometheus.CounterValue, float64(n.Blocks))
	for desc, counts := range map[*prometheus.Desc]map[string]uint64{
		membersDesc:   {"joined": n.Joined, "left": n.Left, "expired": n.Expired},
		incidentsDesc: {"gap": n.Gaps, "divergence": n.Divergences, "repeat": n.Repeated, "late": n.Late},
		queriesDesc:   {"snapshot": n.Snapshots, "events": n.Replays, "failed": n.Failed, "cancelled": n.Cancelled},
	} {
		for label, count := range counts {
			out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(count), label)
		}
	}
}
