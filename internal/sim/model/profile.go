package model

import "fmt"

// A Profile says how long an engine's steps take. The zero value is Reference.
// It reads and writes itself as text, so it can be the type of a flag.
type Profile uint8

const (
	// Reference is illustrative, not a measured GPU. A step takes 6 ms, plus
	// n·(0.05 + c·1e-6) ms for each prefill chunk of n tokens at mean context
	// c, plus 0.05 + c·4e-5 ms for each request that decodes at context c.
	Reference Profile = iota
	// DynamoMocker has the default timing of NVIDIA Dynamo's mock engine: a
	// quadratic in the step's prefill tokens and, if the step gives any token,
	// a quadratic in the share of the cache that running requests hold.
	DynamoMocker
)

var profileNames = [...]string{Reference: "reference", DynamoMocker: "dynamo-mocker"}

// String returns "reference" or "dynamo-mocker".
func (p Profile) String() string { return profileNames[p] }

// MarshalText returns the profile's name.
func (p Profile) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText sets the profile from its name.
func (p *Profile) UnmarshalText(text []byte) error {
	for i, name := range profileNames {
		if name == string(text) {
			*p = Profile(i)
			return nil
		}
	}
	return fmt.Errorf("unknown profile %q: use reference or dynamo-mocker", text)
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

func (p Profile) millis(b *batch) float64 {
	n := float64(b.prefillTokens)
	if p == Reference {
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
