package dispatch

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// minReach is how many engines a request may reach while it fails on them, unless MaxRetries allows more.
	minReach = 4
	// maxFailing bounds the requests that are remembered for having failed.
	maxFailing = 4096
	// A request that was served within provenFor is above suspicion. The table of those has provenSlots.
	provenFor, provenSlots = time.Minute, 1 << 16
	// steadyRun is how long a stream must have brought text for its engine's failure not to count against it.
	steadyRun = 10 * time.Second
)

// ErrPoison means that every engine which a request may reach has died or hung under it.
var ErrPoison = errors.New("the request kills engines")

// A watch follows requests by their fingerprints, so that one which kills engines reaches only
// a few. Once it has reached so many, it goes only to those of them that are still alive. A
// request that merely gets errors thus goes on getting them, and one that has killed all is refused.
type watch struct {
	reach int
	peers Peers // May be nil.

	mu sync.Mutex
	// running has the requests with a call in this router, and failing those that a worker has failed.
	running, failing map[uint64]*history
	proven           []proof
}

// A proof is the upper half of a fingerprint, and the second in which it was served.
type proof struct{ check, second uint32 }

// suspicion is what the watch knows of one leg.
type suspicion struct {
	history *history // Nil unless the leg is watched.
	visit   *visit   // The present attempt's, or nil.
	sentAt  time.Time
	// struck says that the latest attempt failed as it would on a dying engine.
	struck bool
}

// Identify gives the request a fingerprint, which is the same for its client's retries
// and on every router. Call it before Reserve. A request without one is never taken for poison.
func (c *Call) Identify(fingerprint uint64) {
	w := &c.dispatcher.watch
	w.mu.Lock()
	defer w.mu.Unlock()
	h := w.find(c.Arrived, fingerprint)
	h.calls++
	h.copied = h.copied || h.calls > 1
	w.running[fingerprint], c.history = h, h
}

func (w *watch) find(now time.Time, fingerprint uint64) *history {
	if h := w.failing[fingerprint]; h != nil {
		if now.Sub(h.newsAt) <= historyLife {
			return h
		}
		w.acquit(h)
	}
	if h := w.running[fingerprint]; h != nil {
		return h
	}
	return &history{fingerprint: fingerprint}
}

func (w *watch) end(h *history) {
	w.mu.Lock()
	defer w.mu.Unlock()
	h.calls--
	if h.calls == 0 {
		delete(w.running, h.fingerprint)
	}
}

func (w *watch) suspects(h *history) bool { return w.failing[h.fingerprint] == h }

// keep remembers a request that has failed. In a full table it takes the place of the least deadly of a few others.
func (w *watch) keep(now time.Time, h *history) {
	const sample = 8
	if len(w.failing) == maxFailing && !w.suspects(h) {
		var others []*history
		for _, other := range w.failing {
			if others = append(others, other); len(others) == sample {
				break
			}
		}
		weight := func(h *history) int {
			if now.Sub(h.newsAt) > historyLife {
				return -1
			}
			return h.kills()
		}
		w.acquit(slices.MinFunc(others, func(a, b *history) int {
			return cmp.Or(weight(a)-weight(b), a.newsAt.Compare(b.newsAt))
		}))
	}
	w.failing[h.fingerprint], h.newsAt = h, now
}

func (w *watch) acquit(h *history) {
	delete(w.failing, h.fingerprint)
	h.visits, h.extended = nil, 0
}

func (w *watch) isProven(now time.Time, fingerprint uint64) bool {
	if w.proven == nil {
		return false
	}
	p := w.proven[fingerprint%provenSlots]
	return p.check == uint32(fingerprint>>32) && now.Sub(time.Unix(int64(p.second), 0)) < provenFor
}

func (w *watch) prove(now time.Time, fingerprint uint64) {
	if w.proven == nil {
		w.proven = make([]proof, provenSlots)
	}
	w.proven[fingerprint%provenSlots] = proof{uint32(fingerprint >> 32), uint32(now.Unix())}
}

// confines reports whether the request may reach no further engine. The caller holds the lock.
func (w *watch) confines(h *history) bool {
	return w.suspects(h) && len(h.visits) >= max(w.reach, h.extended)
}

// review brings a suspect's history up to date. If it has killed all that it may reach, and yet those
// engines may have died of something else, it gets one more engine. While the rest of the
// fleet has failed too, that may repeat up to twice its reach. The caller holds the lock.
func (w *watch) review(now time.Time, h *history, lives []Life) {
	for _, v := range h.visits {
		v.review(now, lives)
	}
	h.tidy()
	if !w.confines(h) || h.kills() < len(h.visits) {
		return
	}
	failed, all := h.elsewhere(lives)
	switch {
	case (failed > w.reach || all && failed > 0) && len(h.visits) < 2*w.reach, all && h.copied && h.extended == 0:
		h.extended = len(h.visits) + 1
		return
	case h.extended != 0:
		return
	}
	for _, other := range w.failing { // Of two requests that were on all the same engines, either may be innocent.
		switch shared := h.shared(other); {
		case other == h:
		case shared == len(h.visits):
			h.extended, other.extended = shared+1, cmp.Or(other.extended, len(other.visits)+1)
		case all && 2*shared >= len(h.visits): // In a small fleet that fails engine by engine, some request meets them all.
			h.extended = len(h.visits) + 1
		}
	}
}

// apart lists the workers that run a request with which this one has already shared two failures,
// unless that leaves none. Either request may be the cause. The caller holds the lock.
func (w *watch) apart(h *history, lives []Life, avoided []string) (workers []string) {
	if len(h.visits) < 2 { // As are all the requests of an engine that has just died.
		return nil
	}
	for _, other := range w.failing {
		for _, v := range other.visits {
			if other != h && (v.running > 0 || v.afar) && h.shared(other) >= 2 && !slices.Contains(workers, v.worker) {
				workers = append(workers, v.worker)
			}
		}
	}
	free := func(l Life) bool {
		return l.Ready && !slices.Contains(workers, l.ID) && !slices.Contains(avoided, l.ID)
	}
	if !slices.ContainsFunc(lives, free) {
		return nil
	}
	return workers
}

func (l *Leg) suspected() bool {
	w := &l.call.dispatcher.watch
	w.mu.Lock()
	defer w.mu.Unlock()
	return l.history != nil && w.suspects(l.history)
}

// strikeFor returns what a failure of the present attempt says against the request.
func (l *Leg) strikeFor(now time.Time, f Failure) strike {
	switch {
	case f.TextBytes-l.textBytes >= progressBytes && now.Sub(l.sentAt) >= steadyRun:
		return noStrike
	case f.Fault == Hopeless && l.suspected(): // Its client may have left just before the engine died.
		return crash
	}
	return rules[f.Fault].strike
}

// quarantine returns the only workers that the request may go to, or nil for any, and those that it had better avoid.
// Only is empty if the request is poison. A pinned request goes where its client says.
func (l *Leg) quarantine(now time.Time, avoided []string) (only, avoid []string) {
	w, h := &l.call.dispatcher.watch, l.history
	if !l.suspected() || l.request.Pin != "" {
		return nil, nil
	}
	lives := l.call.dispatcher.config.Lives(l.request.Model)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.review(now, h, lives)
	if w.confines(h) {
		return h.survivors(), nil
	}
	return nil, w.apart(h, lives, avoided)
}

// Poison reports whether the request is known by now to kill engines.
func (l *Leg) Poison(now time.Time) bool {
	only, _ := l.quarantine(now, nil)
	return only != nil && len(only) == 0
}

// enter notes that the request goes to a worker. It reports false if other copies have used up its reach meanwhile.
// Of a pair, one worker within its reach is enough.
func (l *Leg) enter(now time.Time, offer *route.Reservation) bool {
	w, h, worker := &l.call.dispatcher.watch, l.history, offer.Worker.ID()
	if h == nil {
		return true
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.confines(h) && l.request.Pin == "" && h.open(worker, now) == nil {
		worker = offer.Computes().Worker.ID()
		if h.open(worker, now) == nil {
			return false
		}
	}
	l.visit, l.sentAt = h.visit(worker, now), now
	l.visit.running++
	if w.suspects(h) {
		w.tell(news{kind: sentNews, fingerprint: h.fingerprint, worker: worker})
	}
	return true
}

// leave notes the end of the request's stay on its worker. A strike is against the culprit, which may be its prefiller.
func (l *Leg) leave(now time.Time, culprit *route.Reservation, s strike) {
	w, h, v := &l.call.dispatcher.watch, l.history, l.visit
	if v == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	v.running--
	if w.isProven(now, h.fingerprint) {
		s = noStrike
	}
	l.visit, l.struck = nil, s != noStrike
	left := news{kind: leftNews, fingerprint: h.fingerprint, worker: v.worker, age: now.Sub(l.sentAt)}
	if l.struck {
		if culprit.Worker.ID() != v.worker && w.suspects(h) {
			w.tell(left)
		}
		left.kind, left.worker = leftNews+newsKind(s), culprit.Worker.ID()
		h.visit(left.worker, l.sentAt).hit(now, s)
		w.keep(now, h)
	}
	if w.suspects(h) {
		w.tell(left)
	}
	h.tidy()
}

// clear notes that the request was served.
func (l *Leg) clear(now time.Time) {
	w, h := &l.call.dispatcher.watch, l.history
	if h == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.prove(now, h.fingerprint)
	if w.suspects(h) {
		w.tell(news{kind: servedNews, fingerprint: h.fingerprint})
	}
	w.acquit(h)
	l.visit = nil
}
