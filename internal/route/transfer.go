package route

import (
	"math"
	"slices"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

const (
	// Until it is measured, moving a token is taken to cost firstTransferGuess of computing it. That errs
	// low, since only a transfer can correct it. The guess weighs as much as transferPrior measured tokens.
	firstTransferGuess, transferPrior = 0.1, 1000
	// About the last transferMemory transfers count. They also fade over transferPeriods of traffic, so that a link is tried again.
	transferMemory, transferPeriods = 32, 4
	// Once a speed is known, one transfer counts for at most maxSurprise times what was expected, so that a stall does not end all splitting.
	maxSurprise = 4
	// Two engines' first transfer begins with a handshake, which may take handshakeSeconds.
	// A decoder remembers maxMet prefillers, and takes any further one to have met it.
	handshakeSeconds, maxMet = 5, 256
)

// transfers learns how long a space's decoders take to fetch prompts, with the time that they wait for each other on the links.
type transfers struct {
	seconds, tokens float64
	watched         int // Decode halves whose first tokens will time a transfer.
}

func (x *transfers) known() bool { return x.tokens >= transferPrior }

// onTrial reports whether the speed is a guess that is being put to the test. On a slow link, further splits would all be late.
func (x *transfers) onTrial() bool { return !x.known() && x.watched > 0 }

func (x *transfers) age(periods float64) {
	if x.tokens > 0 {
		kept := math.Exp(-periods / transferPeriods)
		x.seconds, x.tokens = x.seconds*kept, x.tokens*kept
	}
}

// transferTokens returns how much of the surveyed prompt the target would take from a prefiller.
func (t *target) transferTokens() int {
	if t.needsPair() {
		return t.prompt.Tokens
	}
	return t.uncached()
}

// transferSeconds returns how long the target would take to fetch so many tokens, and give its first.
func (t *target) transferSeconds(tokens int) float64 {
	return t.latency() + float64(tokens)*t.perTransferredToken()
}

func (t *target) perTransferredToken() float64 {
	x, guess := &t.space.transfers, firstTransferGuess*t.speed.Seconds[speed.PerToken]
	return (x.seconds + guess*transferPrior) / (x.tokens + transferPrior)
}

// firstTokenAfter returns when the target would give the surveyed request a token, if another had computed the prompt in so many seconds.
func (t *target) firstTokenAfter(prefill float64) float64 {
	backlog, _ := t.backlog(t.worker.router.now)
	return max(prefill, backlog) + t.transferSeconds(t.transferTokens())
}

func (w *Worker) hasMet(prefiller *Worker) bool {
	return len(w.met) == maxMet || slices.Contains(w.met, prefiller.indexID)
}

// timeTransfer learns from a decode half whose prompt has arrived, or that has waited too long for it. A handshake, or
// time that the decoder gave to other prompts, may or may not have held it up, so only bounds are known.
func (res *Reservation) timeTransfer(arrived bool) {
	t, w, x := res.target, res.Worker, &res.space.transfers
	if res.handedAt == 0 || res.AtOnce || res.TransferTokens == 0 {
		return
	}
	elapsed, expected := w.router.now-res.handedAt, t.transferSeconds(res.TransferTokens)
	least := elapsed - (t.busySeconds() - res.busyAtHand)
	plausible := arrived && least <= maxSurprise*expected
	if prefiller := res.Prefill.Worker; !w.hasMet(prefiller) {
		w.met, least = append(w.met, prefiller.indexID), least-handshakeSeconds
	}
	if least <= expected && !plausible {
		return
	}
	seconds := min(max(expected, least), elapsed)
	if x.known() {
		seconds = min(seconds, maxSurprise*expected)
	}
	x.seconds += max(seconds-t.latency(), 0) - x.seconds/transferMemory
	x.tokens += float64(res.TransferTokens) - x.tokens/transferMemory
}

// endTransfer is called when a decode half has its prompt, or will not need it.
func (res *Reservation) endTransfer() {
	if res.timed {
		res.space.transfers.watched--
	}
	if res.leases {
		res.Prefill.Worker.leased--
	}
	res.timed, res.leases = false, false
}
