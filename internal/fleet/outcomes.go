package fleet

import (
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// The methods here make a Worker a dispatch.Worker: they tell the health rules what requests meet.

// Heard notes that a client has heard from the engine.
func (w *Worker) Heard(now time.Time) { w.health.Heard(now) }

// Succeeded notes that the engine served a request to its end.
func (w *Worker) Succeeded(now time.Time) { w.health.Succeeded(now) }

// Failed notes that the engine broke off, stalled or failed a request.
func (w *Worker) Failed(now time.Time, cause error) {
	w.change(func(time.Time) { w.health.Failed(now, cause) })
}

// Unreachable takes the worker out of routing until this router can connect to it again.
func (w *Worker) Unreachable(now time.Time, cause error) {
	w.change(func(time.Time) {
		fault, problem := monitor.Classify(cause)
		w.health.Dialled(now, fault, problem)
		if w.redialling {
			return
		}
		w.redialling = true
		w.fleet.spawn(w.redial)
		if !w.remote() {
			w.monitor.Recheck() // The engine may be restarting, with an empty cache.
		}
	})
}

func (w *Worker) redial() {
	interval := w.fleet.PollInterval
	for delay := interval / 10; pause.For(w.ctx, delay); delay = min(2*delay, interval) {
		fault, problem := monitor.Classify(w.Conns.Reach(w.ctx))
		w.change(func(now time.Time) {
			w.health.Dialled(now, fault, problem)
			w.redialling = fault != gauge.NoFault
		})
		if fault == gauge.NoFault {
			return
		}
	}
}
