package store

import (
	"context"
	"slices"
)

// A Greeter is a Source that prepares for each kind of block before a lookup needs it, as the S3 tier does.
type Greeter interface {
	// Connected tells of an engine that has said Hello. It must not block.
	Connected(Space)
}

func (s *Store) tellConnected(space Space, awaits bool) {
	for _, source := range s.sources {
		if greeter, ok := source.(Greeter); ok {
			if greeter.Connected(space); !awaits {
				s.warn("an engine's connector cannot wait for blocks, so none are read from S3 for it: upgrade the connector")
			}
		}
	}
}

// HasEngine reports whether an engine that stores blocks of a space has a session.
func (s *Store) HasEngine(space Space) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.sessions, func(c *Session) bool { return s.spaces[c.space] == space })
}

// AwaitLull returns when no request waits for an arrival, or when ctx ends.
func (s *Store) AwaitLull(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.inbound.live() && ctx.Err() == nil {
		s.awaitChange(ctx, nil)
	}
}
