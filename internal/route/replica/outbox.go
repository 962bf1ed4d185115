package replica

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/stoker-llm/stoker/internal/route"
)

// News beyond these bounds, which only a stalled bus lets pile up, is dropped.
// The next state makes up for it.
const maxNotes, maxPendingBlocks = 1 << 14, 1 << 22

// An outbox gathers the news of a router's own requests.
type outbox struct {
	wake  func()
	heard atomic.Bool // There is another router to tell.

	// mu is taken inside the router's lock.
	mu      sync.Mutex
	lastID  uint64
	live    map[uint64]phase
	notes   []note
	blocks  int // In notes.
	dropped uint64
}

// announce tells of a request before it is routed, and sets its ID, unless it
// is not to be shared.
func (o *outbox) announce(req *route.Request) {
	o.mu.Lock()
	defer o.mu.Unlock()
	req.ID = o.newID()
	if req.ID != 0 {
		o.live[req.ID] = waiting
		o.push(note{kind: arrived, id: req.ID, request: *req})
	}
}

func (o *outbox) newID() uint64 {
	if !o.heard.Load() {
		return 0
	}
	if len(o.live) == maxRequests {
		o.dropped++
		return 0
	}
	o.lastID++
	return o.lastID
}

func (o *outbox) Reserved(req *route.Request, worker string, rank uint32, half route.Half) uint64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	n := note{kind: sent, id: req.ID, worker: worker, rank: rank, half: half}
	if o.live[n.id] != waiting {
		n.kind, n.id, n.request = started, o.newID(), *req
	}
	if n.id != 0 {
		o.live[n.id] = prefilling
		o.push(n)
	}
	return n.id
}

func (o *outbox) FirstToken(id uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.live[id] == prefilling {
		o.live[id] = decoding
		o.push(note{kind: firstToken, id: id})
	}
}

// Released also ends a request that was never sent.
func (o *outbox) Released(id uint64, outcome route.Outcome) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if _, ok := o.live[id]; ok {
		delete(o.live, id)
		o.push(note{kind: ended, id: id, outcome: outcome})
	}
}

// pushState adds the list of all requests, as of the notes before it.
func (o *outbox) pushState() {
	o.mu.Lock()
	defer o.mu.Unlock()
	live := make([]progress, 0, len(o.live))
	for _, id := range slices.Sorted(maps.Keys(o.live)) {
		live = append(live, progress{id, o.live[id]})
	}
	o.push(note{kind: state, live: live})
}

// leave adds the last note.
func (o *outbox) leave() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.heard.Store(false)
	clear(o.live)
	o.push(note{kind: left})
}

func (o *outbox) push(n note) {
	blocks := o.blocks + n.blocks()
	if len(o.notes) == maxNotes || blocks > maxPendingBlocks {
		o.dropped++
		return
	}
	o.notes, o.blocks = append(o.notes, n), blocks
	if len(o.notes) == 1 {
		o.wake()
	}
}

// take returns the notes, and gathers the next in spare.
func (o *outbox) take(spare []note) []note {
	o.mu.Lock()
	defer o.mu.Unlock()
	notes := o.notes
	o.notes, o.blocks = spare[:0], 0
	return notes
}
