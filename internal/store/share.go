package store

import (
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// A store that serves peers goes on showing an engine's blocks to routers for
	// departedLife after the engine has gone, for at most maxDeparted ranks.
	departedLife = 5 * time.Minute
	maxDeparted  = 256
	// coldLife is how long after its Hello an engine with no blocks is worth warming.
	coldLife = time.Minute
)

// Peers are the other stores of a fleet. The store calls them with no lock held.
type Peers interface {
	Source
	// Fetch starts to bring the prefix of a hint from the peer that it names, unless that cannot end by the deadline. It must not block.
	Fetch(space Space, hint gauge.Prefetch, deadline time.Time)
	// Links returns a report's Link and Links, with speeds in bytes a second.
	Links() (usual gauge.Link, links []gauge.Link)
	// Met says that Cold has something new. It must not block.
	Met()
}

// sharing holds what the store knows of its peers.
type sharing struct {
	peers    Peers // Set before Serve, as is serves.
	serves   bool
	departed []*Session // Oldest first.
	futile   map[spaceID]*futility
}

// ID names this run of the store.
func (s *Store) ID() string { return s.id }

// Share gives the store peers, and says whether they can fetch from it. It must be called before Serve.
func (s *Store) Share(peers Peers, serves bool) {
	s.AddSource(peers)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sharing = sharing{peers: peers, serves: serves, futile: map[spaceID]*futility{}}
	if s.hashes.buckets == nil {
		s.indexHashes()
	}
}

// LinksChanged has watchers told of Peers.Links: at once if a link has come up or
// failed, and otherwise within a second.
func (s *Store) LinksChanged(flipped bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.oweReports(flipped)
}

// depart remembers a session that has ended.
func (s *Store) depart(c *Session) {
	if !s.sharing.serves {
		return
	}
	list := &s.sharing.departed
	if len(*list) == maxDeparted {
		(*list)[0].forget.Stop()
		*list = slices.Delete(*list, 0, 1)
	}
	*list = append(*list, c)
	c.forget = time.AfterFunc(departedLife, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		*list = slices.DeleteFunc(*list, func(other *Session) bool { return other == c })
		s.reviewWatchers()
	})
}

// A Standing is what a store tells its peers of itself.
type Standing struct {
	// FreeBytes and HostBytes are of the host tier.
	FreeBytes, HostBytes int64
	Draining             bool
	// Spaces are those of its engines, and of those that have lately gone. An engine that has yet to hash its weights has none.
	Spaces []Space
}

// Standing returns the store's.
func (s *Store) Standing() Standing {
	s.mu.Lock()
	defer s.mu.Unlock()
	standing := Standing{FreeBytes: int64(s.host.free.pages) * pageSize, HostBytes: int64(len(s.memory.bytes)), Draining: s.inbound.draining}
	for _, c := range slices.Concat(s.sessions, s.sharing.departed) {
		if space := s.spaces[c.space]; !gauge.Unhashed(c.engine.Traits) && !slices.Contains(standing.Spaces, space) {
			standing.Spaces = append(standing.Spaces, space)
		}
	}
	return standing
}

// Cold lists the spaces of engines that have just connected, and found no blocks of theirs.
func (s *Store) Cold() (spaces []Space) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.sessions {
		if space := s.spaces[c.space]; time.Now().Before(c.coldUntil) && !slices.Contains(spaces, space) {
			spaces = append(spaces, space)
		}
	}
	return spaces
}

// Hottest lists the prefixes of a space from which several prompts go on, those with the most first.
func (s *Store) Hottest(space Space) []Prefix {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.prefixes(slices.DeleteFunc(s.pool.Hottest(), func(id pool.ID) bool { return s.spaces[s.pool.Value(id).space] != space }))
}

// ChainAt is Chain for the prefix that ends at a sequence hash.
func (s *Store) ChainAt(space Space, tip kv.SequenceHash) []Entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.chain(s.findHash(space, tip))
}

// Holds counts the leading keys whose blocks are stored. It is not a use.
func (s *Store) Holds(space Space, keys []Key) (count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for count < len(keys) && s.find(space, keys[count]) != pool.None {
		count++
	}
	return count
}

// IsSpare reports whether another machine has taken a prefix over since its last use.
func (s *Store) IsSpare(prefix Prefix) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	id := s.find(prefix.Space, prefix.Tip)
	return id != pool.None && s.pool.IsSpare(id)
}

// Spare notes that another machine has taken a prefix over, so that it is evicted first.
func (s *Store) Spare(prefix Prefix) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pool.Spare(s.find(prefix.Space, prefix.Tip))
}
