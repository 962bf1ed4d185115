package store

import (
	"sync"
	"time"
	"unsafe"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// maxLoanBytes bounds a loan of more than one block.
	maxLoanBytes = 16 << 20
	// maxPrefixes bounds what Sole and Hottest return.
	maxPrefixes = 1 << 16
)

// A Prefix names the blocks of a prompt up to one of them.
type Prefix struct {
	Space Space
	// Tip is the key of the last.
	Tip Key
}

// Sole lists the prefixes that no other machine is known to hold, the most valuable first. It visits every block.
func (s *Store) Sole() []Prefix {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.prefixes(s.pool.Sole())
}

func (s *Store) prefixes(tips []pool.ID) (list []Prefix) {
	for _, id := range tips[:min(len(tips), maxPrefixes)] {
		list = append(list, Prefix{s.spaces[s.pool.Value(id).space], s.pool.Key(id)})
	}
	return list
}

// Chain returns the first MaxChain blocks of a prefix, or none if it is not stored. It holds nothing, and is not a use.
func (s *Store) Chain(prefix Prefix) []Entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.chain(s.find(prefix.Space, prefix.Tip))
}

// find returns a stored block of a space, or None.
func (s *Store) find(space Space, key Key) pool.ID {
	if id := s.pool.Find(key); s.stored(id) && s.spaces[s.pool.Value(id).space] == space {
		return id
	}
	return pool.None
}

func (s *Store) chain(tip pool.ID) []Entry {
	ids, now := s.pool.Prefix(tip, nil), s.now()
	entries := make([]Entry, min(len(ids), MaxChain))
	for i := range entries {
		b := s.pool.Value(ids[i])
		entries[i] = Entry{Block{s.pool.Key(ids[i]), b.local, b.sequence}, s.pool.Past(now, ids[i])}
	}
	return entries
}

// A Loan holds blocks for a reader outside the store. Keep it briefly: they cannot be evicted or reset.
type Loan struct {
	// Blocks has the bytes of each, which must not be changed. They are good until Return.
	Blocks [][]byte

	store   *Store
	held    []pool.ID
	scratch *[]byte
}

var scratches = sync.Pool{New: func() any { return new([]byte) }}

// Lend returns the blocks with the first of keys: as far as they are stored and sound, and at most 16 MiB
// of them unless that is only one. Those on disk are read into memory outside the host tier. It is not a use.
func (s *Store) Lend(space Space, keys []Key) *Loan {
	loan := &Loan{store: s}
	var reads []transfer
	var places []int
	size := 0
	s.mu.Lock()
	for i, key := range keys {
		id := s.find(space, key)
		if id == pool.None {
			break
		}
		if size = int(s.pool.Size(id)) * pageSize; i > 0 && (i+1)*size > maxLoanBytes {
			break
		}
		s.pool.Hold(id)
		loan.held, loan.Blocks = append(loan.held, id), append(loan.Blocks, nil)
		if s.pool.Stored(kv.Host, id) {
			loan.Blocks[i] = s.buffer(id)[:space.BlockBytes]
		} else {
			reads, places = append(reads, transfer{id: id, record: s.record(id)}), append(places, i)
		}
	}
	s.mu.Unlock()
	if len(reads) == 0 {
		return loan
	}

	memory := loan.aligned(len(reads) * size)
	for i := range reads {
		reads[i].buffer = memory[i*size:][:size]
	}
	start := time.Now()
	s.read(reads, func() bool { return false })
	took := time.Since(start)
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := reads[len(reads)-1]; last.finished && last.err == nil {
		s.diskSpeed.add(float64(len(memory)), took)
		s.oweReports(false)
	}
	for i, t := range reads {
		if t.err != nil {
			s.dropDamaged(t)
		}
		if t.err != nil || !t.finished {
			loan.Blocks = loan.Blocks[:min(places[i], len(loan.Blocks))]
		} else if places[i] < len(loan.Blocks) {
			loan.Blocks[places[i]] = t.buffer[:space.BlockBytes]
		}
	}
	return loan
}

// aligned returns memory that starts on a page, as direct I/O needs.
func (l *Loan) aligned(size int) []byte {
	l.scratch = scratches.Get().(*[]byte)
	if len(*l.scratch) < size+pageSize {
		*l.scratch = make([]byte, size+pageSize)
	}
	return (*l.scratch)[-uintptr(unsafe.Pointer(&(*l.scratch)[0]))%pageSize:][:size]
}

// Return ends the loan. It must be called once.
func (l *Loan) Return() {
	if l.scratch != nil {
		scratches.Put(l.scratch)
	}
	l.store.mu.Lock()
	defer l.store.mu.Unlock()
	l.store.pool.Release(l.held...)
}
