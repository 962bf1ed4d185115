package profile

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/route/speed"
)

// The reasons why there is no profile.
var (
	ErrUnknown   = errors.New("no ready worker serves this model")
	ErrAmbiguous = errors.New("there are several models, so name one with ?model=")
	ErrUnlearned = errors.New("the router has learned no speeds yet")
)

const (
	// fewSamples is how many timings leave the terms' proportions close to the first guess. A reply gives up to two.
	fewSamples = 100
	// Workers of different roles are compared on a prompt of typicalTokens.
	typicalTokens = 4096
)

// Of returns the profile of the workers that answer to a name. An empty one stands for the only base model.
func Of(workers []route.Learned, name string) (*Profile, error) {
	spaces, models := map[route.Space][]route.Learned{}, map[string]bool{}
	for _, w := range workers {
		if name == "" || name == w.Space.Model || slices.Contains(w.Models, name) {
			spaces[w.Space], models[w.Space.Model] = append(spaces[w.Space], w), true
		}
	}
	switch {
	case len(models) > 1 && name == "":
		return nil, fmt.Errorf("%w%.1000s", ErrAmbiguous, strings.Join(slices.Sorted(maps.Keys(models)), " or "))
	case len(models) == 0 && name == "":
		return nil, fmt.Errorf("%w, as no worker is ready", ErrUnlearned)
	case len(models) == 0:
		return nil, fmt.Errorf("%w: %.200q", ErrUnknown, name)
	}
	largest := slices.MaxFunc(slices.Collect(maps.Keys(spaces)), func(a, b route.Space) int {
		return cmp.Or(len(spaces[a])-len(spaces[b]), a.BlockSize-b.BlockSize, cmp.Compare(a.Model, b.Model))
	})
	p, err := describe(spaces[largest])
	if err == nil && len(spaces) > 1 {
		p.Notes = append(p.Notes, "Workers with another block size or base model are left out.")
	}
	return p, err
}

// describe takes the workers of one space.
func describe(workers []route.Learned) (*Profile, error) {
	slices.SortFunc(workers, func(a, b route.Learned) int { return cmp.Compare(a.ID, b.ID) })
	space, prefill, decode := workers[0].Space, bestTaught(workers, speed.PerToken), bestTaught(workers, speed.PerStep)
	if prefill == nil {
		return nil, fmt.Errorf("%w for %.200q: send it some traffic first", ErrUnlearned, space.Model)
	}
	p := &Profile{Model: space.Model, BlockSize: space.BlockSize, NoEvents: true}
	note := func(when bool, text string) {
		if when && !slices.Contains(p.Notes, text) {
			p.Notes = append(p.Notes, text)
		}
	}
	note(prefill.Samples < fewSamples, fmt.Sprintf("The speeds rest on only %d timings, so they are rough.", prefill.Samples))
	note(decode == nil, "No reply was long enough to time, so the speed of decoding is a guess.")
	decode = cmp.Or(decode, prefill)
	step := speed.Usage{speed.PerStep: 1, speed.PerStepContext: typicalTokens}
	prefillMean, prefillPaces := centre(workers, func(w *route.Learned) float64 {
		return w.PrefillPace * w.Speed.Prefill(0, typicalTokens) / prefill.Prefill(0, typicalTokens)
	})
	decodeMean, decodePaces := centre(workers, func(w *route.Learned) float64 {
		if !w.Speed.Knows(speed.PerStep) {
			return 0
		}
		return w.DecodePace * w.Speed.Time(step) / decode.Time(step)
	})
	ofPrefill := func(term int) float64 { return rounded(1000 * prefillMean * prefill.Seconds[term]) }
	ofDecoding := func(term int) float64 { return rounded(1000 * decodeMean * decode.Seconds[term]) }
	p.Timing = Timing{
		Request: ofPrefill(speed.PerRequest), PrefillToken: ofPrefill(speed.PerToken), PrefillPair: ofPrefill(speed.PerPair),
		Step: ofDecoding(speed.PerStep), StepToken: ofDecoding(speed.PerStepContext),
	}
	for i, w := range workers {
		p.Workers = append(p.Workers, Member{
			ID: w.ID, Role: w.Pairing.Role.String(), Ranks: w.Ranks, CacheTokens: w.CapacityTokens, Slots: w.Slots, MaxContext: w.MaxContext,
			PrefillPace: prefillPaces[i], DecodePace: decodePaces[i],
		})
		p.NoEvents, p.TransferSpeed = p.NoEvents && !w.Events, max(p.TransferSpeed, int(w.TransferTokensPerSecond))
		if w.Pairing.AtOnce {
			p.SplitFlow = "sglang"
		} else if w.Pairing.Role != gauge.NoRole {
			p.SplitFlow = "vllm"
		}
		note(w.CapacityTokens == 0, "Some engines do not say how large their caches are; give --cache-tokens.")
		note(w.HasStore, "The workers' stores are left out; give --host-tokens.")
		note(w.Hybrid != gauge.Hybrid{}, "The model is a hybrid, which reuses less of a prompt than the simulated engines do.")
	}
	return p, nil
}

// centre returns the mean of the workers' paces, and each one's over that. One whose pace is 0, for unknown, is taken to be typical.
func centre(workers []route.Learned, pace func(*route.Learned) float64) (mean float64, relative []float64) {
	var sum, known float64
	for i := range workers {
		if relative = append(relative, pace(&workers[i])); relative[i] > 0 {
			sum, known = sum+relative[i], known+1
		}
	}
	mean = cmp.Or(sum/max(known, 1), 1)
	for i, x := range relative {
		relative[i] = rounded(cmp.Or(x/mean, 1))
	}
	return mean, relative
}

// bestTaught returns the model with the most samples among those that know a term, or nil.
func bestTaught(workers []route.Learned, term int) (best *speed.Model) {
	for i := range workers {
		if m := &workers[i].Speed; m.Knows(term) && (best == nil || m.Samples > best.Samples) {
			best = m
		}
	}
	return best
}

// rounded keeps four significant digits.
func rounded(x float64) float64 {
	x, _ = strconv.ParseFloat(strconv.FormatFloat(x, 'g', 4, 64), 64) // It reads what it wrote.
	return x
}
