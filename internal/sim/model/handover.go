package model

import (
	"cmp"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// warmShare is the part of its host tier that a new store fills with its peers' hottest prefixes.
	warmShare = 8
	warmTime  = time.Minute
)

// A drain is a store's giving away of its prefixes, one at a time.
type drain struct {
	tips     []kv.EngineHash // Those still to give, the most valuable first.
	deadline time.Duration
	done     func()
}

// Drain gives the prefixes that only this store holds to its peers, and calls done when it has, or after grace.
func (s *Store) Drain(grace time.Duration, done func()) {
	s.drain = &drain{tips: s.keys(s.blocks.Sole()), deadline: s.network.time() + grace, done: done}
	s.giveNext(true)
}

func (s *Store) giveNext(bool) {
	n, d := s.network, s.drain
	for !s.gone && len(d.tips) > 0 && n.time() < d.deadline {
		tip := s.blocks.Find(d.tips[0])
		d.tips = d.tips[1:]
		if tip == pool.None || s.blocks.IsSpare(tip) {
			continue
		}
		for _, peer := range s.peers() {
			if !peer.blocks.Welcomes(n.time(), kv.Host, 1, s.blocks.Past(n.time(), tip)) {
				continue
			}
			peer.blocks.Keep(peer.blocks.Find(s.blocks.Key(tip)))
			if t := n.plan(s, peer, tip, 0); t != nil {
				t.deadline, t.done = d.deadline, s.giveNext
				n.start(t)
				return
			}
			break
		}
	}
	s.endDrain()
}

func (s *Store) endDrain() {
	if d := s.drain; d != nil && d.done != nil {
		done := d.done
		d.done = nil
		done()
	}
}

// peers returns the other stores that are not draining, those with the most room first.
func (s *Store) peers() []*Store {
	if s.network.LinkSpeed == 0 {
		return nil
	}
	peers := slices.DeleteFunc(slices.Clone(s.network.stores), func(peer *Store) bool { return peer == s || peer.drain != nil })
	slices.SortStableFunc(peers, func(a, b *Store) int {
		return cmp.Compare(b.blocks.Status(kv.Host).Empty, a.blocks.Status(kv.Host).Empty)
	})
	return peers
}

// Warm pulls the hottest prefixes of the fullest peer.
func (s *Store) Warm() {
	peers := s.peers()
	if len(peers) == 0 {
		return
	}
	n, from := s.network, peers[len(peers)-1]
	tips, room, deadline := from.keys(from.blocks.Hottest()), int(s.blocks.Status(kv.Host).Empty)/warmShare, n.time()+warmTime
	var pullNext func(whole bool)
	pullNext = func(whole bool) {
		for ; whole && len(tips) > 0; tips = tips[1:] {
			if t := n.plan(from, s, from.blocks.Find(tips[0]), 0); t != nil && len(t.chain)-t.next <= room {
				room -= len(t.chain) - t.next
				t.deadline, t.done, t.leaves = deadline, pullNext, true
				n.start(t)
				return
			}
		}
	}
	pullNext(true)
}

// keys names blocks in a way that outlasts their eviction.
func (s *Store) keys(ids []pool.ID) (keys []kv.EngineHash) {
	for _, id := range ids {
		keys = append(keys, s.blocks.Key(id))
	}
	return keys
}
