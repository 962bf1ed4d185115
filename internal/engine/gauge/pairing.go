package gauge

import (
	"fmt"
	"slices"
)

// A Role says which halves of a split request a worker may be given.
type Role uint8

// The roles. A worker with NoRole is never part of a pair.
const (
	NoRole Role = iota
	Prefill
	Decode
	Both
	Roles
)

var roleNames = [Roles]string{Prefill: "prefill", Decode: "decode", Both: "both"}

// String returns the role as role= gives it, or "" for NoRole.
func (r Role) String() string { return roleNames[r] }

// ParseRole reads "prefill", "decode" or "both".
func ParseRole(name string) (Role, error) {
	if i := slices.Index(roleNames[:], name); i > 0 {
		return Role(i), nil
	}
	return NoRole, fmt.Errorf("a role is prefill, decode or both, not %.40q", name)
}

// Prefills reports whether the worker may compute a prompt for another.
func (r Role) Prefills() bool { return r == Prefill || r == Both }

// Decodes reports whether the worker may take a prompt that another has computed.
func (r Role) Decodes() bool { return r == Decode || r == Both }

// A Pairing says how a worker takes part in split requests. The zero value says that it does not.
type Pairing struct {
	Role Role
	Build
}

// A Build is what the two workers of a pair must have in common. A text is empty if it is unknown.
type Build struct {
	// AtOnce says that both halves are sent together, and that neither engine can serve a
	// request alone, as with SGLang. Otherwise the decoder is asked once the prefiller has answered.
	AtOnce bool
	// Transfer names the way in which blocks move.
	Engine, Release, Model, Transfer string
}

// Conflict names the first thing in which two builds are known to differ, or returns "" if they can pair.
func (b *Build) Conflict(other *Build) string {
	differ := func(a, b string) bool { return a != b && a != "" && b != "" }
	switch {
	case b.AtOnce != other.AtOnce || differ(b.Engine, other.Engine):
		return "engine"
	case differ(b.Release, other.Release):
		return "release"
	case differ(b.Model, other.Model):
		return "model"
	case differ(b.Transfer, other.Transfer):
		return "transfer mode"
	}
	return ""
}
