package disk

import (
	"os"

	"golang.org/x/sys/unix"
)

// bypassCache leaves the file buffered on a file system that has no direct I/O.
func bypassCache(file *os.File) { _, _ = unix.FcntlInt(file.Fd(), unix.F_SETFL, unix.O_DIRECT) }

// Allocate lets direct writes run side by side: those that extend a file take turns.
func (f osFile) Allocate(offset, length int64) { _ = unix.Fallocate(int(f.Fd()), 0, offset, length) }
