package index

import (
	"container/heap"
	"container/list"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/stoker-llm/stoker/kv"
)

// Predictions knows which prompts were sent to which source.
type Predictions struct {
	maxBlocks int

	mu       sync.Mutex // stands in for the tree's writer lock too
	tree     tree
	sources  map[kv.Source]*forecast
	claims   map[claimKey]*claim
	all      list.List // of *prediction, the oldest first
	expiring deadlines
	blocks   int
	stored   uint64
	dropped  uint64
}

// A Prediction says how many leading blocks of a prompt one source should have.
type Prediction struct {
	kv.Source
	Blocks int
}

// A Ticket names a recorded prompt to the Predictions that gave it. The zero
// Ticket names none, and neither does one that was dropped, kept, has expired
// or has lost its source: passing those does nothing.
type Ticket struct{ prediction *prediction }

// A forecast is all that is predicted for one source.
type forecast struct {
	source     kv.Source
	prompts    [layers]list.List // of *prediction, the oldest first
	blocks     int
	keptBlocks int
	capacity   int // 0 when unknown
}

type prediction struct {
	claim    *claim // on the prompt's last node; nil once the prediction has ended
	end      int32
	whole    int32 // 1 until it is shortened
	layer    layer
	deadline time.Time
	slot     int // in Predictions.expiring, or -1

	inAll, inSource *list.Element
}

const predictionBytes = int(unsafe.Sizeof(prediction{}) + 2*unsafe.Sizeof(list.Element{}))

// NewPredictions returns an empty Predictions.
func NewPredictions(config Config) *Predictions {
	return &Predictions{maxBlocks: config.maxBlocks(), sources: map[kv.Source]*forecast{}, claims: map[claimKey]*claim{}}
}

// Record predicts that a source has a prompt, which it copies. The prediction
// lasts until Expire, Keep or Drop says otherwise.
func (p *Predictions) Record(source kv.Source, prompt []kv.LocalHash) Ticket {
	if len(prompt) == 0 {
		return Ticket{}
	}
	prompt = prompt[:min(len(prompt), p.maxBlocks)]
	p.mu.Lock()
	defer p.mu.Unlock()
	owner := p.open(source)
	e := &prediction{claim: p.claimPath(owner, prompt), end: int32(len(prompt)), whole: 1, slot: -1}
	p.mark(e.claim, passing, e.end, 1)
	e.mark().whole++
	e.inAll, e.inSource = p.all.PushBack(e), owner.prompts[passing].PushBack(e)

	blocks := p.blocks
	for p.blocks > p.maxBlocks {
		p.shorten(oldest(&p.all), p.blocks-p.maxBlocks)
	}
	if p.all.Len() > p.maxBlocks {
		p.end(oldest(&p.all))
	}
	p.dropped += uint64(blocks - p.blocks)
	return Ticket{e}
}

// Expire ends a prediction at the first Match whose time is at or after at.
// Until then the Ticket may be used again.
func (p *Predictions) Expire(t Ticket, at time.Time) {
	p.with(t, func(e *prediction) {
		if e.deadline = at; e.slot < 0 {
			heap.Push(&p.expiring, e)
		} else {
			heap.Fix(&p.expiring, e.slot)
		}
	})
}

// Keep makes a prediction last until later kept prompts push it out of the
// source's capacity: the least recently kept blocks go first, from the end of a
// prompt inward.
func (p *Predictions) Keep(t Ticket) {
	p.with(t, func(e *prediction) {
		owner := e.claim.owner
		if same := e.claim.keptAt(e.end); same != nil {
			p.end(same)
		}
		p.unlist(e)
		p.move(e, e.claim, kept, e.end)
		e.inAll, e.inSource = p.all.PushBack(e), owner.prompts[kept].PushBack(e)
		p.evict(owner)
	})
}

// Drop ends a prediction now.
func (p *Predictions) Drop(t Ticket) { p.with(t, p.end) }

// SetCapacity sets how many blocks of kept prompts a source has room for. Zero,
// the default, leaves only MaxBlocks to bound them.
func (p *Predictions) SetCapacity(source kv.Source, blocks int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	owner := p.open(source)
	owner.capacity = blocks
	p.evict(owner)
}

// Match appends to dst every source that is predicted to have the start of a
// prompt, ordered by worker and then rank.
func (p *Predictions) Match(dst []Prediction, now time.Time, prompt []kv.LocalHash) []Prediction {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.expiring) > 0 && !p.expiring[0].deadline.After(now) {
		p.end(p.expiring[0])
	}
	base := len(dst)
	for n, end := range p.tree.path(prompt) {
		if n.start() == 0 {
			dst = appendPredictions(dst, n.holders, end)
		} else {
			raisePredictions(dst[base:], n.holders, end)
		}
	}
	return dst
}

func appendPredictions(dst []Prediction, holders []holder, end int32) []Prediction {
	dst = slices.Grow(dst, len(holders))
	added := dst[len(dst):][:len(holders)]
	for i := range holders {
		h, m := &holders[i], &added[i]
		m.Worker, m.Rank, m.Blocks = h.worker, h.rank, int(min(h.end, end))
	}
	return dst[:len(dst)+len(holders)]
}

// raisePredictions lengthens the predictions of the sources that hold a later node, each of which has one.
func raisePredictions(found []Prediction, holders []holder, end int32) {
	for i, at := 0, 0; i < len(holders); i, at = i+1, at+1 {
		h := &holders[i]
		if found[at].Source != h.source() {
			at = len(found) - len(seek(found[at:], h.source(), func(m *Prediction) kv.Source { return m.Source }))
		}
		found[at].Blocks = int(min(h.end, end))
	}
}

// Blocks returns how many distinct blocks were predicted for a source, as of the latest Match's time.
func (p *Predictions) Blocks(source kv.Source) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if owner := p.sources[source]; owner != nil {
		return owner.blocks
	}
	return 0
}

// RemoveRank forgets one source's predictions and its capacity.
func (p *Predictions) RemoveRank(source kv.Source) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if owner := p.sources[source]; owner != nil {
		p.remove(owner)
	}
}

// RemoveWorker does as RemoveRank for every rank of a worker.
func (p *Predictions) RemoveWorker(worker kv.WorkerID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for source, owner := range p.sources {
		if source.Worker == worker {
			p.remove(owner)
		}
	}
}

// Stats returns the current figures. Orphans, Unknown and Invalid are always zero.
func (p *Predictions) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Stats{
		Blocks:  p.blocks,
		Bytes:   p.tree.size() + len(p.claims)*claimBytes + p.all.Len()*predictionBytes,
		Stored:  p.stored,
		Removed: p.stored - p.dropped - uint64(p.blocks),
		Dropped: p.dropped,
	}
}

func (p *Predictions) open(source kv.Source) *forecast {
	owner := p.sources[source]
	if owner == nil {
		owner = &forecast{source: source}
		p.sources[source] = owner
	}
	return owner
}

// with calls change under the lock if the ticket still names a prediction.
func (p *Predictions) with(t Ticket, change func(*prediction)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if e := t.prediction; e != nil && e.claim != nil && e.layer == passing {
		change(e)
	}
}

func (p *Predictions) evict(owner *forecast) {
	for owner.capacity > 0 && owner.keptBlocks > owner.capacity {
		p.shorten(oldest(&owner.prompts[kept]), owner.keptBlocks-owner.capacity)
	}
}

func (p *Predictions) remove(owner *forecast) {
	for l := range layers {
		for owner.prompts[l].Len() > 0 {
			p.end(oldest(&owner.prompts[l]))
		}
	}
	delete(p.sources, owner.source)
}

func (p *Predictions) end(e *prediction) {
	p.unlist(e)
	p.unmark(e)
	e.claim = nil
}

func (p *Predictions) unlist(e *prediction) {
	p.all.Remove(e.inAll)
	e.claim.owner.prompts[e.layer].Remove(e.inSource)
	if e.slot >= 0 {
		heap.Remove(&p.expiring, e.slot)
	}
}

func oldest(predictions *list.List) *prediction { return predictions.Front().Value.(*prediction) }

// deadlines is a heap of predictions, with the first to expire on top.
type deadlines []*prediction

func (d deadlines) Len() int           { return len(d) }
func (d deadlines) Less(i, j int) bool { return d[i].deadline.Before(d[j].deadline) }

func (d deadlines) Swap(i, j int) {
	d[i], d[j] = d[j], d[i]
	d[i].slot, d[j].slot = i, j
}

func (d *deadlines) Push(x any) {
	e := x.(*prediction)
	e.slot, *d = len(*d), append(*d, e)
}

func (d *deadlines) Pop() any {
	last := len(*d) - 1
	e := (*d)[last]
	e.slot, *d = -1, slices.Delete(*d, last, last+1)
	return e
}
