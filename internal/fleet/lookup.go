package fleet

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// A request for an unknown name has the engines asked for their models, as an adapter may have been
// loaded since their last poll. Requests share these rounds, so engines see few however many there are.
const (
	// After lookUpBurst rounds, one more is allowed in each lookUpGap.
	lookUpGap, lookUpBurst = 500 * time.Millisecond, 4
	// lookUpTimeout bounds a round, and maxLookUpWait a request's wait for its own and the one before.
	lookUpTimeout, maxLookUpWait = time.Second, 1500 * time.Millisecond
	// lookUpWidth is how many engines are asked at once.
	lookUpWidth = 64
	// settleTick is how often a request looks for its model while a source has yet to settle.
	settleTick = 20 * time.Millisecond
	// foundLife is how long a model that a round found counts, unless the worker's monitor lists it too.
	foundLife = 10 * time.Second
)

// lookUps is the state of the rounds.
type lookUps struct {
	mu           sync.Mutex
	wanted, done uint64        // Numbers of rounds.
	begun        uint64        // At most done+1.
	news         chan struct{} // Closed and replaced when a round ends or finds a model.
	wake         chan struct{}
}

func (l *lookUps) announce(edit func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	edit()
	close(l.news)
	l.news = make(chan struct{})
}

// lookUp waits until known reports true, or until a round that began after the call has ended.
func (f *Fleet) lookUp(ctx context.Context, known func() bool) {
	for !f.settled(time.Now()) {
		if known() || !pause.For(ctx, settleTick) {
			return
		}
	}
	ctx, cancel := context.WithTimeout(ctx, maxLookUpWait)
	defer cancel()
	l := &f.lookUps
	l.mu.Lock()
	round := l.begun + 1
	l.wanted = round
	l.mu.Unlock()
	pause.Wake(l.wake)
	for {
		l.mu.Lock()
		ended, news := l.done >= round, l.news
		l.mu.Unlock()
		if ended || known() {
			return
		}
		select {
		case <-news:
		case <-ctx.Done():
			return
		}
	}
}

// runLookUps makes the rounds that requests ask for, until the fleet closes.
func (f *Fleet) runLookUps() {
	l := &f.lookUps
	next := time.Now() // When a round would be due if each took its lookUpGap.
	for {
		select {
		case <-l.wake:
		case <-f.ctx.Done():
			return
		}
		l.mu.Lock()
		wanted := l.wanted > l.begun
		l.mu.Unlock()
		if !wanted || !pause.For(f.ctx, time.Until(next)-(lookUpBurst-1)*lookUpGap) {
			continue
		}
		next = time.Now().Add(max(time.Until(next), 0) + lookUpGap)
		l.mu.Lock()
		l.begun++
		l.mu.Unlock()
		f.askForModels()
		l.announce(func() { l.done = l.begun })
	}
}

func (f *Fleet) askForModels() {
	ctx, cancel := context.WithTimeout(f.ctx, lookUpTimeout)
	defer cancel()
	f.mu.Lock()
	ready := slices.DeleteFunc(f.sortedWorkers(), func(w *Worker) bool { return w.health.State() != health.Ready })
	f.mu.Unlock()
	var asking errgroup.Group
	asking.SetLimit(lookUpWidth)
	for _, w := range ready {
		asking.Go(func() error {
			if models, err := w.client.Models(ctx); err == nil && w.addFound(time.Now(), models) {
				f.lookUps.announce(func() {})
			}
			return nil
		})
	}
	_ = asking.Wait() // An engine that does not answer has no new models.
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.postponed { // Requests are waiting for this catalog.
		f.published = time.Time{}
		f.publish()
	}
}

// addFound takes the models that the engine lists now, and reports whether any is new. It only
// adds, and leaves a change of the base model to the monitor, which knows what else has changed.
func (w *Worker) addFound(now time.Time, models []engine.Model) bool {
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	if listed := (engine.Info{Models: models}); w.parked || listed.BaseModel() != w.reported.Info.BaseModel() {
		return false
	}
	w.found, w.foundUntil = models, now.Add(foundLife)
	w.update()
	return len(w.found) > 0
}

// unreported returns those of w.found that the monitor does not list. The caller holds the fleet's lock.
func (w *Worker) unreported() []engine.Model {
	if len(w.found) == 0 {
		return nil
	}
	listed := map[string]bool{}
	for _, model := range w.reported.Info.Models {
		listed[model.ID] = true
	}
	return slices.DeleteFunc(w.found, func(model engine.Model) bool { return listed[model.ID] })
}

// dropFound forgets found models that the monitor never listed: an agent says
// nothing of an adapter that came and went between its polls. The caller holds the fleet's lock.
func (w *Worker) dropFound(now time.Time) {
	if len(w.found) > 0 && now.After(w.foundUntil) {
		w.found = nil
		w.update()
	}
}
