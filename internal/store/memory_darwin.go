package store

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// createMemoryFile uses a deleted file, since shm_open needs cgo.
func createMemoryFile(size int64) (*os.File, error) {
	file, err := os.CreateTemp("", "stoker-host-tier")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Remove(file.Name()), file.Truncate(size)); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func physicalMemory() (uint64, error) { return unix.SysctlUint64("hw.memsize") }
