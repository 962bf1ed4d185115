package fleet

import (
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/kv"
)

// Add adds a worker that this router watches itself. Its engine need not be up yet.
func (f *Fleet) Add(spec engine.Spec) (*Worker, error) { return f.add(spec, bySpec) }

// watch gives a new worker its monitor.
func (w *Worker) watch() {
	w.monitor = monitor.New(monitor.Config{
		Client: w.client, Sink: sink{w}, Worker: w.route.IndexID(), Interval: w.fleet.PollInterval, Threads: w.fleet.threads, Log: w.log,
	})
	w.SetHintPath(w.monitor.Prefetch)
}

// A sink takes from a monitor here what the roster takes from an agent's.
type sink struct{ w *Worker }

func (s sink) Describe(d monitor.Description) { s.w.describe(d) }
func (s sink) Load(load gauge.Load)           { s.w.route.ReportLoad(time.Now(), load) }
func (s sink) WantsLoad() bool                { return s.w.route.Status().InFlight > 0 }
func (s sink) Store(store gauge.Store)        { s.w.ReportStore(store) }
func (s sink) Apply(events []kv.Event)        { s.w.route.Apply(time.Now(), events) }
func (s sink) Reset(rank uint32)              { s.w.route.ResetRank(rank) }

func (s sink) Health(found gauge.Health) {
	s.w.Report(found)
	if found.Fault == gauge.NoFault || found.Fault == gauge.Asleep {
		s.w.Admit()
	}
}
