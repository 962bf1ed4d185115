package tokenizer

import (
	"math/bits"
	"slices"
)

const (
	// mergeWindow is how many symbols of a long word are merged at a time.
	mergeWindow = 256
	noRank      = 1<<rankBits - 1
)

// A merger holds the buffers for merging words. The zero value is ready.
type merger struct {
	symbols []uint32
	parts   []part
	// tree is a tournament: leaf i holds the rank of merging part i with the
	// next, above i itself, and each other node holds the lesser of its two children.
	tree   []uint64
	starts []uint32
	// lastRank is the rank of the last rule that merge applied, or noRank.
	lastRank uint32
}

// A part is a token in a linked list, at the index of its first symbol.
type part struct{ id, prev, next uint32 }

// appendMerged appends the tokens that merging makes of m.symbols.
func (m *merger) appendMerged(dst []uint32, rules *merges) []uint32 {
	switch n := len(m.symbols); {
	case n <= 1:
		return append(dst, m.symbols...)
	case n > mergeWindow:
		return m.appendLong(dst, rules)
	}
	parts := m.merge(rules, m.symbols)
	for i := uint32(0); int(i) < len(parts); i = parts[i].next {
		dst = append(dst, parts[i].id)
	}
	return dst
}

// merge joins the pair of lowest rank, leftmost first, until none is left. It
// returns the list of tokens, which starts at index 0.
func (m *merger) merge(rules *merges, symbols []uint32) []part {
	n := uint32(len(symbols))
	leaves := uint32(1) << bits.Len32(n-1)
	m.parts, m.tree = slices.Grow(m.parts[:0], int(n)), slices.Grow(m.tree[:0], 2*int(leaves))
	parts, tree := m.parts[:n], m.tree[:2*leaves]
	const none = noRank << 32
	for i, id := range symbols {
		parts[i] = part{id, uint32(i) - 1, uint32(i) + 1}
	}
	for i := range n - 1 {
		tree[leaves+i] = uint64(rules.rank(symbols[i], symbols[i+1]))<<32 | uint64(i)
	}
	for i := n - 1; i < leaves; i++ {
		tree[leaves+i] = none
	}
	for i := leaves - 1; i > 0; i-- {
		tree[i] = min(tree[2*i], tree[2*i+1])
	}
	set := func(i, rank uint32) {
		best := uint64(rank)<<32 | uint64(i)
		for node := leaves + i; node > 1; node /= 2 {
			tree[node] = best
			best = min(best, tree[node^1])
		}
		tree[1] = best
	}
	for m.lastRank = noRank; tree[1] < none; {
		m.lastRank = uint32(tree[1] >> 32)
		i := uint32(tree[1])
		p := &parts[i]
		gone := p.next
		p.id, p.next = rules.made(m.lastRank), parts[gone].next
		before, after := uint32(noRank), uint32(noRank)
		if i > 0 {
			before = rules.rank(parts[p.prev].id, p.id)
		}
		if p.next < n {
			parts[p.next].prev = i
			after = rules.rank(p.id, parts[p.next].id)
		}
		set(gone, noRank)
		set(i, after)
		if i > 0 {
			set(p.prev, before)
		}
	}
	return parts
}

// appendLong merges m.symbols a window at a time, which keeps the work in cache.
//
// A list of tokens is the right one if each neighbouring pair, merged alone,
// would stay that pair. So a window starts some tokens back, and if its first
// token comes out as it did before, the two lists join there. If not, it starts
// twice as far back. It also reaches as far forward as back, so the time stays n log n.
func (m *merger) appendLong(dst []uint32, rules *merges) []uint32 {
	base := len(dst)
	// Growing step by step would leave a huge word's buffers behind several times over.
	dst = slices.Grow(dst, len(m.symbols))
	m.starts = slices.Grow(m.starts[:0], len(m.symbols)) // the first symbol of each token in dst[base:]
	for done, back := 0, 2; done < len(m.symbols); {
		keep, start := max(len(m.starts)-back, 0), 0
		if keep > 0 {
			start = int(m.starts[keep])
		}
		end := min(done+max(mergeWindow, 4*(done-start)), len(m.symbols))
		parts := m.merge(rules, m.symbols[start:end])
		if keep > 0 && parts[0].id != dst[base+keep] {
			back *= 2
			continue
		}
		dst, m.starts = dst[:base+keep], m.starts[:keep]
		for i := uint32(0); int(i) < len(parts); i = parts[i].next {
			dst, m.starts = append(dst, parts[i].id), append(m.starts, uint32(start)+i)
		}
		done, back = end, 2
	}
	return dst
}
