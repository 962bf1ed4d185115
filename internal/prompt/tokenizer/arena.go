package tokenizer

import "unsafe"

const (
	hugePageBytes  = 2 << 20
	cacheLineBytes = 64
)

// gatherTables moves the tables that are read at random into one block of huge
// pages. On small pages, most lookups would also miss the address translation cache.
func (t *Tokenizer) gatherTables() {
	m := t.merges
	size := tableBytes(t.words.slots) + tableBytes(t.words.index.buckets) + tableBytes(t.cache) + tableBytes(m.pairs) +
		tableBytes(m.index.buckets) + tableBytes(unsafe.Slice(m.chars, 1)) + tableBytes(m.lowRanks[:])
	block := make([]byte, size+hugePageBytes)
	block = block[-uintptr(unsafe.Pointer(&block[0]))%hugePageBytes:]
	adviseHugePages(block[:size])
	t.words.index.buckets = moveTable(&block, t.words.index.buckets)
	t.cache = moveTable(&block, t.cache)
	m.index.buckets = moveTable(&block, m.index.buckets)
	m.chars = &moveTable(&block, unsafe.Slice(m.chars, 1))[0]
	m.lowRanks = (*[1 << 16]uint32)(moveTable(&block, m.lowRanks[:]))
	m.pairs = moveTable(&block, m.pairs)
	t.words.slots = moveTable(&block, t.words.slots) // It is read least, and the block ends on small pages.
}

func tableBytes[T any](table []T) int {
	return (len(table)*int(unsafe.Sizeof(table[0]))/cacheLineBytes + 1) * cacheLineBytes
}

// moveTable copies a table, which must hold no pointers, to the start of *block and takes that room off it.
func moveTable[T any](block *[]byte, table []T) []T {
	moved := unsafe.Slice((*T)(unsafe.Pointer(&(*block)[0])), len(table))
	copy(moved, table)
	*block = (*block)[tableBytes(table):]
	return moved
}
