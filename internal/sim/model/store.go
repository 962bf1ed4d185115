package model

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// A Store is an engine's host and disk tiers on a Network. Like stoker store, it names blocks by their
// sequence hashes, tells of its changes apart from the engine's, and takes hints from routers.
type Store struct {
	// Changed, if set, is called when blocks have arrived or a transfer has ended. The caller should take Events and wake the engine.
	Changed func()

	id      string
	network *Network
	engine  *Engine
	blocks  *cache
	events  []kv.Event

	in, out, disk wire
	// fetched has its live transfers, until the engine has looked their blocks up or their time is over.
	fetched []*transfer
	drain   *drain
	gone    bool
}

func (e *Engine) newStore() *Store {
	s := &Store{id: e.config.StoreID, network: e.config.Network, engine: e}
	config := pool.Config[kv.EngineHash]{Eviction: e.config.Eviction, Hash: func(hash kv.EngineHash) uint64 { return uint64(hash) }}
	config.Capacity[kv.Host], config.Capacity[kv.Disk] = int64(e.config.HostTokens/e.config.BlockSize), int64(e.config.DiskTokens/e.config.BlockSize)
	config.Freed = func(tier kv.Tier, id pool.ID, _ bool) {
		s.events = append(s.events, kv.Event{Kind: kv.Removed, Tier: tier, Blocks: []kv.EngineHash{s.blocks.Key(id)}})
	}
	s.blocks = pool.New[kv.EngineHash, kv.LocalHash](config)
	s.in.speed, s.out.speed, s.disk.speed = s.network.LinkSpeed, s.network.LinkSpeed, e.config.DiskSpeed
	return s
}

// Store returns the engine's, or nil if it has no Network.
func (e *Engine) Store() *Store { return e.store }

// Events returns the changes since the last call, which have no Source.
func (s *Store) Events() (events []kv.Event) {
	events, s.events = s.events, nil
	return events
}

// Listing returns events that build the store from nothing. Take Events first.
func (s *Store) Listing() (events []kv.Event) {
	for _, tier := range []kv.Tier{kv.Disk, kv.Host} {
		for id := range s.blocks.All(tier) {
			events = append(events, s.arrival(tier, id))
		}
	}
	return events
}

// Report returns what a store would have measured.
func (s *Store) Report() gauge.Store {
	config := &s.engine.config
	report := gauge.Store{Host: config.HostSpeed, ID: s.id, Namespace: "simulated"}
	if config.DiskTokens > 0 {
		report.Disk = config.DiskSpeed
	}
	if speed := s.network.LinkSpeed; speed > 0 {
		report.Serves, report.Link = true, gauge.Link{Speed: speed, Latency: linkLatency.Seconds()}
	}
	return report
}

func (s *Store) arrival(tier kv.Tier, id pool.ID) kv.Event {
	event := kv.Event{Kind: kv.Stored, Tier: tier, Blocks: []kv.EngineHash{s.blocks.Key(id)}, Hashes: []kv.LocalHash{*s.blocks.Value(id)}}
	if parent := s.blocks.Parent(id); parent != pool.None {
		event.HasParent, event.Parent = true, s.blocks.Key(parent)
	}
	return event
}

// announce adds the event for a new copy, to the last one if it goes on from there.
func (s *Store) announce(tier kv.Tier, id pool.ID) {
	event := s.arrival(tier, id)
	if n := len(s.events); n > 0 {
		if last := &s.events[n-1]; last.Kind == kv.Stored && last.Tier == tier && event.HasParent && last.Blocks[len(last.Blocks)-1] == event.Parent {
			last.Blocks, last.Hashes = append(last.Blocks, event.Blocks...), append(last.Hashes, event.Hashes...)
			return
		}
	}
	s.events = append(s.events, event)
}

// added is called for a held block that has entered the host tier. The disk takes whole prefixes.
func (s *Store) added(id pool.ID) {
	s.announce(kv.Host, id)
	if parent := s.blocks.Parent(id); parent != pool.None && !s.blocks.Stored(kv.Disk, parent) {
		return
	}
	if _, err := s.blocks.Begin(s.network.time(), kv.Disk, s.blocks.Key(id), pool.None, 1); err == nil {
		s.blocks.Commit(kv.Disk, id)
		s.blocks.Release(id)
		s.announce(kv.Disk, id)
	}
}

// Prefetch takes a router's hint. It declines a transfer that would come too late.
func (s *Store) Prefetch(hint gauge.Prefetch) {
	from := s
	if hint.From != "" {
		from = s.network.find(hint.From)
	}
	if from == nil || s.gone {
		return
	}
	t := s.network.plan(from, s, from.blocks.Find(kv.EngineHash(hint.Tip)), int(hint.OnDevice))
	if t == nil {
		return
	}
	t.deadline = s.network.time() + seconds(hint.Wait+hint.Worth)
	repeated := slices.ContainsFunc(s.fetched, func(other *transfer) bool { return other.moving && other.tip() == t.tip() })
	if !repeated && s.network.time()+t.estimate(len(t.chain)) <= t.deadline {
		s.network.start(t)
	}
}

// awaits reports whether a request, of whose blocks the device has so many, should wait for
// some that are on their way, or that the disk has. Once it has not waited, it never does.
func (s *Store) awaits(r *Request, onDevice int) bool {
	if r.looked || len(s.fetched) == 0 && s.engine.config.DiskTokens == 0 {
		r.looked = true
		return false
	}
	keys := s.engine.hostKeys(r)
	keys = keys[:min(len(keys), (r.tokens()-1)/s.engine.config.BlockSize)]
	pays := func(t *transfer) bool {
		first, end := max(t.next, onDevice), t.common(keys)
		return first < end && t.estimate(end).Seconds()*1e3 < s.engine.gain(first, end)
	}
	if slices.ContainsFunc(s.fetched, func(t *transfer) bool { return t.moving && pays(t) }) {
		return true
	}
	if !r.read {
		r.read = true
		tip := pool.None
		for _, key := range keys {
			id := s.blocks.Find(key)
			if id == pool.None {
				break
			}
			tip = id
		}
		if t := s.network.plan(s, s, tip, onDevice); t != nil && pays(t) {
			t.deadline = s.network.time() + seconds(s.engine.gain(onDevice, len(t.chain))/1e3)
			s.network.start(t)
			return true
		}
	}
	r.looked = true
	return false
}

// collect lets go of the blocks that were fetched for a prompt, which the engine has now looked up.
func (s *Store) collect(keys []kv.EngineHash) {
	for _, t := range slices.Clone(s.fetched) {
		if t.common(keys) >= len(t.chain)-1 {
			s.network.drop(t)
		}
	}
}

func (s *Store) changed() {
	if s.Changed != nil && !s.gone {
		s.Changed()
	}
}

func seconds(s float64) time.Duration { return time.Duration(min(s, 1e6) * float64(time.Second)) }
