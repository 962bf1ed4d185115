package peer

import (
	"context"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

func TestDrainGoesToThePeerWithRoom(t *testing.T) {
	leaver := start(t, setup{})
	roomy, tight := start(t, setup{hostBlocks: 256}, leaver.address), start(t, setup{hostBlocks: 8}, leaver.address)
	other, empty := start(t, setup{hostBlocks: 512, model: "other"}, leaver.address), start(t, setup{hostBlocks: 512, noEngine: true}, leaver.address)
	leaver.awaitUp(roomy, tight, other, empty)
	leaver.awaitEnginesOf(roomy, tight, other)
	leaver.put("abcd", "xyz")
	leaver.store.Drain(t.Context())
	equal(t, "tiers", roomy.get("abcd", 0)+roomy.get("xyz", 0), "hhhhhhh")
	equal(t, "pulls by the others", tight.count(forDrain, done)+other.count(forDrain, done)+empty.count(forDrain, done), 0)

	// With no engine of the kind left, a store that has none yet may be its successor.
	tight.halt()
	leaver.halt()
	last := start(t, setup{}, empty.address, other.address)
	last.awaitUp(empty, other)
	last.awaitEnginesOf(other)
	last.put("pq")
	last.store.Drain(t.Context())
	empty.connect()
	equal(t, "tiers at the successor", empty.get("pq", 0), "hh")
}

func TestDrainDisplacesOnlyWhatIsWorthLess(t *testing.T) {
	leaver := start(t, setup{})
	full := start(t, setup{hostBlocks: 6}, leaver.address)
	leaver.awaitUp(full)
	for _, step := range []struct {
		m      *machine
		prompt string
	}{{leaver, "aaa"}, {full, "bbb"}, {leaver, "ccc"}, {full, "ddd"}} {
		step.m.put(step.prompt)
		time.Sleep(100 * time.Millisecond) // Age is what is compared.
	}
	leaver.store.Drain(t.Context())
	equal(t, "blocks, oldest prompt first", [4]int{full.holds("aaa"), full.holds("bbb"), full.holds("ccc"), full.holds("ddd")}, [4]int{0, 0, 3, 3})
}

func TestDrainPassesOverAFrozenPeer(t *testing.T) {
	t.Parallel()
	frozen, sound := start(t, setup{hostBlocks: 256}), start(t, setup{})
	network := startRelay(t, frozen.address)
	leaver := start(t, setup{Config: impatient}, network.address, sound.address)
	leaver.awaitUp(frozen, sound)
	leaver.put("abc")
	network.set(func([]byte) int { <-network.ended; return 0 })
	testenv.Await(t, "the sound peer to have the prefix", func() bool {
		leaver.store.Drain(t.Context()) // On a busy machine the impatient store may count that peer as failing too.
		return sound.holds("abc") == 3
	})
}

func TestDrainYieldsToLiveFetchesAndEndsInTime(t *testing.T) {
	t.Parallel()
	source := start(t, setup{})
	network := startRelay(t, source.address)
	taker := start(t, setup{}, network.address)
	leaver := start(t, setup{}, taker.address)
	taker.awaitUp(source)
	leaver.awaitUp(taker)
	source.put("live")
	leaver.put("abc")
	thaw := make(chan struct{})
	network.set(atBlock("l", func(chunk []byte, _ int) int { <-thaw; return len(chunk) }))
	taker.hint(source.store.ID(), "live", time.Minute)
	grace, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	leaver.store.Drain(grace)
	given := taker.holds("abc")
	close(thaw)
	equal(t, "blocks taken beside a live fetch", given, 0)
	equal(t, "tiers", taker.get("live", time.Minute), "hhhh")
}

func TestNewStoreTakesTheSharedPrefixes(t *testing.T) {
	source := start(t, setup{hostBlocks: 256})
	for _, letter := range "0123456789" {
		source.put("system"+string(letter), "other prompt"+string(letter))
	}
	source.put("systemA", "private")
	fresh := start(t, setup{hostBlocks: 80}, source.address)
	testenv.Await(t, "two pulls", func() bool { return fresh.count(forWarming, done) == 2 })
	equal(t, "blocks, within an eighth of the tier", [3]int{fresh.holds("system0"), fresh.holds("other prompt"), fresh.holds("private")}, [3]int{6, 4, 0})
	equal(t, "tiers", fresh.get("system", 0), "hhhhhh")
}

func TestResetPoolIsNotRefilled(t *testing.T) {
	source := start(t, setup{})
	for _, letter := range "0123456789" {
		source.put("sys" + string(letter))
	}
	m := start(t, setup{noEngine: true}, source.address)
	ok(t, m.store.Reset(t.Context(), kv.Host))
	m.connect()
	testenv.Await(t, "a pull that is refused", func() bool { return m.count(forWarming, abandoned) > 0 })
	source.awaitUp(m)
	source.store.Drain(t.Context())
	equal(t, "blocks", m.holds("sys"), 0)
	if m.count(forDrain, abandoned) == 0 {
		t.Error("nothing was offered")
	}
}
