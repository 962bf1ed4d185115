package live

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

var (
	wantedDesc   = prometheus.NewDesc("stoker_workers_wanted", "Workers that a model and role should have. Every router gives the whole number, so take their maximum.", []string{"model", "role"}, nil)
	startingDesc = prometheus.NewDesc("stoker_workers_starting", "Workers that are on their way, and do not serve yet.", []string{"model", "role"}, nil)
	heldDesc     = prometheus.NewDesc("stoker_wake_held_requests", "Requests that are held now until their model has a worker.", nil, nil)
)

// Describe sends nothing, which registers the collector unchecked.
func (*Service) Describe(chan<- *prometheus.Desc) {}

// Collect makes a Service a prometheus.Collector.
func (s *Service) Collect(out chan<- prometheus.Metric) {
	for _, size := range s.Sizes() {
		model := strings.ToValidUTF8(size.Model, "\uFFFD")
		out <- prometheus.MustNewConstMetric(wantedDesc, prometheus.GaugeValue, float64(size.Wanted), model, size.Role)
		out <- prometheus.MustNewConstMetric(startingDesc, prometheus.GaugeValue, float64(size.Starting), model, size.Role)
	}
	out <- prometheus.MustNewConstMetric(heldDesc, prometheus.GaugeValue, float64(s.fleet.Catalog.Held()))
}
