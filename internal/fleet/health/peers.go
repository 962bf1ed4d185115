package health

import (
	"iter"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// maxPeers bounds the workers that one is compared with.
const maxPeers = 32

// SetModels names the base models that the worker serves. Those that share one with it are its peers.
func (w *Worker) SetModels(models []string) {
	b := w.board
	if w.removed || slices.Equal(models, w.models) {
		return
	}
	for _, model := range w.models {
		b.byModel[model] = slices.DeleteFunc(b.byModel[model], func(other *Worker) bool { return other == w })
		if len(b.byModel[model]) == 0 {
			delete(b.byModel, model)
		}
	}
	if b.byModel == nil {
		b.byModel = map[string][]*Worker{}
	}
	w.models = models
	for _, model := range models {
		b.byModel[model] = append(b.byModel[model], w)
	}
}

// SetPairing says how the worker takes part in split requests.
func (w *Worker) SetPairing(pairing gauge.Pairing) { w.pairing = pairing }

// doubted reports whether requests avoid all the worker's ranks.
func (w *Worker) doubted() bool {
	return len(w.ranks) >= max(len(w.silences), 1) && !slices.ContainsFunc(w.ranks, func(r *rank) bool { return !r.avoided })
}

// peers yields the ready peers that are not in doubt, once for each model that they share.
func (w *Worker) peers() iter.Seq[*Worker] {
	return func(yield func(*Worker) bool) {
		left := maxPeers
		for _, model := range w.models {
			for _, other := range w.board.byModel[model] {
				if other == w || other.state != Ready || other.doubted() {
					continue
				}
				left--
				if !yield(other) || left == 0 {
					return
				}
			}
		}
	}
}

func (w *Worker) hasPeer(wanted func(*Worker) bool) bool {
	for peer := range w.peers() {
		if wanted(peer) {
			return true
		}
	}
	return false
}

// replaceable reports whether the worker's requests have somewhere else to go. One half of a pair cannot stand in for the other.
func (w *Worker) replaceable() bool {
	return w.hasPeer(func(peer *Worker) bool { return !w.pairing.AtOnce || !peer.pairing.AtOnce || w.sameRole(peer) })
}

func (w *Worker) sameRole(peer *Worker) bool { return w.pairing.Role == peer.pairing.Role }
