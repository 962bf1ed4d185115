package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

const (
	// maxConns bounds a link's connections in use, and maxLanes those that it keeps and that one fetch takes.
	maxConns, maxLanes = 8, 4
	// forgetBeats is how long a peer that nothing lists may fail before it is forgotten.
	forgetBeats = 30
	// A peer whose fetches fail is left alone for a heartbeat, and then twice as long each time, up to maxPenaltyBeats.
	maxPenaltyBeats = 32
)

var errUnsafe = errors.New("it is not on this machine, so both stores need --peer-secret-file")

// An origin is how a store came to know of a peer.
type origin uint8

const (
	inbound origin = iota
	onBus
	listed
)

func (o origin) String() string { return [...]string{"inbound", "bus", "listed"}[o] }

// A link is the way to one address. The node's mu guards it.
type link struct {
	node    *Node
	address string
	// seats has a token for each connection in use, and turn one for the live fetch whose blocks are moving.
	seats, turn chan struct{}
	wake        chan struct{}

	origin origin
	// listings counts the entries of Config.Peers that give the address now.
	listings int
	id       string
	// heardAt is when the peer last answered, or was announced.
	heardAt  time.Time
	standing store.Standing
	problem  string
	idle     []*conn // Longest idle first.
	retired  bool
	// well, if not nil, is ended by sicken at the link's next failure.
	well   context.Context
	sicken context.CancelFunc

	penalty   time.Duration
	restUntil time.Time
	fetchedAt time.Time
	meter
}

// know makes sure of a link to an address, and returns it unless there are too many. The caller holds mu.
func (n *Node) know(address string, from origin, id string) *link {
	l := n.links[address]
	switch {
	case l != nil:
		if l.problem != "" && id != "" && id != l.id {
			l.id, l.restUntil = id, time.Time{} // A new store is there.
			pause.Wake(l.wake)
		}
	case n.life.Err() != nil:
		return nil
	case len(n.links) >= maxLinks:
		n.warn("the store ignores a peer, since it has too many", "peer", address, "limit", maxLinks)
		return nil
	default:
		l = &link{node: n, address: address, seats: make(chan struct{}, maxConns), turn: make(chan struct{}, 1), wake: make(chan struct{}, 1)}
		n.links[address] = l
		n.tasks.Go(l.run)
	}
	l.id = cmp.Or(l.id, id)
	l.origin, l.heardAt = max(l.origin, from), time.Now()
	return l
}

func (l *link) up() bool { return l.problem == "" && l.speed() > 0 }

// outranks chooses between two links to one store.
func (l *link) outranks(other *link) bool {
	return cmp.Or(cmp.Compare(l.origin, other.origin), cmp.Compare(bit(l.up()), bit(other.up())), cmp.Compare(other.address, l.address)) > 0
}

func (l *link) report() gauge.Link {
	report := gauge.Link{Peer: cmp.Or(l.id, l.address)}
	if l.up() {
		report.Speed, report.Latency = l.speed(), l.latency.Seconds()
	} else {
		report.Problem = l.address + ": " + cmp.Or(l.problem, "its link is being measured")
	}
	return report
}

// run checks on the peer until it is forgotten.
func (l *link) run() {
	n := l.node
	for n.life.Err() == nil && !l.forgotten() {
		l.check()
		pause.OrWake(n.life, n.config.Heartbeat, l.wake)
	}
	n.mu.Lock()
	l.retired = true
	l.closeIdle()
	n.mu.Unlock()
	n.store.LinksChanged(false)
}

// forgotten takes out a link that nothing lists, if it has long been silent or a better one leads to its store.
func (l *link) forgotten() bool {
	n := l.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if l.listings > 0 || time.Since(l.heardAt) < n.beats(forgetBeats) && (l.id == "" || n.linkTo(l.id) == l) {
		return false
	}
	delete(n.links, l.address)
	return true
}

// check asks how the peer is, and measures the link if that is due.
func (l *link) check() {
	n := l.node
	n.mu.Lock()
	resting := time.Now().Before(l.restUntil)
	n.mu.Unlock()
	if resting {
		return
	}
	var standing store.Standing
	var took time.Duration
	ctx, cancel := context.WithTimeout(n.life, 2*n.config.Patience)
	defer cancel()
	err := l.use(ctx, func(c *conn) error {
		start := time.Now()
		body, err := c.call(kindStanding, nil, standingSize+maxSpaces*spaceSize)
		if took = time.Since(start); err == nil {
			standing, err = parseStanding(body)
		}
		return err
	})
	if err != nil {
		l.fail(err)
		return
	}

	n.mu.Lock()
	l.standing, l.heardAt = standing, time.Now()
	l.addLatency(took)
	wasUp, due := l.up(), n.linkTo(l.id) == l && l.probeDue()
	if !due {
		l.problem = ""
	}
	n.mu.Unlock()
	if due {
		if err := l.probe(); err != nil {
			l.fail(err)
			return
		}
		n.store.LinksChanged(!wasUp)
	}
	if due && !wasUp {
		n.log.Info("a peer is up", "peer", l.address)
	}
	pause.Wake(n.met)
}

// fail takes the link out of use until a check and a probe succeed.
func (l *link) fail(cause error) {
	n, problem := l.node, explain(cause)
	n.mu.Lock()
	changed := l.problem != problem
	first := l.problem == ""
	l.problem = problem
	if l.well != nil {
		l.sicken()
		l.well = nil
	}
	l.forgetSpeed()
	l.closeIdle()
	n.mu.Unlock()
	if n.life.Err() != nil || !changed {
		return
	}
	if first {
		n.log.Warn("cannot fetch from a peer; still trying", "peer", l.address, "problem", problem)
	}
	n.store.LinksChanged(first)
}

// health returns a context that ends at the link's next failure.
func (l *link) health() context.Context {
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	if l.well == nil {
		l.well, l.sicken = context.WithCancel(context.Background())
	}
	return l.well
}

// penalize is fail for a fetch, which may well fail again where a check does not.
func (l *link) penalize(cause error) {
	n := l.node
	n.mu.Lock()
	if l.problem == "" {
		l.penalty = min(max(2*l.penalty, n.config.Heartbeat), n.beats(maxPenaltyBeats))
		l.restUntil = time.Now().Add(l.penalty)
	}
	n.mu.Unlock()
	l.fail(cause)
}

func (l *link) closeIdle() {
	for _, c := range l.idle {
		c.Close()
	}
	l.idle = nil
}

// use lends a connection, which is closed if f fails or ctx ends.
func (l *link) use(ctx context.Context, f func(*conn) error) error {
	if !acquire(ctx, l.seats) {
		return context.Cause(ctx)
	}
	defer func() { <-l.seats }()
	c, err := l.connect(ctx)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	unbind := c.bind(ctx)
	err = f(c)
	open := unbind()
	if err != nil && !open {
		err = context.Cause(ctx)
	}
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	if err == nil && open && !l.retired && c.id == l.id && len(l.idle) < maxLanes {
		l.idle = append(l.idle, c)
	} else {
		c.Close()
	}
	return err
}

func acquire(ctx context.Context, semaphore chan<- struct{}) bool {
	if ctx.Err() != nil {
		return false
	}
	select {
	case semaphore <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// connect returns an idle connection, or else a new one.
func (l *link) connect(ctx context.Context) (c *conn, err error) {
	n := l.node
	n.mu.Lock()
	if len(l.idle) > 0 {
		c, l.idle = l.idle[0], l.idle[1:]
	}
	n.mu.Unlock()
	if c != nil {
		return c, nil
	}
	dialer := net.Dialer{Timeout: n.config.Patience, Control: func(_, address string, _ syscall.RawConn) error { return n.trust(address) }}
	socket, err := dialer.DialContext(ctx, "tcp", l.address)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { socket.Close() })()
	if c, _, err = n.shake(socket, dialler); err != nil {
		socket.Close()
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if l.id != c.id {
		l.id, l.penalty, l.standing = c.id, 0, store.Standing{}
		l.forgetSpeed()
		l.closeIdle()
	}
	return c, nil
}

// trust refuses an address off loopback, unless there is a secret.
func (n *Node) trust(address string) error {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		return fmt.Errorf("%w: %w", errUnsafe, err)
	}
	if n.config.Secret() == "" && !isLoopback(host) {
		return errUnsafe
	}
	return nil
}
