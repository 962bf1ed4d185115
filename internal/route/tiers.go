package route

import (
	"math"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route/speed"
)

// The tiers below the device.
const (
	fromHost = iota
	fromDisk
	lowerTiers
)

// tierTokens has an amount of perToken for each lower tier.
type tierTokens [lowerTiers]float64

// firstLoadGuess is the time to load a token from each tier, as a share of the time to compute it.
var firstLoadGuess = [lowerTiers]float64{fromHost: 0.25, fromDisk: 0.75}

const (
	// Variances of natural logarithms: of the first guess, and what each sample adds.
	loadVariance, loadDrift = 2, 0.01
	// loadReportSeconds is how long a store's report is believed. An engine skips
	// slow loads, so a tier that has recovered is found only by trying it again.
	loadReportSeconds = 60
)

// loadSpeeds is what is known of how fast a target loads from its lower tiers:
// a store's report while there is one, and otherwise what replies show.
type loadSpeeds struct {
	reported   [lowerTiers]float64 // Seconds a token, for that tier's own hop; 0 if not known.
	reportedAt float64
	// The logarithm of the factor on the first guess, and by how much its variance has shrunk.
	log, shrunk [lowerTiers]float64
	// periodLoads is the part of the busy period's perToken that stands for loads at a learned speed.
	periodLoads tierTokens
}

// ReportStore tells the router what a worker's store has measured. The zero value says that the store has gone.
func (w *Worker) ReportStore(now time.Time, store gauge.Store) {
	w.router.lock(now)
	if !w.removed {
		w.report = store
		w.joinStore(store.ID)
	}
	for _, t := range w.ranks {
		t.loads.reported, t.loads.reportedAt = [lowerTiers]float64{}, w.router.now
		for tier, rate := range [...]float64{fromHost: store.Host, fromDisk: store.Disk} {
			if rate > 0 {
				t.loads.reported[tier] = 1 / rate
			}
		}
	}
	w.router.serveAndUnlock()
}

// loadCost returns the time to bring a token from a tier to the device, in units
// of the target's perToken, and whether a store reported it.
func (t *target) loadCost(tier int) (cost float64, reported bool) {
	l := &t.loads
	if l.reported[tier] == 0 || t.worker.router.now > l.reportedAt+loadReportSeconds {
		if t.worker.store != nil { // It will report its next load. A high guess would bring it none, and so never be corrected.
			return firstLoadGuess[tier], false
		}
		return firstLoadGuess[tier] * math.Exp(l.log[tier]), false
	}
	cost = l.reported[tier] / (t.speed.Seconds[speed.PerToken] * t.prefillPace.Factor)
	if tier == fromDisk {
		host, _ := t.loadCost(fromHost)
		cost += host
	}
	return cost, true
}

// diskSeconds returns the time to read a token from the target's disk into its host tier.
func (t *target) diskSeconds() float64 {
	host, _ := t.loadCost(fromHost)
	disk, _ := t.loadCost(fromDisk)
	return max(disk-host, 0) * t.speed.Seconds[speed.PerToken] * t.prefillPace.Factor
}

// A cachedPrefix gives the positions in a prompt, in tokens, at which the
// device's part of its prefix ends, and then each lower tier's.
type cachedPrefix [1 + lowerTiers]float64

// prefix returns what the target holds of the surveyed prompt.
func (t *target) prefix() (ends cachedPrefix) {
	for i, blocks := range [...]int32{t.device, t.device + t.host, t.device + t.host + t.disk} {
		ends[i] = float64(t.prompt.upTo(int(max(blocks, t.predicted))))
	}
	return ends
}

// saving returns the tokens of the surveyed prompt's prefill that the target's
// caches save. A lower tier's part costs the lesser of loading and computing it.
func (t *target) saving() float64 {
	if t.host == 0 && t.disk == 0 {
		return float64(t.cached())
	}
	return t.savingOf(t.prefix())
}

func (t *target) savingOf(ends cachedPrefix) float64 {
	learned := t.speed
	best, saved := ends[0], ends[0]
	for tier := range lowerTiers {
		from, to := ends[tier], ends[tier+1]
		cost, _ := t.loadCost(tier)
		computing := 1 + learned.Seconds[speed.PerPair]/learned.Seconds[speed.PerToken]*(from+to)/2
		// The disk's part is of use only with the host's before it.
		saved += (to - from) * (1 - cost/computing)
		best = max(best, saved)
	}
	return best
}

// addWork adds a request's prefill to u, with its loads as the tokens that could be computed in their time.
func (res *Reservation) addWork(u *speed.Usage, loads *tierTokens) {
	from := res.prefix[0]
	for tier := range lowerTiers {
		to := res.prefix[tier+1]
		if to == from {
			continue
		}
		cost, reported := res.target.loadCost(tier)
		if reported && res.credit <= from {
			break // An engine with a store skips a load that would be slower.
		}
		u[speed.PerToken] += cost * (to - from)
		if !reported {
			loads[tier] += cost * (to - from)
		}
		from = to
	}
	u.AddPrefill(from, float64(res.PromptTokens))
}

// learnPrefill takes in that work from addWork took so many seconds. It is a
// Kalman step on the logarithms of the load speeds, as in speed.Model. While they
// are the least certain part of the time, the engine's own speed learns nothing.
func (t *target) learnPrefill(u speed.Usage, loads tierTokens, seconds float64) {
	learned, l := t.speed, &t.loads
	expected := learned.Time(u)
	if loads != (tierTokens{}) && seconds > 0 {
		var gain [lowerTiers]float64
		ofRest, ofLoads := speed.SampleNoise+learned.Variance(speed.PerToken), 0.0
		for tier, tokens := range loads {
			share := tokens * learned.Seconds[speed.PerToken] / expected
			gain[tier] = share * (loadVariance - l.shrunk[tier])
			ofLoads += share * gain[tier]
		}
		variance := ofRest + ofLoads
		limit := 3 * math.Sqrt(variance)
		residual := min(max(math.Log(seconds/expected/t.prefillPace.Factor), -limit), limit)
		for tier, g := range gain {
			if g > 0 {
				l.log[tier] += g / variance * residual
				l.shrunk[tier] = max(0, l.shrunk[tier]+g*g/variance-loadDrift)
			}
		}
		// Nor does it from a residual that the loads may explain.
		if ofLoads > ofRest || math.Abs(residual) > 2*math.Sqrt(ofRest) {
			return
		}
	}
	learned.Learn(u, seconds, &t.prefillPace)
	t.worker.prefillTally.Add(learned, u, seconds, &t.prefillPace)
}
