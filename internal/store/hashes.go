package store

import (
	"math/bits"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// maxBucket keeps a client whose hashes are all alike from slowing the store. A block beyond it gets no hints.
const maxBucket = 16

// A hashTable finds stored blocks by their sequence hashes, which are all that a
// router knows. It takes 8 to 16 bytes a block. The zero value is off, and takes none.
type hashTable struct {
	buckets []pool.ID
	next    []pool.ID // By ID.
}

// indexHashes switches the table on.
func (s *Store) indexHashes() {
	s.hashes = hashTable{make([]pool.ID, 1), make([]pool.ID, 1)}
	for _, level := range []kv.Tier{kv.Host, kv.Disk} {
		for id := range s.pool.All(level) {
			s.listHash(id)
		}
	}
}

// growHashes makes room for an ID.
func (s *Store) growHashes(id pool.ID) {
	old, size := s.hashes, 1<<bits.Len32(uint32(id))
	s.hashes = hashTable{make([]pool.ID, size), make([]pool.ID, size)}
	for _, first := range old.buckets {
		for id := first; id != pool.None; id = old.next[id] {
			s.listHash(id)
		}
	}
}

func (t *hashTable) bucket(hash kv.SequenceHash) *pool.ID {
	const spread = 0x9e3779b97f4a7c15
	return &t.buckets[uint64(hash)*spread>>32&uint64(len(t.buckets)-1)]
}

// listHash enters a stored block, unless it is there.
func (s *Store) listHash(id pool.ID) {
	t := &s.hashes
	if t.buckets == nil {
		return
	}
	if int(id) >= len(t.next) {
		s.growHashes(id)
	}
	head, length := t.bucket(s.pool.Value(id).sequence), 0
	for other := *head; other != pool.None; other = t.next[other] {
		if length++; other == id || length == maxBucket {
			return
		}
	}
	t.next[id], *head = *head, id
}

func (s *Store) unlistHash(id pool.ID) {
	t := &s.hashes
	if t.buckets == nil {
		return
	}
	for link := t.bucket(s.pool.Value(id).sequence); *link != pool.None; link = &t.next[*link] {
		if *link == id {
			*link = t.next[id]
			return
		}
	}
}

// findHash returns a stored block of a space with a sequence hash, or None.
func (s *Store) findHash(space Space, hash kv.SequenceHash) pool.ID {
	t := &s.hashes
	if t.buckets == nil {
		return pool.None
	}
	for id := *t.bucket(hash); id != pool.None; id = t.next[id] {
		if b := s.pool.Value(id); b.sequence == hash && s.spaces[b.space] == space && s.stored(id) {
			return id
		}
	}
	return pool.None
}
