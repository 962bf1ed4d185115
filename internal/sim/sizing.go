package sim

import (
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
	AtLimit bool    `json:"at_limit"`
	Workers int     `json:"workers"`
	Speedup float64 `json:"speedup"`
	Rate    float64 `json:"requests_per_s"`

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
			return Sizing{Workers: config.Workers, Speedup: speedup, Run: run}, err
		})
}

// maxSizedWorkers is the largest fleet that FewestWorkers tries, unless it starts above that.
const maxSizedWorkers = 1024

// FewestWorkers finds the smallest fleet that keeps a share goal of the
// requests inside the objective. It starts from config.Workers.
func FewestWorkers(ctx context.Context, config Config, requests workload.Trace, goal float64) (Sizing, error) {
	// More workers than requests cannot help.
	largest := config
	largest.Workers = max(config.Workers, min(maxSizedWorkers, len(requests)))
	for largest.Workers > config.Workers && largest.Check() != nil {
		largest.Workers--
	}
	return search(-config.Workers, -largest.Workers, -1, goal,
		func(level, direction int) int {
			if direction > 0 {
				return level / 2
			}
			return level * 2
		},
		func(level int) (Sizing, error) {
			config.Workers = -level
			run, err := Run(ctx, config, requests)
			return Sizing{Workers: config.Workers, Speedup: 1, Run: run}, err
		})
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
