package disk

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A Folder holds a volume's files. Closing it lets another store use them.
type Folder interface {
	// Open opens a file, and creates it if need be. A direct file bypasses the
	// page cache where it can, so its offsets, lengths and buffers must be
	// aligned to PageSize.
	Open(name string, direct bool) (File, error)
	io.Closer
}

// A File is safe for concurrent use. Until Sync returns, a crash may lose or
// tear any change.
type File interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	// ReadvAt is ReadAt into one buffer after another, of which there are MaxBuffers at most.
	ReadvAt(buffers [][]byte, offset int64) error
	Size() (int64, error)
	Truncate(size int64) error
	// Allocate asks for space ahead of writes. It is a hint, and may do nothing.
	Allocate(offset, length int64)
	Sync() error
}

// MaxBuffers is how many buffers one system call can fill.
const MaxBuffers = 1024

// ErrLocked means that another store is using the folder.
var ErrLocked = errors.New("another store is using it")

// LockFolder creates a folder if need be, and takes it for this store alone.
// The lock is on the folder itself, so deleting a file cannot undo it, and the
// kernel lifts it when the process dies.
func LockFolder(path string) (Folder, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, err
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		dir.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = ErrLocked
		}
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return osFolder{dir}, nil
}

type osFolder struct{ dir *os.File }

func (f osFolder) Close() error { return f.dir.Close() }

func (f osFolder) Open(name string, direct bool) (File, error) {
	file, err := os.OpenFile(filepath.Join(f.dir.Name(), name), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	if direct {
		BypassCache(file)
	}
	_ = f.dir.Sync() // Some file systems cannot, and a lost file is only an empty cache.
	return osFile{file}, nil
}

type osFile struct{ *os.File }

func (f osFile) ReadvAt(buffers [][]byte, offset int64) error {
	n, err := unix.Preadv(int(f.Fd()), buffers, offset)
	if errors.Is(err, unix.EINTR) {
		n = 0
	} else if err != nil {
		return &os.PathError{Op: "read", Path: f.Name(), Err: err}
	}
	// The call may stop short. ReadAt then reads the rest, or finds out why it cannot.
	for _, buffer := range buffers {
		if n < len(buffer) {
			if _, err := f.ReadAt(buffer, offset); err != nil {
				return err
			}
		}
		n, offset = n-len(buffer), offset+int64(len(buffer))
	}
	return nil
}

func (f osFile) Size() (int64, error) {
	info, err := f.Stat()
	if err != nil {
		return 0, err
	}
	return info.Size(), nil
}
