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
		p.setSpare(id, true)
		if p.learner == nil || p.blocks[id].trait.class() >= shared { // Other conversations may branch off here.
			continue
		}
		for child := p.blocks[id].child; child != None; child = p.blocks[child].next {
			for reply := child; p.unasked(reply) && !p.blocks[reply].spare; reply = p.blocks[reply].child {
				p.setSpare(reply, true)
			}
		}
	}
}

// Keep undoes Spare, for a prefix that the other machine gives up.
func (p *Pool[K, V]) Keep(tip ID) {
	for id := tip; id != None; id = p.blocks[id].parent {
		p.setSpare(id, false)
	}
}

func (p *Pool[K, V]) setSpare(id ID, spare bool) {
	p.Hold(id)
	p.blocks[id].spare = spare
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

// A ranked block sorts by its two numbers, the highest first.
type ranked struct {
	id    ID
	worth float32
	used  time.Duration
}

func best(list []ranked) (ids []ID) {
	slices.SortFunc(list, func(a, b ranked) int {
		return cmp.Or(cmp.Compare(b.worth, a.worth), cmp.Compare(b.used, a.used), cmp.Compare(a.id, b.id))
	})
	for _, r := range list {
		ids = append(ids, r.id)
	}
	return ids
}

// Sole returns the last blocks of the prefixes that no other machine is known to hold: first those that
// eviction would keep longest. It leaves out replies that their conversations went on without. It visits every block.
func (p *Pool[K, V]) Sole() []ID {
	// A reply is worth what its prompt is. No reply is longer than this, but a prefix that was found on disk may be.
	const replyBlocks = 1024
	var tips []ranked
	for id := range ID(len(p.blocks)) {
		b := &p.blocks[id]
		if b.child != None || b.stored == 0 || b.spare {
			continue
		}
		tip := ranked{id: id, used: b.used}
		if p.learner != nil {
			prompt := id
			for n := 0; n < replyBlocks && p.unasked(prompt) && p.blocks[prompt].parent != None; n++ {
				prompt = p.blocks[prompt].parent
			}
			above := &p.blocks[prompt]
			if above.trait.class() < shared && above.used > b.used && p.blocks[above.child].next != None {
				continue
			}
			tip.worth = p.learner.model.worth[above.trait.class()][ageOf(ticksOf(p.clock)-ticksOf(b.used))]
		}
		tips = append(tips, tip)
	}
	return best(tips)
}

// IsSpare reports whether another machine has taken a block over since its last use.
func (p *Pool[K, V]) IsSpare(id ID) bool { return p.blocks[id].spare }

// maxVisits bounds the time that Hottest takes, to a few milliseconds.
const maxVisits = 1 << 16

// Hottest returns the last blocks of the prefixes from which several prompts go on, those with the most first.
// It looks at the prefixes that were used last first, and at maxVisits blocks in all.
func (p *Pool[K, V]) Hottest() []ID {
	var tips []ranked
	for stack, visits := []ID{None}, 0; len(stack) > 0 && visits < maxVisits; {
		id, below := stack[len(stack)-1], len(stack)-1
		stack = stack[:below]
		for child := p.blocks[id].child; child != None && visits < maxVisits; child = p.blocks[child].next {
			stack, visits = append(stack, child), visits+1
		}
		children := stack[below:]
		if len(children) >= sharedForks && p.blocks[id].stored != 0 {
			tips = append(tips, ranked{id: id, worth: float32(len(children))})
		}
		// Learned eviction knows where a conversation's own blocks begin.
		if p.learner != nil && p.blocks[id].trait.class() == shared {
			children = slices.DeleteFunc(children, func(child ID) bool { return p.blocks[child].trait.class() < shared })
		}
		slices.SortFunc(children, func(a, b ID) int { return cmp.Compare(p.blocks[a].used, p.blocks[b].used) })
		stack = stack[:below+len(children)]
	}
	return best(tips)
}

// Welcomes reports whether a tier should take a block that no request waits for: it
// has the room, or its oldest prompt is spare or has been idle for longer than the block.
func (p *Pool[K, V]) Welcomes(now time.Duration, tier kv.Tier, size uint32, past Past) bool {
	t := &p.tiers[tier]
	return t.used+int64(size) <= p.config.Capacity[tier] || len(t.leaves) > 0 && p.turn(t.leaves[0]) < now-past.Idle()
}
