package store

import (
	"cmp"
	"slices"
)

// An extent is a run of pages.
type extent struct{ page, pages uint32 }

func (e extent) end() uint32 { return e.page + e.pages }

// overlap returns how many pages two extents share.
func (e extent) overlap(other extent) uint32 {
	start := max(e.page, other.page)
	return max(min(e.end(), other.end()), start) - start
}

// A freeList holds a tier's unused pages, in order and with neighbours joined.
// A full tier evicts only as it needs to, so the list is nearly always short.
type freeList struct {
	holes []extent
	pages uint32
}

// newFreeList returns what is left of so many pages. It reorders used, whose extents must not overlap.
func newFreeList(pages uint32, used []extent) (f freeList) {
	slices.SortFunc(used, func(a, b extent) int { return cmp.Compare(a.page, b.page) })
	next := uint32(0)
	for _, e := range append(used, extent{page: pages}) {
		if e.page > next {
			f.give(extent{next, e.page - next})
		}
		next = e.end()
	}
	return f
}

// take returns the first free run of so many pages.
func (f *freeList) take(pages uint32) (page uint32, ok bool) {
	if f.pages < pages {
		return 0, false
	}
	i := slices.IndexFunc(f.holes, func(hole extent) bool { return hole.pages >= pages })
	if i < 0 {
		return 0, false
	}
	hole := &f.holes[i]
	page = hole.page
	hole.page, hole.pages, f.pages = page+pages, hole.pages-pages, f.pages-pages
	if hole.pages == 0 {
		f.holes = slices.Delete(f.holes, i, i+1)
	}
	return page, true
}

// give frees an extent that was taken.
func (f *freeList) give(e extent) {
	f.pages += e.pages
	i, _ := slices.BinarySearchFunc(f.holes, e.page, func(hole extent, page uint32) int { return cmp.Compare(hole.page, page) })
	j := i
	if i > 0 && f.holes[i-1].end() == e.page {
		i--
		e = extent{f.holes[i].page, f.holes[i].pages + e.pages}
	}
	if j < len(f.holes) && f.holes[j].page == e.end() {
		e.pages += f.holes[j].pages
		j++
	}
	f.holes = slices.Replace(f.holes, i, j, e)
}

// takeFrom takes whatever is free from a page to the end of the last hole.
func (f *freeList) takeFrom(page uint32) (taken extent) {
	if len(f.holes) == 0 || f.holes[len(f.holes)-1].end() <= page {
		return extent{}
	}
	last := &f.holes[len(f.holes)-1]
	taken.page = max(page, last.page)
	taken.pages = last.end() - taken.page
	f.pages -= taken.pages
	last.pages -= taken.pages
	if last.pages == 0 {
		f.holes = f.holes[:len(f.holes)-1]
	}
	return taken
}
