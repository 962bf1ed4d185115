package model

import (
	"fmt"
	"time"
)

// A Profile says how long an engine's steps take. The zero value is Reference.
type Profile struct {
	name string
	// timing is the zero value in a built-in profile.
	timing Timing
}

// Timing has the milliseconds of each term that a router learns, as in package speed.
type Timing struct{ Request, PrefillToken, PrefillPair, Step, StepToken float64 }

var (
	// Reference is illustrative, not a measured GPU. A step takes 6 ms, plus
	// n·(0.05 + c·1e-6) ms for each prefill chunk of n tokens at mean context
	// c, plus 0.05 + c·4e-5 ms for each request that decodes at context c.
	Reference = Profile{}
	// DynamoMocker has the default timing of NVIDIA Dynamo's mock engine: a
	// quadratic in the step's prefill tokens and, if the step gives any token,
	// a quadratic in the share of the cache that running requests hold.
	DynamoMocker = Profile{name: "dynamo-mocker"}
)

// Learned returns the profile of engines that a router has timed. Their Step must be above 0.
func Learned(name string, timing Timing) Profile { return Profile{name, timing} }

// String returns the profile's name.
func (p Profile) String() string {
	if p == Reference {
		return "reference"
	}
	return p.name
}

// UnmarshalText sets a built-in profile from its name.
func (p *Profile) UnmarshalText(text []byte) error {
	for _, builtIn := range []Profile{Reference, DynamoMocker} {
		if builtIn.String() == string(text) {
			*p = builtIn
			return nil
		}
	}
	return fmt.Errorf("unknown profile %q: use reference or dynamo-mocker", text)
}

// stepsInRequest is how much of a learned Request the steps themselves account for. A prompt
// pays for its own step, and waits out half of another if the engine is busy, as it is taken to be half of the time.
const stepsInRequest = 1.25

// Latency returns the time that a request takes outside the engine's steps, for its caller to add.
func (p Profile) Latency() time.Duration {
	return time.Duration(max(p.timing.Request-stepsInRequest*p.timing.Step, 0) * float64(time.Millisecond))
}

// A batch sums up the work of one step.
type batch struct {
	prefillTokens  int
	prefillContext float64 // each chunk's tokens times its mean context
	decodes        int
	decodeContext  int
	loadMillis     float64 // to bring blocks from the host tier
	samples        bool    // some request gets a token
	usage          float64 // share of the cache that is held
}

func (p *Profile) millis(b *batch) float64 {
	n := float64(b.prefillTokens)
	if t := &p.timing; t.Step > 0 {
		fixed := t.Step
		if b.decodes == 0 {
			fixed = min(t.Step, t.Request)
		}
		return fixed + t.PrefillToken*n + t.PrefillPair*b.prefillContext + t.StepToken*float64(b.decodeContext)
	}
	if p.name == "" {
		return 6 + 0.05*n + 1e-6*b.prefillContext + 0.05*float64(b.decodes) + 4e-5*float64(b.decodeContext)
	}
	ms := 0.0
	if n > 0 {
		ms += 4.209989e-7*n*n + 1.518344e-2*n + 16.50142
	}
	if b.samples {
		ms += -25.74*b.usage*b.usage + 54.01*b.usage + 5.74
	}
	return ms
}
