package activity

import (
	"slices"
	"sync"

	"github.com/klauspost/compress/s2"
	"github.com/zeebo/xxh3"
)

// pageRecords is enough for compression to find the names that records share,
// and few enough that the request which fills a page is not held up by it.
const pageRecords = 256

// A journal keeps at least the latest keep decisions, as bytes that the collector
// need not scan. It takes memory as they come. It is safe for concurrent use.
type journal struct {
	keep int

	mu   sync.Mutex
	open page
	// full has the compressed pages, oldest first. They never change, so readers need no lock for them.
	full    []page
	scratch []byte
}

// A page holds records in the order that they came, with a hash of each one's id.
type page struct {
	hashes  []uint32
	records []byte
}

func hashID(id string) uint32 { return uint32(xxh3.HashString(id)) }

func (j *journal) add(hash uint32, record []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	p := &j.open
	p.hashes, p.records = append(p.hashes, hash), append(p.records, record...)
	if len(p.hashes) < pageRecords {
		return
	}
	if len(j.full)*pageRecords >= j.keep {
		j.full = slices.Delete(j.full, 0, 1)
	}
	j.scratch = s2.Encode(j.scratch[:cap(j.scratch)], p.records)
	j.full = append(j.full, page{slices.Clone(p.hashes), slices.Clone(j.scratch)})
	p.hashes, p.records = p.hashes[:0], p.records[:0]
}

// latest returns up to most decisions, newest first. Unless id is empty, they are those that have it.
func (j *journal) latest(id string, most int) (found []decision) {
	j.mu.Lock()
	pages := append(slices.Clone(j.full), page{slices.Clone(j.open.hashes), slices.Clone(j.open.records)})
	j.mu.Unlock()
	hash := hashID(id)
	for i, p := range slices.Backward(pages) {
		if len(found) >= most || id != "" && !slices.Contains(p.hashes, hash) {
			continue
		}
		if i < len(pages)-1 {
			p.records, _ = s2.Decode(nil, p.records) // It is what Encode wrote.
		}
		start := len(found)
		for rest := p.records; len(rest) > 0; {
			var d decision
			if rest = d.decode(rest); id == "" || d.id == id {
				found = append(found, d)
			}
		}
		slices.Reverse(found[start:])
	}
	return found[:min(len(found), most)]
}
