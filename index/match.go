package index

import (
	"slices"

	"github.com/stoker-llm/stoker/kv"
)

// A Match says how much of a prompt one source has, in blocks.
type Match struct {
	kv.Source
	// Device is the length of the prefix that is all on the device.
	Device int
	// Host is how much longer the prefix is when host memory counts too.
	Host int
	// Disk is how much longer still it is when the disk counts too.
	Disk int
}

// Match appends to dst every source that has the start of a prompt, ordered by
// worker and then rank. It counts as a use of the blocks that match.
func (x *Index) Match(dst []Match, prompt []kv.LocalHash) []Match {
	base, now := len(dst), x.clock.Load()
	x.tree.readers.RLock()
	defer x.tree.readers.RUnlock()
	for n, end := range x.tree.path(prompt) {
		if n.used.Load() != now {
			n.used.Store(now)
		}
		if n.start() == 0 {
			dst = appendHolders(dst, n.holders, end)
			continue
		}
		// Only a source that has the first node can have a later one.
		rest := dst[base:]
		for i := range n.holders {
			h := &n.holders[i]
			if rest = seek(rest, h.source(), (*Match).source); len(rest) > 0 && rest[0].Source == h.source() {
				rest[0].raise(h, end)
			}
		}
	}
	return dst
}

// Overlap returns how much of a prompt one source has.
func (x *Index) Overlap(source kv.Source, prompt []kv.LocalHash) Match {
	m := Match{Source: source}
	x.tree.readers.RLock()
	defer x.tree.readers.RUnlock()
	for n, end := range x.tree.path(prompt) {
		for i, _ := n.search(source, 0); i < len(n.holders) && n.holders[i].source() == source; i++ {
			m.raise(&n.holders[i], end)
		}
		if m.Device+m.Host+m.Disk < int(end) {
			break
		}
	}
	return m
}

// appendHolders appends a match for each source that holds a prompt's first node.
func appendHolders(dst []Match, holders []holder, end int32) []Match {
	dst = slices.Grow(dst, len(holders))
	added, n := dst[len(dst):len(dst)+len(holders)], 0
	for i := range holders {
		h := &holders[i]
		if h.depth[kv.Disk] == 0 {
			continue
		}
		if n > 0 && added[n-1].Worker == h.worker && added[n-1].Rank == h.rank {
			added[n-1].raise(h, end)
			continue
		}
		device, host, disk := min(h.depth[kv.Device], end), min(h.depth[kv.Host], end), min(h.depth[kv.Disk], end)
		m := &added[n]
		m.Worker, m.Rank, m.Device, m.Host, m.Disk = h.worker, h.rank, int(device), int(host-device), int(disk-host)
		n++
	}
	return dst[:len(dst)+n]
}

// raise lengthens m to what a holder has of a prompt that leaves its node at end.
func (m *Match) raise(h *holder, end int32) {
	device := max(m.Device, int(min(h.depth[kv.Device], end)))
	host := max(m.Device+m.Host, int(min(h.depth[kv.Host], end)))
	disk := max(m.Device+m.Host+m.Disk, int(min(h.depth[kv.Disk], end)))
	m.Device, m.Host, m.Disk = device, host-device, disk-host
}

func (m *Match) source() kv.Source { return m.Source }

// seek skips the elements of a sorted slice that come before a source. It is
// quickest when there are few.
func seek[T any](s []T, source kv.Source, of func(*T) kv.Source) []T {
	for step := 1; len(s) > 0 && before(of(&s[0]), source); {
		if step < len(s) && before(of(&s[step]), source) {
			s, step = s[step+1:], 2*step
		} else {
			s, step = s[1:], max(step/2, 1)
		}
	}
	return s
}
