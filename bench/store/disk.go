package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/kv"
)

const (
	runBytes = 256 << 20
	// depth is how many requests each side gives the disk at once, as the store does.
	depth = 8
)

var errChanged = errors.New("a block came back changed")

// A side writes data to new files in blocks of a size, syncs them, and reads them
// back, all without the page cache.
type side func(dir string, data []byte, blockBytes int) (write, read time.Duration, err error)

func measureDisk(dir string) (rows []measure.Row, err error) {
	data, err := unix.Mmap(-1, 0, runBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE) // Aligned for direct I/O.
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, unix.Munmap(data)) }()
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // It never fails.
	for _, blockBytes := range []int{256 << 10, 2 << 20, 8 << 20} {
		// Small blocks gain the most from being read together.
		sides, scatter := []side{throughStore, throughFio, throughFiles}, blockBytes < 1<<20
		if scatter {
			sides = append(sides, throughStoreScattered)
		}
		var writes, reads [4]measure.Samples
		for range measure.Runs {
			for i, run := range sides {
				write, read, err := run(dir, data, blockBytes)
				if err = errors.Join(err, os.RemoveAll(dir), os.Mkdir(dir, 0o700)); err != nil {
					return nil, err
				}
				writes[i], reads[i] = append(writes[i], runBytes/1e6/write.Seconds()), append(reads[i], runBytes/1e6/read.Seconds())
			}
		}
		size := humanize.IBytes(uint64(blockBytes))
		rows = append(rows,
			measure.Rate("disk write, "+size+", beside fio", "MB/s", writes[0], writes[1], 0.8),
			measure.Rate("disk read, "+size+", beside fio", "MB/s", reads[0], reads[1], 0.9),
			measure.Rate("disk write, "+size+", beside one file a block", "MB/s", writes[0], writes[2], 0),
			measure.Rate("disk read, "+size+", beside one file a block", "MB/s", reads[0], reads[2], 0))
		if scatter {
			rows = append(rows, measure.Rate("disk read, "+size+", no two blocks adjacent, beside fio", "MB/s", reads[3], reads[1], 0.9))
		}
	}
	return rows, nil
}

// openForRun opens a store whose host tier holds one run, and whose disk holds two.
func openForRun(dir string, blockBytes int) (*store.Store, *store.Session, error) {
	folder, err := disk.LockFolder(dir)
	if err != nil {
		return nil, nil, err
	}
	return open(folder, runBytes, 2*runBytes, blockBytes)
}

// throughStore times the offload of one long prompt, and its load after a reset of the host tier.
func throughStore(dir string, data []byte, blockBytes int) (write, read time.Duration, err error) {
	ctx := context.Background()
	s, session, err := openForRun(dir, blockBytes)
	if err != nil {
		return 0, 0, err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	run, keys := prompt(0, len(data)/blockBytes)
	lease, offsets, err := reserve(session, run)
	if err != nil {
		return 0, 0, err
	}
	for i, offset := range offsets {
		copy(session.Bytes(offset), data[i*blockBytes:])
	}

	start := time.Now()
	err = errors.Join(session.Commit(lease), s.Flush(ctx))
	write = time.Since(start)

	if err = errors.Join(err, s.Reset(ctx, kv.Host)); err != nil {
		return 0, 0, err
	}
	for _, offset := range offsets {
		clear(session.Bytes(offset))
	}
	start = time.Now()
	offsets, err = load(session, keys)
	read = time.Since(start)

	for i, offset := range offsets {
		if !bytes.Equal(session.Bytes(offset), data[i*blockBytes:][:blockBytes]) {
			return 0, 0, errChanged
		}
	}
	return write, read, err
}

// throughStoreScattered times the loads of two prompts that grew a block at a time, by turns,
// so that the store can join none of their reads. It does not time their writes.
func throughStoreScattered(dir string, data []byte, blockBytes int) (_, read time.Duration, err error) {
	ctx := context.Background()
	s, session, err := openForRun(dir, blockBytes)
	if err != nil {
		return 0, 0, err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	count := len(data) / blockBytes
	var runs [2]store.Run
	var keys [2][]store.Key
	for n := range runs {
		runs[n], keys[n] = prompt(n, count/2)
	}
	for i := range count {
		run := &runs[i%2]
		lease, offsets, err := reserve(session, store.Run{Parent: run.Parent, Blocks: run.Blocks[:1]})
		if err != nil {
			return 0, 0, err
		}
		copy(session.Bytes(offsets[0]), data[i*blockBytes:])
		if err := session.Commit(lease); err != nil {
			return 0, 0, err
		}
		run.Parent, run.Blocks = run.Blocks[0].Key, run.Blocks[1:]
	}
	if err := errors.Join(s.Flush(ctx), s.Reset(ctx, kv.Host)); err != nil {
		return 0, 0, err
	}
	for n := range keys {
		start := time.Now()
		offsets, err := load(session, keys[n])
		if err != nil {
			return 0, 0, err
		}
		read += time.Since(start)
		for i, offset := range offsets {
			if !bytes.Equal(session.Bytes(offset), data[(2*i+n)*blockBytes:][:blockBytes]) {
				return 0, 0, errChanged
			}
		}
	}
	return 0, read, nil
}

// load fails unless every block comes.
func load(session *store.Session, keys []store.Key) ([]int64, error) {
	lease, tiers := session.Lookup(keys)
	load, err := session.Load(lease, 0, len(tiers))
	if err != nil {
		return nil, err
	}
	offsets := load.Wait()
	if len(offsets) < len(keys) {
		return nil, fmt.Errorf("only %d of %d blocks came back", len(offsets), len(keys))
	}
	return offsets, nil
}

// throughFio takes the times that fio reports, which leave out allocating the file.
func throughFio(dir string, data []byte, blockBytes int) (write, read time.Duration, err error) {
	job := func(direction string) (time.Duration, error) {
		cmd := exec.Command("fio", "--name=peer", "--filename=fio.data", "--rw="+direction, "--ioengine=libaio", "--direct=1", "--end_fsync=1",
			"--iodepth="+strconv.Itoa(depth), "--bs="+strconv.Itoa(blockBytes), "--size="+strconv.Itoa(len(data)), "--output-format=json")
		cmd.Dir, cmd.Stderr = dir, os.Stderr
		out, err := cmd.Output()
		result := gjson.GetBytes(out, "jobs.0."+direction)
		if err != nil || result.Get("io_bytes").Int() != int64(len(data)) {
			return 0, errors.Join(fmt.Errorf("fio did not %s its file", direction), err)
		}
		return time.Duration(result.Get("runtime").Int()) * time.Millisecond, nil
	}
	if write, err = job("write"); err == nil {
		read, err = job("read")
	}
	return write, read, err
}

// throughFiles keeps each block in a file of its own, with no checksum, and syncs once at the end.
func throughFiles(dir string, data []byte, blockBytes int) (write, read time.Duration, err error) {
	each := func(flag int, transfer func(*os.File, []byte) (int, error)) error {
		var group errgroup.Group
		group.SetLimit(depth)
		for offset := 0; offset < len(data); offset += blockBytes {
			group.Go(func() error {
				file, err := os.OpenFile(filepath.Join(dir, strconv.Itoa(offset)), flag, 0o600)
				if err != nil {
					return err
				}
				disk.BypassCache(file)
				_, err = transfer(file, data[offset:][:blockBytes])
				return errors.Join(err, file.Close())
			})
		}
		return group.Wait()
	}
	folder, err := os.Open(dir)
	if err != nil {
		return 0, 0, err
	}
	defer folder.Close()
	start := time.Now()
	if err := errors.Join(each(os.O_WRONLY|os.O_CREATE, (*os.File).Write), folder.Sync()); err != nil {
		return 0, 0, err
	}
	write, start = time.Since(start), time.Now()
	err = each(os.O_RDONLY, (*os.File).Read)
	return write, time.Since(start), err
}
