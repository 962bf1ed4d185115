package store

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// sharedMemory is the host tier's bytes. It has no name, so only a process that
// is handed the descriptor can map it, and the last to let go of it frees it.
type sharedMemory struct {
	file  *os.File
	bytes []byte
}

func newSharedMemory(size int) (sharedMemory, error) {
	limit, err := physicalMemory()
	if err == nil && uint64(size) > limit {
		return sharedMemory{}, fmt.Errorf("%d bytes is more than this machine's memory of %d", size, limit)
	}
	file, err := createMemoryFile(int64(size))
	if err != nil {
		return sharedMemory{}, err
	}
	bytes, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		file.Close()
		return sharedMemory{}, fmt.Errorf("mapping %d bytes: %w", size, err)
	}
	return sharedMemory{file, bytes}, nil
}

func (m sharedMemory) close() error { return errors.Join(unix.Munmap(m.bytes), m.file.Close()) }
