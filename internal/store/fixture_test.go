package store

import (
	"bytes"
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/stoker-llm/stoker/internal/store/disk"
)

var writeFixture = flag.String("write-fixture", "", "write a small store to this new folder, for a new version of the disk format")

// fixturePrompts gives two models' prompts, by block size.
var fixturePrompts = map[int][]string{100: {"abc", "abx"}, pageSize + 1: {"ab"}}

func fixtureClient(t *testing.T, s *Store, size int) client {
	return connect(t, s, map[int]string{100: "small", pageSize + 1: "large"}[size], size)
}

func TestWriteFixture(t *testing.T) {
	if *writeFixture == "" {
		t.Skip("needs -write-fixture")
	}
	s := open(t, pagesConfig(16, 8, must(disk.LockFolder(*writeFixture))))
	for size, prompts := range fixturePrompts {
		fixtureClient(t, s, size).put(prompts...)
	}
}

// TestFormat1 reads a store that the first release wrote. Its files must never be written again.
func TestFormat1(t *testing.T) {
	dir := t.TempDir()
	ok(t, os.CopyFS(dir, os.DirFS(filepath.Join("testdata", "format-1"))))
	s := open(t, pagesConfig(16, 8, must(disk.LockFolder(dir))))
	for size, prompts := range fixturePrompts {
		c := fixtureClient(t, s, size)
		for _, prompt := range prompts {
			equal(t, "blocks of "+prompt, len(c.get(prompt)), len(prompt))
			c.resetHost()
			s.mu.Lock()
			for _, b := range c.chain(prompt) {
				if got := s.record(s.pool.Find(b.Key)); got.Local != b.Local || got.Sequence != b.Sequence {
					t.Errorf("a block of %s has the hashes %d and %d", prompt, got.Local, got.Sequence)
				}
			}
			s.mu.Unlock()
		}
	}
}

// FuzzReopen opens any catalog over the fixture's blocks.
func FuzzReopen(f *testing.F) {
	catalog := must(os.ReadFile(filepath.Join("testdata", "format-1", disk.CatalogName)))
	blocks := must(os.ReadFile(filepath.Join("testdata", "format-1", disk.DataName)))
	f.Add(catalog)
	f.Add(bytes.Repeat(catalog[96:], 2))
	f.Fuzz(func(t *testing.T, catalog []byte) {
		folder := newMemFolder()
		must(must(folder.Open(disk.CatalogName, false)).WriteAt(append([]byte{}, catalog...), 0))
		must(must(folder.Open(disk.DataName, true)).WriteAt(blocks, 0))
		s := open(t, pagesConfig(16, 16, folder))
		for size, prompts := range fixturePrompts {
			fixtureClient(t, s, size).get(prompts[0])
		}
	})
}
