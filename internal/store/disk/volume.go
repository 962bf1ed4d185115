// Package disk keeps blocks in two files, and checks each as it reads it back.
// It leaves to its caller which blocks to keep, and where.
//
// No order of writes has to survive a crash. A record checks itself and holds
// its block's checksum, so whatever mix of old and new bytes is left, a block
// either reads back as it was stored under its key or is found to be damaged.
package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/zeebo/xxh3"
)

// growth is how far ahead of its writes the data file is allocated, in bytes.
const growth = 256 << 20

// ErrCorrupt means that a block's bytes are not those that were written.
var ErrCorrupt = errors.New("the block is damaged")

// A Volume is an open folder of blocks. It is safe for concurrent use, but
// calls that share a slot or a page must not overlap unless all are reads.
type Volume struct {
	folder        Folder
	catalog, data File
	pages         uint32
	serial        atomic.Uint64

	growing   sync.Mutex
	allocated int64
}

// PagesWithin returns the pages of a volume whose files never exceed size bytes
// together. It allows a record for every page, and a page for rounding.
func PagesWithin(size int64) uint32 {
	return uint32(min(max(size-PageSize-recordSize, 0)/(PageSize+recordSize), MaxPages))
}

// CapToKeep returns the least cap under which Open cuts nothing off the files in a folder, which need not exist.
func CapToKeep(dir string) (int64, error) {
	var pages int64
	for name, unit := range map[string]int64{DataName: PageSize, CatalogName: recordSize} {
		info, err := os.Lstat(filepath.Join(dir, name))
		if errors.Is(err, os.ErrNotExist) {
			continue
		} else if err != nil {
			return 0, err
		}
		units := info.Size() / unit
		if name == CatalogName {
			units-- // The header.
		}
		pages = max(pages, min(units, MaxPages))
	}
	return (pages + 1) * (PageSize + recordSize), nil
}

// Open opens or creates a volume of so many pages and slots, and returns its
// blocks, oldest first. No two of them overlap. Open reads no block, so damage
// to one shows only in Read. The volume owns the folder, even if Open fails.
func Open(folder Folder, pages uint32) (_ *Volume, _ []*Record, err error) {
	v := &Volume{folder: folder, pages: pages}
	defer func() {
		if err != nil {
			v.Close()
		}
	}()
	v.catalog, err = folder.Open(CatalogName, false)
	if err != nil {
		return nil, nil, err
	}
	if err := v.claimCatalog(); err != nil {
		return nil, nil, err
	}
	v.data, err = folder.Open(DataName, true)
	if err != nil {
		return nil, nil, err
	}
	records, err := v.recover()
	return v, records, err
}

// Write stores a block of r.Size bytes at r.Page and r.Slot, and sets r.Sum.
// The buffer is page-aligned, and holds the block padded to whole pages.
func (v *Volume) Write(r *Record, buffer []byte) error {
	offset := int64(r.Page) * PageSize
	r.Sum, r.serial = xxh3.Hash(buffer[:r.Size]), v.serial.Add(1)
	v.grow(offset + int64(len(buffer)))
	if _, err := v.data.WriteAt(buffer, offset); err != nil {
		return err
	}
	// The record comes second, so a process killed in between leaves no trace.
	_, err := v.catalog.WriteAt(r.encode(), slotOffset(r.Slot))
	return err
}

func (v *Volume) grow(end int64) {
	v.growing.Lock()
	defer v.growing.Unlock()
	if end > v.allocated {
		next := min(end+growth, int64(v.pages)*PageSize)
		v.data.Allocate(v.allocated, next-v.allocated)
		v.allocated = next
	}
}

// A Block is a stored block, and a buffer for it like that of Write.
type Block struct {
	Place
	Buffer []byte
}

// Read fills the buffers of blocks that lie side by side, in any order, with one request to the disk.
// It sorts them by page. After an error none of their contents mean anything.
func (v *Volume) Read(blocks ...Block) error {
	slices.SortFunc(blocks, func(a, b Block) int { return cmp.Compare(a.Page, b.Page) })
	buffers := make([][]byte, len(blocks))
	for i, b := range blocks {
		buffers[i] = b.Buffer
	}
	err := v.data.ReadvAt(buffers, int64(blocks[0].Page)*PageSize)
	damaged := func(b Block) bool { return xxh3.Hash(b.Buffer[:b.Size]) != b.Sum }
	if errors.Is(err, io.EOF) || err == nil && slices.ContainsFunc(blocks, damaged) {
		err = ErrCorrupt
	}
	if err != nil {
		return fmt.Errorf("page %d of %s: %w", blocks[0].Page, DataName, err)
	}
	return nil
}

// Erase removes the record in a slot, so that Open no longer finds its block.
func (v *Volume) Erase(slot uint32) error {
	_, err := v.catalog.WriteAt(make([]byte, recordSize), slotOffset(slot))
	return err
}

// Clear erases every record, and gives the space back. No other call may overlap it.
func (v *Volume) Clear() error {
	v.allocated = 0
	return errors.Join(v.catalog.Truncate(recordSize), v.data.Truncate(0))
}

// Sync makes the writes and erasures so far outlast a loss of power.
func (v *Volume) Sync() error { return errors.Join(v.data.Sync(), v.catalog.Sync()) }

// Close closes the files and the folder. It does not sync.
func (v *Volume) Close() (err error) {
	for _, c := range []io.Closer{v.data, v.catalog, v.folder} {
		if c != nil {
			err = errors.Join(err, c.Close())
		}
	}
	return err
}
