package index

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/stoker-llm/stoker/kv"
)

// A claim is what is predicted for one source in one node of the tree. It
// reaches as far as its furthest mark.
type claim struct {
	owner  *forecast
	node   *node
	parent *claim // the owner's claim on the node's parent
	marks  [layers][]mark
}

// A layer separates kept prompts, which alone count toward a source's capacity, from the others.
type layer int

const (
	passing layer = iota
	kept
	layers
)

// A mark counts the prompts that end at a position, and the claims that branch off there.
type mark struct {
	at, count int32
	whole     int32       // of those prompts, the ones that have not been shortened
	kept      *prediction // the kept prompt that ends here, if any
}

type claimKey struct {
	owner *forecast
	node  *node
}

// claimBytes allows for two marks and an entry in Predictions.claims.
const claimBytes = int(unsafe.Sizeof(claim{}) + 2*unsafe.Sizeof(mark{}) + 2*unsafe.Sizeof(claimKey{}))

// end returns the position of the furthest mark of a layer, or the node's start.
func (c *claim) end(l layer) int32 {
	if marks := c.marks[l]; len(marks) > 0 {
		return marks[len(marks)-1].at
	}
	return c.node.start()
}

func (c *claim) search(l layer, at int32) (int, bool) {
	return slices.BinarySearchFunc(c.marks[l], at, func(m mark, at int32) int { return cmp.Compare(m.at, at) })
}

// claimPath puts a prompt in the tree, and returns the claim on its last node,
// which the caller must mark.
func (p *Predictions) claimPath(owner *forecast, prompt []kv.LocalHash) *claim {
	var c *claim
	for node, at := &p.tree.root, 0; at < len(prompt); {
		next, n, grown := p.tree.place(node, int32(at), prompt[at:])
		if node, at = next, at+n; grown != nil {
			p.hold(owner, node, int32(at), grown)
		}
		key, parent := claimKey{owner, node}, c
		if c = p.claims[key]; c == nil {
			c = &claim{owner: owner, node: node, parent: parent}
			p.claims[key] = c
		}
	}
	return c
}

func (p *Predictions) hold(owner *forecast, n *node, end int32, grown []kv.LocalHash) {
	p.tree.hold(n, &holder{worker: owner.source.Worker, rank: owner.source.Rank, end: end}, grown)
}

// mark adds delta, which is 1 or -1, to the mark at a position. A claim's first
// mark in a layer marks its parent, and its last unmarks it.
func (p *Predictions) mark(c *claim, l layer, at, delta int32) {
	for ; c != nil; c, at = c.parent, c.node.start() {
		had, oldKept, oldEnd := len(c.marks[l]) > 0, c.end(kept), max(c.end(passing), c.end(kept))
		i, found := c.search(l, at)
		if !found {
			c.marks[l] = slices.Insert(c.marks[l], i, mark{at: at})
		}
		if c.marks[l][i].count += delta; c.marks[l][i].count == 0 {
			c.marks[l] = slices.Delete(c.marks[l], i, i+1)
		}

		end := max(c.end(passing), c.end(kept))
		c.owner.keptBlocks += int(c.end(kept) - oldKept)
		c.owner.blocks += int(end - oldEnd)
		p.blocks += int(end - oldEnd)
		p.stored += uint64(max(end-oldEnd, 0))
		if end == c.node.start() {
			p.tree.release(c.node, c.owner.source, 0)
			delete(p.claims, claimKey{c.owner, c.node})
		} else if end != oldEnd {
			p.hold(c.owner, c.node, end, nil)
		}
		if had == (len(c.marks[l]) > 0) {
			return
		}
	}
}

// shorten takes up to n blocks off the end of a prediction. It ends the
// prediction once the others of its layer cover all that is left.
func (p *Predictions) shorten(e *prediction, n int) {
	for n > 0 {
		c, marks := e.claim, e.claim.marks[e.layer]
		last := len(marks) - 1
		if marks[last].at > e.end || marks[last].count > 1 {
			p.end(e)
			return
		}
		floor := c.node.start()
		if last > 0 {
			floor = marks[last-1].at
		}
		end := e.end - int32(min(n, int(e.end-floor)))
		if end == 0 || last > 0 && end == floor {
			p.end(e)
			return
		}
		if end == c.node.start() {
			c = c.parent
		}
		n -= int(e.end - end)
		if !p.move(e, c, e.layer, end) {
			p.end(e)
			return
		}
	}
}

// move gives a prediction another end or layer. It does nothing and reports
// false if a kept prompt ends there already.
func (p *Predictions) move(e *prediction, c *claim, l layer, end int32) bool {
	if l == kept && c.keptAt(end) != nil {
		return false
	}
	p.mark(c, l, end, 1)
	p.unmark(e)
	if end != e.end {
		e.whole = 0
	}
	e.claim, e.layer, e.end = c, l, end
	m := e.mark()
	if m.whole += e.whole; l == kept {
		m.kept = e
	}
	return true
}

// mark returns the mark at the prediction's end.
func (e *prediction) mark() *mark {
	i, _ := e.claim.search(e.layer, e.end)
	return &e.claim.marks[e.layer][i]
}

// lastWhole returns the greatest position up to limit at which a whole prompt ends, or 0.
func (c *claim) lastWhole(limit int32) (at int32) {
	for l, marks := range c.marks {
		i, _ := c.search(layer(l), limit+1)
		for i > 0 && marks[i-1].whole == 0 {
			i--
		}
		if i > 0 {
			at = max(at, marks[i-1].at)
		}
	}
	return at
}

func (p *Predictions) unmark(e *prediction) {
	m := e.mark()
	m.whole, m.kept = m.whole-e.whole, nil
	p.mark(e.claim, e.layer, e.end, -1)
}

// keptAt returns the kept prompt that ends at a position, or nil.
func (c *claim) keptAt(at int32) *prediction {
	if i, found := c.search(kept, at); found {
		return c.marks[kept][i].kept
	}
	return nil
}
