package tokenizer

import "golang.org/x/sys/unix"

// adviseHugePages takes page-aligned zeroed memory. It is only advice, so a refusal is ignored.
func adviseHugePages(block []byte) {
	block = block[:len(block)/hugePageBytes*hugePageBytes]
	_ = unix.Madvise(block, unix.MADV_HUGEPAGE)
	_ = unix.Madvise(block, unix.MADV_DONTNEED) // Drop any small pages that are already there.
}
