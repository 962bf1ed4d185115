package disk

import (
	"encoding/binary"
	"fmt"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/kv"
)

// docs/internals/disk-format.md describes these bytes, and changes with them.
const (
	// PageSize is the unit of space in the data file, and the alignment of its I/O.
	PageSize = 4096
	// MaxPages bounds a volume, since a record has 32 bits for a page number.
	MaxPages = 1<<32 - 1

	// CatalogName and DataName are the files of a volume.
	CatalogName = "stoker.catalog"
	DataName    = "stoker.blocks"

	magic      = "STOKERKV"
	version    = 1
	recordSize = 96 // The header has this size too.
	sumOffset  = recordSize - 8
)

var le = binary.LittleEndian

// A Record describes one stored block.
type Record struct {
	// Key names the block. ParentKey is zero for the first block of a prompt.
	Key, ParentKey [16]byte
	// Space names the engines that can use the block.
	Space            uint64
	Local            kv.LocalHash
	Sequence, Parent kv.SequenceHash
	Place
	// serial orders records by when they were written. It is never 0.
	serial uint64
}

// A Place is all that is needed to read a block or to erase it.
type Place struct {
	// Sum is the checksum of the block's bytes.
	Sum uint64
	// Page is where the block starts in the data file, and Size its length in bytes.
	Page, Size uint32
	// Slot is the number of the block's record in the catalog.
	Slot uint32
}

// Pages returns how many pages hold size bytes.
func Pages(size uint32) uint32 { return uint32((uint64(size) + PageSize - 1) / PageSize) }

func (p Place) end() uint64 { return uint64(p.Page) + uint64(Pages(p.Size)) }

func slotOffset(slot uint32) int64 { return (int64(slot) + 1) * recordSize }

func seal(b []byte) { le.PutUint64(b[sumOffset:], xxh3.Hash(b[:sumOffset])) }

func sealed(b []byte) bool { return le.Uint64(b[sumOffset:]) == xxh3.Hash(b[:sumOffset]) }

func header() []byte {
	b := make([]byte, recordSize)
	copy(b, magic)
	le.PutUint32(b[8:], version)
	seal(b)
	return b
}

// checkHeader reports whether b is this version's header. It is an error if b is another's.
func checkHeader(b []byte) (ok bool, err error) {
	if !sealed(b) || string(b[:8]) != magic {
		return false, nil
	}
	if found := le.Uint32(b[8:]); found != version {
		return false, fmt.Errorf("it has disk format %d, and this program knows only %d: upgrade, or use an empty folder", found, version)
	}
	return true, nil
}

func (r *Record) encode() []byte {
	b := make([]byte, recordSize)
	copy(b, r.Key[:])
	copy(b[16:], r.ParentKey[:])
	le.PutUint64(b[32:], r.Space)
	le.PutUint64(b[40:], uint64(r.Local))
	le.PutUint64(b[48:], uint64(r.Sequence))
	le.PutUint64(b[56:], uint64(r.Parent))
	le.PutUint64(b[64:], r.serial)
	le.PutUint32(b[72:], r.Page)
	le.PutUint32(b[76:], r.Size)
	le.PutUint64(b[80:], r.Sum)
	seal(b)
	return b
}

// decodeRecord fails for an erased or damaged record.
func decodeRecord(b []byte, slot uint32) (_ Record, ok bool) {
	if !sealed(b) {
		return Record{}, false
	}
	r := Record{
		Key: [16]byte(b), ParentKey: [16]byte(b[16:]), Space: le.Uint64(b[32:]),
		Local: kv.LocalHash(le.Uint64(b[40:])), Sequence: kv.SequenceHash(le.Uint64(b[48:])), Parent: kv.SequenceHash(le.Uint64(b[56:])),
		serial: le.Uint64(b[64:]),
		Place:  Place{Page: le.Uint32(b[72:]), Size: le.Uint32(b[76:]), Sum: le.Uint64(b[80:]), Slot: slot},
	}
	return r, r.serial != 0 && r.Size != 0
}
