package disk

import (
	"os"

	"golang.org/x/sys/unix"
)

// BypassCache turns on direct I/O, where the file system has it.
func BypassCache(file *os.File) { _, _ = unix.FcntlInt(file.Fd(), unix.F_NOCACHE, 1) }

func (osFile) Allocate(int64, int64) {}
