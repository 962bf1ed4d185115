package replica

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// BeatInterval is how often to call Beat.
	BeatInterval = time.Second
	// expiry is how long a router may be silent before its requests end.
	expiry = 3 * BeatInterval

	// Routers beyond maxPeers, and each one's requests beyond maxRequests,
	// are known only through engines' reports of their load.
	maxPeers    = 256
	maxRequests = 1 << 16
	// maxMirroredBlocks bounds the hashes that mirrors hold, at 128 MiB. Beyond
	// it, a mirror counts as load and predicts nothing.
	maxMirroredBlocks = 1 << 24
)

// A Replica is one router's part in the sharing. It is safe for concurrent use,
// but only one goroutine may call Flush.
type Replica struct {
	id     uint64
	router *route.Router
	out    outbox

	// Flush's own.
	sequence uint64
	spare    []note
	buffer   []byte

	// mu is taken before the router's lock.
	mu     sync.Mutex
	peers  map[uint64]*peer
	blocks int // In mirrors.
	gone   bool
	holding
	stats Stats
}

// Stats describes the sharing.
type Stats struct {
	// Peers is the number of other routers, and Requests how many of theirs are counted here now.
	Peers, Requests int
	// Lost counts the messages that never came, and Stale those that came again or late.
	Lost, Stale uint64
	// Expired counts the requests that ended with no word of it. Unplaced
	// counts those for a worker that was not routable here, or beyond a bound.
	Expired, Unplaced uint64
	// Guessed and Corrected count the requests that went where this router's
	// queue had put them, and those that it had not, or not yet, put there.
	Guessed, Corrected uint64
	// Late counts the requests that gave up waiting for the bus.
	Late uint64
	// Unsent counts the notes that were dropped for want of room.
	Unsent uint64
}

// New starts to observe a router. The id must differ from that of every other
// router, past or present. Wake is called when there comes to be something to
// Flush; it must not block or call the router or the Replica.
func New(router *route.Router, id uint64, wake func()) *Replica {
	r := &Replica{id: id, router: router, peers: map[uint64]*peer{}}
	r.out.wake, r.out.live = wake, map[uint64]phase{}
	router.Observe(&r.out)
	return r
}

// Flush hands send the news since the last call, as messages for every
// router. Each is valid only until send returns.
func (r *Replica) Flush(send func(message []byte)) {
	notes := r.out.take(r.spare)
	for rest := notes; len(rest) > 0; {
		r.sequence++
		r.buffer = appendHeader(r.buffer[:0], r.id, r.sequence)
		for ; len(rest) > 0 && len(r.buffer) < batchBytes; rest = rest[1:] {
			r.buffer = rest[0].append(r.buffer)
		}
		send(r.buffer)
	}
	clear(notes)
	r.spare = notes
}

// Receive takes in a message, which it does not retain. It must be given the
// router's own too. After an error, nothing of the message has been applied.
func (r *Replica) Receive(now time.Time, data []byte) error {
	m, err := decode(data)
	if err != nil {
		return fmt.Errorf("a router's message: %w", err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.peers[m.sender]
	switch {
	case r.gone:
		return nil
	case m.sender == r.id:
		r.echo(now, m.notes)
		return nil
	case p == nil && len(r.peers) == maxPeers:
		return fmt.Errorf("more than %d other routers are on the bus", maxPeers)
	case p == nil:
		p = &peer{metAt: now, mirrors: map[uint64]*mirror{}}
		r.peers[m.sender] = p
		r.out.heard.Store(true)
		r.out.pushState() // A router shares nothing until it hears of another.
	case m.sequence <= p.sequence:
		r.stats.Stale++
		return nil
	default:
		r.stats.Lost += m.sequence - p.sequence - 1
	}
	p.sequence, p.heardAt = m.sequence, now
	for i := range m.notes {
		if m.notes[i].kind == left {
			r.drop(now, m.sender)
			break
		}
		r.apply(now, p, &m.notes[i])
	}
	return nil
}

// Beat restates the router's requests, and ends those of routers that have
// fallen silent. Call it at the start too.
func (r *Replica) Beat(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.gone {
		return
	}
	for _, id := range slices.Sorted(maps.Keys(r.peers)) {
		if now.Sub(r.peers[id].heardAt) > expiry {
			r.drop(now, id)
		}
	}
	r.out.pushState()
}

// Leave ends the sharing. The next Flush tells the others, so that they need not
// wait for its requests to expire.
func (r *Replica) Leave() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.gone = true
	r.out.leave()
}

// Stats returns the counts so far.
func (r *Replica) Stats() Stats {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.out.mu.Lock()
	defer r.out.mu.Unlock()
	stats := r.stats
	stats.Peers, stats.Unsent = len(r.peers), r.out.dropped
	return stats
}
