// Package speed learns from replies how long engines take to prefill and to decode.
package speed

import (
	"iter"
	"math"
)

// The terms of the time that an engine takes.
const (
	PerRequest     = iota // From sending a request to its first token, prefill aside.
	PerToken              // For each prompt token computed.
	PerPair               // For each pair of a computed token and one before it.
	PerStep               // For each decoding step.
	PerStepContext        // For each token that a decoding step attends to.
	terms
)

// A Usage holds an amount of each term.
type Usage [terms]float64

// AddPrefill adds the work of computing a prompt's tokens from one position to another.
func (u *Usage) AddPrefill(from, to float64) {
	u[PerToken] += to - from
	u[PerPair] += (to - from) * (from + to) / 2
}

// firstGuess is a mid-sized model on one GPU. Only its proportions matter for
// long: the first reply rescales all of it.
var firstGuess = Usage{PerRequest: 20e-3, PerToken: 1e-4, PerPair: 1e-9, PerStep: 15e-3, PerStepContext: 5e-8}

// Variances of natural logarithms.
const (
	scaleVariance = 9    // Of the first guess as a whole: engines differ a hundredfold.
	termVariance  = 1    // Of each term against the others.
	termDrift     = 1e-5 // Added to each term by each sample, so that learning never stops.
	paceVariance  = 0.25 // Of one worker against its fleet.
	paceDrift     = 2e-4
	paceAgeing    = 0.01 // The share of a pace that is forgotten in one period of traffic.
	SampleNoise   = 0.04
)

// Only the first scaleSamples also move the terms that they lack. Later ones
// would drag such a term ever further, with nothing to bring it back.
const scaleSamples = 16

// A Model learns the seconds that a typical worker of a fleet takes for
// each term. It is an extended Kalman filter on their logarithms, which keeps
// them positive and learns as fast on a CPU as on a GPU.
type Model struct {
	Seconds    Usage
	covariance [terms]Usage
	Samples    int
	streak     streak
	// taught counts the samples of each term, up to ownSamples.
	taught [terms]int
}

// NewModel returns the first guess, which has learned nothing.
func NewModel() Model {
	m := Model{Seconds: firstGuess}
	for i := range terms {
		for j := range terms {
			m.covariance[i][j] = scaleVariance
		}
		m.covariance[i][i] += termVariance
	}
	return m
}

// ownSamples is how many a term needs before another model's figure is no better. The first come from a cold engine.
const ownSamples = 4

// Knows reports whether the model has had enough samples of a term to go by.
func (m *Model) Knows(term int) bool { return m.taught[term] == ownSamples }

// Borrow takes from a model of like workers the terms of which that one has seen more, unless it has seen enough itself.
func (m *Model) Borrow(from *Model) {
	if m.Samples == 0 && from.Samples > 0 {
		m.Seconds, m.covariance = from.Seconds, from.covariance
	}
	for i := range terms {
		if m.taught[i] < from.taught[i] {
			m.Seconds[i] = from.Seconds[i]
		}
	}
}

// Prefill returns the seconds to compute a prompt's tokens from one position to another.
func (m *Model) Prefill(from, to float64) float64 {
	return (to - from) * (m.Seconds[PerToken] + m.Seconds[PerPair]*(from+to)/2)
}

// Margin returns how many times longer than expected a prefill may well take.
func (m *Model) Margin() float64 {
	return max(2, math.Exp(2*math.Sqrt(m.covariance[PerToken][PerToken])))
}

// Variance returns that of the logarithm of a term's seconds.
func (m *Model) Variance(term int) float64 { return m.covariance[term][term] }

// Time returns the seconds that a typical worker takes for u.
func (m *Model) Time(u Usage) (seconds float64) {
	for i, amount := range u {
		seconds += amount * m.Seconds[i]
	}
	return seconds
}

// Learn takes in that a worker with this pace took so many seconds for u. The
// residual is shared between the fleet and the worker by how unsure each is.
func (m *Model) Learn(u Usage, seconds float64, p *Pace) {
	expected := m.Time(u)
	if expected <= 0 || seconds <= 0 {
		return
	}
	var gain Usage
	residualVariance := SampleNoise + p.variance
	for i := range terms {
		for j := range terms {
			gain[i] += m.covariance[i][j] * u[j] * m.Seconds[j] / expected
		}
		residualVariance += gain[i] * u[i] * m.Seconds[i] / expected
	}
	// One stall or one wrong guess at the cache must not undo what is known.
	limit := 3 * math.Sqrt(residualVariance)
	// The fleet answers for all that the worker's factor leaves unexplained, so
	// that a bias common to all workers cannot hide in their uncertain paces.
	ratio := math.Log(seconds / expected)
	residual, fleetInflation := m.streak.clip(ratio-math.Log(p.Factor), limit)
	workerResidual, workerInflation := p.streak.clip(ratio-p.log, limit)
	for i := range terms {
		if u[i] > 0 || m.Samples < scaleSamples {
			m.Seconds[i] *= math.Exp(gain[i] / residualVariance * residual)
		}
		for j := range terms {
			m.covariance[i][j] += fleetInflation - gain[i]*gain[j]/residualVariance
		}
		if u[i] > 0 {
			m.taught[i] = min(m.taught[i]+1, ownSamples)
		}
		if u[i] > 0 && m.covariance[i][i] < termVariance {
			m.covariance[i][i] += termDrift
		}
	}
	m.Samples++
	p.log += p.variance / residualVariance * workerResidual
	p.variance += workerInflation + paceDrift - p.variance*p.variance/residualVariance
	p.settle()
}

// Centre moves the factor that all paces have in common into the terms from first to last, which they
// multiply. Samples show only the product, so the two could otherwise drift apart without limit.
func (m *Model) Centre(paces iter.Seq[*Pace], first, last int) {
	least, most := math.Inf(1), 0.0
	for p := range paces {
		if least, most = min(least, p.Factor), max(most, p.Factor); least <= 1 && most >= 1 {
			return
		}
	}
	if most == 0 {
		return
	}
	common := min(max(least, 1), most)
	for i := first; i <= last; i++ {
		m.Seconds[i] *= common
	}
	for p := range paces {
		p.log -= math.Log(common)
		p.settle()
	}
}

// A streak counts the latest samples that were all far too slow, or all far too
// fast when it is negative.
type streak int

// clip limits a residual. From the third in a row that is beyond the limit, it
// also returns a variance to add: the engine has changed, or was still warming up.
func (s *streak) clip(residual, limit float64) (clipped, variance float64) {
	clipped = min(max(residual, -limit), limit)
	excess := residual - clipped
	switch {
	case excess > 0:
		*s = max(*s, 0) + 1
	case excess < 0:
		*s = min(*s, 0) - 1
	default:
		*s = 0
	}
	if -3 < *s && *s < 3 {
		return clipped, 0
	}
	return clipped, min(excess*excess, scaleVariance)
}

// A Pace is how much longer than its fleet one worker takes.
type Pace struct {
	// Factor is 1 until the difference is significant, so that noise does not
	// draw all traffic to one of several equal workers.
	Factor        float64
	log, variance float64
	streak        streak
}

// NewPace returns the pace of a worker that is taken to be typical.
func NewPace() Pace { return Pace{Factor: 1, variance: paceVariance} }

// Age makes the pace less sure, so that a worker that was once found slow, and
// has had no work since, is tried again.
func (p *Pace) Age(periods float64) {
	p.log *= 1 - paceAgeing*periods
	p.variance += paceAgeing * periods * max(0, paceVariance-p.variance)
	p.settle()
}

func (p *Pace) settle() {
	p.Factor = 1
	if noise := 4 * p.variance / (p.log * p.log); noise < 1 {
		p.Factor = math.Exp(p.log * (1 - noise*noise))
	}
}
