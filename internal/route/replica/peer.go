package replica

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// A peer may have requests waiting from before it was met. They are taken to be gone
// after catchUp, or once it has placed caughtUp of those that it announced.
const catchUp, caughtUp = 2 * time.Minute, 16

// A peer is another router.
type peer struct {
	sequence       uint64 // Of its latest message.
	metAt, heardAt time.Time
	placed         int                // Announced requests that it has placed.
	mirrors        map[uint64]*mirror // By the peer's id for each.
}

// A mirror stands for one of a peer's requests.
type mirror struct {
	*route.Mirror
	blocks int
	phase  phase
}

// apply takes in one of a peer's notes. One that does not follow from what is
// known of its request comes after a loss, and is left to repair.
func (r *Replica) apply(now time.Time, p *peer, n *note) {
	m := p.mirrors[n.id]
	unannounced := n.kind == sent || n.kind == started && !n.request.Light && n.request.Pin == "" && n.half != route.DecodeHalf
	if m == nil && unannounced && p.placed < caughtUp && now.Sub(p.metAt) < catchUp && r.router.Queues() {
		r.router.Unseen()
	}
	switch {
	case n.kind == state:
		r.repair(now, p, n.live)
	case m == nil && n.kind == arrived:
		n.request.ID = n.id
		m = r.remember(p, n)
		if m != nil {
			m.Submit(now)
		}
	case m == nil && n.kind == started:
		m = r.remember(p, n)
		if m != nil {
			r.place(now, p, m, n)
		}
	case m == nil:
	case n.kind == sent && m.phase == waiting:
		p.placed++
		if r.place(now, p, m, n) {
			r.stats.Guessed++
		} else {
			r.stats.Corrected++
		}
	case n.kind == firstToken && m.phase == prefilling:
		m.phase = decoding
		m.FirstToken(now)
	case n.kind == ended:
		r.forget(p, n.id).Release(now, n.outcome)
	}
}

// remember makes a mirror, or returns nil if there is no room.
func (r *Replica) remember(p *peer, n *note) *mirror {
	if len(p.mirrors) == maxRequests {
		r.stats.Unplaced++
		return nil
	}
	if r.blocks+n.blocks() > maxMirroredBlocks {
		for i := range n.request.Prompts {
			n.request.Prompts[i].Hashes = nil
		}
	}
	m := &mirror{Mirror: r.router.Mirror(n.request), blocks: n.blocks(), phase: waiting}
	p.mirrors[n.id] = m
	r.blocks += m.blocks
	r.stats.Requests++
	return m
}

func (r *Replica) forget(p *peer, id uint64) *mirror {
	m := p.mirrors[id]
	delete(p.mirrors, id)
	r.blocks -= m.blocks
	r.stats.Requests--
	return m
}

func (r *Replica) place(now time.Time, p *peer, m *mirror, n *note) (guessed bool) {
	placed, guessed := m.Place(now, n.worker, n.rank, n.half)
	m.phase = prefilling
	if !placed {
		r.forget(p, n.id)
		r.stats.Unplaced++
	}
	return guessed
}

// repair brings a peer's mirrors into line with its state. A request whose worker
// was missed is left to the engine's report of its load.
func (r *Replica) repair(now time.Time, p *peer, live []progress) {
	for _, id := range slices.Sorted(maps.Keys(p.mirrors)) {
		i, lives := slices.BinarySearchFunc(live, id, func(p progress, id uint64) int { return cmp.Compare(p.id, id) })
		switch m := p.mirrors[id]; {
		case !lives || m.phase == waiting && live[i].phase != waiting:
			r.forget(p, id).Abandon(now)
			r.stats.Expired++
		case m.phase == prefilling && live[i].phase == decoding:
			m.phase = decoding
			m.MissedFirstToken(now)
		}
	}
}

// drop forgets a peer and ends its requests.
func (r *Replica) drop(now time.Time, id uint64) {
	r.repair(now, r.peers[id], nil)
	delete(r.peers, id)
	r.out.heard.Store(len(r.peers) > 0)
}
