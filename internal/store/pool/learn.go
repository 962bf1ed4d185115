package pool

import (
	"math/bits"
	"math/rand/v2"
	"time"
)

// A class is a set of blocks that are expected to be used again alike. Most are
// named by the last request for the block: how many turns of its conversation
// came before, and the logarithm of how many blocks it added.
type class uint8

const (
	turnClasses = 6
	sizeClasses = 12

	// shared blocks start many conversations, as a system prompt does.
	shared class = turnClasses * sizeClasses
	// unasked blocks have been in no prompt: they are output, or were found on disk.
	unasked    = shared + 1
	classCount = unasked + 1
)

func classOf(turn, added int) class {
	return class(min(turn, turnClasses-1)*sizeClasses + min(bits.Len(uint(added)), sizeClasses-1))
}

func (c class) turn() int { return int(c / sizeClasses) }

// A trait is a block's class, and above it the number of prompts that went on from the block with something new.
type trait uint16

const (
	traitBits = 10
	// sharedForks is how many such prompts make a block shared. One is a next turn, and two may be a retry.
	sharedForks = 3
)

func (t trait) class() class { return class(t) }

func (t trait) forks() int { return int(t >> 8) }

func traitOf(c class, forks int) trait { return trait(c) | trait(min(forks, sharedForks))<<8 }

const (
	// sampledLeaves is how many leaves an eviction compares.
	sampledLeaves = 64
	// sampledBlocks bounds the blocks, and the ghosts, that a fit looks at.
	sampledBlocks = 1 << 13
)

// A learner watches every block from one use to the next, whether or not the pool keeps it.
type learner struct {
	history history
	model   model
	random  *rand.Rand
	// The model is fitted when seen, a count of blocks asked for, reaches due.
	seen, fitted, due int
	traits            []trait // scratch for learn
}

func newLearner() *learner { return &learner{random: rand.New(rand.NewPCG(1, 2))} }

// recall returns the trait of a block that enters the pool.
func (l *learner) recall(hash uint64) trait {
	if g, ok := l.history.take(hash); ok {
		return g.trait()
	}
	return trait(unasked)
}

// remember notes a block that is not in the pool.
func (l *learner) remember(hash uint64, t trait, used, now ticks) {
	if g := l.history.put(hash, ghost{tagOf(hash) | uint32(t), used}, now); g.id != 0 {
		l.model.lost(g.trait().class(), now-g.used)
	}
}

// learn records which of a prompt's blocks were seen before and how long ago, and gives each its new class.
func (p *Pool[K, V]) learn(at time.Duration, keys []K, ids []ID) {
	l, now := p.learner, ticksOf(p.tick(at))
	known := 0
	l.traits = l.traits[:0]
	for i, key := range keys {
		t := trait(unasked)
		if i < len(ids) {
			b := &p.blocks[ids[i]]
			t, known = b.trait, i+1
			l.model.reused(t.class(), now-ticksOf(b.used))
		} else if g, ok := l.history.take(p.config.Hash(key)); ok {
			t, known = g.trait(), i+1
			l.model.reused(t.class(), now-g.used)
		}
		l.traits = append(l.traits, t)
	}

	if 0 < known && known < len(keys) {
		last := &l.traits[known-1]
		*last = traitOf(last.class(), last.forks()+1)
	}
	common, turn := 0, 0
	for i, t := range l.traits[:known] {
		switch {
		case t.class() == shared || t.forks() == sharedForks:
			common, turn = i+1, 0
		case t.class() != unasked:
			turn = t.class().turn() + 1
		}
	}
	own := classOf(turn, len(keys)-known)
	l.model.entered(own, len(keys)-common)
	l.model.entered(shared, common)
	for i, t := range l.traits {
		c := own
		if i < common {
			c = shared
		}
		if t = traitOf(c, t.forks()); i < len(ids) {
			p.blocks[ids[i]].trait = t
		} else {
			l.remember(p.config.Hash(keys[i]), t, now, now)
		}
	}
	l.seen += len(keys)
	if l.seen >= l.due {
		p.refit(now)
	}
}

// refit fits the model to what has been seen, and to a sample of the blocks that still wait for a use.
func (p *Pool[K, V]) refit(now ticks) {
	l := p.learner
	stride := len(p.blocks)/sampledBlocks + 1
	for i := 1 + l.random.IntN(stride); i < len(p.blocks); i += stride {
		if b := &p.blocks[i]; !b.gone {
			l.model.waiting(b.trait.class(), now-ticksOf(b.used), stride)
		}
	}
	stride = len(l.history) / sampledBlocks
	for i := ways * l.random.IntN(stride); i < len(l.history); i += ways * stride {
		for _, g := range l.history[i:][:ways] {
			if g.id != 0 {
				l.model.waiting(g.trait().class(), now-g.used, stride)
			}
		}
	}
	watched := len(l.history) + len(p.blocks)
	l.model.fit(float64(l.seen-l.fitted) / float64(watched))
	l.fitted, l.due = l.seen, l.seen+min(l.seen/8+256, watched/16)
}

// leastUseful returns the worst of the oldest leaf and a sample of the others.
// It then keeps to that prompt for as long as its blocks are alike.
func (p *Pool[K, V]) leastUseful(at time.Duration, t *tier) ID {
	if t.heir != None {
		return t.heir
	}
	l, now := p.learner, ticksOf(max(at, p.clock))
	var least float32
	for i := range min(len(t.leaves), sampledLeaves) {
		if i > 0 && len(t.leaves) > sampledLeaves {
			i = l.random.IntN(len(t.leaves))
		}
		b := &p.blocks[t.leaves[i]]
		worth := l.model.worth[b.trait.class()][ageOf(now-ticksOf(b.used))]
		if t.heir == None || worth < least || worth == least && b.used < p.blocks[t.heir].used {
			t.heir, least = t.leaves[i], worth
		}
	}
	return t.heir
}
