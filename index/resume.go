package index

import (
	"math/bits"
	"slices"

	"github.com/stoker-llm/stoker/kv"
)

// A Resume asks how much of a prefix one source of a hybrid model can reuse.
// Such an engine resumes a prompt only where it has kept a [kv.State].
type Resume struct {
	kv.Source
	// Blocks is the length of the prefix. A query lowers it to the answer.
	Blocks int
	// Only the states of every Stride-th block count. The prefix must end with Window of
	// them in a row, or have them all. Zero means 1 for both.
	Window, Stride int
	// Host and Disk are results. They are those of a Match, within the prefix, of the chains
	// that the source holds apart from the device's: under other engine hashes, as a store does.
	Host, Disk int
}

// Resume answers queries about one prompt. It does not check that a source has
// the blocks themselves, which Match tells.
func (x *Index) Resume(queries []Resume, prompt []kv.LocalHash) {
	x.tree.readers.RLock()
	defer x.tree.readers.RUnlock()
	var room [32]stretch
	path := x.tree.stretches(room[:0], prompt)
	for i := range queries {
		q := &queries[i]
		apart := Match{}
		for _, s := range path {
			for j, _ := s.node.search(q.Source, 0); j < len(s.node.holders) && s.node.holders[j].source() == q.Source; j++ {
				if h := &s.node.holders[j]; h.depth[kv.Device] == 0 {
					apart.raise(h, min(s.end, int32(min(q.Blocks, len(prompt)))))
				}
			}
		}
		q.Host, q.Disk = apart.Host, apart.Disk
		states := stateReader{tree: &x.tree, path: path, source: q.Source, stride: max(q.Stride, 1)}
		q.Blocks = states.resume(min(q.Blocks, len(prompt)), max(q.Window, 1))
	}
}

// Resume lowers each query's Blocks to the longest prompt recorded for its source
// that is, as a whole, the start of this one. It reads neither Window nor Stride,
// and goes by the time of the latest Match.
func (p *Predictions) Resume(queries []Resume, prompt []kv.LocalHash) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var room [32]stretch
	path := p.tree.stretches(room[:0], prompt)
	for i := range queries {
		q := &queries[i]
		owner, limit := p.sources[q.Source], int32(min(q.Blocks, len(prompt)))
		q.Blocks = 0
		for n := len(path) - 1; n >= 0 && owner != nil && q.Blocks == 0; n-- {
			if c := p.claims[claimKey{owner, path[n].node}]; c != nil {
				q.Blocks = int(c.lastWhole(min(limit, path[n].end)))
			}
		}
	}
}

// A stretch is the part of a prompt that lies in one node, up to a position.
type stretch struct {
	node *node
	end  int32
}

func (t *tree) stretches(dst []stretch, prompt []kv.LocalHash) []stretch {
	for n, end := range t.path(prompt) {
		dst = append(dst, stretch{n, end})
	}
	return dst
}

// A stateReader finds one source's states on a prompt's path, from its end to its start.
type stateReader struct {
	tree   *tree
	path   []stretch
	source kv.Source
	stride int
	sets   []stateSet // those of the path's last node, once read
	read   bool
}

func (r *stateReader) resume(limit, window int) int {
	end, found := 0, 0
	for at := r.lastCounted(limit); at > 0; {
		if found == 0 {
			end = at
		}
		if found++; found == window || at == r.stride {
			return end
		}
		want := at - r.stride
		if at = r.lastCounted(want); at != want {
			found = 0
		}
	}
	return 0
}

// lastCounted is last for the positions that the stride divides.
func (r *stateReader) lastCounted(limit int) (at int) {
	for at = r.last(limit); at%r.stride != 0; {
		at = r.last(at - at%r.stride)
	}
	return at
}

// last returns the greatest position up to limit at which a state ends, or 0. No call's limit is above the last result.
func (r *stateReader) last(limit int) int {
	for ; len(r.path) > 0; r.path, r.read = r.path[:len(r.path)-1], false {
		s, best := r.path[len(r.path)-1], int32(0)
		if limit <= int(s.node.start()) {
			continue
		}
		if !r.read {
			r.sets, r.read = r.tree.states[stateKey{s.node, r.source}], true
		}
		for i := range r.sets {
			best = max(best, r.sets[i].last(min(int32(limit), s.end)))
		}
		if best > 0 {
			return int(best)
		}
	}
	return 0
}

// A stateSet says which blocks of one run have a state. The tree's copy never changes.
type stateSet struct {
	id    uint32
	start int32
	words []uint64 // a bit for each block, with no zero word at the end
}

type stateKey struct {
	node   *node
	source kv.Source
}

// stateSetBytes allows for the run's set, the tree's, and an entry in tree.states.
const stateSetBytes = 160

func (s *stateSet) set(offset int32, on bool) {
	word, bit := int(offset/64), uint64(1)<<(offset%64)
	if on {
		s.words = append(s.words, make([]uint64, max(word+1-len(s.words), 0))...)
		s.words[word] |= bit
	} else if word < len(s.words) {
		s.words[word] &^= bit
		s.trim()
	}
}

// cut keeps the bits of the first n blocks.
func (s *stateSet) cut(n int) {
	if word := n / 64; word < len(s.words) {
		s.words = s.words[:word+1]
		s.words[word] &= 1<<(n%64) - 1
		s.trim()
	}
}

func (s *stateSet) trim() {
	for n := len(s.words); n > 0 && s.words[n-1] == 0; n-- {
		s.words = s.words[:n-1]
	}
}

// last returns the greatest position up to limit at which a block with a state ends, or 0.
func (s *stateSet) last(limit int32) int32 {
	for n := min(int(limit-s.start), 64*len(s.words)); n > 0; n = (n - 1) / 64 * 64 {
		if word := s.words[(n-1)/64] << (63 - (n-1)%64); word != 0 {
			return s.start + int32(n-bits.LeadingZeros64(word))
		}
	}
	return 0
}

// setState notes whether a block of r has a state.
func (r *run) setState(offset int32, on bool) {
	if r.states == nil {
		r.states = &stateSet{id: r.id, start: r.start}
	}
	r.states.set(offset, on)
}

// publishStates makes the tree agree with the states of r. The caller holds writer.
func (t *tree) publishStates(source kv.Source, r *run) {
	key := stateKey{r.node, source}
	sets := t.states[key]
	if i := slices.IndexFunc(sets, func(s stateSet) bool { return s.id == r.id }); i >= 0 {
		if slices.Equal(sets[i].words, r.states.words) {
			return
		}
		sets = slices.Concat(sets[:i], sets[i+1:])
	}
	if len(r.states.words) > 0 {
		sets = append(slices.Clip(sets), stateSet{r.id, r.start, slices.Clone(r.states.words)})
	} else {
		r.states = nil
	}

	t.readers.Lock()
	defer t.readers.Unlock()
	if len(sets) == 0 {
		delete(t.states, key)
		return
	}
	if t.states == nil {
		t.states = map[stateKey][]stateSet{}
	}
	t.states[key] = sets
}
