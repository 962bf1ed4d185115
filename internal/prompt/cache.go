package prompt

import (
	"container/list"
	"slices"
	"sync"

	"github.com/stoker-llm/stoker/kv"
)

// DefaultCacheBytes holds about 500 conversations of 100,000 tokens in blocks of 16.
const DefaultCacheBytes = 64 << 20

const (
	// maxChain bounds the runs that one prompt's hashes are gathered from.
	maxChain = 32
	// probesPerLock bounds how long a prompt of very many pieces holds the lock.
	probesPerLock = 256
	// What a run and a mark cost beside their hashes and tokens, table included.
	runOverhead  = 192
	markOverhead = 144
)

// A Cache remembers the block hashes of prompts up to their special tokens, so
// that a conversation's next turn costs only its new text. It keeps no text,
// and no tokens but those of a last partial block. It is safe for concurrent use.
type Cache struct {
	maxBytes int

	mu     sync.Mutex
	places map[uint64]place
	// runs has the most recently used in front. A run is always behind its
	// parent, so it leaves first and never keeps an evicted one in memory.
	runs  list.List
	stats CacheStats
}

// CacheStats describes a Cache.
type CacheStats struct {
	Bytes        int
	Hits, Misses uint64 // of prompts long enough to look up
	// SkippedTokens counts the tokens that did not have to be made again.
	SkippedTokens uint64
}

// A run holds the hashes that one request added to a prompt. Only entry changes.
type run struct {
	parent *run // holds the hashes before start, or nil
	start  int
	hashes []kv.LocalHash
	marks  []mark
	depth  int
	bytes  int
	entry  *list.Element // nil once evicted
}

// A mark is the state of tokenizing and hashing at a cut.
type mark struct {
	key    uint64 // of the chunk that holds the cut
	offset int    // of the cut in that chunk's text
	blocks int
	tail   []uint32 // the tokens after those blocks
	images []image  // those before the cut; a run's marks share one array
}

// A place names a mark. The zero place is the start of a prompt.
type place struct {
	run   *run
	index int
}

// NewCache returns a cache that grows to maxBytes, or to DefaultCacheBytes if
// that is 0, and then forgets the least recently used prompts. Hashers of
// different models may share it.
func NewCache(maxBytes int) *Cache {
	if maxBytes == 0 {
		maxBytes = DefaultCacheBytes
	}
	return &Cache{maxBytes: maxBytes, places: map[uint64]place{}}
}

// Stats returns the cache's size and counts.
func (c *Cache) Stats() CacheStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stats
}

// find returns the mark of the last key that has one, and that key's index.
func (c *Cache) find(keys []uint64) (place, int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, key := range slices.Backward(keys) {
		if p, ok := c.places[key]; ok {
			return p, i
		}
		if i%probesPerLock == probesPerLock-1 {
			c.mu.Unlock()
			c.mu.Lock() // Others get their turn in between.
		}
	}
	return place{}, 0
}

// hashes returns a copy of the hashes up to p, with the given capacity.
func (p place) hashes(capacity int) []kv.LocalHash {
	end := 0
	if p.run != nil {
		end = p.run.marks[p.index].blocks
	}
	all := make([]kv.LocalHash, end, capacity)
	for r := p.run; r != nil; r, end = r.parent, r.start {
		copy(all[r.start:end], r.hashes)
	}
	return all
}

// add records the use of a place, and the marks of the prompt that went on
// from it. It keeps marks, and copies what it needs of hashes.
func (c *Cache) add(from place, marks []mark, hashes []kv.LocalHash, skippedTokens int) {
	r := newRun(from, marks, hashes)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stats.SkippedTokens += uint64(skippedTokens)
	if from.run == nil {
		c.stats.Misses++
	} else {
		c.stats.Hits++
	}
	// One prompt may not push out more than a quarter of the others.
	if r != nil && r.bytes <= c.maxBytes/4 && (r.parent == nil || r.parent.entry != nil) {
		r.entry = c.runs.PushFront(r)
		c.stats.Bytes += r.bytes
		for i := range marks {
			c.places[marks[i].key] = place{r, i}
		}
	}
	for used := from.run; used != nil; used = used.parent {
		if used.entry != nil {
			c.runs.MoveToFront(used.entry)
		}
	}
	for c.stats.Bytes > c.maxBytes {
		c.evict(c.runs.Back().Value.(*run))
	}
}

// newRun returns nil if there are no marks.
func newRun(from place, marks []mark, hashes []kv.LocalHash) *run {
	if len(marks) == 0 {
		return nil
	}
	r := &run{marks: marks}
	if from.run != nil && from.run.depth < maxChain {
		r.parent, r.start, r.depth = from.run, from.run.marks[from.index].blocks, from.run.depth+1
	}
	r.hashes = slices.Clone(hashes[r.start:marks[len(marks)-1].blocks])
	r.bytes = runOverhead + 8*cap(r.hashes) + 16*cap(marks[0].images)
	for i := range marks {
		r.bytes += markOverhead + 4*cap(marks[i].tail)
	}
	return r
}

func (c *Cache) evict(r *run) {
	c.runs.Remove(r.entry)
	r.entry = nil
	c.stats.Bytes -= r.bytes
	for i := range r.marks {
		if key := r.marks[i].key; c.places[key].run == r {
			delete(c.places, key)
		}
	}
}
