package store

import (
	"sync"
	"sync/atomic"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
)

const (
	// parallelIO is how many reads, and how many writes, the disk is given at once.
	parallelIO = 8
	// maxJoinedPages bounds a read of several blocks, and so how long another load waits for its turn.
	maxJoinedPages = min(4<<20/pageSize, disk.MaxBuffers)
)

// A transfer is the copy of one block between the tiers. It holds the block.
type transfer struct {
	id       pool.ID
	buffer   []byte
	record   disk.Record
	err      error
	finished bool
}

func (t *transfer) onDisk() extent { return extent{t.record.Page, disk.Pages(t.record.Size)} }

// read reads blocks from disk, in order and several at once, until one fails
// or they are cancelled. It marks as finished those that it tried.
func (s *Store) read(reads []transfer, cancelled func() bool) {
	requests := joinReads(reads)
	inParallel(len(requests), func(i int) bool {
		s.readers <- struct{}{}
		defer func() { <-s.readers }()
		return !cancelled() && s.readJoined(requests[i])
	})
}

// readJoined reports whether every block arrived.
func (s *Store) readJoined(reads []transfer) bool {
	blocks := make([]disk.Block, len(reads))
	for i, t := range reads {
		blocks[i] = disk.Block{Place: t.record.Place, Buffer: t.buffer}
	}
	err := s.volume.Read(blocks...)
	if err != nil && len(reads) > 1 {
		// The blocks before a damaged one are still good.
		for i := range reads {
			if !s.readJoined(reads[i : i+1]) {
				return false
			}
		}
		return true
	}
	for i := range reads {
		reads[i].err, reads[i].finished = err, true
	}
	return err == nil
}

// joinReads cuts reads into runs that lie side by side on disk, since each request costs
// the CPU a sleep and a wake-up. It leaves enough of them to keep the disk busy.
func joinReads(reads []transfer) (requests [][]transfer) {
	for most := len(reads) / parallelIO; len(reads) > 0; {
		n, joined := 1, reads[0].onDisk()
		for ; n < min(most, len(reads)); n++ {
			// A full tier lays a prompt out backwards, where it evicts another from its last block on.
			next := reads[n].onDisk()
			if next.page != joined.end() && next.end() != joined.page || joined.pages+next.pages > maxJoinedPages {
				break
			}
			joined = extent{min(joined.page, next.page), joined.pages + next.pages}
		}
		requests, reads = append(requests, reads[:n]), reads[n:]
	}
	return requests
}

// inParallel calls do with each number below count, in order and several at once, until it returns false.
func inParallel(count int, do func(int) bool) {
	var next atomic.Int64
	work := func() {
		for i := next.Add(1) - 1; i < int64(count); i = next.Add(1) - 1 {
			if !do(int(i)) {
				next.Store(int64(count))
			}
		}
	}
	var workers sync.WaitGroup
	for range min(count, parallelIO) - 1 {
		workers.Go(work)
	}
	work()
	workers.Wait()
}
