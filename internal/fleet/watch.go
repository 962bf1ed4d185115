package fleet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
)

const (
	checkTimeout = 5 * time.Second
	// maxTimeouts is how many health checks in a row may time out. A busy
	// engine answers late; a dead one refuses, or says that it is unhealthy.
	maxTimeouts = 3
	// maxSilence is how long an engine may give no sign of life during a health
	// check before new requests avoid it.
	maxSilence = 2 * time.Second
)

var errRestarted = errors.New("the engine restarted")

// watch follows the engine for the worker's whole life.
func (w *Worker) watch() {
	defer w.leave()
	defer func() { w.feed.close() }()
	first := w.fleet.PollInterval / 10
	for delay := first; ; delay = min(2*delay, w.fleet.PollInterval) {
		info, err := w.probe()
		if err == nil {
			w.adopt(info)
			err, delay = w.follow(info), first
		}
		if w.ctx.Err() != nil {
			return
		}
		if errors.Is(err, errRestarted) {
			continue
		}
		w.setDown(err, refused(err))
		w.sweep(err)
		if !sleep(w.ctx, delay, nil) {
			return
		}
	}
}

// probe describes an engine that says it is healthy.
func (w *Worker) probe() (engine.Info, error) {
	if err := w.health(w.ctx); err != nil {
		return engine.Info{}, err
	}
	return w.client.Probe(w.ctx)
}

func (w *Worker) health(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	return w.client.Health(ctx)
}

func timedOut(err error) bool {
	failure, ok := errors.AsType[net.Error](err)
	return ok && failure.Timeout()
}

func refused(err error) bool { return errors.Is(err, syscall.ECONNREFUSED) }

// adopt makes the worker ready, as the probe found it.
func (w *Worker) adopt(info engine.Info) {
	// Only this goroutine writes info and feed, so it may read them with no lock.
	old, next := w.info, w.feed
	sameProcess := !info.Started.IsZero() && info.Started.Equal(old.Started)
	// Streams notice a restart by themselves, and exactly.
	keep := slices.Equal(info.Sources, old.Sources) && (len(info.Sources) > 0 || sameProcess)
	if !keep {
		w.feed.close()
		for rank := range old.Ranks {
			w.resetRank(uint32(rank))
		}
		next = w.newFeed(info.Sources)
	}
	w.change(func() {
		w.info, w.feed, w.problem, w.silent = info, next, "", false
		if w.state != Draining {
			w.state = Ready
		}
	})
	if !keep {
		next.start(w.ctx)
	}
	w.log.Info("worker ready", "engine", info.Kind, "model", info.Models[0].ID, "block_size", info.BlockSize, "ranks", info.Ranks, "events", len(info.Sources) > 0)
	if !slices.Equal(info.Warnings, old.Warnings) {
		for _, warning := range info.Warnings {
			w.log.Warn(warning)
		}
	}
}

// follow polls a ready engine until it fails or restarts.
func (w *Worker) follow(info engine.Info) error {
	ctx, stop := context.WithCancelCause(w.ctx)
	var polls sync.WaitGroup
	// A health check can take seconds, and must not hold up the readings of load.
	polls.Go(func() { stop(w.pollLoad(ctx, info.Started)) })
	stop(w.pollHealth(ctx))
	polls.Wait()
	return context.Cause(ctx)
}

func (w *Worker) pollLoad(ctx context.Context, started time.Time) error {
	for sleep(ctx, w.fleet.PollInterval, nil) {
		loads, err := w.client.Loads(ctx)
		if err != nil {
			w.log.Debug("cannot read the load", "error", err) // The router's own counts still serve.
		}
		for _, load := range loads {
			if !load.Started.IsZero() && !started.IsZero() && !load.Started.Equal(started) {
				return errRestarted
			}
			w.stirred.Store(true)
			w.route.takeLoad(load)
		}
		w.checkFeed()
		w.Conns.Prune()
	}
	return ctx.Err()
}

func (w *Worker) pollHealth(ctx context.Context) error {
	for timeouts := 0; sleep(ctx, 2*w.fleet.PollInterval, w.recheck); {
		if status := w.Status(); status.State == Down {
			return errors.New(status.Problem)
		}
		err := w.listenDuring(func() error { return w.check(ctx) })
		switch replied := w.replied.Swap(false); {
		case err == nil:
			timeouts = 0
		case !timedOut(err):
			return err
		case replied:
			timeouts = 0
		default:
			if timeouts++; timeouts == maxTimeouts {
				return fmt.Errorf("%d health checks in a row timed out: %w", maxTimeouts, err)
			}
		}
	}
	return ctx.Err()
}

// listenDuring runs a health check, and has the worker count as silent for as
// long as that takes with no other sign of life.
func (w *Worker) listenDuring(check func() error) error {
	done := make(chan error, 1)
	w.stirred.Store(false)
	go func() { done <- check() }()
	for {
		select {
		case err := <-done:
			if !timedOut(err) || w.stirred.Load() {
				w.setSilent(false)
			}
			return err
		case <-time.After(maxSilence):
			w.setSilent(!w.stirred.Swap(false))
		}
	}
}

// check asks after the engine's health, and picks up adapters that came or went.
func (w *Worker) check(ctx context.Context) error {
	if err := w.health(ctx); err != nil {
		return err
	}
	w.stirred.Store(true)
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	if models, err := w.client.Models(ctx); err == nil && len(models) > 0 {
		w.change(func() { w.info.Models = models })
	}
	return nil
}

// sleep waits for d or for wake, and reports whether ctx is still live.
func sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-ctx.Done():
	case <-wake:
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
