package speed

import (
	"math"
	"slices"
	"testing"
)

func TestPrefillsDoNotDragTheDecodingSpeed(t *testing.T) {
	m, pace := NewModel(), NewPace()
	var step float64
	for i := range 10_000 {
		seconds := 0.2
		if i%64 >= 60 { // These wait for room in the batch.
			seconds = 5
		}
		if m.Learn(Usage{PerRequest: 1, PerToken: 800}, seconds, &pace); i == 50 {
			step = m.Seconds[PerStep]
		}
	}
	if step == firstGuess[PerStep] || m.Seconds[PerStep] != step {
		t.Errorf("a step was guessed at %g s, soon rescaled to %g, and is now %g", firstGuess[PerStep], step, m.Seconds[PerStep])
	}
}

func TestCentreMovesOnlyWhatAllPacesShare(t *testing.T) {
	for _, c := range []struct {
		factors []float64
		common  float64
	}{{nil, 1}, {[]float64{2, 8}, 2}, {[]float64{0.5, 0.1}, 0.5}, {[]float64{0.5, 4}, 1}, {[]float64{1, 4}, 1}} {
		var paces []*Pace
		for _, f := range c.factors {
			paces = append(paces, &Pace{Factor: f, log: math.Log(f), variance: 1e-9})
		}
		m := NewModel()
		m.Centre(slices.Values(paces), PerRequest, PerPair)
		if m.Seconds[PerPair] != firstGuess[PerPair]*c.common || m.Seconds[PerStep] != firstGuess[PerStep] {
			t.Errorf("%v gave %v", c.factors, m.Seconds)
		}
		for i, p := range paces {
			if math.Abs(p.Factor*c.common-c.factors[i]) > 1e-6 {
				t.Errorf("pace %d of %v became %g", i, c.factors, p.Factor)
			}
		}
	}
}
