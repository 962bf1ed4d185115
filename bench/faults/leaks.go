package main

import (
	"context"
	"fmt"
)

const goroutines, descriptors = "go_goroutines", "process_open_fds"

// reservations names the gauges that are 0 in a router at rest.
var reservations = []string{"stoker_worker_in_flight_requests", "stoker_worker_mirrored_requests", "stoker_queue_requests"}

// census returns the routers' metrics, summed.
func (r *rig) census(ctx context.Context) (map[string]float64, error) {
	sums := map[string]float64{}
	for _, router := range r.routers {
		metrics, err := router.metrics(ctx)
		if err != nil {
			return nil, err
		}
		for name, value := range metrics {
			sums[name] += value
		}
	}
	return sums, nil
}

// awaitRest waits until the routers hold no reservation, and no more goroutines
// and descriptors than in the census before. It returns the last census.
func (r *rig) awaitRest(ctx context.Context, before map[string]float64) (after map[string]float64, err error) {
	limits := map[string]float64{goroutines: before[goroutines], descriptors: before[descriptors]}
	for _, name := range reservations {
		limits[name] = 0
	}
	_ = await(ctx, "rest", func() bool { // The last err says more.
		if after, err = r.census(ctx); err != nil {
			return false
		}
		for name, limit := range limits {
			if value, exported := after[name]; !exported {
				err = fmt.Errorf("there is no metric %s", name)
			} else if value > limit {
				err = fmt.Errorf("%s is %v at rest, and was %v", name, value, limit)
			}
		}
		return err == nil
	})
	return after, err
}
