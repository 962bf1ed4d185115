// Package bus connects Stoker's processes through NATS. It uses only publish,
// subscribe and request, so any server or cluster will do, and nothing is stored.
//
// Delivery is at most once: a message published while the bus is unreachable is
// lost, and every protocol on top must mend that by itself.
package bus

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
)

const (
	retryWait = 250 * time.Millisecond
	// A server that is silent for three intervals is given up for another.
	pingInterval = 2 * time.Second
	// writeTimeout bounds how long Publish blocks on a server that does not read.
	writeTimeout = 3 * time.Second
	closeTimeout = time.Second
)

// A Bus is one connection, which is made again for ever if it fails. It is safe
// for concurrent use.
type Bus struct {
	conn     *nats.Conn
	embedded *server.Server
	url      string // The embedded server's, which forgets its address when it stops.
	prefix   string
	log      *slog.Logger
	counts   counters

	mu        sync.Mutex
	onConnect []func()
	warned    map[string]time.Time
}

// Open joins the bus, first embedding a server if the configuration has one.
// It succeeds whether or not the bus is up yet. The name is shown to the
// server's operator.
func Open(cfg Config, name string, log *slog.Logger) (*Bus, error) {
	if !cfg.Enabled() {
		return nil, errors.New("--bus is missing")
	}
	if err := cfg.Check(); err != nil {
		return nil, err
	}
	secure, err := cfg.tls()
	if err != nil {
		return nil, err
	}
	b := &Bus{prefix: "stoker." + cmp.Or(cfg.Fleet, DefaultFleet) + ".", log: log, warned: map[string]time.Time{}}
	options := append(b.options(), nats.Name(name))
	if cfg.Listen != "" {
		var join []nats.Option
		b.embedded, join, err = b.embed(cfg.Listen, secure)
		if err != nil {
			return nil, fmt.Errorf("--bus-listen: %w", err)
		}
		options, b.url = append(options, join...), "nats://"+b.embedded.Addr().String()
		log.Info("bus listening", "url", b.URL())
		if address := b.embedded.Addr().(*net.TCPAddr); !address.IP.IsLoopback() && cfg.CA == "" && !strings.Contains(cfg.Listen, "@") {
			log.Warn("whoever reaches the bus can register a worker and be sent requests; write --bus-listen as USER:PASSWORD@HOST:PORT, or give --bus-ca")
		}
	} else if secure != nil {
		options = append(options, nats.Secure(secure))
	}
	if cfg.Creds != "" {
		if _, err := os.ReadFile(cfg.Creds); err != nil {
			return nil, fmt.Errorf("--bus-creds: %w", err)
		}
		options = append(options, nats.UserCredentials(cfg.Creds))
	}
	b.conn, err = nats.Connect(cfg.URL, options...)
	if err != nil {
		b.stopServer()
		return nil, fmt.Errorf("--bus: %w", err)
	}
	return b, nil
}

func (b *Bus) options() []nats.Option {
	unreachable := func(_ *nats.Conn, err error) {
		switch {
		case errors.Is(err, nats.ErrAuthorization):
			b.warn("the bus refuses the credentials in --bus; still trying", "error", err)
		case err != nil:
			b.warn("the bus is unreachable; still trying", "error", err)
		}
	}
	return []nats.Option{
		nats.RetryOnFailedConnect(true), nats.MaxReconnects(-1), nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(retryWait), nats.ReconnectJitter(retryWait, retryWait),
		nats.ReconnectBufSize(-1), // Old news is worse than none.
		nats.PingInterval(pingInterval), nats.MaxPingsOutstanding(2),
		nats.FlusherTimeout(writeTimeout), nats.ReconnectOnFlusherError(),
		nats.CustomInboxPrefix(b.prefix + "inbox"), nats.NoCallbacksAfterClientClose(),
		nats.ConnectHandler(b.connected), nats.ReconnectHandler(b.connected),
		nats.DisconnectErrHandler(unreachable), nats.ReconnectErrHandler(unreachable),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			if errors.Is(err, nats.ErrSlowConsumer) {
				b.counts.overflows.Add(1)
			}
			b.warn("the bus reports an error", "error", err)
		}),
	}
}

func (b *Bus) connected(conn *nats.Conn) {
	b.mu.Lock()
	clear(b.warned)
	hooks := b.onConnect
	b.mu.Unlock()
	b.log.Info("joined the bus", "server", conn.ConnectedAddr())
	for _, hook := range hooks {
		hook()
	}
}

// OnConnect has hook called each time the connection is made, and at once if it
// is up now. By then subscriptions are in place again. The hook must not block.
func (b *Bus) OnConnect(hook func()) {
	b.mu.Lock()
	b.onConnect = append(b.onConnect, hook)
	b.mu.Unlock()
	if b.Connected() {
		hook()
	}
}

// Connected reports whether the connection is up.
func (b *Bus) Connected() bool { return b.conn.IsConnected() }

// Conn returns the connection itself, for what the methods of Bus do not cover.
func (b *Bus) Conn() *nats.Conn { return b.conn }

// URL returns the embedded server's URL without credentials, or "" if there is none.
func (b *Bus) URL() string { return b.url }

// Close sends what has been published, leaves the bus and stops an embedded
// server. A subscription's handler may still be running when it returns.
func (b *Bus) Close() {
	if b.Connected() {
		_ = b.conn.FlushTimeout(closeTimeout) // What it fails to send is lost, like any message.
	}
	b.conn.Close()
	b.stopServer()
}

func (b *Bus) stopServer() {
	if b.embedded != nil {
		b.embedded.Shutdown()
		b.embedded.WaitForShutdown()
	}
}

// warn logs each message at most once a minute.
func (b *Bus) warn(message string, args ...any) {
	b.mu.Lock()
	due := time.Since(b.warned[message]) > time.Minute
	if due {
		b.warned[message] = time.Now()
	}
	b.mu.Unlock()
	if due {
		b.log.Warn(message, args...)
	}
}
