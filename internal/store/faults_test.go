package store

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

func flipBit(path string, offset int64) error {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	b := make([]byte, 1)
	if _, err := file.ReadAt(b, offset); err != nil {
		return err
	}
	b[0] ^= 0x10
	_, err = file.WriteAt(b, offset)
	return err
}

// TestFaultDiskCorruption damages real files, under a running store and between two runs.
func TestFaultDiskCorruption(t *testing.T) {
	const record = 96
	for _, test := range []struct {
		name, file        string
		damage            func(path string) error
		running, reopened string
	}{
		{"flipped bit in a block", disk.DataName, func(p string) error { return flipBit(p, 2*pageSize+77) }, "dd", "dd"},
		{"truncated blocks", disk.DataName, func(p string) error { return os.Truncate(p, pageSize+100) }, "d", "d"},
		{"zeroed blocks", disk.DataName, func(p string) error { return os.WriteFile(p, make([]byte, 16*pageSize), 0) }, "", ""},
		{"deleted blocks", disk.DataName, os.Remove, "dddd", ""},
		{"flipped bit in a record", disk.CatalogName, func(p string) error { return flipBit(p, 2*record+3) }, "dddd", "d"},
		{"flipped bit in the header", disk.CatalogName, func(p string) error { return flipBit(p, 8) }, "dddd", "dddd"},
		{"truncated catalog", disk.CatalogName, func(p string) error { return os.Truncate(p, 4*record+50) }, "dddd", "ddd"},
		{"deleted catalog", disk.CatalogName, os.Remove, "dddd", ""},
	} {
		for when, want := range map[string]string{"running": test.running, "reopened": test.reopened} {
			t.Run(test.name+", "+when, func(t *testing.T) {
				dir := t.TempDir()
				config := func() Config { return pagesConfig(16, 16, must(disk.LockFolder(dir))) }
				s := must(Open(config()))
				defer func() { ok(t, s.Close()) }()
				c := connect(t, s, "m", pageSize)
				c.put("abcd")
				c.resetHost()
				ok(t, test.damage(filepath.Join(dir, test.file)))
				if when == "reopened" {
					ok(t, s.Close())
					s = must(Open(config()))
					c = connect(t, s, "m", pageSize)
				}
				c.want("abcd", want)
				idle(t, s)
				equal(t, "blocks left on disk", status(s, kv.Disk).InactiveBlocks, len(want))

				c.put("abcd")
				c.resetHost()
				c.want("abcd", "dddd")
			})
		}
	}
}

func TestFaultDiskRestart(t *testing.T) {
	folder := newMemFolder()
	s := open(t, pagesConfig(32, 20, folder))
	c := connect(t, s, "m", 2*pageSize)
	c.put("abcd", "wxyz")
	var killed *memFolder
	folder.setHook(func(op, name string, _ int64) error {
		if op == "write" && name == disk.CatalogName {
			killed = folder.crash(rand.New(rand.NewPCG(0, 0)), 0.5) // The block is torn, and has no record.
		}
		return nil
	})
	c.put("abcde")

	s = open(t, pagesConfig(32, 20, killed))
	c = connect(t, s, "m", 2*pageSize)
	equal(t, "bytes in use", status(s, kv.Disk).UsedBytes, 16*pageSize)
	c.want("abcde", "dddd")
	c.want("wxyz", "dddd")
	equal(t, "damaged blocks", s.Stats().Damaged, 0)

	c.put("pqr") // Eviction starts with the first block that does not fit.
	equal(t, "evictions", status(s, kv.Disk).Evicted, 1)
}

func TestFaultDiskFull(t *testing.T) {
	folder := newMemFolder()
	config := pagesConfig(8, 12, folder)
	s := open(t, config)
	c := connect(t, s, "m", pageSize)
	for _, letter := range "abcdefghijkl" {
		c.put(strings.Repeat(string(letter), 3))
	}
	equal(t, "blocks on disk", status(s, kv.Disk).InactiveBlocks, 12)

	folder.setHook(func(op, name string, _ int64) error {
		if op == "write" && name == disk.DataName {
			return syscall.ENOSPC
		}
		return nil
	})
	c.put("xyz")
	c.want("xyz", "hhh")
	if s.Stats().WriteErrors == 0 {
		t.Error("no write failed")
	}

	folder.setHook(nil)
	testenv.Await(t, "the blocks are written after all", func() bool {
		c.get("xyz")
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.pool.Stored(kv.Disk, s.pool.Find(c.chain("xyz")[2].Key))
	})
	c.resetHost()
	c.want("xyz", "ddd")
	if int64(folder.peak) > config.DiskBytes {
		t.Errorf("the files held %d bytes, over the cap of %d", folder.peak, config.DiskBytes)
	}
}

func TestFaultFileSystemSmallerThanTheCap(t *testing.T) {
	folder := newMemFolder()
	var room atomic.Int64
	room.Store(4 * pageSize)
	folder.setHook(func(op, name string, offset int64) error {
		if op == "write" && name == disk.DataName && offset >= room.Load() {
			return syscall.ENOSPC
		}
		return nil
	})
	s := open(t, pagesConfig(16, 100, folder))
	c := connect(t, s, "m", pageSize)
	c.put("abcd", "e", "x", "xy")
	c.resetHost()
	c.want("xy", "dd") // They took the place of older blocks.

	room.Store(100 * pageSize)
	s.mu.Lock()
	s.offload.withheldAt = time.Now().Add(-2 * fullDiskRetry)
	s.mu.Unlock()
	c.put("pqrstu")
	equal(t, "blocks on disk", status(s, kv.Disk).InactiveBlocks, 10)
}

func TestFaultDiskSharing(t *testing.T) {
	dir := t.TempDir()
	s := must(Open(pagesConfig(4, 4, must(disk.LockFolder(dir)))))
	ok(t, os.Remove(filepath.Join(dir, disk.CatalogName)))
	if _, err := disk.LockFolder(dir); !errors.Is(err, disk.ErrLocked) {
		t.Errorf("a second store got %v", err)
	}
	ok(t, s.Close())
	ok(t, must(disk.LockFolder(dir)).Close())
}

func TestFaultTierTransferRace(t *testing.T) {
	for _, test := range []struct {
		name          string
		err           error
		cancel        bool
		first, second int // How many blocks each of two loads gets.
	}{
		{"slow", nil, false, 12, 12},
		{"failed", syscall.EIO, false, 0, 0},
		{"cancelled", nil, true, 0, 12},
	} {
		t.Run(test.name, func(t *testing.T) {
			folder := newMemFolder()
			s := open(t, pagesConfig(16, 16, folder))
			c, prompt := connect(t, s, "m", pageSize), "abcdefghijkl"
			c.put(prompt)
			c.resetHost()
			clear(s.memory.bytes)

			gate := closeGate(folder, "read")
			firstID, first := c.startLoad(prompt)
			<-gate.reached
			secondID, second := c.startLoad(prompt)
			if first.Ready() || second.Ready() {
				t.Error("a load was answered before its read")
			}
			if test.cancel {
				ok(t, c.Release(firstID))
			}
			gate.open(test.err)
			equal(t, "first load", len(first.Wait()), test.first)
			equal(t, "second load", len(second.Wait()), test.second)
			c.verify(c.chain(prompt), second.Wait())

			ok(t, c.Release(secondID))
			if !test.cancel {
				ok(t, c.Release(firstID))
			}
			idle(t, s)
			equal(t, "empty blocks", status(s, kv.Host).EmptyBlocks, 16-test.second)
		})
	}
}

// TestFaultTierCost shows that a slow disk is reported as slow, which is what a connector decides by.
func TestFaultTierCost(t *testing.T) {
	folder := newMemFolder()
	c := connect(t, open(t, pagesConfig(4, 4, folder)), "m", pageSize)
	c.put("a")
	c.resetHost()
	const delay = 50 * time.Millisecond
	folder.setHook(func(string, string, int64) error { time.Sleep(delay); return nil })
	c.want("a", "d")
	c.Copied(1000, time.Second)
	host, disk := c.Speeds()
	if host != 1000 || disk <= 0 || disk > pageSize/delay.Seconds() {
		t.Errorf("got speeds of %v from host and %v from disk", host, disk)
	}
}
