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
	// Fresh demand is judged once minFresh requests of it have come. A lull must last for over lullRounds.
	minFresh, lullRounds = 16, 3
	// A pause ends the overload after a round if nothing waits, and otherwise after pauseSeconds and pauseRequests.
	pauseSeconds, pauseRequests = 12, 128
	// Clients that ignore Retry-After look like fresh demand, so there is also a pause in every pauseRounds-th
	// round. It allows for those that stay away for returnSeconds, or in every longPauseRounds-th for longAwaySeconds.
	pauseRounds, longPauseRounds, longAwaySeconds = 4, 64, 6
	// A pause that fails ends in late refusals, and so does the start of an overload under StrictTTFT.
	// To keep most refusals prompt, pauses then begin later and are half as frequent, and a long
	// one comes only after longPauseRounds. Where refusals are few, the time between pauses doubles
	// until it holds refusalsPerPause.
	strictFirstPauseSeconds, refusalsPerPause = 24, 128
)

// rounds is the state of a gate in overload.
type rounds struct {
	round, firstRound int64   // The current one, and the one before those of fresh.
	lostIn            int64   // The latest round that lost a request.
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
	g.rounds = rounds{round: round, firstRound: round, lostIn: round, lostBefore: g.lost.requests, excess: g.excess, pausedIn: g.pausedIn}
}

func (r *Router) pause(g *gate, away float64) {
	g.paused, g.away, g.last = true, away, r.measure(g)
}

// followRounds measures fresh demand, pauses and resumes the gate's refusals, and ends its overload.
func (r *Router) followRounds(g *gate, backlogged bool) {
	if g.paused {
		var change reading
		change.advance(g.last, r.measure(g))
		if change.requests > g.away+2+2*math.Sqrt(g.away+change.sent) { // More than chance explains.
			r.resume(g)
		} else if change.at > pauseSeconds && change.sent > pauseRequests || change.at > roundSeconds && !backlogged {
			g.overloaded = false
		}
		return
	}
	round, elapsed := r.round()
	if round != g.round {
		away := g.lost.requests - g.lostBefore
		if away > 0 {
			g.lostIn = g.round
		}
		g.round, g.measuring, g.lostBefore = round, false, g.lost.requests
		if g.fits() {
			r.pause(g, away)
			return
		}
	}
	if elapsed < returnSeconds || elapsed > roundSeconds-skewSeconds {
		return
	}
	switch {
	case round == g.pausedIn || !r.pauseDue(g):
		now := r.measure(g)
		if g.measuring {
			g.fresh.advance(g.last, now)
		}
		g.last, g.measuring = now, true
	case round%longPauseRounds == 0 && (!g.objective.StrictTTFT || r.now-g.since > longPauseRounds*roundSeconds):
		g.pausedIn, g.loose = round, !g.objective.StrictTTFT
		r.pause(g, g.excess*longAwaySeconds)
	default:
		g.pausedIn = round
		r.pause(g, g.excess*returnSeconds)
	}
}

func (r *Router) pauseDue(g *gate) bool {
	every, lasted, lost := int64(pauseRounds), r.now-g.since, g.lost.requests-g.lostEarlier
	if g.objective.StrictTTFT {
		if lasted < strictFirstPauseSeconds {
			return false
		}
		every *= 2
	}
	if g.excess <= 0 || lost < refusalsPerPause {
		return false
	}
	for lost/lasted*float64(every*roundSeconds) < refusalsPerPause {
		every *= 2
	}
	return g.round%every == 0
}

// fits reports whether enough fresh demand has been seen, and it was no more than the workers served.
func (g *gate) fits() bool {
	f := g.fresh
	came := max(f.requests+f.sent, 0)
	enough := came >= minFresh && f.at >= roundSeconds/2
	// A lull may be only the gap between two waves.
	if f.requests < -2-f.sent/50 {
		enough = g.round-g.firstRound > lullRounds
	}
	if !enough && g.round-g.lostIn <= lullRounds {
		return false
	}
	g.fresh, g.firstRound, g.excess = reading{}, g.round-1, f.requests/max(f.at, 1)
	return f.requests <= 1+f.sent/50 && f.work <= f.at*float64(g.targets)/2
}
