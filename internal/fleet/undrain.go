package fleet

import (
	"errors"
	"fmt"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet/health"
)

// maxTakenOut bounds the workers that can be brought back after they have left.
const maxTakenOut = 1024

// ErrNotDrained means that Undrain knows no worker with the id.
var ErrNotDrained = errors.New("no worker with this id is in the fleet, or was drained since the router started")

// A Keeper is the source of a worker. It brings back the one with this id, perhaps after it has
// returned, or says why that is not up to the operator. It is called with no lock held.
type Keeper func(id string) error

// A takenOut is a worker that the operator has drained. Keeper is nil if only its spec made it.
type takenOut struct {
	spec   engine.Spec
	keeper Keeper
}

// SetKeeper says whom Undrain is to ask for the worker.
func (w *Worker) SetKeeper(keeper Keeper) {
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	w.keeper = keeper
}

// TakeOut is Drain at the operator's word, which Undrain can take back even after the worker has gone.
func (w *Worker) TakeOut() <-chan struct{} {
	f := w.fleet
	f.mu.Lock()
	f.takenOut = slices.DeleteFunc(f.takenOut, func(t takenOut) bool { return t.spec.ID == w.ID })
	f.takenOut = append(f.takenOut[max(len(f.takenOut)+1-maxTakenOut, 0):], takenOut{w.listed, w.keeper})
	f.mu.Unlock()
	return w.Drain()
}

// Undrain has a worker serve again that is draining or was taken out. One of an agent comes
// back once that has answered. For a worker that is not draining it does nothing.
func (f *Fleet) Undrain(id string) error {
	var t takenOut
	w := f.Worker(id)
	f.mu.Lock()
	if w != nil {
		t = takenOut{w.listed, w.keeper}
	} else if i := slices.IndexFunc(f.takenOut, func(t takenOut) bool { return t.spec.ID == id }); i >= 0 {
		t = f.takenOut[i]
	}
	f.mu.Unlock()
	switch {
	case t.spec.ID == "":
		return fmt.Errorf("%.200q: %w", id, ErrNotDrained)
	case w != nil && !w.Gone() && w.Status().State != health.Draining:
		return nil
	case t.keeper != nil:
		return t.keeper(id)
	case w != nil && w.Resume():
		return nil
	}
	_, err := f.Add(t.spec)
	return err
}
