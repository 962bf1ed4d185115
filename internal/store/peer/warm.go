package peer

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

const (
	// warmShare is the part of the host tier that warming may fill, for one space.
	warmShare = 8
	// warmPeers bounds the peers that are asked for one space, and warmTime the pull from one.
	warmPeers = 3
	warmTime  = time.Minute
	// hottestBeats is how long a list of hottest prefixes is reused, since making one visits every block.
	hottestBeats = 5
)

// Met is part of store.Peers.
func (n *Node) Met() { pause.Wake(n.met) }

// warmUp pulls the hottest prefixes of each space that is new to the store, from the first peer that has any.
func (n *Node) warmUp() {
	// asked has no more keys than the store has spaces.
	asked, warm := map[store.Space][]string{}, map[store.Space]bool{}
	for {
		select {
		case <-n.life.Done():
			return
		case <-n.met:
		}
		for _, space := range n.store.Cold() {
			for !warm[space] && len(asked[space]) < warmPeers {
				l, id := n.warmest(space, asked[space])
				if l == nil {
					break
				}
				asked[space], warm[space] = append(asked[space], id), l.warm(space)
			}
		}
	}
}

// warmest returns the peer with an engine of a space that holds the most, and its ID. It returns nil if all have been asked.
func (n *Node) warmest(space store.Space, asked []string) (best *link, id string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	most := int64(0)
	for _, l := range n.peers() {
		if used := l.standing.HostBytes - l.standing.FreeBytes; used > most && l.up() && slices.Contains(l.standing.Spaces, space) && !slices.Contains(asked, l.id) {
			best, id, most = l, l.id, used
		}
	}
	return best, id
}

// warm reports whether it brought any blocks.
func (l *link) warm(space store.Space) bool {
	n := l.node
	ctx, cancel := context.WithTimeout(n.life, warmTime)
	defer cancel()
	var tips []store.Key
	if l.use(ctx, func(c *conn) error {
		body, err := c.call(kindHottest, appendSpace(nil, space), maxHottest*keySize)
		if err == nil {
			tips, err = parseKeys(body)
		}
		return err
	}) != nil {
		return false // The link's checks will say why.
	}
	room, brought := int(n.store.Standing().HostBytes/warmShare/disk.PageSize/int64(disk.Pages(space.BlockBytes))), 0
	for _, tip := range tips {
		if brought >= room || !slices.Contains(n.store.Cold(), space) {
			break
		}
		arrived, result := l.pull(ctx, forWarming, store.Prefix{Space: space, Tip: tip}, room-brought)
		if brought += arrived; result != done && result != missing {
			break
		}
	}
	if brought > 0 {
		n.log.Info("took a peer's most shared blocks", "peer", l.address, "blocks", brought)
	}
	return brought > 0
}

// A hottestCache keeps the latest answer to Hottest.
type hottestCache struct {
	mu    sync.Mutex
	space store.Space
	tips  []store.Key
	at    time.Time
}

func (h *hottestCache) of(n *Node, space store.Space) []store.Key {
	h.mu.Lock()
	defer h.mu.Unlock()
	if space != h.space || time.Since(h.at) > n.beats(hottestBeats) {
		prefixes := n.store.Hottest(space)
		h.space, h.tips, h.at = space, nil, time.Now()
		for _, prefix := range prefixes[:min(len(prefixes), maxHottest)] {
			h.tips = append(h.tips, prefix.Tip)
		}
	}
	return h.tips
}
