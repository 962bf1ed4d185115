package peer

import (
	"bytes"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

func TestHintBringsAPrefix(t *testing.T) {
	for _, blockBytes := range []int{100, 4096, pieceBytes, 2*pieceBytes + 1} {
		t.Run(fmt.Sprint(blockBytes), func(t *testing.T) {
			with := setup{Config: Config{ProbeBytes: min(2*blockBytes, maxProbe)}, blockBytes: blockBytes, hostBlocks: 16}
			source := start(t, with)
			sink := start(t, with, source.address)
			source.put("abcdefgh", "abx")
			sink.put("ab")
			testenv.Await(t, "the router to hear of the link", func() bool { return sink.report.Load().Link.Speed > 0 })
			report := sink.report.Load()
			if !report.Serves || len(report.Links) != 1 || report.Links[0].Peer != source.report.Load().ID || len(report.Traits) != 1 {
				t.Errorf("the report is %+v", report)
			}

			sink.follower.Prefetch(hintFor(source.report.Load().ID, "abcdef", time.Minute))
			sink.awaitOutcome(done, 1)
			equal(t, "tiers", sink.get("abcdefgh", time.Minute), "hhhhhh")
			equal(t, "bytes received", testutil.ToFloat64(sink.metrics.received), float64(4*blockBytes))

			// The source found the sink by its connection, and can fetch in turn.
			sink.put("abcdefz")
			source.awaitUp(sink)
			source.hint(sink.store.ID(), "abcdefz", time.Minute)
			equal(t, "tiers at the source", source.get("abcdefz", time.Minute), "hhhhhhh")
		})
	}
}

func TestManyBlocksAndOverlappingFetches(t *testing.T) {
	source, sink, _ := pair(t, setup{blockBytes: 500, hostBlocks: 4000})
	shared := strings.Repeat("s", 1500)
	source.put(shared+"abc", shared+"xy")
	for range 2 {
		sink.hint(source.store.ID(), shared+"abc", time.Minute)
		sink.hint(source.store.ID(), shared+"xy", time.Minute)
	}
	testenv.Await(t, "both prefixes", func() bool { return sink.holds(shared+"abc") == 1503 && sink.holds(shared+"xy") == 1502 })
	equal(t, "blocks", len(sink.get(shared+"abc", time.Minute)), 1503)
	equal(t, "bytes received", testutil.ToFloat64(sink.metrics.received), 1505*500)
}

func TestLanesKeepPrefixOrder(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(maxLanes * coresPerLane))
	source, sink, network := pair(t, setup{Config: Config{Heartbeat: time.Hour}, blockBytes: 64 << 10, hostBlocks: 1200})
	prompt := strings.Repeat("a", 280)
	source.put(prompt)
	network.set(atBlock(prompt[:101], func(chunk []byte, at int) int { chunk[at]++; return len(chunk) }))
	for _, want := range []struct {
		outcome outcome
		blocks  int
	}{{damaged, 100}, {done, 280}} {
		sink.mu.Lock()
		l := sink.linkTo(source.store.ID())
		l.bytes, l.seconds = laneSpeed+1, 1
		sink.mu.Unlock()
		f := &fetch{link: l, purpose: forRequest, space: sink.space(), arrival: must(sink.store.Expect(t.Context(), store.Want{Space: sink.space(), Live: true}))}
		_, keys := blocksOf(prompt)
		ok(t, f.list(kindList, encodePrefix(store.Prefix{Space: f.space, Tip: keys[len(keys)-1]})))
		f.arrival.Name(f.keys, 0)
		_, result := f.end(f.transfer(maxLanes * laneBytes))
		equal(t, "outcome", result, want.outcome)
		equal(t, "blocks", len(sink.get(prompt, 1)), want.blocks)
		network.set(nil)
	}
	sink.mu.Lock()
	defer sink.mu.Unlock()
	equal(t, "several connections were used", len(sink.linkTo(source.store.ID()).idle) > 1, true)
}

func TestTakenPrefixIsEvictedFirst(t *testing.T) {
	source, sink, _ := pair(t, setup{hostBlocks: 8})
	source.put("old", "taken")
	sink.hint(source.store.ID(), "taken", time.Minute)
	testenv.Await(t, "the source to know", func() bool { return len(source.store.Sole()) == 1 })
	source.put("new")
	equal(t, "blocks of the old prefix", source.holds("old"), 3)
}

func TestBlocksComeFromTheSourcesDisk(t *testing.T) {
	source := start(t, setup{hostBlocks: 4, diskBlocks: 64})
	sink := start(t, setup{}, source.address)
	source.put("abcd", "wxyz")
	sink.awaitUp(source)
	sink.hint(source.store.ID(), "abcd", time.Minute)
	equal(t, "tiers", sink.get("abcd", time.Minute), "hhhh")
	equal(t, "the source's hot prefix", source.get("wxyz", 0), "hhhh")
}

func TestHintReadsTheOwnDisk(t *testing.T) {
	m := start(t, setup{hostBlocks: 4, diskBlocks: 64})
	m.put("abcd", "wxyz")
	m.follower.Prefetch(hintFor("", "abc", time.Minute))
	testenv.Await(t, "the reads", func() bool { return m.store.Stats().Onboarded == 3 })
	status, _ := m.store.Status(kv.Host)
	equal(t, "blocks held for the lookup", status.ActiveBlocks, 3)
	equal(t, "tiers", m.get("abcd", 0), "hhhd")
	testenv.Await(t, "their release", func() bool { status, _ := m.store.Status(kv.Host); return status.ActiveBlocks == 0 })
}

func TestSaltsAndNamespacesStayApart(t *testing.T) {
	source, sink, _ := pair(t, setup{})
	source.put("alice:abc")
	// Both prompts have the same hashes here, as they would after a collision.
	sink.hint(source.store.ID(), "bob:abc", time.Minute)
	sink.awaitOutcome(done, 1)
	equal(t, "another salt's hit", sink.get("bob:abc", time.Minute), "")
	equal(t, "the hit with no salt", sink.get("abc", time.Minute), "")
	equal(t, "the salt's own hit", sink.get("alice:abc", time.Minute), "hhh")

	other := start(t, setup{model: "other"}, source.address)
	other.awaitUp(source)
	other.hint(source.store.ID(), "alice:abc", time.Minute)
	other.awaitOutcome(missing, 1)
	equal(t, "another namespace's hit", other.get("alice:abc", time.Minute), "")
	equal(t, "the link's state", other.Status()[0].State, Up)
}

func TestTLSHidesTheBlocks(t *testing.T) {
	for _, secure := range []bool{false, true} {
		source, sink, network := pair(t, setup{Config: Config{TLS: secure, Secret: secret("the fleet's secret")}})
		var blockSeen, secretSeen atomic.Bool
		see := atBlock("ab", func(chunk []byte, _ int) int { blockSeen.Store(true); return len(chunk) })
		network.set(func(chunk []byte) int {
			secretSeen.CompareAndSwap(false, bytes.Contains(chunk, []byte("secret")))
			return see(chunk)
		})
		source.put("abc")
		start(t, source.setup, network.address).awaitUp(source)
		sink.hint(source.store.ID(), "abc", time.Minute)
		equal(t, "tiers", sink.get("abc", time.Minute), "hhh")
		equal(t, "the blocks are on the wire", blockSeen.Load(), !secure)
		equal(t, "the secret is on the wire", secretSeen.Load(), false)
	}
}

func TestOldConnectorIsToldOf(t *testing.T) {
	source := start(t, setup{})
	old := start(t, setup{oldConnector: true}, source.address)
	old.awaitUp(source)
	if report := old.report.Load(); report.Link.Speed != 0 || len(report.Links) != 0 || !strings.Contains(report.Link.Problem, "upgrade") || !report.Serves {
		t.Errorf("the report is %+v", report)
	}
}

func TestStoreOutlivesItsEngine(t *testing.T) {
	source, sink, _ := pair(t, setup{})
	source.put("abc")
	source.session.Close()
	source.follower.Resync()
	testenv.Await(t, "the report of a mere source", func() bool {
		report := source.report.Load()
		return report.Serves && report.ID != "" && report.Link == gauge.Link{}
	})
	sink.hint(source.store.ID(), "abc", time.Minute)
	equal(t, "tiers", sink.get("abc", time.Minute), "hhh")
}
