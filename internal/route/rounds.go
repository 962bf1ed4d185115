package route

import (
	"math"
	"time"
)

// Refused clients come back, and would keep an overload going for ever if they counted as demand.
// So they are told to come back as the next round begins, and whoever comes later is fresh demand.
// When that seems to fit, refusals pause. They resume as soon as more have come than could be
// clients coming back, and otherwise the overload is over.
const (
	// Retry-After has whole seconds, so clients are back within returnSeconds. Rounds go
	// by the wall clock, so that all routers have the same ones, give or take skewSeconds.
	roundSeconds, returnSeconds, skewSeconds = 4, 1.25, 0.125
	// Fresh demand is judged once minFresh requests of it have come, or after maxRounds.
	minFresh, maxRounds = 16, 3
	// A pause ends the overload after pauseSeconds, or after a round if nothing waits.
	pauseSeconds = 12
	// Clients that ignore Retry-After look like fresh demand, so there is also a pause in every pauseRounds-th
	// round. It allows for those that stay away for returnSeconds, or in every longPauseRounds-th for longAwaySeconds.
	pauseRounds, longPauseRounds, longAwaySeconds = 4, 64, 6
	// A pause that fails ends in late refusals, and so does the start of an overload under
	// StrictTTFT. To keep most refusals prompt, pauses then begin later and are half as frequent.
	strictPauseRounds, strictFirstPauseSeconds = 8, 24
)

// rounds is the state of a gate in overload.
type rounds struct {
	round, firstRound int64   // The current one, and the one before those of fresh.
	lostBefore        float64 // The count of requests lost before this round.
	fresh             reading // The sum of the changes between readings.
	last              reading // The latest in this round if measuring, and the first of a pause.
	measuring, paused bool
	excess            float64 // Requests a second beyond what the workers serve, as last judged.
	away              float64 // How many clients may come back in this pause.
	// loose says that the pause also lifts the tighter limits, whose cost could keep an overload going.
	loose    bool
	pausedIn int64 // The round of the latest pause that was due by its number.
}

// round returns the number of the current round, and the seconds that it has run.
func (r *Router) round() (number int64, elapsed float64) {
	wall := float64(r.epoch.UnixMilli())/1000 + r.now
	rounds := math.Floor(wall / roundSeconds)
	return int64(rounds), wall - rounds*roundSeconds
}

// retryAfter returns the whole seconds until the next round.
func (r *Router) retryAfter() time.Duration {
	_, elapsed := r.round()
	return time.Duration(math.Ceil(roundSeconds-elapsed)) * time.Second
}

// resume has the gate refuse from now on.
func (r *Router) resume(g *gate) {
	round, _ := r.round()
	g.resumedAt = r.now
	g.rounds = rounds{round: round, firstRound: round, lostBefore: g.lost.requests, excess: g.excess, pausedIn: g.pausedIn}
}

func (r *Router) pause(g *gate, away float64) { g.paused, g.away, g.last = true, away, r.measure(g) }

// followRounds measures fresh demand, pauses and resumes the gate's refusals, and ends its overload.
func (r *Router) followRounds(g *gate, backlogged bool) {
	if g.paused {
		var change reading
		change.advance(g.last, r.measure(g))
		if change.requests > g.away+2+2*math.Sqrt(g.away+change.sent) { // More than chance explains.
			r.resume(g)
		} else if change.at > pauseSeconds || change.at > roundSeconds && !backlogged {
			g.overloaded = false
		}
		return
	}
	round, elapsed := r.round()
	if round != g.round {
		away := g.lost.requests - g.lostBefore
		g.round, g.measuring, g.lostBefore = round, false, g.lost.requests
		if g.fits() {
			r.pause(g, away)
			return
		}
	}
	if elapsed < returnSeconds || elapsed > roundSeconds-skewSeconds {
		return
	}
	due, strict := round%pauseRounds == 0, r.config.Objective.StrictTTFT
	if strict {
		due = round%strictPauseRounds == 0 && r.now-g.since > strictFirstPauseSeconds
	}
	switch {
	case !due || round == g.pausedIn || g.excess <= 0:
		now := r.measure(g)
		if g.measuring {
			g.fresh.advance(g.last, now)
		}
		g.last, g.measuring = now, true
	case round%longPauseRounds == 0:
		g.pausedIn, g.loose = round, !strict
		r.pause(g, g.excess*longAwaySeconds)
	default:
		g.pausedIn = round
		r.pause(g, g.excess*returnSeconds)
	}
}

// fits reports whether enough fresh demand has been seen, and it was no more than the workers served.
func (g *gate) fits() bool {
	f := g.fresh
	// A lull may be only the gap between two waves, so it has to last.
	came := f.requests + f.sent
	if (came < minFresh || f.at < roundSeconds/2 || f.requests < -2*math.Sqrt(came)) && g.round-g.firstRound <= maxRounds {
		return false
	}
	g.fresh, g.firstRound, g.excess = reading{}, g.round-1, f.requests/max(f.at, 1)
	return f.requests <= 1+f.sent/50 && f.work <= f.at*float64(g.targets)/2
}
