package store

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/kv"
)

func TestJoinReads(t *testing.T) {
	for _, test := range []struct {
		name   string
		blocks int
		pages  uint32
		page   func(i int) int
		want   string
	}{
		{"forwards", 25, 2, func(i int) int { return 2 * i }, "[3 3 3 3 3 3 3 3 1]"},
		{"backwards", 24, 2, func(i int) int { return 100 - 2*i }, "[3 3 3 3 3 3 3 3]"},
		{"with a gap", 24, 2, func(i int) int { return 2*i + min(i, 1) }, "[1 3 3 3 3 3 3 3 2]"},
		{"too few to keep the disk busy", 4, 1, func(i int) int { return i }, "[1 1 1 1]"},
		{"large", 24, maxJoinedPages / 2, func(i int) int { return i * maxJoinedPages / 2 }, "[2 2 2 2 2 2 2 2 2 2 2 2]"},
	} {
		reads := make([]transfer, test.blocks)
		for i := range reads {
			reads[i].record.Place = disk.Place{Page: uint32(test.page(i)), Size: test.pages*pageSize - 1}
		}
		var lengths []int
		for _, request := range joinReads(reads) {
			lengths = append(lengths, len(request))
		}
		equal(t, test.name, fmt.Sprint(lengths), test.want)
	}
}

func TestAFullDiskStillJoinsReads(t *testing.T) {
	const blocks = 4 * parallelIO
	folder := newMemFolder()
	s := open(t, pagesConfig(16*blocks, 2*blocks, folder))
	c := connect(t, s, "m", pageSize+100)
	for _, letter := range []string{"a", "b"} { // The second takes the pages of the first, backwards.
		prompt := strings.Repeat(letter, blocks)
		c.put(prompt)
		c.resetHost()
		clear(s.memory.bytes)
		var reads atomic.Int64
		folder.setHook(func(op, _ string, _ int64) error {
			if op == "read" {
				reads.Add(1)
			}
			return nil
		})
		c.want(prompt, strings.Repeat("d", blocks))
		equal(t, "reads", reads.Load(), parallelIO)
		c.resetHost()
	}
}

func TestFaultInAJoinedReadSparesTheBlocksBeforeIt(t *testing.T) {
	const blocks, good = 4 * parallelIO, 14
	for name, damage := range map[string]func(path string) error{
		"flipped bit": func(path string) error { return flipBit(path, good*pageSize+77) },
		"truncated":   func(path string) error { return os.Truncate(path, good*pageSize+100) },
	} {
		t.Run(name, func(t *testing.T) {
			dir, prompt := t.TempDir(), strings.Repeat("a", blocks)
			s := open(t, pagesConfig(blocks, blocks, must(disk.LockFolder(dir))))
			c := connect(t, s, "m", pageSize)
			c.put(prompt)
			c.resetHost()
			clear(s.memory.bytes)
			ok(t, damage(filepath.Join(dir, disk.DataName)))
			c.want(prompt, strings.Repeat("d", good))
			idle(t, s)
			equal(t, "blocks left on disk", status(s, kv.Disk).InactiveBlocks, good)
		})
	}
}
