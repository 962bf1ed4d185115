package engine

import "time"

// formerKeyTime is how long an engine that has refused its new key gets the former one, before the new is tried again.
const formerKeyTime = 10 * time.Second

// settings are what a Client knows of its worker. They are replaced, and never changed.
type settings struct {
	Spec
	// former is the authorization before the spec's, or empty. The operator may change a
	// key here before the engine has it, so the former serves while the engine refuses the new.
	former  string
	refused time.Time // When the engine last refused the spec's, unless it has refused the former since.
}

// Spec returns the worker's spec as it is now.
func (c *Client) Spec() Spec { return c.settings.Load().Spec }

// SetSpec changes the worker's spec, from the next exchange on. Calls must not overlap.
func (c *Client) SetSpec(spec Spec) {
	old, next := c.settings.Load(), &settings{Spec: spec}
	switch {
	case spec.URL != old.URL:
		c.life.Store(nil)
		c.noHealthRoute.Store(false)
	case spec.authorization == "": // Clients' own keys now pass, and the former must not stand in for them.
	case spec.authorization == old.authorization:
		next.former, next.refused = old.former, old.refused
	case time.Since(old.refused) < 2*formerKeyTime: // The engine never took the one in between.
		next.former = old.former
	default:
		next.former = old.authorization
	}
	c.settings.Store(next)
}

// Authorization returns the Authorization header to send the engine now, or "".
func (c *Client) Authorization() string {
	s := c.settings.Load()
	if s.usesFormer() {
		return s.former
	}
	return s.authorization
}

func (s *settings) usesFormer() bool {
	return !s.refused.IsZero() && time.Since(s.refused) < formerKeyTime
}

// Refused notes that the engine has answered 401 to an authorization. It returns the other one to try, or "".
func (c *Client) Refused(sent string) (other string) {
	old := c.settings.Load()
	if old.former == "" || old.former == old.authorization {
		return ""
	}
	next := *old
	next.refused, other = time.Time{}, old.authorization
	if sent == old.authorization {
		next.refused, other = time.Now(), old.former
	}
	c.settings.CompareAndSwap(old, &next)
	return other
}
