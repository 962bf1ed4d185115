package agent

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/agent/wire"
)

var (
	blocksDesc  = prometheus.NewDesc("stoker_agent_blocks", "Blocks in the local index.", nil, nil)
	droppedDesc = prometheus.NewDesc("stoker_agent_dropped_blocks_total", "Blocks that did not fit the local index.", nil, nil)
	eventsDesc  = prometheus.NewDesc("stoker_agent_events_total", "Events given to the bus, or skipped because the queue was full.", []string{"result"}, nil)
	queriesDesc = prometheus.NewDesc("stoker_agent_queries_total", "Routers' queries, by answer: worker, events, snapshot, too new, invalid range or refused.", []string{"answer"}, nil)
)

type collector struct{ *Agent }

func (c collector) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, out) }

func (c collector) Collect(out chan<- prometheus.Metric) {
	var n Stats
	c.publisher.Read(func(r *Reporter) { n = r.Stats() })
	out <- prometheus.MustNewConstMetric(blocksDesc, prometheus.GaugeValue, float64(n.Blocks))
	out <- prometheus.MustNewConstMetric(droppedDesc, prometheus.CounterValue, float64(n.Dropped))
	out <- prometheus.MustNewConstMetric(eventsDesc, prometheus.CounterValue, float64(n.Events), "published")
	out <- prometheus.MustNewConstMetric(eventsDesc, prometheus.CounterValue, float64(n.Skipped), "skipped")
	for answer := wire.WorkerAnswer; answer <= wire.Refused; answer++ {
		out <- prometheus.MustNewConstMetric(queriesDesc, prometheus.CounterValue, float64(n.Queries[answer]), answer.String())
	}
}
