package upstream

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// findingLife is how long a name is taken to lead to the same address, and failureLife how long to none.
	findingLife, failureLife = 5 * time.Second, 100 * time.Millisecond
	findTimeout              = 2 * time.Second
)

// A resolution is what is known of a place's IP address.
type resolution struct {
	finding sync.Mutex // Held by the one caller that looks.
	found   atomic.Pointer[finding]
}

type finding struct {
	address netip.AddrPort
	err     error
	until   time.Time // Zero for an address that was given as one.
}

func (f *finding) fresh() bool { return f != nil && (f.until.IsZero() || time.Until(f.until) > 0) }

// KnowsAddress reports whether Address would return at once.
func (p *Pool) KnowsAddress() bool { return p.place.Load().found.Load().fresh() }

// LastAddress returns what Address last did.
func (p *Pool) LastAddress() netip.AddrPort {
	if f := p.place.Load().found.Load(); f != nil {
		return f.address
	}
	return netip.AddrPort{}
}

// Address returns the IP address and port of the engine. A name may have several of which
// only some answer, as localhost does, so it stands for the one that a connection reaches.
func (p *Pool) Address() (netip.AddrPort, error) {
	to := p.place.Load()
	f := to.found.Load()
	if !f.fresh() {
		f = to.find()
	}
	return f.address, f.err
}

func (to *place) find() *finding {
	to.finding.Lock()
	defer to.finding.Unlock()
	if f := to.found.Load(); f.fresh() {
		return f
	}
	ctx, cancel := context.WithTimeout(context.Background(), findTimeout)
	defer cancel()
	c, err := new(net.Dialer).DialContext(ctx, "tcp", to.address)
	f := &finding{until: time.Now().Add(findingLife)}
	if err != nil {
		f.err, f.until = dialError(err), time.Now().Add(failureLife)
	} else {
		f.address = unmapped(c.RemoteAddr().(*net.TCPAddr).AddrPort())
		c.Close()
	}
	to.found.Store(f)
	return f
}

func unmapped(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }
