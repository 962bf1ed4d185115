// Package picker answers a gateway as its endpoint picker. The protocol is that of the Gateway API
// Inference Extension: Envoy's external processing, with one gRPC stream for each request.
// Package proxy makes every decision, and this one is its proxy.Gateway.
package picker

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"sync"
	"sync/atomic"
	"time"

	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"golang.org/x/net/netutil"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/proxy"
	"github.com/stoker-llm/stoker/internal/util/leanconn"
)

const (
	// A gateway keeps about one connection for each of its threads.
	maxConnections    = 4096
	defaultMaxStreams = 65536
	// streamWindow is how much a gateway may send for one request before that is read. Fixed windows spare gRPC's pings.
	streamWindow, connectionWindow = 256 << 10, 16 << 20
	// leastMessage is the largest message that is always read, so that a body over a small limit is refused in words.
	leastMessage = 16 << 20
)

// Config describes the picker's port.
type Config struct {
	Address string
	// TLS has the certificate. With none the picker makes its own, unless Plaintext is set.
	TLS       *tls.Config
	Plaintext bool
	// MaxStreams bounds the requests that are open at once. Zero means a default.
	MaxStreams int
}

// A Server is a running picker. A nil Server has nothing to stop.
type Server struct {
	// Address is the one that was bound.
	Address string

	proxy      *proxy.Proxy
	grpc       *grpc.Server
	maxStreams int64
	streams    atomic.Int64
	// leaving ends with GoAway, and stopped is closed when every connection has ended after that.
	leaving context.Context
	leave   context.CancelFunc
	stopped chan struct{}
	tasks   sync.WaitGroup
	// complainedAt is when a gateway's wrong setting was last logged, in Unix seconds.
	complainedAt atomic.Int64
}

// Start binds the port and serves until Close.
func Start(config Config, p *proxy.Proxy) (*Server, error) {
	options := []grpc.ServerOption{
		grpc.ForceServerCodecV2(codec{}), grpc.WaitForHandlers(true), grpc.MaxRecvMsgSize(int(max(p.MaxBody, leastMessage)) + 1<<20),
		grpc.StaticStreamWindowSize(streamWindow), grpc.StaticConnWindowSize(connectionWindow),
		// By default gRPC hangs up on a gateway that pings, which would cut every reply.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Nanosecond, PermitWithoutStream: true}),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
	}
	if secure := config.TLS; !config.Plaintext {
		if secure == nil {
			certificate, err := access.SelfSigned()
			if err != nil {
				return nil, err
			}
			secure = &tls.Config{Certificates: []tls.Certificate{certificate}}
		}
		options = append(options, grpc.Creds(credentials.NewTLS(secure)))
	}
	listener, err := net.Listen("tcp", config.Address)
	if err != nil {
		return nil, err
	}
	s := &Server{Address: listener.Addr().String(), proxy: p, grpc: grpc.NewServer(options...), stopped: make(chan struct{})}
	s.maxStreams = int64(cmp.Or(config.MaxStreams, defaultMaxStreams))
	s.leaving, s.leave = context.WithCancel(context.Background())
	s.grpc.RegisterService(&grpc.ServiceDesc{
		ServiceName: extproc.ExternalProcessor_ServiceDesc.ServiceName,
		Streams:     []grpc.StreamDesc{{StreamName: "Process", Handler: s.process, ServerStreams: true, ClientStreams: true}},
	}, nil)
	grpc_health_v1.RegisterHealthServer(s.grpc, healthServer{Server: s})
	s.tasks.Go(func() { _ = s.grpc.Serve(netutil.LimitListener(leanconn.Listener{Listener: listener}, maxConnections)) })
	s.tasks.Go(func() {
		<-s.leaving.Done()
		s.grpc.GracefulStop()
		close(s.stopped)
	})
	return s, nil
}

// GoAway closes the port, and tells gateways to take new requests elsewhere. Those under way run on.
func (s *Server) GoAway() {
	if s != nil {
		s.leave()
	}
}

// Streams returns how many requests are open.
func (s *Server) Streams() int {
	if s == nil {
		return 0
	}
	return int(s.streams.Load())
}

// Wait returns when the last connection has ended after GoAway, or when ctx does.
func (s *Server) Wait(ctx context.Context) {
	if s != nil {
		select {
		case <-s.stopped:
		case <-ctx.Done():
		}
	}
}

// Close stops at once. Gateways see an error, and never a reply that seems to have ended.
func (s *Server) Close() {
	if s != nil {
		s.grpc.Stop()
		s.leave()
		s.tasks.Wait()
	}
}
