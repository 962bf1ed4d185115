package discovery

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/util/pause"
)

const lookupTimeout = 10 * time.Second

// A name follows the addresses of one DNS name.
type name struct {
	addresses atomic.Pointer[[]netip.Addr] // The last good answer, in order. Never nil.
	failing   atomic.Bool
	asked     atomic.Bool // A lookup has ended.
	stop      context.CancelFunc
	listed    time.Time
}

// follow looks the host up from now on, in a goroutine of its own so that a
// slow name holds up no other.
func (s *written) follow(ctx context.Context, host string) *name {
	n := &name{listed: time.Now()}
	n.addresses.Store(new([]netip.Addr))
	ctx, n.stop = context.WithCancel(ctx)
	s.tasks.Go(func() {
		for ctx.Err() == nil {
			s.resolve(ctx, host, n)
			n.asked.Store(true)
			s.lookups.Add(1)
			select {
			case <-ctx.Done():
			case <-time.After(s.config.DNSInterval):
			}
		}
	})
	return n
}

func (s *written) resolve(ctx context.Context, host string, n *name) {
	addresses, err := lookup(ctx, s.config.Resolver, host)
	if ctx.Err() != nil {
		return
	}
	wasFailing := n.failing.Swap(err != nil)
	if err != nil {
		if !wasFailing {
			s.log.Warn("cannot look up a name, so its workers stay as they are", "name", host, "workers", len(*n.addresses.Load()), "error", err)
		}
		return
	}
	if before := n.addresses.Swap(&addresses); wasFailing || !slices.Equal(*before, addresses) {
		s.log.Info("looked up a name", "name", host, "workers", len(addresses))
		pause.Wake(s.resolved)
	}
}

// lookup returns the host's IPv4 addresses or, if it has none, its IPv6 ones.
// Taking both would count an engine with two addresses twice.
func lookup(ctx context.Context, resolver *net.Resolver, host string) ([]netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	addresses, err := resolver.LookupNetIP(ctx, "ip4", host)
	if failure, ok := errors.AsType[*net.DNSError](err); err != nil && (!ok || failure.IsNotFound) {
		addresses, err = resolver.LookupNetIP(ctx, "ip6", host)
	}
	for i := range addresses {
		addresses[i] = addresses[i].Unmap()
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return slices.Compact(addresses), err
}
