package peer

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
)

const (
	// offersAtOnce is how many prefixes a draining store gives away at a time.
	offersAtOnce = 4
	// maxOfferTime bounds the pull of one offered prefix.
	maxOfferTime = 5 * time.Minute
)

// A verdict answers an offer.
type verdict struct {
	// code is one of those below, and blocks counts those that the peer took.
	code   uint8
	blocks uint32
}

const (
	offerTaken = iota
	// offerRefused means that the peer has no use or no room for it.
	offerRefused
	offerFailed
)

func (v verdict) encode() []byte { return le.AppendUint32([]byte{v.code}, v.blocks) }

// takeOffer pulls a prefix from a store that is draining.
func (n *Node) takeOffer(from string, prefix store.Prefix, within time.Duration) verdict {
	n.mu.Lock()
	l := n.linkTo(from)
	n.mu.Unlock()
	if spaces := n.store.Standing().Spaces; l == nil || len(spaces) > 0 && !slices.Contains(spaces, prefix.Space) {
		return verdict{code: offerRefused}
	}
	ctx, cancel := context.WithTimeout(n.life, min(within, maxOfferTime))
	defer cancel()
	switch arrived, result := l.pull(ctx, forDrain, prefix, store.MaxChain); result {
	case done:
		return verdict{offerTaken, uint32(arrived)}
	case noRoom, abandoned:
		return verdict{offerRefused, uint32(arrived)}
	default:
		return verdict{offerFailed, uint32(arrived)}
	}
}

// A taker is a peer as a draining store sees it.
type taker struct {
	link     *link
	standing store.Standing
	// room is its free memory less what it has been given, and so may be negative.
	room int64
	// refusals counts those in a row, for each space.
	refusals map[store.Space]int
	offers   int // Those under way.
	failures int
}

// A peer gets no more offers after so many failures in a row, or refusals. One
// refusal says little, since the peer goes by age and the offers come by worth.
const maxFailures, maxRefusals = 3, 16

// A drain is the state of one Drain.
type drain struct {
	mu     sync.Mutex
	takers []*taker
	given  int
}

// Drain is part of store.Source. It offers the store's sole prefixes to its peers, the most valuable first.
func (n *Node) Drain(ctx context.Context) {
	d := new(drain)
	n.mu.Lock()
	for _, l := range n.peers() {
		if l.problem == "" && l.standing.HostBytes > 0 && !l.standing.Draining {
			d.takers = append(d.takers, &taker{link: l, standing: l.standing, room: l.standing.FreeBytes, refusals: map[store.Space]int{}})
		}
	}
	n.mu.Unlock()
	switch {
	case ctx.Err() != nil:
		return
	case n.config.Listener == nil:
		n.log.Info("no blocks are given to peers, since they cannot fetch from a store without --peer-listen")
		return
	case len(d.takers) == 0:
		n.log.Info("no blocks are given to peers, since none is up and staying")
		return
	}
	n.log.Info("giving blocks to peers", "peers", len(d.takers))
	// An engine that is finishing its requests adds blocks meanwhile, so look again until there is nothing new.
	offered := map[store.Prefix]bool{}
	for more := true; more && ctx.Err() == nil; {
		prefixes, given := make(chan store.Prefix), d.given
		var offers sync.WaitGroup
		for range offersAtOnce {
			offers.Go(func() {
				for prefix := range prefixes {
					if !n.store.IsSpare(prefix) { // A request may have taken it meanwhile.
						d.give(ctx, prefix)
					}
				}
			})
		}
		for _, prefix := range n.store.Sole() {
			if !offered[prefix] && ctx.Err() == nil {
				offered[prefix] = true
				prefixes <- prefix
			}
		}
		close(prefixes)
		offers.Wait()
		more = d.given > given
	}
	if d.given == len(offered) && ctx.Err() == nil {
		n.log.Info("gave blocks to peers", "prefixes", d.given)
		return
	}
	cause := "peers were failing, ran another model, or were full of blocks that were used more recently"
	if ctx.Err() != nil {
		cause = "--drain-grace ended"
	}
	n.log.Warn("gave only some blocks to peers", "prefixes", d.given, "of", len(offered), "cause", cause)
}

// give offers a prefix to one peer after another, until one takes it.
func (d *drain) give(ctx context.Context, prefix store.Prefix) {
	var tried []*taker
	for ctx.Err() == nil {
		t := d.choose(prefix.Space, tried)
		if t == nil {
			return
		}
		v, err := t.link.offer(ctx, prefix)
		if d.note(t, prefix.Space, v, err); err == nil && v.code == offerTaken {
			t.link.node.store.Spare(prefix)
			return
		}
		tried = append(tried, t)
	}
}

// choose prefers a peer with an engine of the space to one that has no engine yet, and then takes that with the most room.
// A peer gets no more than its share of the offers at once, so that one which has frozen does not hold them all.
func (d *drain) choose(space store.Space, tried []*taker) (best *taker) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var bestRank []int64
	for _, t := range d.takers {
		serves := slices.Contains(t.standing.Spaces, space)
		if t.refusals[space] >= maxRefusals || t.failures >= maxFailures || !serves && len(t.standing.Spaces) > 0 || slices.Contains(tried, t) {
			continue
		}
		if rank := []int64{int64(bit(serves)), int64(bit(t.offers < offersAtOnce/2)), t.room - int64(t.offers)}; slices.Compare(rank, bestRank) > 0 {
			best, bestRank = t, rank
		}
	}
	if best != nil {
		best.offers++
	}
	return best
}

func (d *drain) note(t *taker, space store.Space, v verdict, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	t.offers--
	t.room -= int64(min(v.blocks, store.MaxChain)) * int64(space.BlockBytes)
	switch {
	case err != nil:
		t.failures = maxFailures
	case v.code == offerTaken:
		t.failures, t.refusals[space] = 0, 0
		d.given++
	case v.code == offerRefused:
		t.refusals[space]++
	default:
		t.failures++
	}
}

// offer waits for the peer's pull, for as long as its checks show it alive.
func (l *link) offer(ctx context.Context, prefix store.Prefix) (v verdict, err error) {
	ctx, cancel := context.WithTimeout(ctx, maxOfferTime)
	defer cancel()
	defer context.AfterFunc(l.health(), cancel)()
	deadline, _ := ctx.Deadline()
	err = l.use(ctx, func(c *conn) error {
		left := max(time.Until(deadline), 0)
		if err := c.send(kindOffer, le.AppendUint32(encodePrefix(prefix), uint32(left.Milliseconds()))); err != nil {
			return err
		}
		body, err := c.receive(kindOffer, 5, left)
		if err == nil && len(body) != 5 {
			err = fmt.Errorf("%w: %d bytes are no answer to an offer", errMalformed, len(body))
		}
		if err == nil {
			v = verdict{body[0], le.Uint32(body[1:])}
		}
		return err
	})
	return v, err
}
