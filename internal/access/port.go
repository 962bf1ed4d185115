package access

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/stoker-llm/stoker/internal/util/leanconn"
)

const (
	maxHeaderBytes = 64 << 10
	maxHeaderLines = 500
	headerTimeout  = 30 * time.Second
	idleTimeout    = 5 * time.Minute
	// RequestTimeout bounds the time that a client may take to send a request, body and all.
	RequestTimeout = 5 * time.Minute

	// mostConnections caps the default of a front door.
	mostConnections = 65536
	// A connection over the limit is kept for surplusLife at most, to be told
	// so. Beyond maxSurplus of those, the rest wait in the kernel's queue.
	maxSurplus  = 256
	surplusLife = 2 * time.Second
)

// PortConfig describes a listening port.
type PortConfig struct {
	Address string
	// TLS, if not nil, makes it an https port.
	TLS *tls.Config
	// MaxConnections bounds those that are open. The default is half of the
	// process's file descriptors, as each may need another to an engine.
	MaxConnections int
	// LimitFlag, if not empty, is named as the way to raise MaxConnections.
	LimitFlag string
	Log       *slog.Logger

	headerTimeout time.Duration // For tests.
}

// A Port is a listening socket whose HTTP server has a bound on all that a
// client can make it hold, and names the bound when it refuses.
type Port struct {
	// URL has the scheme and the address that was bound.
	URL string
	// Server is the caller's to shut down or close.
	Server *http.Server

	config   PortConfig
	listener *listener
	guard    *Admin
}

// Listen binds the port. Connections wait until Serve.
func Listen(config PortConfig) (*Port, error) {
	if config.Address == "" { // It would mean every interface.
		return nil, errors.New("the address is empty")
	}
	tcp, err := net.Listen("tcp", config.Address)
	if err != nil {
		return nil, err
	}
	config.headerTimeout = cmp.Or(config.headerTimeout, headerTimeout)
	config.MaxConnections = cmp.Or(config.MaxConnections, DefaultConnections())
	p := &Port{URL: "http://" + tcp.Addr().String(), config: config}
	p.listener = &listener{
		Listener: leanconn.Listener{Listener: tcp}, headerTimeout: config.headerTimeout, closed: make(chan struct{}),
		open: make(chan struct{}, config.MaxConnections), surplus: make(chan struct{}, min(maxSurplus, config.MaxConnections/4+8)),
	}
	if config.TLS != nil {
		// HTTP/2 would cost more CPU for each chunk, and let one slow stream hold up the others.
		p.URL, p.listener.tls = "https://"+tcp.Addr().String(), config.TLS.Clone()
		p.listener.tls.NextProtos = []string{"http/1.1"}
	}
	p.Server = &http.Server{
		MaxHeaderBytes: maxHeaderBytes, MaxHeaderValueCount: maxHeaderLines,
		// net/http lifts the read deadline when the body ends, so replies take as long as they need.
		ReadHeaderTimeout: config.headerTimeout, ReadTimeout: RequestTimeout, IdleTimeout: idleTimeout,
		ErrorLog:  log.New(serverLog{config.Log}, "", 0),
		ConnState: func(c net.Conn, state http.ConnState) { c.(accepted).base().enter(state) },
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, c.(accepted).base())
		},
	}
	return p, nil
}

// DefaultConnections returns the default of PortConfig.MaxConnections.
func DefaultConnections() int {
	var files syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) != nil {
		return mostConnections
	}
	return int(min(max(files.Cur/2, 1), mostConnections))
}

// Close ends the server at once, whether or not it has begun to serve.
func (p *Port) Close() {
	p.Server.Close()
	p.listener.Close()
}

type connKey struct{}

// Connection returns the one that carries the request with this context, and its socket, which
// differs from it under TLS. Both are nil unless a Port took the request.
func Connection(ctx context.Context) (plain, socket net.Conn) {
	if c, ok := ctx.Value(connKey{}).(*conn); ok {
		return c.Conn, c.socket
	}
	return nil, nil
}

// Serve answers requests until the server is shut down or closed.
func (p *Port) Serve(handler http.Handler) {
	if p.guard != nil {
		handler = p.guard.protect(p.config.Address, handler)
	}
	full := refusal{http.StatusServiceUnavailable, fmt.Sprintf("the port is at its limit of %d connections", p.config.MaxConnections)}
	if p.config.LimitFlag != "" {
		full.message += " (" + p.config.LimitFlag + ")"
	}
	warn := sync.OnceFunc(func() { p.config.Log.Warn("refusing connections", "address", p.config.Address, "cause", full.message) })
	p.Server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := r.Context().Value(connKey{}).(*conn)
		if c.slot == p.listener.surplus {
			w.Header().Set("Connection", "close")
			// A probe that failed would get a busy router restarted.
			if r.URL.Path != "/live" && r.URL.Path != "/health" {
				warn()
				w.Header().Set("Retry-After", "1")
				c.serve(full, w, r)
				return
			}
		}
		c.serve(handler, w, r)
	})
	if err := p.Server.Serve(p.listener); !errors.Is(err, http.ErrServerClosed) {
		p.config.Log.Error("stopped listening", "address", p.config.Address, "error", err)
	}
}

// A serverLog takes net/http's lines. Anybody can fail a handshake, and every
// TCP probe does, so those must not fill the log.
type serverLog struct{ *slog.Logger }

func (l serverLog) Write(line []byte) (int, error) {
	message, level := strings.TrimSpace(string(line)), slog.LevelWarn
	if strings.HasPrefix(message, "http: TLS handshake error") {
		level = slog.LevelDebug
	}
	l.Log(context.Background(), level, message)
	return len(line), nil
}
