package route

import "math"

// The terms of the time that an engine takes.
const (
	perRequest     = iota // From sending a request to its first token, prefill aside.
	perToken              // For each prompt token computed.
	perPair               // For each pair of a computed token and one before it.
	perStep               // For each decoding step.
	perStepContext        // For each token that a decoding step attends to.
	terms
)

// A usage holds an amount of each term.
type usage [terms]float64

// prefillUsage is the work of computing the rest of a prompt after its cached tokens.
func prefillUsage(cached, uncached int) usage {
	n := float64(uncached)
	return usage{perToken: n, perPair: n * (float64(cached) + n/2)}
}

// firstGuess is a mid-sized model on one GPU. Only its proportions matter for
// long: the first reply rescales all of it.
var firstGuess = usage{perRequest: 20e-3, perToken: 1e-4, perPair: 1e-9, perStep: 15e-3, perStepContext: 5e-8}

// Variances of natural logarithms.
const (
	scaleDoubt  = 9    // Of the first guess as a whole: engines differ a hundredfold.
	termDoubt   = 1    // Of each term against the others.
	termDrift   = 1e-5 // Added to each term by each sample, so that learning never stops.
	paceDoubt   = 0.25 // Of one worker against its fleet.
	paceDrift   = 2e-4
	sampleNoise = 0.04
)

// A speedModel learns the seconds that a typical worker of a fleet takes for
// each term. It is an extended Kalman filter on their logarithms, which keeps
// them positive and learns as fast on a CPU as on a GPU.
type speedModel struct {
	seconds    usage
	covariance [terms]usage
	samples    int
}

func newSpeedModel() speedModel {
	m := speedModel{seconds: firstGuess}
	for i := range terms {
		for j := range terms {
			m.covariance[i][j] = scaleDoubt
		}
		m.covariance[i][i] += termDoubt
	}
	return m
}

// prefill returns the seconds to compute the rest of a prompt.
func (m *speedModel) prefill(cached, uncached float64) float64 {
	return uncached * (m.seconds[perToken] + m.seconds[perPair]*(cached+uncached/2))
}

func (m *speedModel) time(u usage) (seconds float64) {
	for i, amount := range u {
		seconds += amount * m.seconds[i]
	}
	return seconds
}

// learn takes in that a worker with this pace took so many seconds for u. The
// surprise is shared between the fleet and the worker by how unsure each is.
func (m *speedModel) learn(u usage, seconds float64, p *pace) {
	expected := m.time(u)
	if expected <= 0 || seconds <= 0 {
		return
	}
	var gain usage
	spread := sampleNoise + p.variance
	for i := range terms {
		for j := range terms {
			gain[i] += m.covariance[i][j] * u[j] * m.seconds[j] / expected
		}
		spread += gain[i] * u[i] * m.seconds[i] / expected
	}
	// One stall or one wrong guess at the cache must not undo what is known.
	limit := 3 * math.Sqrt(spread)
	surprise := min(max(math.Log(seconds/expected)-p.log, -limit), limit)
	for i := range terms {
		m.seconds[i] *= math.Exp(gain[i] / spread * surprise)
		for j := range terms {
			m.covariance[i][j] -= gain[i] * gain[j] / spread
		}
		if u[i] > 0 {
			m.covariance[i][i] += termDrift
		}
	}
	m.samples++
	p.log += p.variance / spread * surprise
	p.variance += paceDrift - p.variance*p.variance/spread
	p.settle()
}

// A pace is how much longer than its fleet one worker takes.
type pace struct {
	// factor is 1 until the difference is beyond doubt, so that noise does not
	// draw all traffic to one of several equal workers.
	factor        float64
	log, variance float64
}

func newPace() pace { return pace{factor: 1, variance: paceDoubt} }

func (p *pace) settle() {
	p.factor = 1
	if doubt := 9 * p.variance; p.log*p.log > doubt {
		p.factor = math.Exp(p.log - doubt/p.log)
	}
}
