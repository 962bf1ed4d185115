package store

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

// A gate holds up a folder's reads or writes of blocks until it is opened.
type gate struct {
	reached chan struct{} // Gets a token for each call.
	opened  chan struct{}
	err     error
}

func closeGate(folder *memFolder, op string) *gate {
	g := &gate{reached: make(chan struct{}, 1000), opened: make(chan struct{})}
	folder.setHook(func(called, name string, _ int64) error {
		if called != op || name != disk.DataName {
			return nil
		}
		g.reached <- struct{}{}
		<-g.opened
		return g.err
	})
	return g
}

// open lets every call go on, to fail with err unless that is nil.
func (g *gate) open(err error) {
	g.err = err
	close(g.opened)
}

func (c client) resetHost() {
	c.t.Helper()
	ok(c.t, c.store.Reset(c.t.Context(), kv.Host))
}

func (c client) startLoad(prompt string) (LeaseID, *Load) {
	id, tiers := c.Lookup(keysOf(c.chain(prompt)))
	return id, must(c.Load(id, 0, len(tiers)))
}

func TestLongestPrefixAcrossTiers(t *testing.T) {
	c := connect(t, open(t, pagesConfig(16, 16, newMemFolder())), "m", 3000)
	c.put("abcd")
	c.want("abcdef", "hhhh")
	c.want("abx", "hh")
	c.want("xbcd", "")

	c.resetHost()
	c.want("ab", "dd")
	id, offsets, stop := c.write("abcdef", 3)
	if offsets[0] != Stored || len(offsets) != 3 || stop != Done {
		t.Fatalf("got offsets %v and stop %d; want the block on disk skipped, and two reserved", offsets, stop)
	}
	ok(t, c.Commit(id))
	c.want("abcdef", "hhddhh")
	c.want("abcdef", "hhhhhh")
}

func TestHostAlone(t *testing.T) {
	s := open(t, pagesConfig(4, 0, nil))
	c := connect(t, s, "m", pageSize)
	c.put("abc", "xy")
	c.want("abc", "hh")
	c.want("xy", "hh")
	if _, found := s.Status(kv.Disk); found {
		t.Error("there is a disk tier")
	}
}

func TestReserveStops(t *testing.T) {
	s := open(t, pagesConfig(4, 0, nil))
	c, other := connect(t, s, "m", pageSize), connect(t, s, "m", pageSize)
	stops := func(prompt string, from int, offsets int, want Stop) {
		t.Helper()
		id, got, stop := other.write(prompt, from)
		equal(t, "offsets", len(got), offsets)
		equal(t, "stop", stop, want)
		if id != 0 {
			ok(t, other.Release(id))
		}
	}
	stops("ab", 1, 0, Orphan)
	id, _, _ := c.write("ab", 0)
	c.want("ab", "")
	stops("ab", 0, 0, Busy)
	stops("abc", 2, 0, Busy)
	stops("wxyz", 0, 2, Full)
	ok(t, c.Commit(id))
	stops("abcdef", 2, 2, Full) // A prompt does not evict its own prefix.
	c.want("abcd", "hh")
}

func TestLeasesAreBounded(t *testing.T) {
	c := connect(t, open(t, pagesConfig(4, 0, nil)), "m", 1)
	c.put("a")
	for range maxLeases {
		c.Lookup(keysOf(c.chain("a")))
	}
	c.want("a", "")
	_, _, stop := c.write("b", 0)
	equal(t, "stop", stop, Full)
}

func TestWrongKeysNeverReachAnotherModelsBlocks(t *testing.T) {
	s := open(t, pagesConfig(16, 0, nil))
	connect(t, s, "m", pageSize).put("ab")
	for _, other := range []client{connect(t, s, "other", pageSize), connect(t, s, "m", 2*pageSize)} {
		id, _ := other.Lookup(keysOf(chain("m", "ab")))
		equal(t, "lease", id, 0)
	}
	idle(t, s)
}

func TestLargeBlocksDoNotFlushSmallOnes(t *testing.T) {
	s := open(t, pagesConfig(512, 0, nil))
	small, large := connect(t, s, "small", pageSize), connect(t, s, "large", 16*pageSize)
	name := func(i int) string { return string(rune(0x100 + i)) }
	for i := range 512 {
		small.put(name(i))
	}
	for i := range 512 { // In this order, eviction frees no two pages side by side until half have gone.
		small.get(name(2*i%512 + i/256))
	}
	large.put("a")
	large.want("a", "h")
	if held := status(s, kv.Host).InactiveBlocks; held < 512-512/scatteredShare-16 {
		t.Errorf("only %d of 512 blocks are left", held)
	}
}

func TestConcurrentMissesShareOneRead(t *testing.T) {
	folder := newMemFolder()
	s := open(t, pagesConfig(16, 16, folder))
	c := connect(t, s, "m", pageSize)
	c.put("abc")
	c.resetHost()
	gate := closeGate(folder, "read")
	var loads []*Load
	for range 10 {
		_, load := connect(t, s, "m", pageSize).startLoad("abc")
		loads = append(loads, load)
	}
	<-gate.reached
	gate.open(nil)
	for _, load := range loads {
		equal(t, "blocks", len(load.Wait()), 3)
		c.verify(c.chain("abc"), load.Wait())
	}
	equal(t, "further reads", len(gate.reached), 2)
}

func TestSlowDiskDoesNotStallTheHostTier(t *testing.T) {
	folder := newMemFolder()
	s := open(t, pagesConfig(8, 64, folder))
	c := connect(t, s, "m", 1)
	gate := closeGate(folder, "write")
	defer gate.open(nil)
	for i := range maxQueued + 10 {
		id, _, _, err := c.Reserve(Run{Blocks: []Block{{Key: Key{1, byte(i), byte(i >> 8), byte(i >> 16)}, Sequence: kv.SequenceHash(i)}}})
		ok(t, err)
		ok(t, c.Commit(id))
		if i == 0 {
			<-gate.reached
		}
	}
	equal(t, "queue", s.Stats().Queued, maxQueued)
	equal(t, "blocks turned away", s.Stats().QueueFull, 9)
}

func TestQueuedBlocksOutlastEviction(t *testing.T) {
	folder := newMemFolder()
	s := open(t, pagesConfig(8, 64, folder))
	c := connect(t, s, "m", pageSize)
	gate := closeGate(folder, "write")
	store := func(prompt string) {
		id, offsets, _ := c.write(prompt, 0)
		equal(t, "blocks reserved", len(offsets), len(prompt))
		ok(t, c.Commit(id))
	}
	store("w")
	<-gate.reached
	for _, prompt := range []string{"ab", "pqrst", "vwxyz"} {
		store(prompt)
	}
	c.want("ab", "hh")
	store("1234567") // But a client that needs their room gets it.
	gate.open(nil)
}

func TestDiskAdmitsReusedBlocks(t *testing.T) {
	config := pagesConfig(4, 16, newMemFolder())
	config.DiskTurnover = 0
	s := open(t, config)
	c := connect(t, s, "m", pageSize)
	c.put("abc", "x")
	equal(t, "blocks on disk", status(s, kv.Disk).InactiveBlocks, 0)

	c.want("ab", "hh")
	idle(t, s)
	c.resetHost()
	c.put("x") // Storing a block again is reuse too.
	c.resetHost()
	c.want("abc", "dd")
	c.want("x", "d")
}

func TestWriteBudget(t *testing.T) {
	now := time.Now()
	a := newAdmission(now, 1000, 2)
	admitted := func() (n int) {
		for a.admit(now, Key{1}, 100, false) {
			n++
		}
		return n
	}
	equal(t, "at first", admitted(), 10)
	now = now.Add(6*time.Hour + time.Second)
	equal(t, "after a quarter of a day", admitted(), 5)
	now = now.Add(100 * time.Hour)
	equal(t, "after a long rest", admitted(), 10)
}

func TestDiskKeepsWholePrefixes(t *testing.T) {
	for _, eviction := range []pool.Eviction{pool.LRU, pool.Learned} {
		config := pagesConfig(8, 4, newMemFolder())
		config.Eviction = eviction
		s := must(Open(config))
		connect(t, s, "m", pageSize).put("abcdefgh")
		ok(t, s.Close())
		connect(t, open(t, config), "m", pageSize).want("abcdefgh", "dddd")
	}
}

func TestReopenWithASmallerCap(t *testing.T) {
	folder := newMemFolder()
	s := must(Open(pagesConfig(32, 32, folder)))
	connect(t, s, "m", pageSize).put("abcdef", "uvwxyz")
	ok(t, s.Close())

	c := connect(t, open(t, pagesConfig(32, 8, folder)), "m", pageSize)
	c.want("abcdef", "dddddd")
	c.want("uvwxyz", "dd")
	if size := len(folder.files[disk.DataName].current) + len(folder.files[disk.CatalogName].current); int64(size) > diskOf(8) {
		t.Errorf("the files still have %d bytes", size)
	}
}

func TestCloseWritesWhatIsQueued(t *testing.T) {
	config := pagesConfig(32, 32, newMemFolder())
	s := must(Open(config))
	c, prompt := connect(t, s, "m", pageSize), strings.Repeat("a", 30)
	id, _, _ := c.write(prompt, 0)
	ok(t, c.Commit(id))
	ok(t, s.Close())
	connect(t, open(t, config), "m", pageSize).want(prompt, strings.Repeat("d", 30))
}

func TestFreeList(t *testing.T) {
	f := newFreeList(20, []extent{{10, 2}, {0, 3}, {5, 5}})
	holes := func(want string) {
		t.Helper()
		equal(t, "holes", fmt.Sprint(f.holes, f.pages), want)
	}
	holes("[{3 2} {12 8}] 10")
	page, _ := f.take(3)
	equal(t, "first fit", page, 12)
	if _, found := f.take(6); found {
		t.Error("six pages were found in holes of two and five")
	}
	equal(t, "the end", f.takeFrom(17), extent{17, 3})
	for e := range slices.Values([]extent{{10, 2}, {5, 5}, {12, 3}}) {
		f.give(e)
	}
	holes("[{3 14}] 14")
}

func TestSpeedIsForgotten(t *testing.T) {
	var s speed
	s.add(1000, time.Second)
	equal(t, "speed", s.value(), 1000)
	s.at = s.at.Add(-2 * speedLife)
	equal(t, "an old speed", s.value(), 0)
	s.add(50, time.Second)
	equal(t, "the next", s.value(), 50)
}

func TestAnEngineLoadsItsOtherKindOfBlock(t *testing.T) {
	folder := newMemFolder()
	s := must(Open(pagesConfig(16, 16, folder)))
	engine, old := engineOf("new", pageSize), engineOf("old", 2*pageSize)
	engine.AlsoNamespace, engine.AlsoBlockBytes = old.Namespace, old.BlockBytes
	early := must(s.Hello(engine))
	equal(t, "the other kind, before the store has met it", early.Earlier()[0], false)
	connect(t, s, "old", old.BlockBytes).put("ab")
	connect(t, s, "third", old.BlockBytes).put("xyz")
	ok(t, s.Close())

	s = open(t, pagesConfig(16, 16, folder))
	c, blocks := client{must(s.Hello(engine)), t}, chain("old", "abc")
	_, changes, _ := s.watch(engine).next(t.Context())
	equal(t, "blocks that a router hears of", len(changes)/wire.ChangeSize, 2)

	id, tiers := c.Lookup(keysOf(blocks))
	offsets := must(c.Load(id, 0, len(tiers))).Wait()
	equal(t, "blocks loaded", len(offsets), 2)
	connect(t, s, "old", old.BlockBytes).verify(blocks, offsets)
	ok(t, c.Release(id))

	_, tiers = c.Lookup(keysOf(chain("third", "xyz")))
	equal(t, "blocks of a third kind", len(tiers), 0)
	_, _, stop, _ := c.Reserve(Run{Parent: blocks[1].Key, Blocks: blocks[2:]})
	equal(t, "a save under the other kind", stop, Orphan)
}
