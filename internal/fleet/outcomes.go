package fleet

import (
	"errors"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// The methods here make a Worker a dispatch.Worker: they tell the health rules what requests meet.

// Heard notes that a client has had tokens from the engine.
func (w *Worker) Heard(now time.Time) { w.health.Heard(now) }

// Succeeded notes that the engine served a request to its end.
func (w *Worker) Succeeded(now time.Time) { w.health.Succeeded(now) }

// Missed notes that a rank gave a request an error of any kind, broke off or stalled.
func (w *Worker) Missed(now time.Time, rank uint32) {
	if w.health.Missed(now, rank) {
		pause.Wake(w.changed)
	}
}

// Failed notes that another worker has served a request which this one missed.
func (w *Worker) Failed(missedAt time.Time, cause error) {
	_, problem := monitor.Classify(cause)
	w.health.Failed(missedAt, errors.New(problem))
	pause.Wake(w.changed)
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
