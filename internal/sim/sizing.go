package sim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// A Sizing answers a sizing question for one policy.
type Sizing struct {
	Policy string `json:"policy"`
	// Found is false when nothing in the range searched meets the goal. The
	// other fields then describe the easiest case tried.
	Found bool `json:"found"`
	// AtLimit is true when the whole range meets the goal.
	AtLimit bool `json:"at_limit"`
	Workers int  `json:"workers"`
	// PrefillWorkers is how many of Workers have that role.
	PrefillWorkers int     `json:"prefill_workers,omitzero"`
	Speedup        float64 `json:"speedup"`
	Rate           float64 `json:"requests_per_s"`

	// Run is the run at the answer, and Tried every run of the search.
	Run   report.Run   `json:"-"`
	Tried []report.Run `json:"-"`
}

// The search for a rate covers speed-ups from 2^-maxDoublings to 2^maxDoublings,
// in steps of about 2%.
const maxDoublings, stepsPerDoubling = 10, 32

// HighestRate finds how much faster the trace can arrive while a share goal of
// its requests stays inside the objective.
func HighestRate(ctx context.Context, config Config, requests workload.Trace, goal float64) (Sizing, error) {
	if requests.Rate() == 0 {
		return Sizing{}, errors.New("the trace's requests all arrive at once, so it has no rate to raise")
	}
	const limit = maxDoublings * stepsPerDoubling
	return search(0, -limit, limit, goal, func(level, direction int) int { return level + direction*stepsPerDoubling },
		func(level int) (Sizing, error) {
			speedup := math.Exp2(float64(level) / stepsPerDoubling)
			run, err := Run(ctx, config, requests.Faster(speedup))
			return Sizing{Workers: config.Workers, PrefillWorkers: config.PrefillWorkers, Speedup: speedup, Run: run}, err
		})
}

// maxSizedWorkers is the largest fleet that FewestWorkers tries, unless it starts above that.
const maxSizedWorkers = 1024

// FewestWorkers finds the smallest fleet that keeps a share goal of the
// requests inside the objective. It starts from config.Workers. If some of those are prefill workers, it finds their number too.
func FewestWorkers(ctx context.Context, config Config, requests workload.Trace, goal float64) (Sizing, error) {
	// More workers than requests cannot help.
	largest := config
	largest.Workers = max(config.Workers, min(maxSizedWorkers, len(requests)))
	for largest.Workers > config.Workers && largest.Check() != nil {
		largest.Workers--
	}
	fewest, prefillShare := 1+min(config.PrefillWorkers, 1), float64(config.PrefillWorkers)/float64(config.Workers)
	return search(-config.Workers, -largest.Workers, -fewest, goal,
		func(level, direction int) int {
			if direction > 0 {
				return level / 2
			}
			return level * 2
		},
		func(level int) (Sizing, error) {
			config.Workers = -level
			if prefillShare > 0 {
				s, err := bestRatio(ctx, config, requests, prefillShare)
				prefillShare = float64(s.PrefillWorkers) / float64(config.Workers)
				return s, err
			}
			run, err := Run(ctx, config, requests)
			return Sizing{Workers: config.Workers, Speedup: 1, Run: run}, err
		})
}

// bestRatio finds the number of prefill workers that gives a fleet the most goodput, and then the soonest
// replies. It begins with this share of the fleet, and takes there to be one peak.
func bestRatio(ctx context.Context, config Config, requests workload.Trace, share float64) (best Sizing, err error) {
	tried := map[int]bool{}
	improves := func(prefillers int) bool {
		config.PrefillWorkers = min(max(prefillers, 1), config.Workers-1)
		if tried[config.PrefillWorkers] || err != nil {
			return false
		}
		tried[config.PrefillWorkers] = true
		var run report.Run
		run, err = replay(ctx, config, requests, best.Run.Goodput)
		if len(tried) > 1 && (run.Requests == 0 || cmp.Or(cmp.Compare(best.Run.Goodput, run.Goodput), cmp.Compare(run.E2E.Mean, best.Run.E2E.Mean)) >= 0) {
			return false
		}
		best = Sizing{Workers: config.Workers, PrefillWorkers: config.PrefillWorkers, Speedup: 1, Run: run}
		return true
	}
	improves(int(math.Round(share * float64(config.Workers))))
	for stride := max(config.Workers/4, 1); stride > 0; {
		if !improves(best.PrefillWorkers+stride) && !improves(best.PrefillWorkers-stride) {
			stride /= 2
		}
	}
	return best, err
}

// search finds the highest level, from lowest to highest, that meets the goal. It
// takes goodput to fall as the level rises. It strides until it has a level on
// each side of the goal, and then bisects.
func search(level, lowest, highest int, goal float64, stride func(level, direction int) int, try func(level int) (Sizing, error)) (Sizing, error) {
	if !(goal > 0 && goal <= 1) {
		return Sizing{}, fmt.Errorf("the goodput to reach is a share above 0 and at most 1, not %v", goal)
	}
	var best Sizing
	var tried []report.Run
	for good, bad := lowest-1, highest+1; bad-good > 1; {
		s, err := try(level)
		if err != nil {
			return Sizing{}, err
		}
		tried = append(tried, s.Run)
		s.Found = s.Run.Goodput >= goal
		if s.Found {
			good, best = level, s
			best.AtLimit = level == highest
		} else if bad = level; !best.Found {
			best = s
		}
		switch {
		case bad > highest:
			level = min(stride(good, 1), highest)
		case good < lowest:
			level = max(stride(bad, -1), lowest)
		default:
			level = good + (bad-good)/2
		}
	}
	best.Policy, best.Rate, best.Tried = best.Run.Policy, best.Run.Rate, tried
	return best, nil
}
