package main

import (
	"math/rand/v2"
	"sort"

	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/kv"
)

const (
	cacheTokens = 262144
	// A request follows its best overlap if that is longer than this, and else goes round-robin.
	stickyTokens = 512
)

// A fleet is simulated engines, whose caches give the events and the true answers.
type fleet struct {
	workers, blockSize int
	// shuffled puts the removals of each batch in random order.
	shuffled bool
	// replies caches each reply too, which takes a batch of events for each block.
	replies bool
}

// serve yields the steps of each request. A step is valid until the next.
func (f fleet) serve(requests workload.Trace) func(yield func(step) bool) {
	return func(yield func(step) bool) {
		capacity, random, turn := cacheTokens/f.blockSize, rand.New(rand.NewPCG(1, 1)), 0
		caches := make([]*lru, f.workers)
		for i := range caches {
			caches[i] = newLRU()
		}
		var s step
		var chain []kv.SequenceHash
		var names []kv.EngineHash
		for _, r := range requests {
			s.prompt = r.AppendHashes(s.prompt[:0], f.blockSize)
			s.prompt = s.prompt[:min(len(s.prompt), capacity)]
			promptBlocks := len(s.prompt)
			for f.replies && len(s.prompt) < min((r.InputTokens+r.OutputTokens)/f.blockSize, capacity) {
				s.prompt = append(s.prompt, kv.LocalHash(random.Uint64()))
			}
			chain, names = kv.AppendSequence(chain[:0], s.prompt), names[:0]
			for _, h := range chain {
				// Opaque, but the same on every worker, which Dynamo needs to be exact.
				names = append(names, kv.EngineHash(h.Next(0)))
			}

			best, longest := 0, 0
			s.answer = 0
			for i, c := range caches {
				n := c.overlap(names)
				s.answer += answerTerm(kv.WorkerID(i), n)
				if n > longest {
					best, longest = i, n
				}
			}
			if longest*f.blockSize <= stickyTokens {
				best, turn = turn, (turn+1)%f.workers
			}

			held := caches[best].use(names)
			s.worker, s.parent, s.stored = kv.WorkerID(best), 0, names[held:]
			if held > 0 {
				s.parent = names[held-1]
			}
			s.removed = caches[best].evict(s.removed[:0], capacity)
			if f.shuffled {
				random.Shuffle(len(s.removed), func(i, j int) { s.removed[i], s.removed[j] = s.removed[j], s.removed[i] })
			}
			if !s.split(promptBlocks, yield) {
				return
			}
		}
	}
}

// split yields a step whose prompt ends with a reply as one step for the first
// n blocks, and one for each block after.
func (s step) split(n int, yield func(step) bool) bool {
	for next := s; ; n++ {
		later := len(s.prompt) - n
		stored, removed := len(s.stored)-later, max(len(s.removed)-later, 0)
		next.prompt, next.stored, next.removed = s.prompt[:n], s.stored[:stored], s.removed[:removed]
		if next.answer == noQuery {
			next.prompt = next.prompt[max(n-2, 0):]
		}
		if !yield(next) {
			return false
		}
		if later == 0 {
			return true
		}
		next.answer = noQuery
		if stored > 0 {
			next.parent = s.stored[stored-1]
		}
		s.stored, s.removed = s.stored[stored:], s.removed[removed:]
	}
}

// An lru evicts the least recently used block, and a prompt's tail before its head.
type lru struct {
	blocks map[kv.EngineHash]*lruBlock
	ring   lruBlock // its newer is the oldest block, and its older the newest
}

type lruBlock struct {
	name                 kv.EngineHash
	parent, older, newer *lruBlock
}

func newLRU() *lru {
	c := &lru{blocks: map[kv.EngineHash]*lruBlock{}}
	c.ring.older, c.ring.newer = &c.ring, &c.ring
	return c
}

func (c *lru) overlap(prompt []kv.EngineHash) int {
	return sort.Search(len(prompt), func(i int) bool { return c.blocks[prompt[i]] == nil })
}

// use makes a prompt's blocks the newest, and returns how many were there before.
func (c *lru) use(prompt []kv.EngineHash) (held int) {
	var b *lruBlock
	if held = c.overlap(prompt); held > 0 {
		b = c.blocks[prompt[held-1]]
	}
	for _, name := range prompt[held:] {
		b = &lruBlock{name: name, parent: b}
		b.older, b.newer, c.blocks[name] = b, b, b
	}
	for ; b != nil; b = b.parent {
		b.unlink()
		b.older, b.newer = c.ring.older, &c.ring
		b.older.newer, c.ring.older = b, b
	}
	return held
}

func (c *lru) evict(dst []kv.EngineHash, capacity int) []kv.EngineHash {
	for len(c.blocks) > capacity {
		b := c.ring.newer
		b.unlink()
		delete(c.blocks, b.name)
		dst = append(dst, b.name)
	}
	return dst
}

func (b *lruBlock) unlink() { b.older.newer, b.newer.older = b.newer, b.older }
