package proxy

import (
	"errors"
	"net/http"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/util/leanconn"
)

// followAfter is how many reads a stream makes on its own goroutine before each try at following it.
// Passing it over and back costs about what this many reads save.
const followAfter = 8

// follow has leanconn's shared goroutine take and give batches for as long as they are routine.
// So once the first token has come, nothing that take calls may wait, or take the router's lock.
// It reports whether the stream has come back with something for give, or else needs a read.
func (s *stream) follow() (taken bool) {
	client, socket := access.Connection(s.r.Context())
	if client == nil || !s.events || !s.reader.generating || s.body.stitching() {
		return false
	}
	if s.r.ProtoAtLeast(1, 1) && s.r.Method != http.MethodHead { // An event stream has no length, so net/http has chosen chunks. Give has flushed them.
		s.out.bare = client
		defer func() { s.out.bare = nil }()
	}
	until, moved := s.nextTending(), false
	s.h.SetMovable(s.movable())
	waited, err := leanconn.Follow(s.h.Socket(), socket, until, func() bool {
		for {
			held := len(s.h.data)
			err := s.h.fill(s.h.Reply)
			if len(s.h.data) == held && errors.Is(err, leanconn.ErrNotReady) {
				return true
			}
			if s.take(err); !s.routine() || !s.give() {
				taken = true
				return false
			}
			moved = moved || s.batch.moved
			s.h.SetMovable(s.movable())
			if next := s.nextTending(); !next.IsZero() && (until.IsZero() || next.Before(until)) {
				return false
			}
		}
	})
	if err != nil {
		s.hungUp()
	} else if waited && moved { // The batch that filled the socket may not be the last.
		s.putOffIdle()
	}
	return taken || s.over
}

// routine reports whether the batch ends nothing, and makes for a small write: withheld events may be megabytes.
func (s *stream) routine() bool {
	b := &s.batch
	return s.readErr == nil && b.failure == nil && !s.reader.ended && len(s.h.data) < smallReply &&
		(!s.withheld.any() || !b.releases && s.withheld.fits(len(b.events)))
}
