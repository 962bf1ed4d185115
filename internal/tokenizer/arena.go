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
	size := tableBytes(t.words) + tableBytes(t.cache) + tableBytes(m.pairs) + tableBytes(m.filter) + tableBytes(m.merged) +
		tableBytes(m.chars[:]) + tableBytes(m.lowRanks[:])
	block := make([]byte, size+hugePageBytes)
	block = block[-uintptr(unsafe.Pointer(&block[0]))%hugePageBytes:]
	adviseHugePages(block[:size])
	t.words = moveTable(&block, t.words)
	m.filter = moveTable(&block, m.filter)
	m.merged = moveTable(&block, m.merged)
	m.chars = (*charTable)(moveTable(&block, m.chars[:]))
	m.lowRanks = (*[1 << 16]uint32)(moveTable(&block, m.lowRanks[:]))
	m.pairs = moveTable(&block, m.pairs)
	t.cache = moveTable(&block, t.cache)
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
