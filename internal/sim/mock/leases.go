package mock

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"
)

// A lease keeps a finished sequence's blocks for a decoder. Each holds a block, so the cache bounds their number.
type lease struct {
	q   *sequence
	key string // What a decoder asks for. In push mode, several leases may have the same.

	ends  time.Time
	timer *time.Timer
}

// pin starts a sequence's lease. The caller holds the lock.
func (r *rank) pin(q *sequence) {
	l := &lease{q: q, key: q.leaseKey, ends: time.Now().Add(r.config.Lease)}
	l.timer = time.AfterFunc(r.config.Lease, func() { r.do(func() { r.unpin(l, &r.counts.Expired) }) })
	r.leases[l] = struct{}{}
	close(r.pinned)
	r.pinned = make(chan struct{})
}

// unpin ends a lease and adds to a count, unless it has ended or is nil. The caller holds the lock.
func (r *rank) unpin(l *lease, count *int) bool {
	if _, held := r.leases[l]; !held {
		return false
	}
	delete(r.leases, l)
	l.timer.Stop()
	r.engine.Unpin(r.now, &l.q.Request)
	*count++
	return true
}

func (r *rank) unpinAll(count *int) {
	r.do(func() {
		for _, l := range slices.Collect(maps.Keys(r.leases)) {
			r.unpin(l, count)
		}
	})
}

// findLease returns the oldest lease with a key, or nil. The caller holds the lock.
func (r *rank) findLease(key string) (found *lease) {
	for l := range r.leases {
		if l.key == key && (found == nil || l.ends.Before(found.ends)) {
			found = l
		}
	}
	return found
}

// ExpireLeases ends every lease now, as if its time had run out.
func (s *Server) ExpireLeases() {
	for _, r := range s.ranks {
		r.unpinAll(&r.counts.Expired)
	}
}

// claimed returns the rank that a claim is for. An engine that has restarted has new ids.
func (s *Server) claimed(c *claim) (*rank, error) {
	for _, r := range s.ranks {
		if r.engineID == c.EngineID {
			return r, nil
		}
	}
	return nil, errors.New("the handshake failed: no rank has that engine id")
}

// serveRead gives a decoder the blocks, and frees them. A pull never fails for the lack of a lease: it gets whatever
// the memory holds by then. A push waits until there are blocks under its key, which may be never.
func (s *Server) serveRead(ctx context.Context, c *claim) (d delivery, err error) {
	r, err := s.claimed(c)
	if err != nil {
		return d, err
	}
	var l *lease
	for {
		var pinned chan struct{}
		r.do(func() { l, pinned = r.findLease(c.Lease), r.pinned })
		if l != nil || !s.config.Push {
			break
		}
		if err := wait(ctx, pinned); err != nil {
			return d, err
		}
	}
	if err := s.send(ctx, c.Lacks); err != nil {
		return d, err
	}
	r.do(func() {
		if r.unpin(l, &r.counts.Sent) {
			d.Tokens = l.q.held
		} else {
			r.counts.LateReads++
		}
	})
	return d, nil
}

// serveRenew leaves a lease at least two thirds of its length.
func (s *Server) serveRenew(_ context.Context, c *claim) (delivery, error) {
	r, err := s.claimed(c)
	if err != nil {
		return delivery{}, err
	}
	r.do(func() {
		if l := r.findLease(c.Lease); l != nil {
			left := max(time.Until(l.ends), r.config.Lease*2/3)
			l.ends = time.Now().Add(left)
			l.timer.Reset(left)
			r.counts.Renewed++
		}
	})
	return delivery{}, nil
}

func (s *Server) serveFree(_ context.Context, c *claim) (delivery, error) {
	r, err := s.claimed(c)
	if err != nil {
		return delivery{}, err
	}
	r.do(func() { r.unpin(r.findLease(c.Lease), &r.counts.Freed) })
	return delivery{}, nil
}
