package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/kv"
)

const (
	manyBlocks     = 1_000_000
	blocksInPrompt = 100
	smallHost      = 64 << 20
	smallBlock     = disk.PageSize
	// fullDisk holds manyBlocks, and hardly more.
	fullDisk = (manyBlocks + 2) * (disk.PageSize + 96)
)

// measureReopen fills a disk tier twice over, so that eviction has mixed its
// records and filled its history. Opening reads no block, so their bytes are not written.
func measureReopen(dir string) ([]measure.Row, error) {
	var seconds, cpu, reopened measure.Samples
	running, err := withStore(dir, func(s *store.Store, session *store.Session) error {
		for n := range 2 * manyBlocks / blocksInPrompt {
			run, keys := prompt(n, blocksInPrompt)
			session.Lookup(keys)
			lease, _, err := reserve(session, run)
			if err != nil {
				return err
			}
			if err := session.Commit(lease); err != nil {
				return err
			}
			for s.Stats().Queued > 10*blocksInPrompt {
				time.Sleep(time.Millisecond)
			}
		}
		return s.Flush(context.Background())
	})
	if err != nil {
		return nil, err
	}
	for range measure.Runs {
		if err := dropFromPageCache(filepath.Join(dir, disk.CatalogName)); err != nil {
			return nil, err
		}
		c, err := withStore(dir, func(*store.Store, *store.Session) error { return nil })
		if err != nil {
			return nil, err
		}
		seconds, cpu, reopened = append(seconds, c.wall.Seconds()), append(cpu, c.cpu.Seconds()), append(reopened, c.heap)
	}
	return []measure.Row{
		measure.Cost("reopen 1 million blocks", "s", seconds, measure.Samples{2}, 1),
		measure.Alone("reopen 1 million blocks, CPU", "s", cpu),
		measure.Cost("bookkeeping, after reopening", "B/block", reopened, measure.Samples{150}, 1),
		measure.Cost("bookkeeping, after evicting as many", "B/block", measure.Samples{running.heap}, measure.Samples{150}, 1),
	}, nil
}

// A cost is how long a store took to open, and its live heap for each block on disk.
type cost struct {
	wall, cpu time.Duration
	heap      float64
}

// withStore opens the folder, runs use, and then measures the heap.
func withStore(dir string, use func(*store.Store, *store.Session) error) (c cost, err error) {
	debug.FreeOSMemory()
	before, start, cpu := measure.LiveHeap(), time.Now(), measure.CPU()
	folder, err := disk.LockFolder(dir)
	if err != nil {
		return c, err
	}
	s, session, err := open(hollowFolder{folder}, smallHost, fullDisk, smallBlock)
	if err != nil {
		return c, err
	}
	c.wall, c.cpu = time.Since(start), measure.CPU()-cpu
	defer func() { err = errors.Join(err, s.Close()) }()
	if err := use(s, session); err != nil {
		return c, err
	}
	status, _ := s.Status(kv.Disk)
	if status.InactiveBlocks < manyBlocks {
		return c, fmt.Errorf("the disk has only %d blocks", status.InactiveBlocks)
	}
	c.heap = (measure.LiveHeap() - before) / float64(status.InactiveBlocks)
	return c, nil
}

// dropFromPageCache asks fio, which knows how on every system.
func dropFromPageCache(path string) error {
	cmd := exec.Command("fio", "--name=drop", "--filename="+filepath.Base(path), "--readonly", "--invalidate=1", "--io_size=4k")
	cmd.Dir, cmd.Stderr = filepath.Dir(path), os.Stderr
	return cmd.Run()
}

// A hollowFolder's data file is one hole, which stays unwritten.
type hollowFolder struct{ disk.Folder }

type hollowFile struct{ disk.File }

func (f hollowFolder) Open(name string, direct bool) (disk.File, error) {
	file, err := f.Folder.Open(name, direct)
	if err != nil || name != disk.DataName {
		return file, err
	}
	return hollowFile{file}, file.Truncate(int64(disk.PagesWithin(fullDisk)) * disk.PageSize)
}

func (hollowFile) Allocate(int64, int64) {}

func (hollowFile) WriteAt(p []byte, _ int64) (int, error) { return len(p), nil }
