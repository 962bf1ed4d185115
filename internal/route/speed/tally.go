package speed

const (
	// tallyDecay gives a tally a memory of about a thousand samples.
	tallyDecay = 0.999
	// A sample counts as at most maxSurprise times what was expected, so that one stall does not set the mean.
	maxSurprise = 5
	minTallied  = 4
)

// A Tally sums a worker's samples. A Model follows the latest few, as routing needs, while this gives the mean over many.
type Tally struct {
	usage            Usage
	seconds, samples float64
}

// Add takes a sample from which the model and the pace have just learned.
func (t *Tally) Add(m *Model, u Usage, seconds float64, p *Pace) {
	for i := range u {
		t.usage[i] = tallyDecay*t.usage[i] + u[i]
	}
	t.seconds = tallyDecay*t.seconds + min(max(seconds, 0), maxSurprise*m.Time(u)*p.Factor)
	t.samples++
}

// Pace returns how many times longer the samples took than the model now says, or 0 if they are too few.
func (t *Tally) Pace(m *Model) float64 {
	if expected := m.Time(t.usage); t.samples >= minTallied && expected > 0 {
		return t.seconds / expected
	}
	return 0
}
