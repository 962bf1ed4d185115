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
		n.use(now)
		if n.start() == 0 {
			dst = appendHolders(dst, n.holders, end)
		} else {
			raiseHolders(dst[base:], n.holders, end)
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
	for i := 0; i < len(holders); i++ {
		switch h := &holders[i]; {
		case n > 0 && added[n-1].Source == h.source():
			added[n-1].raise(h, end)
		case h.depth[kv.Device] >= end:
			whole := matchWhole(added[n:], holders[i:], end)
			i, n = i+whole-1, n+whole
		case h.depth[kv.Disk] > 0:
			device, host, disk := h.depth[kv.Device], min(h.depth[kv.Host], end), min(h.depth[kv.Disk], end)
			m := &added[n]
			m.Worker, m.Rank, m.Device, m.Host, m.Disk = h.worker, h.rank, int(device), int(host-device), int(disk-host)
			n++
		}
	}
	return dst[:len(dst)+n]
}

// matchWhole is the loop for a prompt that the fleet shares. It writes the matches of the leading
// holders that are of different sources and have all up to end on the device, and counts them.
func matchWhole(dst []Match, holders []holder, end int32) int {
	dst = dst[:len(holders)]
	worker, rank := ^holders[0].worker, uint32(0)
	for i := range holders {
		h, m := &holders[i], &dst[i]
		if h.depth[kv.Device] < end || h.worker == worker && h.rank == rank {
			return i
		}
		worker, rank = h.worker, h.rank
		m.Worker, m.Rank, m.Device, m.Host, m.Disk = worker, rank, int(end), 0, 0
	}
	return len(holders)
}

// raiseHolders lengthens the matches of the sources that hold a later node. Only a source that has the first node can.
func raiseHolders(matches []Match, holders []holder, end int32) {
	for i, at := 0, 0; i < len(holders); i++ {
		h := &holders[i]
		if at+1 < len(matches) && matches[at+1].Source == h.source() {
			at++
		} else if at = len(matches) - len(seek(matches[at:], h.source(), (*Match).source)); at == len(matches) {
			return
		}
		switch m := &matches[at]; {
		case m.Source != h.source():
		case h.depth[kv.Device] >= end:
			m.Device, m.Host, m.Disk = int(end), 0, 0
		default:
			m.raise(h, end)
		}
	}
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
