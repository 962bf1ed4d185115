package proxy

import (
	"context"
	"net/http"
	"net/netip"
)

// A Gateway is one request's way through another proxy, which asks the router only where to send it.
// What is written to it is the router's own answer. After Relay has begun, that ends the reply's body.
//
// Its methods fail when ctx ends, when the gateway drops the request, or with a SettingError.
type Gateway interface {
	http.ResponseWriter
	// Check is called first.
	Check(ctx context.Context) error
	// Subset returns the only endpoints that may serve the request, or nil for any.
	Subset() Subset
	// Send has the request delivered. It keeps nothing of the order.
	Send(ctx context.Context, order *Order) error
	// Await returns the head of the reply.
	Await(ctx context.Context) (*Head, error)
	// Relay passes the reply on, with the headers in Header set. It calls see before it passes each piece of the
	// body, and never after it has returned. The last piece may be empty.
	Relay(ctx context.Context, see func(piece []byte, last bool)) error
}

// A SettingError says how a gateway is set up wrongly. The client is shown it.
type SettingError string

func (e SettingError) Error() string { return string(e) }

// A Subset is a set of endpoints. One with port 0 stands for every port of its address.
type Subset map[netip.AddrPort]bool

func (s Subset) has(a netip.AddrPort) bool {
	return s == nil || s[a] || s[netip.AddrPortFrom(a.Addr(), 0)]
}

// An Order tells a gateway what to do with a request.
type Order struct {
	// Endpoints are where to send it, the best first.
	Endpoints []netip.AddrPort
	// Header replaces the client's headers of these names. One with no value is removed.
	Header http.Header
	Body   []byte
}

// A Head is the start of a reply, which may be the gateway's own.
type Head struct {
	Status int
	Header http.Header
	// Served is the endpoint that has answered, if the gateway says.
	Served netip.AddrPort
}

// Refer does for a request what ServeHTTP does, except that the gateway carries it and its reply.
func (p *Proxy) Refer(g Gateway, r *http.Request) {
	// Engines decode a path before they match it, so /v1/chat%2Fcompletions must not pass for a route that is neither salted nor charged.
	r.URL.RawPath = ""
	p.referrals.ServeHTTP(g, r)
}
