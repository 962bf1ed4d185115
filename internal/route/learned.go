package route

import (
	"github.com/stoker-llm/stoker/internal/route/speed"
)

// typicalPrompt is the length at which speeds are stated and compared.
const typicalPrompt = 4096

// Learned is what the router knows of one routable worker's size and speed.
type Learned struct {
	WorkerConfig
	// Speed is that of a typical worker of its space and role, of late.
	// Its prompts and replies have on average taken PrefillPace and DecodePace times as long. Each is 0 if they are too few.
	Speed                   speed.Model
	PrefillPace, DecodePace float64
	// TransferTokensPerSecond is as in WorkerStatus.
	TransferTokensPerSecond float64
	HasStore                bool
}

// Learned returns a snapshot of the routable workers, in no order.
func (r *Router) Learned() (all []Learned) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, w := range r.workers {
		if !w.standing.Routable {
			continue
		}
		l := Learned{WorkerConfig: w.config, Speed: *w.ranks[0].speed, TransferTokensPerSecond: w.transferSpeed(), HasStore: w.store != nil}
		l.Ranks = len(w.ranks)
		l.PrefillPace, l.DecodePace = w.prefillTally.Pace(&l.Speed), w.decodeTally.Pace(&l.Speed)
		all = append(all, l)
	}
	return all
}

func (w *Worker) transferSpeed() float64 {
	if w.space.transfers.tokens > 0 && w.config.Pairing.Role.Decodes() && !w.config.Pairing.AtOnce {
		return 1 / w.ranks[0].perTransferredToken()
	}
	return 0
}

// Caches returns how many routable ranks a space has, and the mean tokens in those of their caches whose size is known.
func (r *Router) Caches(key Space) (ranks, tokens int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, known := r.spaces[key], 0
	if s == nil {
		return 0, 0
	}
	for _, w := range s.workers {
		if !w.standing.Routable {
			continue
		}
		if ranks += len(w.ranks); w.config.CapacityTokens > 0 {
			known, tokens = known+len(w.ranks), tokens+len(w.ranks)*w.config.CapacityTokens
		}
	}
	return ranks, tokens / max(known, 1)
}
