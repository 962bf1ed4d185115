package workload

import (
	"math"
	"slices"
	"time"
)

// A Shape gives the load at each moment of a run, from 0 to 1. Only its proportions matter, and it is above 0.
type Shape func(x float64) float64

// Shapes are those that a flag can name. Each has a peak of 1.
var Shapes = map[string]Shape{
	// One day, from the dead of night, at whose peak the load is five times as high.
	"daily": func(x float64) float64 { return 0.6 - 0.4*math.Cos(2*math.Pi*x) },
	// Three bursts of three times the usual load, which together take a fifth of the time.
	"bursty": func(x float64) float64 {
		if x > 0.15 && x < 0.22 || x > 0.5 && x < 0.55 || x > 0.72 && x < 0.8 {
			return 1
		}
		return 1.0 / 3
	},
}

// shapeSteps is how finely a shape is followed.
const shapeSteps = 1000

// sums returns the shape's load up to the end of each step.
func (s Shape) sums() (sums [shapeSteps + 1]float64) {
	for i := range shapeSteps {
		sums[i+1] = sums[i] + s((float64(i)+0.5)/shapeSteps)
	}
	return sums
}

// Peak returns the shape's highest load over its mean.
func (s Shape) Peak() (peak float64) {
	sums := s.sums()
	for i := range shapeSteps {
		peak = max(peak, sums[i+1]-sums[i])
	}
	return peak * shapeSteps / sums[shapeSteps]
}

// Bent returns the trace with its clock run faster and slower, so that its load follows a
// shape. It takes as long as before, and keeps its order. The two share their IDs.
func (t Trace) Bent(shape Shape) Trace {
	sums, span := shape.sums(), float64(t.Duration())
	t = slices.Clone(t)
	for i := 0; span > 0 && i < len(t); i++ {
		sum := float64(t[i].Arrival) / span * sums[shapeSteps]
		step, _ := slices.BinarySearch(sums[1:shapeSteps], sum)
		t[i].Arrival = time.Duration(span * (float64(step) + (sum-sums[step])/(sums[step+1]-sums[step])) / shapeSteps)
	}
	return t
}
