package store

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// createMemoryFile is not bound by the size of /dev/shm, which is small in a container.
func createMemoryFile(size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate("stoker-host-tier", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("creating shared memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), "host tier")
	if err = file.Truncate(size); err == nil {
		// A client that shrank the file would crash every process that maps it.
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func physicalMemory() (uint64, error) {
	var info unix.Sysinfo_t
	err := unix.Sysinfo(&info)
	return info.Totalram * uint64(info.Unit), err
}
