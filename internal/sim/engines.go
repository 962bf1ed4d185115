package sim

import (
	"cmp"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/observe/profile"
	"github.com/stoker-llm/stoker/internal/sim/model"
)

// An Engine is one rank of a fleet that a router has described. A size is 0 when it is unknown.
type Engine struct {
	Role                           gauge.Role
	Profile                        model.Profile
	CacheTokens, Slots, MaxContext int
}

// Describe returns a typical worker's timing in a profile, and an Engine for each of its ranks.
func Describe(name string, p *profile.Profile) (typical model.Profile, engines []Engine) {
	for _, w := range p.Workers {
		role, _ := gauge.ParseRole(w.Role) // No name gives no role.
		e := Engine{Role: role, Profile: Paced(name, p.Timing, w), CacheTokens: w.CacheTokens, Slots: w.Slots, MaxContext: w.MaxContext}
		engines = append(engines, slices.Repeat([]Engine{e}, w.Ranks)...)
	}
	return model.Learned(name, model.Timing(p.Timing)), engines
}

// Paced returns one worker's timing, given a typical one's.
func Paced(name string, t profile.Timing, w profile.Member) model.Profile {
	return model.Learned(name, model.Timing{
		Request: t.Request * w.PrefillPace, PrefillToken: t.PrefillToken * w.PrefillPace, PrefillPair: t.PrefillPair * w.PrefillPace,
		Step: t.Step * w.DecodePace, StepToken: t.StepToken * w.DecodePace,
	})
}

// engine returns the one that is dealt to a place in the fleet, from those of its role if there are any.
func (c Config) engine(place int) Engine {
	engines, turn := c.Engines, place
	if role := c.pairing(place).Role; c.PrefillWorkers > 0 && slices.ContainsFunc(engines, func(e Engine) bool { return e.Role == role }) {
		engines = slices.DeleteFunc(slices.Clone(engines), func(e Engine) bool { return e.Role != role })
		if role == gauge.Decode {
			turn -= c.PrefillWorkers
		}
	}
	e := dealt(engines, turn, Engine{Profile: c.Profile})
	e.CacheTokens = dealt(c.CacheTokens, place, cmp.Or(e.CacheTokens, model.DefaultCacheTokens))
	e.MaxContext = min(cmp.Or(e.MaxContext, e.CacheTokens), e.CacheTokens)
	return e
}

// MaxContext returns the most tokens of prompt and reply that any worker takes.
func (c Config) MaxContext() (tokens int) {
	for place := range c.Workers {
		tokens = max(tokens, c.engine(place).MaxContext)
	}
	return tokens
}
