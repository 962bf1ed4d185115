package store

import (
	"io"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/stoker-llm/stoker/internal/store/disk"
)

const sectorSize = 512

// A memFolder is a file system in memory that knows which writes were synced.
type memFolder struct {
	mu    sync.Mutex
	files map[string]*memFile
	// hook, if set, runs before each read, write and sync, and may block or fail it.
	hook func(op, name string, offset int64) error
	peak int // The most that the files have held together.
}

type memFile struct {
	folder          *memFolder
	name            string
	current, synced []byte
	unsynced        []change
}

// A change writes data, or with none truncates.
type change struct {
	offset int
	data   []byte
}

func (c change) apply(file []byte) []byte {
	if end := c.offset + len(c.data); end > len(file) {
		file = append(file, make([]byte, end-len(file))...)
	}
	if c.data == nil {
		return file[:c.offset]
	}
	copy(file[c.offset:], c.data)
	return file
}

func newMemFolder() *memFolder { return &memFolder{files: map[string]*memFile{}} }

func (m *memFolder) setHook(hook func(op, name string, offset int64) error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hook = hook
}

// crash returns what is left if each unsynced sector survives with the given chance.
func (m *memFolder) crash(rng *rand.Rand, survival float64) *memFolder {
	m.mu.Lock()
	defer m.mu.Unlock()
	left := newMemFolder()
	for _, name := range []string{disk.CatalogName, disk.DataName} {
		f := m.files[name]
		if f == nil {
			continue
		}
		data := slices.Clone(f.synced)
		for _, c := range f.unsynced {
			if c.data == nil && rng.Float64() < survival {
				data = c.apply(data)
			}
			for len(c.data) > 0 {
				n := min(len(c.data), sectorSize-c.offset%sectorSize)
				if rng.Float64() < survival {
					data = change{c.offset, c.data[:n]}.apply(data)
				}
				c = change{c.offset + n, c.data[n:]}
			}
		}
		left.files[name] = &memFile{folder: left, name: name, current: data, synced: slices.Clone(data)}
	}
	return left
}

func (m *memFolder) Open(name string, _ bool) (disk.File, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.files[name] == nil {
		m.files[name] = &memFile{folder: m, name: name}
	}
	return m.files[name], nil
}

func (m *memFolder) Close() error { return nil }

// do runs the hook, and then f under the folder's lock.
func (f *memFile) do(op string, offset int64, body func()) error {
	m := f.folder
	m.mu.Lock()
	hook := m.hook
	m.mu.Unlock()
	if hook != nil {
		if err := hook(op, f.name, offset); err != nil {
			return err
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	body()
	total := 0
	for _, file := range m.files {
		total += len(file.current)
	}
	m.peak = max(m.peak, total)
	return nil
}

func (f *memFile) change(c change) error {
	return f.do("write", int64(c.offset), func() { f.current, f.unsynced = c.apply(f.current), append(f.unsynced, c) })
}

func (f *memFile) WriteAt(p []byte, offset int64) (int, error) {
	return len(p), f.change(change{int(offset), slices.Clone(p)})
}

func (f *memFile) Truncate(size int64) error { return f.change(change{offset: int(size)}) }

func (f *memFile) ReadAt(p []byte, offset int64) (n int, err error) {
	if err = f.do("read", offset, func() { n = copy(p, f.current[min(int(offset), len(f.current)):]) }); err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

func (f *memFile) ReadvAt(buffers [][]byte, offset int64) error {
	all := slices.Concat(buffers...)
	_, err := f.ReadAt(all, offset)
	for _, buffer := range buffers {
		all = all[copy(buffer, all):]
	}
	return err
}

func (f *memFile) Size() (size int64, err error) {
	err = f.do("size", 0, func() { size = int64(len(f.current)) })
	return size, err
}

func (f *memFile) Sync() error {
	return f.do("sync", 0, func() { f.synced, f.unsynced = slices.Clone(f.current), nil })
}

func (f *memFile) Allocate(int64, int64) {}

func (f *memFile) Close() error { return nil }
