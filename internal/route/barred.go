package route

import "slices"

// A Bar is what, other than load, keeps a request from a worker.
type Bar uint8

// The bars.
const (
	BarDown Bar = iota
	BarEjected
	BarDraining
	BarSilent     // It gives no sign of life, or the rank delivers no tokens.
	BarAvoided    // It is in the request's Avoid.
	BarRecovering // It is in a slow start.
	BarCordoned
	BarUnsuited // Its context is too short, or the request's Only leaves it out.
)

// Barred names a worker that held more of a prompt than any that could be chosen. The zero value is none.
type Barred struct {
	Worker string
	Tokens int
	By     Bar
}

// notePrefix takes in a prefix that a rank holds. One on a worker that is out of service is
// cached nowhere, unless its store still gives it to others.
func (c *choice) notePrefix(t *target, tokens int) {
	if w := t.worker; w.standing == (Standing{Routable: true}) || w.store != nil && w.report.Serves {
		c.longest.note(t, tokens)
	} else {
		c.lost.note(t, tokens)
	}
}

// barred says what kept the request from the rank that holds the most of its prompt, if that was not load.
func (c *choice) barred(chosen *target) Barred {
	most := c.longest
	if c.lost.longest > most.longest {
		most = c.lost
	}
	if most.first == nil || most.first == chosen {
		return Barred{}
	}
	bar, found := c.bar(most.first)
	if !found || slices.ContainsFunc(c.targets, func(t *target) bool {
		return t == most.first || t.prompt.upTo(int(max(t.device+t.host+t.disk, t.predicted))) >= most.longest
	}) {
		return Barred{}
	}
	return Barred{Worker: most.first.worker.id, Tokens: most.longest, By: bar}
}

func (c *choice) bar(t *target) (_ Bar, found bool) {
	switch w := t.worker; {
	case !w.standing.Routable:
		return w.standing.Out, true
	case t.silent():
		return BarSilent, true
	case slices.Contains(c.req.Avoid, w.id):
		return BarAvoided, true
	case w.startsSlowly():
		return BarRecovering, true
	case w.cordoned:
		return BarCordoned, true
	}
	return BarUnsuited, len(c.able) < len(c.pool.targets) && !slices.Contains(c.able, t)
}
