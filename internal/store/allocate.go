package store

import (
	"cmp"
	"slices"

	"github.com/stoker-llm/stoker/internal/store/pool"
)

const (
	// Blocks of different sizes leave holes that are too small to use. Once these
	// add up to this share of a tier, neighbours are evicted to join them.
	scatteredShare = 16
	// clearedShare is the least share of a tier that is cleared then, since each time costs a scan.
	clearedShare = 1024
	maxWindows   = 8
)

// allocate returns the first of so many free pages in a row, evicting blocks if it must.
func (s *Store) allocate(t *tier, pages uint32) (page uint32, ok bool) {
	for tried := false; ; {
		if page, ok = t.free.take(pages); ok {
			return page, true
		}
		if !tried && t.free.pages >= max(pages, t.pages/scatteredShare) {
			tried = true
			s.clearWindow(t, max(pages, t.pages/clearedShare))
		} else if !s.pool.Evict(s.now(), t.level) {
			return 0, false
		}
	}
}

// clearWindow evicts the blocks in a run of pages that starts at one of the
// largest holes. Of the runs with no active block, it takes the emptiest.
func (s *Store) clearWindow(t *tier, pages uint32) {
	type window struct {
		extent
		blocks         []pool.ID
		free, inactive uint32
	}
	holes := slices.Clone(t.free.holes)
	slices.SortStableFunc(holes, func(a, b extent) int { return cmp.Compare(b.pages, a.pages) })
	windows := make([]window, min(len(holes), maxWindows))
	for i := range windows {
		w := &windows[i]
		w.extent = extent{min(holes[i].page, t.pages-pages), pages}
		for _, hole := range holes {
			w.free += w.overlap(hole)
		}
	}
	for id := range s.pool.All(t.level) {
		e := s.extent(t.level, id)
		for i := range windows {
			if w := &windows[i]; w.overlap(e) > 0 && !s.pool.Active(id) {
				w.blocks, w.inactive = append(w.blocks, id), w.inactive+w.overlap(e)
			}
		}
	}
	if windows = slices.DeleteFunc(windows, func(w window) bool { return w.free+w.inactive < pages }); len(windows) > 0 {
		s.pool.ResetBlocks(t.level, slices.MaxFunc(windows, func(a, b window) int { return cmp.Compare(a.free, b.free) }).blocks)
	}
}
