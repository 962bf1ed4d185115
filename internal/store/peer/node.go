// Package peer lets stores fetch blocks from each other over TCP, by the
// protocol that docs/internals/peer-protocol.md describes. There is no master:
// each store keeps its own links to the peers that it knows.
package peer

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store"
)

const (
	defaultPatience  = 3 * time.Second
	defaultHeartbeat = 2 * time.Second
	// Beyond maxLinks, new peers are ignored.
	maxLinks = 512
	// maxStrangers bounds the unknown peers, named by hints, that are reported.
	maxStrangers = 16
)

// Config describes a store's part in a fleet.
type Config struct {
	// Listener is nil for a store that only fetches. The node owns it, even if Start fails.
	Listener net.Listener
	// Advertise is the host, or host and port, at which peers reach the listener. It may be empty.
	Advertise string
	// Peers are hosts with ports. A name stands for all its addresses.
	Peers []string
	// Secret returns the fleet's. If it is nil, only peers on loopback are dialled or served.
	Secret func() string
	TLS    bool
	// Log may be nil.
	Log *slog.Logger

	// Patience is how long a peer may be silent before it counts as failed. Heartbeat is the time between
	// checks of one, and the unit of all slower timers. ProbeBytes lowers
	// the largest probe, and LookUp resolves names. Only tests set them.
	Patience, Heartbeat time.Duration
	ProbeBytes          int
	LookUp              func(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// A Node is a store's end of its links. It is safe for concurrent use.
type Node struct {
	store  *store.Store
	config Config
	log    *slog.Logger
	hello  hello
	tls    *tls.Config
	life   context.Context
	stop   context.CancelFunc
	tasks  sync.WaitGroup
	// probing and lending are semaphores, and met wakes the warming.
	probing, lending, met chan struct{}
	metrics               *metrics
	warned                sync.Map // When each message was last logged.
	hottest               hottestCache

	// mu guards the rest, and every link. The store is not called under it.
	mu    sync.Mutex
	links map[string]*link // By address.
	// unresolved has the problem of each name in Config.Peers that gives no address.
	unresolved map[string]string
	strangers  map[string]time.Time
	fetching   map[wanted]bool
	// liveReads counts the Reads being answered that requests wait for. quiet is closed when it falls to 0.
	liveReads int
	quiet     chan struct{}
}

// Start gives a store peers. It must be called before the store serves, and the node closed before the store is.
func Start(s *store.Store, config Config) (_ *Node, err error) {
	config.Patience, config.Heartbeat = cmp.Or(config.Patience, defaultPatience), cmp.Or(config.Heartbeat, defaultHeartbeat)
	if config.Secret == nil {
		config.Secret = func() string { return "" }
	}
	if config.LookUp == nil {
		config.LookUp = net.DefaultResolver.LookupNetIP
	}
	n := &Node{
		store: s, config: config, log: cmp.Or(config.Log, slog.New(slog.DiscardHandler)), hello: hello{ID: s.ID()}, metrics: newMetrics(),
		probing: make(chan struct{}, 1), lending: make(chan struct{}, maxLoans), met: make(chan struct{}, 1),
		links: map[string]*link{}, unresolved: map[string]string{}, strangers: map[string]time.Time{}, fetching: map[wanted]bool{},
	}
	if config.Listener != nil {
		n.hello.Address, err = advertised(config.Listener.Addr().String(), config.Advertise)
	}
	if err == nil && config.TLS {
		n.tls, err = newTLS()
	}
	if err != nil {
		if config.Listener != nil {
			config.Listener.Close()
		}
		return nil, err
	}
	n.life, n.stop = context.WithCancel(context.Background())
	s.Share(n, config.Listener != nil)
	if config.Listener != nil {
		n.tasks.Go(n.accept)
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(config.Peers))) {
		n.tasks.Go(func() { n.resolve(name) })
	}
	n.tasks.Go(n.warmUp)
	return n, nil
}

// Close ends every connection and fetch.
func (n *Node) Close() {
	n.mu.Lock()
	n.stop()
	n.mu.Unlock()
	n.tasks.Wait()
}

// Missed does nothing: peers are asked only when a router names one.
func (*Node) Missed(store.Miss) {}

// Reused does nothing.
func (*Node) Reused(store.Space, []store.Key) {}

// beats returns the time of so many heartbeats.
func (n *Node) beats(count int) time.Duration { return time.Duration(count) * n.config.Heartbeat }

// warn logs each message at most once a minute.
func (n *Node) warn(message string, args ...any) {
	if last, ok := n.warned.Load(message); !ok || time.Since(last.(time.Time)) > time.Minute {
		n.warned.Store(message, time.Now())
		n.log.Warn(message, args...)
	}
}

// peers returns one link for each other store, in order of address. Of two to one store it takes that which the operator gave.
func (n *Node) peers() (links []*link) {
	best := map[string]*link{}
	for _, l := range n.links {
		if name := cmp.Or(l.id, l.address); l.id != n.hello.ID && (best[name] == nil || l.outranks(best[name])) {
			best[name] = l
		}
	}
	for _, l := range best {
		links = append(links, l)
	}
	slices.SortFunc(links, func(a, b *link) int { return cmp.Compare(a.address, b.address) })
	return links
}

// linkTo returns the link that peers gives for a store, or nil.
func (n *Node) linkTo(id string) (best *link) {
	for _, l := range n.links {
		if l.id == id && id != n.hello.ID && (best == nil || l.outranks(best)) {
			best = l
		}
	}
	return best
}

// noteStranger remembers that a hint named an unknown store, and reports whether that is news.
func (n *Node) noteStranger(id string) bool {
	_, known := n.strangers[id]
	if !known && len(n.strangers) >= maxStrangers {
		delete(n.strangers, slices.MinFunc(slices.Collect(maps.Keys(n.strangers)), func(a, b string) int { return n.strangers[a].Compare(n.strangers[b]) }))
	}
	n.strangers[id] = time.Now()
	return !known
}

// Links is part of store.Peers. The usual link is the median of those that work.
func (n *Node) Links() (usual gauge.Link, links []gauge.Link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for id, at := range n.strangers {
		if time.Since(at) > n.beats(forgetBeats) || n.linkTo(id) != nil {
			delete(n.strangers, id)
		} else {
			links = append(links, gauge.Link{Peer: id, Problem: "it is none of the peers that this store has reached: check --peer or --bus, and the secret"})
		}
	}
	for name, problem := range n.unresolved {
		links = append(links, gauge.Link{Peer: name, Problem: problem})
	}
	var working []gauge.Link
	for _, l := range slices.SortedStableFunc(slices.Values(n.peers()), func(a, b *link) int { return b.fetchedAt.Compare(a.fetchedAt) }) {
		if report := l.report(); l.up() {
			working = append(working, report)
		} else {
			links = append(links, report)
		}
	}
	slices.SortFunc(links, func(a, b gauge.Link) int { return cmp.Compare(a.Peer, b.Peer) })
	links = append(links, working...)
	switch {
	case len(links) == 0:
		usual.Problem = "the store knows no peer"
	case len(working) == 0:
		usual.Problem = "the store can reach none of its peers"
	default:
		slices.SortFunc(working, func(a, b gauge.Link) int { return cmp.Compare(a.Speed, b.Speed) })
		usual = working[(len(working)-1)/2]
		usual.Peer = ""
	}
	return usual, links[:min(len(links), gauge.MaxLinks)]
}

// A Peer describes another store.
type Peer struct {
	Address string `json:"address"`
	// ID is empty if the peer has never given one.
	ID string `json:"id,omitzero"`
	// Origin is "listed", "bus" or "inbound".
	Origin string `json:"origin"`
	// State is "up", "draining", "connecting" or "failing".
	State          string  `json:"state"`
	BytesPerSecond int64   `json:"bytes_per_second,omitzero"`
	LatencySeconds float64 `json:"latency_seconds,omitzero"`
	Problem        string  `json:"problem,omitzero"`
}

// The states of a peer.
const (
	Up         = "up"
	Draining   = "draining"
	Connecting = "connecting"
	Failing    = "failing"
)

// Status describes every peer, in order of address.
func (n *Node) Status() []Peer {
	n.mu.Lock()
	defer n.mu.Unlock()
	all := []Peer{}
	for name, problem := range n.unresolved {
		all = append(all, Peer{Address: name, Origin: listed.String(), State: Failing, Problem: problem})
	}
	for _, l := range n.peers() {
		report := l.report()
		s := Peer{l.address, l.id, l.origin.String(), Up, int64(report.Speed), report.Latency, l.problem}
		switch {
		case l.problem != "":
			s.State = Failing
		case !l.up():
			s.State = Connecting
		case l.standing.Draining:
			s.State = Draining
		}
		all = append(all, s)
	}
	slices.SortFunc(all, func(a, b Peer) int { return cmp.Compare(a.Address, b.Address) })
	return all
}
