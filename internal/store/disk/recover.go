package disk

import (
	"cmp"
	"errors"
	"io"
	"slices"
)

// claimCatalog writes the header of a new or damaged catalog. Records check
// themselves, so those behind a damaged header are still good.
func (v *Volume) claimCatalog() error {
	found := make([]byte, recordSize)
	if _, err := v.catalog.ReadAt(found, 0); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if ok, err := checkHeader(found); ok || err != nil {
		return err
	}
	if _, err := v.catalog.WriteAt(header(), 0); err != nil {
		return err
	}
	return v.catalog.Sync()
}

// recover returns the records that may still have their blocks, and erases the rest.
func (v *Volume) recover() ([]*Record, error) {
	catalogSize, err := clamp(v.catalog, slotOffset(v.pages))
	if err != nil {
		return nil, err
	}
	v.allocated, err = clamp(v.data, int64(v.pages)*PageSize)
	if err != nil {
		return nil, err
	}
	records, err := v.readCatalog(uint32(max(catalogSize/recordSize-1, 0)))
	if err != nil {
		return nil, err
	}

	// Sorting small entries is several times faster than sorting records.
	type entry struct {
		serial uint64
		index  uint32
	}
	order := make([]entry, len(records))
	for i := range records {
		order[i] = entry{records[i].serial, uint32(i)}
	}
	slices.SortFunc(order, func(a, b entry) int { return cmp.Compare(a.serial, b.serial) })

	// A crash can lose the erasure of a record whose pages were used again. The newest record has them.
	filePages := uint64(v.allocated / PageSize)
	taken := make(pageSet, filePages/64+1)
	kept, n := make([]*Record, len(records)), len(records)
	for _, e := range slices.Backward(order) {
		r := &records[e.index]
		if r.end() <= filePages && taken.take(uint64(r.Page), r.end()) {
			n--
			kept[n] = r
		} else if err := v.Erase(r.Slot); err != nil {
			return nil, err
		}
	}
	if len(order) > 0 {
		v.serial.Store(order[len(order)-1].serial)
	}
	return kept[n:], nil
}

// clamp cuts a file that was written under a larger cap, and returns its size.
func clamp(file File, limit int64) (int64, error) {
	size, err := file.Size()
	if err != nil || size <= limit {
		return size, err
	}
	return limit, file.Truncate(limit)
}

func (v *Volume) readCatalog(slots uint32) ([]Record, error) {
	const batch = 8192
	records := make([]Record, 0, slots)
	buffer := make([]byte, min(batch, slots)*recordSize)
	for slot := uint32(0); slot < slots; {
		chunk := buffer[:min(batch, slots-slot)*recordSize]
		if _, err := v.catalog.ReadAt(chunk, slotOffset(slot)); err != nil {
			return nil, err
		}
		for b := range slices.Chunk(chunk, recordSize) {
			if r, ok := decodeRecord(b, slot); ok {
				records = append(records, r)
			}
			slot++
		}
	}
	return records, nil
}

// A pageSet has one bit for each page.
type pageSet []uint64

// take adds a range of pages, and reports whether all were new to the set.
func (s pageSet) take(page, end uint64) (fresh bool) {
	fresh = true
	for page < end {
		n := min(64-page%64, end-page)
		mask := (uint64(1)<<n - 1) << (page % 64)
		fresh = fresh && s[page/64]&mask == 0
		s[page/64] |= mask
		page += n
	}
	return fresh
}
