package sim

import (
	"math"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/sim/model"
)

// The peers' rules for scaling, as their documents give them. They see the true state of the fleet, with no delay for scraping.

// These are from the ScaledObjects in llm-d's guides.
var (
	tokensBehavior  = behavior{up: pace{period: 3 * time.Minute, pods: 1}, down: pace{window: 5 * time.Minute, period: 5 * time.Minute, pods: 1}}
	latencyBehavior = behavior{up: pace{window: 30 * time.Second, period: time.Minute, pods: 4, share: 1}, down: pace{window: 3 * time.Minute, period: 2 * time.Minute, pods: 1}}
)

// backlog returns the prompt tokens that are yet to be computed, for the requests that have no first token.
// Those in a router's queue are taken to be cached as well as those that have a worker.
func (s *simulation) backlog() float64 {
	var queued, placed, uncached, prefilling int
	for _, r := range s.open {
		if r.attempt == nil {
			queued += r.sample.PromptTokens
			continue
		}
		own := r.sample.PromptTokens - r.attempt.Reservation.Computes().ExpectedTokens()
		placed, uncached = placed+r.sample.PromptTokens, uncached+own
		if r.sample.TTFT == 0 {
			prefilling += own
		}
	}
	if placed == 0 {
		return float64(queued)
	}
	return float64(prefilling) + float64(queued)*float64(uncached)/float64(placed)
}

// memoryUsed returns what the deployment's running requests take of its caches, in caches.
func (d *deployment) memoryUsed() (caches float64) {
	for _, w := range d.ready() {
		caches += w.engine.Stats().KVUsage
	}
	return caches
}

// tokensRule is llm-d's: a worker for each 1.5 s of prefill that waits, or for each 0.8 of a cache in use.
func tokensRule(s *simulation) rule {
	// Its operator measures the speed of prefill, on a prompt of one step's length.
	const measured = 8192
	engine, _ := model.New(model.Config{Profile: s.Profile, Speed: dealt(s.Speeds, 0, 1)})
	_ = engine.Add(0, &model.Request{PromptTokens: measured, OutputTokens: 1}) // The default cache has room.
	speed := measured / engine.Next().Seconds()
	return func(s *simulation, deployments []*deployment) {
		for _, d := range deployments {
			wanted := 0.0
			if d.role != gauge.Decode {
				wanted = s.backlog() / speed / 1.5
			}
			if d.role != gauge.Prefill {
				wanted = max(wanted, d.memoryUsed()/0.8)
			}
			s.follow(deployments, d, wanted, tokensBehavior)
		}
	}
}

// latencyRule is llm-d's other. Its signal is the p90 latency of the last minute over the objective, at most 2, and averaged for 45 s.
// Above 0.55 the ready workers grow in proportion, and those that are starting count towards that. Below 0.4 they shrink in proportion.
func latencyRule(*simulation) rule {
	signals := map[*deployment][]float64{}
	return func(s *simulation, deployments []*deployment) {
		if s.now%hpaPeriod != 0 {
			return
		}
		ttft, itl := s.latencies(time.Minute)
		for _, d := range deployments {
			signal := 0.0
			if d.role != gauge.Decode {
				signal = ttft
			}
			if d.role != gauge.Prefill {
				signal = max(signal, itl)
			}
			recent := append(signals[d], min(signal, 2))
			signals[d] = recent[max(len(recent)-3, 0):]
			mean, wanted := 0.0, float64(len(d.workers))
			for _, signal := range signals[d] {
				mean += signal / float64(len(signals[d]))
			}
			if mean > 0.55 {
				wanted = math.Ceil(float64(len(d.ready())) * mean / 0.55)
			} else if mean < 0.4 {
				wanted = math.Ceil(wanted * mean / 0.4)
			}
			s.follow(deployments, d, wanted, latencyBehavior)
		}
	}
}

// latencies returns the p90 of each latency that has been measured within so long, over its objective.
func (s *simulation) latencies(within time.Duration) (ttft, itl float64) {
	var firsts, steps []float64
	for _, sample := range s.samples {
		if sample.TTFT > 0 && s.now-sample.Arrival-sample.TTFT < within {
			firsts = append(firsts, sample.TTFT.Seconds())
		}
		if sample.E2E > 0 && !sample.Failed && s.now-sample.Arrival-sample.E2E < within {
			steps = append(steps, sample.ITL().Seconds())
		}
	}
	p90 := func(values []float64) float64 {
		if len(values) == 0 {
			return 0
		}
		slices.Sort(values)
		return values[int(math.Ceil(0.9*float64(len(values))))-1]
	}
	return p90(firsts) / s.Objective.TTFT.Seconds(), p90(steps) / s.Objective.ITL.Seconds()
}

// dynamoRule is the default of Dynamo's planner, which adds or removes one worker, and then waits until that has started. It grows when each worker has
// a context's length of prefill waiting, or more requests than its memory holds. It shrinks under a tenth of the first, and under 0.6 of the second.
func dynamoRule(s *simulation) rule {
	context := 8192.0 // The model's is taken to be the least power of two that the trace fits.
	for _, r := range s.trace {
		for float64(r.InputTokens+r.OutputTokens) > context {
			context *= 2
		}
	}
	return func(s *simulation, deployments []*deployment) {
		for _, d := range deployments {
			size := len(d.workers)
			if s.now == 0 || len(d.ready()) < size {
				continue
			}
			var queued, memory float64
			if d.role != gauge.Decode {
				queued = s.backlog() / float64(size) / context
			}
			if d.role != gauge.Prefill {
				memory = (d.memoryUsed() + s.backlog()/float64(s.engine(0).CacheTokens)) / float64(size)
			}
			if queued >= 1 || memory > 1 {
				s.resize(deployments, d, size+1)
			} else if queued < 0.1 && memory < 0.6 {
				s.resize(deployments, d, size-1)
			}
		}
	}
}
