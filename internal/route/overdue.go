package route

import (
	"cmp"
	"math"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// A half that waits for the other shows nothing, and its engine passes every test. These rules tell it from one that is only slow.

const (
	// An engine is short of room when it has crowdedShare of its cache in use, or its batch is full.
	crowdedShare = 0.9
	// A decoder that is short of room may keep a prompt waiting for crowdedSeconds.
	crowdedSeconds = 120
	// Halves that are sent at once have meetSeconds to meet, beyond what the prompt may take.
	meetSeconds = 10
	// A report may describe a time staleSeconds before it comes.
	staleSeconds = 1
)

// A census is what the latest reports of an engine with a role say of its requests.
type census struct {
	reported, idle, crowded bool
	pinned                  bool    // It runs nothing, and keeps requests waiting, with blocks in use: those that decoders have yet to read.
	completeAt              float64 // When it last counted all that it had been sent.
}

func (t *target) takeCensus(load gauge.Load) {
	sent := 0
	for _, res := range t.open {
		if !res.light && (res.half != DecodeHalf || res.AtOnce || res.decodingIsTimed()) {
			sent++
		}
	}
	t.reported, t.idle, t.crowded = true, load.Running == 0, load.KVUsage > crowdedShare || t.engineSlots > 0
	t.pinned = t.role().Prefills() && t.idle && load.Waiting > 0 && load.KVUsage > 0
	if load.Running+load.Waiting >= sent {
		t.completeAt = t.worker.router.now
	}
}

// Unheard reports whether a decode half has been handed over, and its engine has given no sign of having it. Only one that has it renews the lease.
func (res *Reservation) Unheard() bool {
	r, t := res.Worker.router, res.target
	r.mu.Lock()
	defer r.mu.Unlock()
	return !res.decoding && t.reported && t.completeAt < res.handedAt+staleSeconds
}

// Stuck reports whether a decode half whose prompt is overdue will never get it. If its tokens could not be seen, the
// engine must also keep a request waiting, and run none, have lost the prefiller, or have had time for the longest reply.
func (res *Reservation) Stuck(now time.Time, unseen bool) bool {
	r, t := res.Worker.router, res.target
	r.lock(now)
	defer r.mu.Unlock()
	// Events that show the prompt to have arrived may be those of another request with the same one.
	lost := res.Prefill.Worker.standing != Standing{Routable: true} && !res.decoding
	if res.decoding && !unseen || t.crowded && !lost && r.now < res.handedAt+crowdedSeconds {
		return false
	}
	longest := float64(cmp.Or(res.maxTokens, t.worker.config.MaxContext, unboundedTokens)) * t.longestStep(lateFactor)
	res.timedOut = !unseen && !lost
	return !unseen || !t.roomy && (t.idle || lost || r.now > res.decodeFrom+longest)
}

// Unmet reports whether halves that were sent at once have taken far too long over the prompt, though the decoder has room.
// Each earlier failure of the request allows several times as long, in case the engines are only slow.
func (res *Reservation) Unmet(now time.Time, failures int) bool {
	r, p := res.Worker.router, res.Prefill
	r.lock(now)
	defer r.mu.Unlock()
	seconds := max(res.promptSeconds, p.speed.Prefill(0, float64(p.PromptTokens))*p.target.prefillPace.Factor) // It may have lost the prefix.
	allowed := meetSeconds + seconds*p.target.lateFactor()
	if res.target.crowded {
		allowed += crowdedSeconds
	}
	return !p.released && r.now > res.sentAt+allowed*math.Pow(lateFactor, float64(failures))
}
