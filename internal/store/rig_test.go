package store

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"flag"
	"fmt"
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

var (
	seeds     = flag.Int("seeds", 25, "how many seeds the crash test and the model test run")
	firstSeed = flag.Int("seed", 0, "the first of them")
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// diskOf returns the cap under which a disk has so many pages.
func diskOf(pages int) int64 {
	size := int64(pages) * pageSize
	for disk.PagesWithin(size) < uint32(pages) {
		size += 32
	}
	return size
}

// pagesConfig describes a store that writes every block to disk. folder may be nil.
func pagesConfig(hostPages, diskPages int, folder disk.Folder) Config {
	return Config{HostBytes: int64(hostPages) * pageSize, Disk: folder, DiskBytes: diskOf(diskPages), DiskTurnover: 1e12}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func ok(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// open returns a store that is checked and closed when the test ends.
func open(t testing.TB, config Config) *Store {
	t.Helper()
	s, err := Open(config)
	ok(t, err)
	t.Cleanup(func() {
		check(t, s)
		ok(t, s.Close())
	})
	return s
}

func status(s *Store, level kv.Tier) Status {
	status, _ := s.Status(level)
	return status
}

// A client is an engine whose blocks' bytes follow from their keys.
type client struct {
	*Session
	t testing.TB
}

func engineOf(model string, blockBytes int) wire.Engine {
	return wire.Engine{Worker: model, Model: model, BlockBytes: blockBytes, Namespace: fmt.Sprintf("%.16x", sha256.Sum256([]byte(model)))}
}

func connect(t testing.TB, s *Store, model string, blockBytes int) client {
	return client{must(s.Hello(engineOf(model, blockBytes))), t}
}

// chain returns the blocks of a prompt, which has one letter for each.
func chain(model, prompt string) (blocks []Block) {
	var locals []kv.LocalHash
	for _, letter := range prompt {
		locals = append(locals, kv.LocalHash(letter))
	}
	for i, sequence := range kv.AppendSequence(nil, locals) {
		digest := sha256.Sum256([]byte(model + "/" + string([]rune(prompt)[:i+1])))
		blocks = append(blocks, Block{Key(digest[:]), locals[i], sequence})
	}
	return blocks
}

func keysOf(blocks []Block) (keys []Key) {
	for _, b := range blocks {
		keys = append(keys, b.Key)
	}
	return keys
}

// contents differs between any two sectors, of one block or of two.
func contents(key Key, size int) []byte {
	data := bytes.Repeat(key[:], size/len(key)+1)[:size]
	for i := 0; i < size; i += 256 {
		data[i] += byte(i / 256)
	}
	return data
}

func (c client) chain(prompt string) []Block { return chain(c.engine.Model, prompt) }

// write reserves and fills a prompt's blocks from the given one on.
func (c client) write(prompt string, from int) (LeaseID, []int64, Stop) {
	blocks := c.chain(prompt)
	run := Run{Blocks: blocks[from:]}
	if from > 0 {
		run.Parent = blocks[from-1].Key
	}
	id, offsets, stop, err := c.Reserve(run)
	if err != nil {
		c.t.Error(err)
	}
	for i, offset := range offsets {
		if offset != Stored {
			copy(c.Bytes(offset), contents(run.Blocks[i].Key, c.engine.BlockBytes))
		}
	}
	return id, offsets, stop
}

// put stores prompts, and waits until the disk has been offered each.
func (c client) put(prompts ...string) {
	c.t.Helper()
	for _, prompt := range prompts {
		if id, _, _ := c.write(prompt, 0); id != 0 {
			ok(c.t, c.Commit(id))
		}
		ok(c.t, c.store.Flush(c.t.Context()))
	}
}

// verify fails the test unless each offset holds its block's bytes.
func (c client) verify(blocks []Block, offsets []int64) {
	c.t.Helper()
	for i, offset := range offsets {
		if !bytes.Equal(c.Bytes(offset), contents(blocks[i].Key, c.engine.BlockBytes)) {
			c.t.Errorf("block %d of the range has wrong bytes", i)
		}
	}
}

// get loads and verifies a prompt. It returns an h or a d for each block that came, by its tier.
func (c client) get(prompt string) (from string) {
	c.t.Helper()
	blocks := c.chain(prompt)
	id, tiers := c.Lookup(keysOf(blocks))
	if id == 0 {
		return ""
	}
	offsets := must(c.Load(id, 0, len(tiers))).Wait()
	c.verify(blocks, offsets)
	for _, tier := range tiers[:len(offsets)] {
		from += tier.String()[:1]
	}
	ok(c.t, c.Release(id))
	return from
}

func (c client) want(prompt, from string) {
	c.t.Helper()
	equal(c.t, "tiers of "+prompt, c.get(prompt), from)
}

// check verifies that no page is shared or lost, and that no block has lost its prefix.
func check(t testing.TB, s *Store) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, tier := range []*tier{s.host, s.disk} {
		if tier == nil {
			continue
		}
		extents, free, slots := slices.Clone(tier.free.holes), uint32(0), map[uint32]bool{}
		if tier == s.disk {
			extents = append(extents, s.offload.withheld)
		}
		for _, hole := range extents {
			free += hole.pages
		}
		if want := s.pool.Status(tier.level).Empty; int64(free) != want {
			t.Errorf("the %s tier has %d free pages, and should have %d", tier.level, free, want)
		}
		for id := range s.pool.All(tier.level) {
			extents = append(extents, s.extent(tier.level, id))
			if slot := s.pool.Value(id).slot; tier == s.disk {
				if slots[slot] || slot >= tier.pages {
					t.Errorf("slot %d is used twice, or is beyond the cap", slot)
				}
				slots[slot] = true
			}
			if b := s.pool.Value(id); s.hashes.buckets != nil && s.findHash(s.spaces[b.space], b.sequence) != id {
				t.Errorf("a %s block cannot be found by its hash", tier.level)
			}
			if parent := s.pool.Parent(id); parent != pool.None && !s.stored(parent) {
				t.Errorf("a %s block has lost its prefix", tier.level)
			}
		}
		extents = slices.DeleteFunc(extents, func(e extent) bool { return e.pages == 0 })
		slices.SortFunc(extents, func(a, b extent) int { return cmp.Compare(a.page, b.page) })
		next := uint32(0)
		for _, e := range append(extents, extent{page: tier.pages}) {
			if e.page < next {
				t.Errorf("page %d of the %s tier is shared", e.page, tier.level)
			}
			next = e.end()
		}
	}
}

// idle verifies that nothing is pinned, once the disk has caught up.
func idle(t testing.TB, s *Store) {
	t.Helper()
	_ = s.Flush(t.Context()) // The disk may have been made to fail.
	testenv.Await(t, "every block is inactive", func() bool {
		return status(s, kv.Host).ActiveBlocks+status(s, kv.Disk).ActiveBlocks == 0
	})
	check(t, s)
}
