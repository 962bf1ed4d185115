package mock

import (
	"bytes"
	"context"
	"encoding/json/v2"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// Handovers counts an engine's part in split requests, by sequences.
type Handovers struct {
	// Pinned have a lease on their blocks now, and Rooms are SGLang's that either half is in.
	// Awaiting wait for their other half. Those are among Stats.Waiting too.
	Pinned, Rooms, Awaiting int
	// A prefiller has Sent blocks, Freed them unread at a decoder's word, or let their lease become Expired.
	// Renewed counts renewals, and LateReads the reads of blocks that it had let go.
	Sent, Freed, Expired, Renewed, LateReads int
	// A decoder has Received blocks, or Failed to. WrongReads are those received that were not its prompt's.
	Received, Failed, WrongReads int
	// Crashed says that a request's parameters have killed the engine.
	Crashed bool
}

// Handovers returns the sum of every rank's counts.
func (s *Server) Handovers() Handovers {
	sum := Handovers{Crashed: s.crashed.Load()}
	for _, r := range s.ranks {
		h := r.handovers()
		sum.Pinned, sum.Rooms, sum.Awaiting = sum.Pinned+h.Pinned, sum.Rooms+h.Rooms, sum.Awaiting+h.Awaiting
		sum.Sent, sum.Freed, sum.Expired = sum.Sent+h.Sent, sum.Freed+h.Freed, sum.Expired+h.Expired
		sum.Renewed, sum.LateReads = sum.Renewed+h.Renewed, sum.LateReads+h.LateReads
		sum.Received, sum.Failed, sum.WrongReads = sum.Received+h.Received, sum.Failed+h.Failed, sum.WrongReads+h.WrongReads
	}
	return sum
}

func (r *rank) handovers() Handovers {
	r.mu.Lock()
	defer r.mu.Unlock()
	h := r.counts
	h.Pinned, h.Rooms = len(r.leases), len(r.rooms)
	return h
}

// count adds to one of the rank's counts.
func (r *rank) count(field *int, n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	*field += n
}

// A half is an engine's part in one split request. An error from it fails the request.
type half interface {
	// before returns when the rank may be given the job.
	before(r *rank) error
	// after follows the last token, which the client has not been sent yet.
	after(r *rank) error
	// end follows a call of before, once the rank is done with the job, however that ended.
	end(r *rank)
}

// newHalf returns nil for a request that the engine serves alone.
func (s *Server) newHalf(j *job) (half, error) {
	switch {
	case s.config.Role == gauge.NoRole:
		return nil, nil
	case s.config.Engine == SGLang:
		return s.newRoomHalf(j)
	}
	return s.newNIXLHalf(j)
}

func (c *Config) atOnce() bool { return c.Engine == SGLang && c.Role != gauge.NoRole }

// await counts a job as waiting for its other half for as long as wait takes.
func (r *rank) await(j *job, wait func() error) error {
	r.count(&r.counts.Awaiting, len(j.sequences))
	defer r.count(&r.counts.Awaiting, -len(j.sequences))
	return wait()
}

// A build is what two engines compare when they shake hands.
type build struct {
	Engine         Engine
	Version, Model string
	Push           bool
}

func (c *Config) build() build { return build{c.Engine, c.Version, c.Model, c.Push} }

// A claim is what a decoder says to a prefiller, in place of the engines' own side channels.
type claim struct {
	Build build
	// EngineID and Lease name vLLM's rank and blocks. Rank and Room name SGLang's.
	EngineID, Lease string
	Rank            int
	Room            int64
	// Lacks is how many tokens of the prompt the decoder needs.
	Lacks int
}

// A delivery is a prefiller's answer to a read.
type delivery struct {
	// Tokens is what the blocks were computed from, or empty if they had been let go.
	Tokens []uint32
	Cached int
}

// addSideRoutes adds the routes on which engines talk to each other. As they stand for other
// sockets than the HTTP port, no key, fault or OnRequest applies to them.
func (s *Server) addSideRoutes(mux *http.ServeMux) {
	if s.config.Role == gauge.NoRole {
		return
	}
	mux.HandleFunc("GET /mock/handovers", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(appendJSON(nil, s.Handovers())) })
	routes := map[string]func(context.Context, *claim) (delivery, error){"read": s.serveRead, "renew": s.serveRenew, "free": s.serveFree}
	if s.config.Engine == SGLang {
		routes = map[string]func(context.Context, *claim) (delivery, error){"join": s.serveJoin}
	}
	for verb, serve := range routes {
		mux.HandleFunc("POST /mock/kv/"+verb, func(w http.ResponseWriter, r *http.Request) {
			var c claim
			var d delivery
			err := json.UnmarshalRead(http.MaxBytesReader(w, r.Body, maxClaimBytes), &c)
			if err == nil && c.Build != s.config.build() {
				err = fmt.Errorf("the handshake failed between %+v and %+v", s.config.build(), c.Build)
			}
			if err == nil {
				d, err = serve(r.Context(), &c)
			}
			if err != nil {
				http.Error(w, err.Error(), http.StatusConflict)
				return
			}
			_, _ = w.Write(appendJSON(nil, d)) // The decoder finds out if this fails.
		})
	}
}

const maxClaimBytes = 1 << 20

// ownAddress returns the address at which the call reached this engine.
func (c *call) ownAddress() netip.AddrPort {
	local, _ := c.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	return netip.AddrPortFrom(local.AddrPort().Addr().Unmap(), local.AddrPort().Port())
}

// peerAddress checks a prefiller's address. It comes from a request's body, so a
// mock looks up no name, and calls nothing but loopback and the host on which it listens.
func peerAddress(host, port string, own netip.Addr) (netip.AddrPort, error) {
	if host == "localhost" {
		host = "127.0.0.1"
	}
	addr, err := netip.ParseAddr(host)
	number, portErr := strconv.ParseUint(port, 10, 16)
	if err != nil || portErr != nil || !addr.IsLoopback() && addr != own {
		return netip.AddrPort{}, fmt.Errorf("a mock engine takes blocks only from a port of its own host, not from %.60q", net.JoinHostPort(host, port))
	}
	return netip.AddrPortFrom(addr, uint16(number)), nil
}

// A peerRefusal is an error that a living prefiller gave.
type peerRefusal string

func (r peerRefusal) Error() string { return string(r) }

// tell sends a claim to a prefiller. An engine that has been closed says nothing.
func (s *Server) tell(ctx context.Context, peer netip.AddrPort, verb string, c claim) (d delivery, err error) {
	if s.alive.Err() != nil {
		return d, s.alive.Err()
	}
	c.Build = s.config.build()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+peer.String()+"/mock/kv/"+verb, bytes.NewReader(appendJSON(nil, c)))
	if err != nil {
		return d, err
	}
	reply, err := s.peers.RoundTrip(request)
	if err != nil {
		return d, err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(io.LimitReader(reply.Body, 400)) // The status says enough.
		return d, peerRefusal(bytes.TrimSpace(text))
	}
	if err := json.UnmarshalRead(io.LimitReader(reply.Body, maxBodyBytes), &d); err != nil {
		return d, err
	}
	return d, s.checkIDs(d.Tokens)
}

// send takes the time for which so many tokens' blocks wait for the engine's link, and are on it.
func (s *Server) send(ctx context.Context, tokens int) error {
	if s.config.OnRead != nil {
		s.config.OnRead()
	}
	if s.config.LinkSpeed == 0 {
		return ctx.Err()
	}
	s.mu.Lock()
	wait := max(time.Until(s.linkFree), 0)
	wait += time.Duration(float64(min(max(tokens, 0), s.config.MaxContext)) / s.config.LinkSpeed / s.config.Speedup * float64(time.Second))
	s.linkFree = time.Now().Add(wait)
	s.mu.Unlock()
	select {
	case <-time.After(wait):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// wait returns when done is closed, or with the error of ctx.
func wait(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
	}
	return ctx.Err()
}
