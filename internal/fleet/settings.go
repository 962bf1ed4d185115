package fleet

import (
	"context"
	"net/http"
	"net/url"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/monitor"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// A worker's settings change in place, so that it keeps its requests, its standing and its index.

// URL returns the base of the engine that gets the worker's requests.
func (w *Worker) URL() string { return w.client.Spec().URL }

// Authorization returns the header that the engine needs now, or "".
func (w *Worker) Authorization() string { return w.client.Authorization() }

// Send sends the engine the request that build makes with an authorization. If the
// worker's key has changed and the engine refuses one of the two, it is sent the other.
func (w *Worker) Send(ctx context.Context, build func(authorization string) upstream.Request) (*upstream.Reply, error) {
	w.AwaitHints(ctx)
	for authorization, last := w.Authorization(), false; ; last = true {
		request := build(authorization)
		reply, err := w.Conns.Do(ctx, &request)
		if err != nil || reply.Status != http.StatusUnauthorized {
			return reply, err
		}
		if authorization = w.client.Refused(authorization); authorization == "" || last {
			return reply, nil
		}
		reply.Close()
	}
}

// Reconfigure gives a worker that this router watches another spec with the same id.
// While the worker is ready, a new URL waits until the engine there answers.
func (w *Worker) Reconfigure(spec engine.Spec) {
	w.apply(func(time.Time) {
		w.stopMove()
		w.listed = spec
		if spec.URL == w.URL() || w.health.State() != health.Ready {
			w.take(w.keyed(spec))
			return
		}
		w.log.Info("worker will move when its new address answers, or its old one fails", "url", spec.URL)
		var ctx context.Context
		ctx, w.stopMove = context.WithCancel(w.ctx)
		client := engine.NewClient(w.keyed(spec), w.fleet.client)
		w.fleet.spawn(func() { w.move(ctx, spec, client) })
	})
}

func (w *Worker) move(ctx context.Context, spec engine.Spec, client *engine.Client) {
	for moved := false; !moved && pause.For(ctx, w.fleet.PollInterval/4); {
		answers := serves(ctx, client)
		w.apply(func(time.Time) {
			if moved = ctx.Err() == nil && (answers || w.health.State() != health.Ready); moved {
				w.take(w.keyed(spec))
			}
		})
	}
}

func serves(ctx context.Context, client *engine.Client) bool {
	ctx, cancel := context.WithTimeout(ctx, monitor.CheckTimeout)
	defer cancel()
	if client.Health(ctx) != nil {
		return false
	}
	_, err := client.Models(ctx)
	return err == nil
}

// take puts a spec into effect. The caller holds the fleet's lock.
func (w *Worker) take(spec engine.Spec) {
	old := w.client.Spec()
	if spec == old {
		return
	}
	w.log.Info("worker has new settings", "spec", spec.String(), "new_key", spec.Authorization() != old.Authorization())
	w.client.SetSpec(spec)
	if spec.URL != old.URL {
		base, _ := url.Parse(spec.URL) // A Spec's is valid.
		w.Conns.Move(base, w.fleet.EngineTLS)
	}
	if spec.URL != old.URL || spec.Authorization() != old.Authorization() {
		w.health.Pardon(time.Now())
	}
	if !w.remote() {
		w.monitor.Reconfigured(old)
	}
}

// Amend takes a spec that the operator has added under the worker's id, and reports whether it could: it
// must have new settings for the same URL, unless the worker is draining, which it then stops.
func (w *Worker) Amend(spec engine.Spec) bool {
	w.fleet.mu.Lock()
	fits := !w.remote() && (w.health.State() == health.Draining || spec.URL == w.listed.URL && spec != w.listed)
	w.fleet.mu.Unlock()
	if !fits || !w.Resume() {
		return false
	}
	w.Reconfigure(spec)
	return true
}

// SetEngineKey sets the API key of the engines that agents register, and of those in pods.
func (f *Fleet) SetEngineKey(key string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if key == f.engineKey {
		return
	}
	f.formerEngineKey, f.engineKey = f.engineKey, key
	for _, w := range f.workers {
		if w.remote() {
			w.client.SetSpec(w.client.Spec().WithKey(key))
			w.health.Pardon(time.Now())
		} else if w.InPod() {
			w.take(w.client.Spec().WithKey(key))
		}
	}
	f.publish()
}
