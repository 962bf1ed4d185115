package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// A Read asks for what the link brings in batchTime or in a round trip, up to maxBatchBytes, and for at least a block.
	batchTime     = 10 * time.Millisecond
	maxBatchBytes = 8 << 20
	// readsAhead is how many Reads wait on a connection behind the one that is being answered.
	readsAhead = 1
	// One connection keeps one core busy at each end. A fetch takes another for each
	// laneBytes, if the link is faster than laneSpeed and there are coresPerLane to spare.
	laneBytes, laneSpeed, coresPerLane = 32 << 20, 500e6, 2
)

// A purpose is the reason for a fetch, and an outcome how it ended. Both are labels of metrics.
type (
	purpose string
	outcome string
)

const (
	forRequest purpose = "request"
	forDrain   purpose = "drain"
	forWarming purpose = "warm"

	done        outcome = "done"
	missing     outcome = "missing"
	declined    outcome = "declined"
	abandoned   outcome = "abandoned"
	noRoom      outcome = "no_room"
	damaged     outcome = "damaged"
	failed      outcome = "failed"
	unreachable outcome = "unreachable"
)

var (
	errMissing  = errors.New("the peer lacks the blocks")
	errDeclined = errors.New("the blocks would come too late")
)

// wanted is what a hint asks for.
type wanted struct {
	space store.Space
	tip   kv.SequenceHash
}

// A fetch brings one prefix over one link.
type fetch struct {
	link    *link
	purpose purpose
	arrival *store.Arrival
	space   store.Space
	chain   []store.Entry
	keys    []store.Key
	// owed is this fetch's part of the link's promised bytes. The node's mu guards it.
	owed int64
}

// Fetch is part of store.Peers.
func (n *Node) Fetch(space store.Space, hint gauge.Prefetch, deadline time.Time) {
	what := wanted{space, hint.Tip}
	l := n.beginFetch(what, hint.From)
	if l == nil {
		return
	}
	ctx, cancel := context.WithDeadline(n.life, deadline)
	// The arrival exists before the next hint is read, so that a lookup finds it as early as can be.
	arrival, err := n.store.Expect(ctx, store.Want{Space: space, Live: true, Keep: deadline})
	go func() {
		defer n.tasks.Done()
		defer cancel()
		f := &fetch{link: l, purpose: forRequest, arrival: arrival, space: space}
		if err == nil {
			err = f.runLive(hint.Tip, deadline)
		}
		n.mu.Lock()
		delete(n.fetching, what)
		n.mu.Unlock()
		if arrived, result := f.end(err); arrived > 0 && result == done {
			f.tellTaken()
		}
		n.store.LinksChanged(false)
	}()
}

// beginFetch returns the link to fetch over, with a task added for it, or nil if there is no fetch to make.
func (n *Node) beginFetch(what wanted, from string) *link {
	news := false
	defer func() {
		if news {
			n.store.LinksChanged(true)
		}
	}()
	n.mu.Lock()
	defer n.mu.Unlock()
	l := n.linkTo(from)
	switch {
	case n.fetching[what] || n.life.Err() != nil || from == n.hello.ID:
		return nil
	case l != nil && l.up():
		n.fetching[what], l.fetchedAt = true, time.Now()
		n.tasks.Add(1)
		return l
	case l == nil && idPattern.MatchString(from):
		news = n.noteStranger(from)
	}
	n.metrics.fetches.WithLabelValues(string(forRequest), string(unreachable)).Inc()
	return nil
}

func (f *fetch) runLive(tip kv.SequenceHash, deadline time.Time) error {
	l, n, ctx := f.link, f.link.node, f.arrival.Context()
	if err := f.list(kindFind, le.AppendUint64(appendSpace(nil, f.space), uint64(tip))); err != nil {
		return err
	}
	if len(f.chain) < store.MaxChain && f.chain[len(f.chain)-1].Sequence != tip {
		return fmt.Errorf("%w: it lists another prefix than was asked for", errMalformed)
	}
	stored := f.arrival.Name(f.keys, 0)
	bytes := int64(len(f.keys)-stored) * int64(f.space.BlockBytes)
	if bytes == 0 {
		return nil
	}

	n.mu.Lock()
	needed := l.estimate(bytes)
	late := !l.up() || needed > time.Until(deadline)
	if late {
		l.doubted = true
	} else {
		f.owed, l.promised = bytes, l.promised+bytes
	}
	n.mu.Unlock()
	if late {
		return errDeclined
	}
	f.arrival.Promise(needed)
	// Fetches take turns, since sharing the link would make every one of them late.
	if !acquire(ctx, l.turn) {
		return context.Cause(ctx)
	}
	defer func() { <-l.turn }()
	return f.transfer(bytes)
}

// list asks for the prefix's blocks.
func (f *fetch) list(k kind, request []byte) error {
	err := f.link.use(f.arrival.Context(), func(c *conn) error {
		body, err := c.call(k, request, store.MaxChain*entrySize)
		if err == nil {
			f.chain, err = parseChain(body)
		}
		return err
	})
	if err == nil && len(f.chain) == 0 {
		return errMissing
	}
	f.keys = make([]store.Key, len(f.chain))
	for i, entry := range f.chain {
		f.keys[i] = entry.Key
	}
	return err
}

// transfer brings the blocks that the store lacks, which are about so many bytes.
func (f *fetch) transfer(bytes int64) error {
	l, n := f.link, f.link.node
	n.mu.Lock()
	speed, latency := l.speed(), l.latency
	n.mu.Unlock()
	batch := min(int(min(speed*max(batchTime, latency).Seconds(), maxBatchBytes))/int(f.space.BlockBytes), maxReadBlocks)
	count := 1
	if f.purpose == forRequest {
		count = max(min(int(bytes/laneBytes), lanesFor(speed)), 1)
	}
	var lanes sync.WaitGroup
	errs := make([]error, count)
	for i := range errs {
		lanes.Go(func() { errs[i] = f.lane(batch) })
	}
	lanes.Wait()
	// A lane that fails stops the arrival, and so the others.
	var first error
	for _, err := range errs {
		if first == nil || err != nil && errors.Is(first, store.ErrIncomplete) {
			first = err
		}
	}
	return first
}

// lanesFor returns the most connections that a fetch takes on a link of so many bytes a second.
func lanesFor(speed float64) int {
	if speed <= laneSpeed {
		return 1
	}
	return max(min(runtime.GOMAXPROCS(0)/coresPerLane, maxLanes), 1)
}

// lane reads batches over one connection, until none is left.
func (f *fetch) lane(batchBlocks int) error {
	var stopped, failure error
	err := f.link.use(f.arrival.Context(), func(c *conn) error {
		batches := make(chan *store.Batch, readsAhead)
		var broken atomic.Bool
		go func() {
			defer close(batches)
			for !broken.Load() {
				var b *store.Batch
				if b, stopped = f.arrival.Reserve(batchBlocks); b == nil {
					return
				}
				f.account(func(m *meter) { m.asked() })
				request := append(appendSpace(nil, f.space), bit(f.purpose == forRequest))
				if c.send(kindRead, appendKeys(request, f.keys[b.First:][:len(b.Buffers)])) != nil {
					c.Close() // The read then fails too, and says why.
				}
				batches <- b
			}
		}()
		for b := range batches {
			good, bytes := 0, 0
			if !broken.Load() {
				var err error
				if good, bytes, err = f.receive(c, b); err != nil && f.arrival.Context().Err() == nil {
					failure = err
				}
			}
			if good < len(b.Buffers) {
				broken.Store(true)
				c.Close()
			}
			f.account(func(m *meter) {
				m.answered(bytes)
				paid := min(int64(bytes), f.owed)
				f.owed, m.promised = f.owed-paid, m.promised-paid
			})
			f.link.node.metrics.received.Add(float64(good) * float64(f.space.BlockBytes))
			b.Done(f.chain[b.First:][:good])
		}
		if broken.Load() {
			return store.ErrIncomplete
		}
		return nil
	})
	return cmp.Or(failure, err, stopped)
}

// account changes the link's meter, if the fetch is one that it counts.
func (f *fetch) account(change func(*meter)) {
	if n := f.link.node; f.purpose == forRequest {
		n.mu.Lock()
		defer n.mu.Unlock()
		change(&f.link.meter)
	}
}

// receive reads the reply to a Read. It fails unless every block of the batch is good.
func (f *fetch) receive(c *conn, b *store.Batch) (good, bytes int, err error) {
	body, err := c.receive(kindRead, 4, c.patience)
	if err != nil {
		return 0, 0, err
	}
	if len(body) != 4 || int(le.Uint32(body)) > len(b.Buffers) {
		return 0, 0, fmt.Errorf("%w: it sends more blocks than were asked for", errMalformed)
	}
	good, bytes, err = c.receiveBlocks(f.space, f.keys[b.First:], b.Buffers[:le.Uint32(body)])
	if err == nil && good < len(b.Buffers) {
		err = errMissing
	}
	return good, bytes, err
}

// end ends the arrival, and holds the cause of a failure against the link if it is to blame.
func (f *fetch) end(cause error) (arrived int, result outcome) {
	l, n := f.link, f.link.node
	whole := false
	if f.arrival != nil {
		arrived, whole = f.arrival.End()
	}
	switch {
	case whole:
		result = done
	case cause == nil || errors.Is(cause, errMissing) || errors.Is(cause, store.ErrIncomplete):
		result = missing
	case errors.Is(cause, errDeclined):
		result = declined
	case errors.Is(cause, store.ErrNoRoom):
		result = noRoom
	case cause == context.DeadlineExceeded || errors.Is(cause, context.Canceled) || errors.Is(cause, store.ErrUnwanted): //nolint:errorlint // A dial's timeout would match too.
		result = abandoned
	case errors.Is(cause, errDamaged):
		result = damaged
	default:
		result = failed
	}
	if result == damaged || result == failed {
		l.penalize(cause)
	} else if result != done && f.purpose == forRequest {
		n.warn("a fetch for a request did not bring all of its blocks", "peer", l.address, "outcome", result, "blocks", arrived, "cause", cause)
	}
	n.mu.Lock()
	l.promised -= f.owed
	if result == done && arrived > 0 {
		l.penalty = 0
	}
	n.mu.Unlock()
	n.metrics.fetches.WithLabelValues(string(f.purpose), string(result)).Inc()
	return arrived, result
}

// tellTaken lets the source know that its copy is now a spare. If that is lost, the copy only stays longer.
func (f *fetch) tellTaken() {
	_ = f.link.use(f.link.node.life, func(c *conn) error {
		_, err := c.call(kindTaken, encodePrefix(store.Prefix{Space: f.space, Tip: f.keys[len(f.keys)-1]}), 0)
		return err
	})
}

// pull fetches a prefix that no request waits for, or as much of it as adds at most so many blocks.
func (l *link) pull(ctx context.Context, why purpose, prefix store.Prefix, limit int) (arrived int, result outcome) {
	arrival, err := l.node.store.Expect(ctx, store.Want{Space: prefix.Space})
	f := &fetch{link: l, purpose: why, arrival: arrival, space: prefix.Space}
	if err == nil {
		err = f.list(kindList, encodePrefix(prefix))
	}
	if err == nil {
		end := min(l.node.store.Holds(f.space, f.keys)+limit, len(f.keys))
		if arrival.Name(f.keys[:end], f.chain[len(f.chain)-1].Past) < end {
			err = f.transfer(0)
		}
	}
	return f.end(err)
}
