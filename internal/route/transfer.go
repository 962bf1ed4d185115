package route

import (
	"math"

	"github.com/stoker-llm/stoker/internal/route/speed"
)

const (
	// Until it is measured, moving a token is taken to cost firstTransferGuess of computing it. That errs
	// low, since only a transfer can correct it. The guess weighs as much as transferPrior measured tokens.
	firstTransferGuess, transferPrior = 0.1, 1000
	// About the last transferMemory transfers count. They also fade over as many periods of traffic, so that a link is tried again.
	transferMemory = 32
)

// transfers learns how long a space's decoders take to fetch prompts, with the time that they wait for each other on the links.
type transfers struct{ seconds, tokens float64 }

func (x *transfers) age(periods float64) {
	if x.tokens > 0 {
		kept := math.Exp(-min(periods, 1) / transferMemory)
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
	x, guess := &t.space.transfers, firstTransferGuess*t.speed.Seconds[speed.PerToken]
	return t.latency() + float64(tokens)*(x.seconds+guess*transferPrior)/(x.tokens+transferPrior)
}

// firstTokenAfter returns when the target would give the surveyed request a token, if another had computed the prompt in so many seconds.
func (t *target) firstTokenAfter(prefill float64) float64 {
	backlog, _ := t.backlog(t.worker.router.now)
	return max(prefill, backlog) + t.transferSeconds(t.transferTokens())
}

// timeTransfer learns from a decode half whose prompt has arrived, or that has failed without it.
// Time that the decoder gave to other prompts may or may not have held it up, so only bounds are known.
func (res *Reservation) timeTransfer(arrived bool) {
	t := res.target
	if res.handedAt == 0 || res.AtOnce || res.TransferTokens == 0 {
		return
	}
	elapsed, expected := t.worker.router.now-res.handedAt, t.transferSeconds(res.TransferTokens)
	seconds := max(expected, elapsed-(t.busySeconds()-res.busyAtHand))
	if arrived {
		seconds = min(seconds, elapsed)
	}
	if seconds != expected {
		x := &t.space.transfers
		x.seconds += max(seconds-t.latency(), 0) - x.seconds/transferMemory
		x.tokens += float64(res.TransferTokens) - x.tokens/transferMemory
	}
}
