package object

import (
	"maps"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/store"
)

const (
	// maxNames bounds the known objects of one space. At the bound, the oldest quarter are forgotten.
	maxNames = 1 << 20
	// maxSuspects bounds those that have failed. At the bound, all are forgiven.
	maxSuspects = 4096
	// An object is shunned for suspectLife once it is damaged, or its reads have failed maxStrikes times.
	suspectLife = time.Hour
	maxStrikes  = 3
)

// names holds what is known of a space's objects, each by its last key, so that a miss takes no request.
type names struct {
	// known has fingerprints. A collision costs a read that finds nothing.
	known    map[uint64]sighting
	limit    int
	round    uint32 // Counts the listings.
	suspects map[store.Key]suspect
}

type sighting struct {
	modified uint32 // In Unix seconds.
	round    uint32
}

type suspect struct {
	strikes int
	until   time.Time
	// foreign means that the object is sound, but of another version. It is neither read nor replaced.
	foreign bool
}

func newNames(limit int) names {
	return names{known: map[uint64]sighting{}, limit: limit, suspects: map[store.Key]suspect{}}
}

func fingerprint(key store.Key) uint64 { return xxh3.Hash(key[:]) }

func (n *names) suspect(key store.Key) suspect {
	if s, ok := n.suspects[key]; ok && time.Now().Before(s.until) {
		return s
	}
	return suspect{}
}

// readable reports whether an object exists, and is not shunned.
func (n *names) readable(key store.Key) bool {
	_, ok := n.known[fingerprint(key)]
	return ok && n.suspect(key).strikes < maxStrikes
}

// wanted reports whether an object should be written.
func (n *names) wanted(key store.Key) bool { return !n.readable(key) && !n.suspect(key).foreign }

func (n *names) add(key store.Key, modified time.Time) {
	if _, ok := n.known[fingerprint(key)]; !ok && len(n.known) >= n.limit {
		n.forgetOldest()
	}
	n.known[fingerprint(key)] = sighting{uint32(modified.Unix()), n.round}
}

// written is add for an object that has just been written, and so replaces any that failed.
func (n *names) written(key store.Key) {
	n.add(key, time.Now())
	delete(n.suspects, key)
}

func (n *names) forget(key store.Key) { delete(n.known, fingerprint(key)) }

// forgetOldest finds the oldest quarter from a sample. Whole conversations then go, where a random choice would leave gaps in all.
func (n *names) forgetOldest() {
	var sample []uint32
	for _, s := range n.known {
		if sample = append(sample, s.modified); len(sample) == 1024 {
			break
		}
	}
	slices.Sort(sample)
	newest := sample[len(sample)/4]
	maps.DeleteFunc(n.known, func(_ uint64, s sighting) bool { return s.modified <= newest && len(n.known) > n.limit/2 })
}

// sweep ends a listing: it forgets the objects that nothing has added since the round began.
func (n *names) sweep() {
	maps.DeleteFunc(n.known, func(_ uint64, s sighting) bool { return s.round != n.round })
}

func (n *names) strike(key store.Key, strikes int, foreign bool) {
	strikes += n.suspect(key).strikes
	if len(n.suspects) >= maxSuspects {
		clear(n.suspects)
	}
	n.suspects[key] = suspect{strikes, time.Now().Add(suspectLife), foreign}
}
