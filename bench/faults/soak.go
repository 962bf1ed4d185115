package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
)

const (
	soakRate     = 20 // Requests a second.
	restartEvery = 30 * time.Second
	// maxGrowth is the share by which a flat heap may differ between two stretches of a run.
	maxGrowth = 0.1
)

// soak sends prompts that are never seen again, hangs up on one stream in five,
// and kills an engine every so often. The first quarter lets the router's caches fill.
func (s site) soak(ctx context.Context, seed uint64, length time.Duration) ([]measure.Row, error) {
	r, err := s.start(ctx, layout{
		name: "soak", engines: 3, routers: 1,
		engineFlags: "--speedup 4 --coalesce 50ms --block-size 16 --cache-tokens 128k", routerFlags: "--prompt-cache 4MiB",
	})
	if err != nil {
		return nil, err
	}
	defer r.close()
	before, err := r.census(ctx)
	if err != nil {
		return nil, err
	}

	load, stop := context.WithTimeout(ctx, length)
	defer stop()
	var (
		heap         []float64
		restarts     int
		restartErr   error
		sent, failed atomic.Int64
		firstFailure atomic.Pointer[error]
		tasks        sync.WaitGroup
	)
	tasks.Go(func() { heap = r.routers[0].watchHeap(load) })
	tasks.Go(func() {
		for ; restartErr == nil && pause(load, restartEvery); restarts++ {
			engine := r.engines[restarts%len(r.engines)]
			engine.stop(os.Kill)
			restartErr = engine.start()
		}
	})
	client := newClient()
	arrivals(load, seed, soakRate, func(random *rand.Rand, _ time.Time) {
		q := question{
			prompt: words(random.Uint64N(8), 200) + words(random.Uint64(), 100+random.IntN(1800)), tokens: 16 + random.IntN(48),
			chat: random.IntN(2) == 0, stream: random.IntN(4) > 0, usage: random.IntN(2) == 0,
		}
		if random.IntN(5) == 0 {
			q.hangUpAfter = 1 + random.IntN(8)
		}
		sent.Add(1)
		if _, err := q.ask(ctx, client, r.routers[0].address); err != nil {
			failed.Add(1)
			firstFailure.CompareAndSwap(nil, &err)
		}
	})
	tasks.Wait()
	client.CloseIdleConnections()
	_, err = r.awaitRest(ctx, before)
	if first := firstFailure.Load(); first != nil {
		err = errors.Join(err, fmt.Errorf("%d requests failed, the first with: %w", failed.Load(), *first))
	}
	rows, heapErr := flat("soak", heap)
	rows = append(rows, figure("soak: requests", "", sent.Load()), figure("soak: failed", "", failed.Load()), figure("soak: engines killed", "", restarts))
	return rows, errors.Join(err, restartErr, heapErr)
}

// flat describes a heap by the quarters of a run, and fails if it grew from the second to the last.
func flat(name string, heap []float64) (rows []measure.Row, err error) {
	if len(heap) < 4 {
		return nil, fmt.Errorf("%s: too few readings of the heap", name)
	}
	for i := range 4 {
		rows = append(rows, measure.Alone(fmt.Sprintf("%s: live heap in quarter %d", name, i+1), "MB", heap[i*len(heap)/4:(i+1)*len(heap)/4]))
	}
	if early, late := rows[1].Ours, rows[3].Ours; late > (1+maxGrowth)*early {
		err = fmt.Errorf("%s: the live heap grew from %.1f to %.1f MB", name, early, late)
	}
	return rows, err
}

// arrivals calls send on a goroutine for each arrival of a Poisson process, until ctx ends and the calls have returned.
func arrivals(ctx context.Context, seed uint64, rate float64, send func(random *rand.Rand, due time.Time)) {
	var calls sync.WaitGroup
	random := rand.New(rand.NewPCG(seed, 0))
	for next := time.Now(); pause(ctx, time.Until(next)); next = next.Add(time.Duration(random.ExpFloat64() / rate * float64(time.Second))) {
		own, due := rand.New(rand.NewPCG(seed, random.Uint64())), next
		calls.Go(func() { send(own, due) })
	}
	calls.Wait()
}
