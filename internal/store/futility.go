package store

import (
	"slices"
	"time"
)

// Once futileFetches in a row have brought blocks that the engine never asked for,
// routers are told for futilePause that it cannot fetch. They would otherwise
// move its conversations for nothing, as when two adapters have one name.
const (
	futileFetches = 5
	futilePause   = time.Minute
)

// A mark is the first block that an arrival brought, by its place in the prompt.
type mark struct {
	index int
	key   Key
}

func (m mark) in(keys []Key) bool { return m.index < len(keys) && keys[m.index] == m.key }

// futility counts the fetches of one space that were of no use.
type futility struct {
	marks []mark
	// pause is not nil while routers are told.
	pause *time.Timer
}

// noteFutile counts an arrival whose hint has ended with no lookup of its blocks.
func (s *Store) noteFutile(a *Arrival) {
	f := s.sharing.futile[a.space]
	if f == nil {
		f = new(futility)
		s.sharing.futile[a.space] = f
	}
	if f.pause != nil {
		return
	}
	f.marks = append(f.marks, a.mark)
	if len(f.marks) < futileFetches {
		return
	}
	f.pause = time.AfterFunc(futilePause, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.forgive(a.space)
	})
	s.oweReports(true)
}

// noteHit forgives the spaces whose futile fetches a lookup has used after all.
func (s *Store) noteHit(hit []Key) {
	for space, f := range s.sharing.futile {
		if slices.ContainsFunc(f.marks, func(m mark) bool { return m.in(hit) }) {
			s.forgive(space)
		}
	}
}

func (s *Store) forgive(space spaceID) {
	if f := s.sharing.futile[space]; f != nil && f.pause != nil {
		f.pause.Stop()
		s.oweReports(true)
	}
	delete(s.sharing.futile, space)
}
