package store

import (
	"context"
	"time"
)

const (
	// maxAwaiting bounds the lookups that wait. Beyond it they are answered at once.
	maxAwaiting = 1024
	// An engine that does not know how fast it computes waits for blindWait, or up to maxBlindWait if a router allows a fetch that long.
	blindWait, maxBlindWait = time.Second, 10 * time.Second
	// maxPerBlock keeps a wild figure from overflowing.
	maxPerBlock = time.Minute
	// A source may fall behind the engine's own speed by this share of what the blocks
	// are worth, or by minPatience, before the engine goes on without it.
	patienceShare = 4
	minPatience   = 20 * time.Millisecond
	// namingWait is how long an arrival whose keys are not yet known holds up lookups that may be for it.
	namingWait = 250 * time.Millisecond
)

// A Wait is a lookup's wait for blocks that are on their way.
type Wait struct {
	session *Session
	miss    Miss
	started time.Time
	asked   bool // The sources have heard of the miss.
	// The wait ends at limit, which arriving blocks push back as far as latest. Both are zero until it joins an arrival.
	limit, latest time.Time
	perBlock      time.Duration
	patience      time.Duration
	due           time.Time
	joined        *Arrival
}

// Await returns nil if a Lookup of keys need not wait. Otherwise the caller
// must call Wait first. The arguments are those of a Miss.
func (c *Session) Await(keys []Key, onDevice int, perBlock time.Duration) *Wait {
	s := c.store
	w := &Wait{session: c, started: time.Now(), miss: Miss{Keys: keys, OnDevice: min(onDevice, len(keys)), PerBlock: min(max(perBlock, 0), maxPerBlock)}}
	s.mu.Lock()
	defer s.mu.Unlock()
	w.miss.Space = s.spaces[c.space]
	if s.inbound.awaiting >= maxAwaiting {
		return nil
	}
	if w.review() <= 0 {
		w.leave()
		return nil
	}
	s.inbound.awaiting++
	return w
}

// Wait returns when the blocks have arrived, when waiting no longer pays, or when ctx ends.
func (w *Wait) Wait(ctx context.Context) {
	s := w.session.store
	s.mu.Lock()
	defer s.mu.Unlock()
	for left := w.review(); left > 0 && ctx.Err() == nil; left = w.review() {
		s.awaitChange(ctx, time.After(left))
	}
	w.leave()
	s.inbound.awaiting--
}

// leave stops an arrival that the last of its waiters gives up on, since the engine now computes its blocks.
func (w *Wait) leave() {
	a := w.joined
	if w.join(nil); a != nil && a.waiters == 0 && w.shared(a) == len(a.keys) && w.miss.Stored < len(a.keys) {
		a.cancel(ErrUnwanted)
	}
}

func (w *Wait) join(a *Arrival) {
	if w.joined != nil {
		w.joined.waiters--
	}
	w.joined = a
	if a != nil {
		a.waiters++
	}
}

// shared returns how many leading keys an arrival has in common with the prompt. A key covers all before it.
func (w *Wait) shared(a *Arrival) int {
	low, high := 0, min(len(a.keys), len(w.miss.Keys))
	for low < high {
		if middle := (low + high) / 2; a.keys[middle] == w.miss.Keys[middle] {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low
}

// worth returns how long the engine would take over the blocks that it lacks, of the prompt's first so many.
func (w *Wait) worth(blocks int) time.Duration {
	lacking := blocks - max(w.miss.Stored, w.miss.OnDevice)
	switch {
	case lacking <= 0:
		return 0
	case w.miss.PerBlock == 0:
		return blindWait
	}
	return time.Duration(lacking) * w.miss.PerBlock
}

// review returns how much longer to wait if nothing changes. It may release mu.
func (w *Wait) review() time.Duration {
	s, m := w.session.store, &w.miss
	before := m.Stored
	for ; m.Stored < len(m.Keys); m.Stored++ {
		if id := s.pool.Find(m.Keys[m.Stored]); !s.stored(id) || !w.session.include(s.pool.Value(id).space) {
			break
		}
	}
	worth, now := w.worth(len(m.Keys)), time.Now()
	if worth == 0 {
		return 0
	}
	var best *Arrival
	end, unnamed := max(m.Stored, m.OnDevice), time.Time{}
	for _, a := range s.inbound.running {
		switch {
		case !a.want.Live || a.space != w.session.space || a.ctx.Err() != nil:
		case a.keys == nil:
			unnamed = a.started.Add(namingWait) // The newest is last.
		case w.shared(a) > end:
			best, end = a, w.shared(a)
		}
	}
	w.join(best)
	switch {
	case best != nil:
		if m.PerBlock == 0 {
			m.PerBlock = min(max(best.want.Keep.Sub(now), blindWait), maxBlindWait) / time.Duration(end-max(m.Stored, m.OnDevice))
		}
		return w.follow(now, end, m.Stored-before)
	case !w.limit.IsZero():
		return 0
	case now.Before(unnamed) && now.Sub(w.started) < worth/patienceShare:
		return min(unnamed.Sub(now), worth/patienceShare-now.Sub(w.started))
	case !w.asked && len(s.sources) > 0:
		w.asked = true
		miss := *m
		s.mu.Unlock()
		for _, source := range s.sources {
			source.Missed(miss)
		}
		s.mu.Lock()
		return w.review()
	}
	return 0
}

// follow is review for a prompt whose blocks up to end are on their way, and of which some have just come.
func (w *Wait) follow(now time.Time, end, gained int) time.Duration {
	worth := w.worth(end)
	if w.limit.IsZero() {
		w.perBlock, w.patience = worth/time.Duration(end-max(w.miss.Stored, w.miss.OnDevice)), max(worth/patienceShare, minPatience)
		w.limit, w.latest, gained = now.Add(w.patience), w.started.Add(worth), 0
	}
	left := w.limit.Sub(now)
	if due := w.joined.due; due != w.due {
		promised := due.Sub(now)
		if promised > worth {
			return 0
		}
		w.due, w.patience, left = due, max(w.patience, promised*3/2), max(left, promised*3/2)
	}
	left = min(left+time.Duration(gained)*w.perBlock, w.patience, w.latest.Sub(now))
	if gained > 0 {
		left = min(left, worth)
	}
	w.limit = now.Add(left)
	return left
}
