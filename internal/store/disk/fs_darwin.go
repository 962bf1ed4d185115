package disk

import (
	"os"

	"golang.org/x/sys/unix"
)

// bypassCache leaves the file buffered on a file system that has no direct I/O.
func bypassCache(file *os.File) { _, _ = unix.FcntlInt(file.Fd(), unix.F_NOCACHE, 1) }

func (osFile) Allocate(int64, int64) {}
