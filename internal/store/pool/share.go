package pool

import (
	"cmp"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// Spare notes that another machine has taken over the prefix that ends at a block. Its blocks are
// evicted before any others, unless they are used here again. So are the replies that
// branch off it and that no prompt has used, since a block goes only after its children.
func (p *Pool[K, V]) Spare(tip ID) {
	for id := tip; id != None; id = p.blocks[id].parent {
		p.spare(id)
		for child := p.blocks[id].child; child != None; child = p.blocks[child].next {
			for reply := child; p.unasked(reply) && !p.blocks[reply].spare; reply = p.blocks[reply].child {
				p.spare(reply)
			}
		}
	}
}

func (p *Pool[K, V]) spare(id ID) {
	p.Hold(id)
	p.blocks[id].spare = true
	p.Release(id)
}

func (p *Pool[K, V]) unasked(id ID) bool { return id != None && p.blocks[id].trait.class() == unasked }

// Prefix appends the blocks of the prefix that ends at a block to ids, from its first.
func (p *Pool[K, V]) Prefix(tip ID, ids []ID) []ID {
	first := len(ids)
	for id := tip; id != None; id = p.blocks[id].parent {
		ids = append(ids, id)
	}
	slices.Reverse(ids[first:])
	return ids
}

// A Past is what eviction knows of a block, in a form that another pool can take over:
// the milliseconds since its last use, and in the lowest 16 bits its class. Any value is safe to inherit.
type Past uint64

const maxIdle = 30 * 24 * time.Hour

// Idle returns the time since the block's last use.
func (past Past) Idle() time.Duration {
	return time.Duration(min(past>>16, Past(maxIdle.Milliseconds()))) * time.Millisecond
}

// Past returns that of a block.
func (p *Pool[K, V]) Past(now time.Duration, id ID) Past {
	b := &p.blocks[id]
	return Past(max(now-b.used, 0).Milliseconds())<<16 | Past(b.trait)
}

// Inherit gives a held block, which has come from another machine, the past that it had there.
func (p *Pool[K, V]) Inherit(now time.Duration, id ID, past Past) {
	b, t := &p.blocks[id], trait(past)
	if b.holds == 0 {
		panic("pool: Inherit of a block that is not held")
	}
	b.used = now - past.Idle()
	if p.learner != nil {
		b.trait = traitOf(min(t.class(), unasked), t.forks())
	}
}

// Sole returns the last blocks of the prefixes that no other machine is known to hold: first those that
// eviction would keep longest. It leaves out replies that their conversations went on without. It visits every block.
func (p *Pool[K, V]) Sole() (tips []ID) {
	worth := map[ID]float32{}
	for id := p.after(None, None); id != None; id = p.after(id, None) {
		b := &p.blocks[id]
		if b.child != None || b.stored == 0 || b.spare {
			continue
		}
		if p.learner != nil {
			// A reply is worth what its prompt is.
			prompt := id
			for p.unasked(prompt) && p.blocks[prompt].parent != None {
				prompt = p.blocks[prompt].parent
			}
			above := &p.blocks[prompt]
			if c := above.trait.class(); c < shared && above.used > b.used && p.blocks[above.child].next != None {
				continue
			}
			worth[id] = p.learner.model.worth[above.trait.class()][ageOf(ticksOf(p.clock)-ticksOf(b.used))]
		}
		tips = append(tips, id)
	}
	slices.SortFunc(tips, func(a, b ID) int {
		return cmp.Or(cmp.Compare(worth[b], worth[a]), cmp.Compare(p.blocks[b].used, p.blocks[a].used))
	})
	return tips
}

// IsSpare reports whether another machine has taken a block over since its last use.
func (p *Pool[K, V]) IsSpare(id ID) bool { return p.blocks[id].spare }

// Hottest returns the last blocks of the prefixes from which several prompts go on, those with the most first.
// It visits every block.
func (p *Pool[K, V]) Hottest() (tips []ID) {
	forks := map[ID]int{}
	for id := p.after(None, None); id != None; id = p.after(id, None) {
		n := 0
		for child := p.blocks[id].child; child != None; child = p.blocks[child].next {
			n++
		}
		if n >= sharedForks && p.blocks[id].stored != 0 {
			tips, forks[id] = append(tips, id), n
		}
	}
	slices.SortStableFunc(tips, func(a, b ID) int { return cmp.Compare(forks[b], forks[a]) })
	return tips
}

// Welcomes reports whether a tier should take a block that no request waits for: it
// has the room, or its oldest prompt is spare or has been idle for longer than the block.
func (p *Pool[K, V]) Welcomes(now time.Duration, tier kv.Tier, size uint32, past Past) bool {
	t := &p.tiers[tier]
	return t.used+int64(size) <= p.config.Capacity[tier] || len(t.leaves) > 0 && p.turn(t.leaves[0]) < now-past.Idle()
}
