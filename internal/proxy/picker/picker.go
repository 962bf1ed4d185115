// Package picker answers a gateway as its endpoint picker. The protocol is that of the Gateway API
// Inference Extension: Envoy's external processing, with one gRPC stream for each request.
// Package proxy makes every decision, and this one is its proxy.Gateway.
package picker

import (
	"context"
	"crypto/tls"
	"net"
	"sync/atomic"

	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"golang.org/x/net/netutil"
	"google.golang.org/grpc/codes"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/proxy"
	"github.com/stoker-llm/stoker/internal/proxy/picker/rpc"
	"github.com/stoker-llm/stoker/internal/util/leanconn"
)

const (
	// A gateway keeps about one connection for each of its threads.
	maxConnections = 4096
	// The port takes so many calls and bytes beyond the proxy's limits, so that the proxy can refuse them in words.
	spareCalls, spareMessage, spareMemory = 4096, 16 << 20, 256 << 20
)

// Config describes the picker's port.
type Config struct {
	Address string
	// TLS has the certificate. With none the picker makes its own, unless Plaintext is set.
	TLS       *tls.Config
	Plaintext bool
}

// A Server is a running picker. A nil Server has nothing to stop.
type Server struct {
	// Address is the one that was bound.
	Address string

	proxy *proxy.Proxy
	rpc   *rpc.Server
	// complainedAt is when a gateway's wrong setting was last logged, in Unix seconds.
	complainedAt atomic.Int64
}

// Start binds the port and serves until Close.
func Start(config Config, p *proxy.Proxy) (*Server, error) {
	secure := config.TLS.Clone()
	if secure == nil && !config.Plaintext {
		certificate, err := access.SelfSigned()
		if err != nil {
			return nil, err
		}
		secure = &tls.Config{Certificates: []tls.Certificate{certificate}}
	}
	tcp, err := net.Listen("tcp", config.Address)
	if err != nil {
		return nil, err
	}
	listener := netutil.LimitListener(leanconn.Listener{Listener: tcp}, maxConnections)
	if secure != nil {
		secure.NextProtos, secure.DynamicRecordSizingDisabled = []string{"h2"}, true
		listener = tls.NewListener(listener, secure)
	}
	s := &Server{Address: tcp.Addr().String(), proxy: p}
	s.rpc = rpc.Serve(listener, rpc.Config{
		Handle: s.handle, Mismatch: s.wrongTLS, Log: p.Log,
		MaxCalls: int64(p.MaxReferred) + spareCalls, MaxMessage: p.MaxBody + spareMessage, MaxMemory: p.MaxBodyMemory + spareMemory,
	})
	return s, nil
}

func (s *Server) handle(call *rpc.Call) error {
	switch call.Method {
	case extproc.ExternalProcessor_Process_FullMethodName:
		return s.process(call)
	case health.Health_Check_FullMethodName, health.Health_Watch_FullMethodName:
		return s.health(call)
	}
	return status.Errorf(codes.Unimplemented, "there is no method %.100q", call.Method)
}

// GoAway closes the port, and tells gateways to take new requests elsewhere. Those under way run on.
func (s *Server) GoAway() {
	if s != nil {
		s.rpc.GoAway()
	}
}

// Busy reports whether a request is open, or a gateway may yet send one.
func (s *Server) Busy() bool { return s != nil && s.rpc.Busy() }

// Wait returns when the last connection has ended after GoAway, or when ctx does.
func (s *Server) Wait(ctx context.Context) {
	if s != nil {
		select {
		case <-s.rpc.Ended():
		case <-ctx.Done():
		}
	}
}

// Close stops at once. Gateways see an error, and never a reply that seems to have ended.
func (s *Server) Close() {
	if s != nil {
		s.rpc.Close()
	}
}
