package disk

import (
	"os"

	"golang.org/x/sys/unix"
)

// BypassCache turns on direct I/O, where the file system has it.
func BypassCache(file *os.File) { _, _ = unix.FcntlInt(file.Fd(), unix.F_SETFL, unix.O_DIRECT) }

// Allocate lets direct writes run side by side: those that extend a file take turns.
func (f osFile) Allocate(offset, length int64) { _ = unix.Fallocate(int(f.Fd()), 0, offset, length) }
