package peer

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/goleak"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/follow"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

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

// A setup describes a machine. Its zero value has 64 blocks of a page, and listens.
type setup struct {
	Config
	blockBytes, hostBlocks, diskBlocks int
	deaf, noEngine, oldConnector       bool
	model                              string
}

// A machine is a store with peers, an engine whose blocks' bytes follow from their keys, and a router's watcher.
type machine struct {
	*Node
	setup    setup
	t        testing.TB
	address  string
	session  *store.Session
	follower *follow.Follower
	report   atomic.Pointer[gauge.Store]
	halt     func()
}

func secret(text string) func() string { return func() string { return text } }

func listen() net.Listener { return must(net.Listen("tcp", "127.0.0.1:0")) }

func start(t testing.TB, with setup, peers ...string) *machine {
	t.Helper()
	if with.blockBytes == 0 {
		with.blockBytes = disk.PageSize
	}
	if with.hostBlocks == 0 {
		with.hostBlocks = 64
	}
	if with.Heartbeat == 0 {
		with.Heartbeat = 50 * time.Millisecond
	}
	if with.ProbeBytes == 0 {
		with.ProbeBytes = 4 * minProbe
	}
	if with.Patience == 0 {
		with.Patience = 20 * time.Second
	}
	dir := must(os.MkdirTemp("", "peer")) // A socket's path must be short.
	t.Cleanup(func() { os.RemoveAll(dir) })
	room := int64(disk.Pages(uint32(with.blockBytes))) * disk.PageSize
	config := store.Config{HostBytes: int64(with.hostBlocks) * room, DiskBytes: int64(with.diskBlocks) * room, DiskTurnover: 1e9}
	if with.diskBlocks > 0 {
		config.Disk = must(disk.LockFolder(dir))
	}
	m := &machine{setup: with, t: t}
	with.Peers = peers
	if with.Listener == nil && !with.deaf {
		with.Listener = listen()
	}
	if !with.deaf {
		m.address = with.Listener.Addr().String()
	}
	s := must(store.Open(config))
	m.Node = must(Start(s, with.Config))

	path := filepath.Join(dir, "socket")
	socket := must(store.Listen(path))
	m.follower = follow.New(engine.Spec{ID: "worker", Store: path}, 1, func([]kv.Event) {}, nil)
	m.report.Store(new(gauge.Store))
	m.follower.OnReport(func(report gauge.Store) { m.report.Store(&report) })
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { s.Serve(ctx, socket) })
	if !with.noEngine {
		m.connect()
	}
	running.Go(func() { m.follower.Run(ctx) })
	m.halt = sync.OnceFunc(func() {
		cancel()
		running.Wait()
		m.Close()
		m.idle()
		ok(t, s.Close())
	})
	t.Cleanup(m.halt)
	if !with.noEngine {
		testenv.Await(t, "the store's first report", func() bool { return m.report.Load().ID != "" })
	}
	return m
}

func (m *machine) connect() {
	m.session = must(m.store.Hello(wire.Engine{
		Worker: "worker", BlockTokens: 16, BlockBytes: m.setup.blockBytes, Awaits: !m.setup.oldConnector,
		Namespace: fmt.Sprintf("%.16x", sha256.Sum256([]byte(m.setup.model))), Traits: []gauge.Trait{{Name: "model", Value: m.setup.model}},
	}))
}

func (m *machine) space() store.Space { return m.store.Standing().Spaces[0] }

// idle verifies that nothing is held or promised. A reset lets go of what was kept for lookups, and fails on any other hold.
func (m *machine) idle() {
	m.t.Helper()
	testenv.Await(m.t, "no block is held", func() bool { return m.store.Reset(context.Background(), kv.Host) == nil })
	if status, _ := m.store.Status(kv.Host); status.UsedBytes != 0 {
		m.t.Errorf("%d bytes of host memory have leaked", status.UsedBytes)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range m.links {
		if l.promised != 0 || l.reads != 0 {
			m.t.Errorf("a link is still owed %d bytes in %d reads", l.promised, l.reads)
		}
	}
}

// blocksOf returns the blocks of a prompt, which has one letter for each. A salt comes before a colon, and is in the keys alone.
func blocksOf(prompt string) (blocks []store.Block, keys []store.Key) {
	salt, letters, salted := strings.Cut(prompt, ":")
	if !salted {
		salt, letters = "", prompt
	}
	var locals []kv.LocalHash
	for _, letter := range []byte(letters) {
		locals = append(locals, kv.LocalHash(letter))
	}
	digest := sha256.Sum256([]byte(salt))
	for i, sequence := range kv.AppendSequence(nil, locals) {
		digest = sha256.Sum256(append(digest[:], letters[i]))
		blocks, keys = append(blocks, store.Block{Key: store.Key(digest[:]), Local: locals[i], Sequence: sequence}), append(keys, store.Key(digest[:]))
	}
	return blocks, keys
}

// contents differs between any two pieces, of one block or of two.
func contents(key store.Key, size int) []byte {
	data := bytes.Repeat(key[:], size/len(key)+1)[:size]
	for i := 0; i < size; i += 1021 {
		data[i] += byte(i / 1021)
	}
	return data
}

func (m *machine) put(prompts ...string) {
	for _, prompt := range prompts {
		blocks, _ := blocksOf(prompt)
		lease, offsets, _, err := m.session.Reserve(store.Run{Blocks: blocks})
		if err != nil {
			m.t.Error(err)
		}
		for i, offset := range offsets {
			if offset != store.Stored {
				copy(m.session.Bytes(offset), contents(blocks[i].Key, m.setup.blockBytes))
			}
		}
		if lease != 0 {
			must(0, m.session.Commit(lease))
		}
		must(0, m.store.Flush(context.Background()))
	}
}

// get awaits, loads and verifies a prompt. It returns an h or a d for each block that came, by its tier.
func (m *machine) get(prompt string, perBlock time.Duration) (from string) {
	_, keys := blocksOf(prompt)
	if wait := m.session.Await(keys, 0, perBlock); wait != nil {
		wait.Wait(context.Background())
	}
	lease, tiers := m.session.Lookup(keys)
	if lease == 0 {
		return ""
	}
	for i, offset := range must(m.session.Load(lease, 0, len(tiers))).Wait() {
		if from += tiers[i].String()[:1]; !bytes.Equal(m.session.Bytes(offset), contents(keys[i], m.setup.blockBytes)) {
			m.t.Errorf("block %d of %s has wrong bytes", i, prompt)
		}
	}
	must(0, m.session.Release(lease))
	return from
}

// holds counts a prompt's blocks without using them.
func (m *machine) holds(prompt string) int {
	_, keys := blocksOf(prompt)
	return m.store.Holds(m.space(), keys)
}

func hintFor(from, prompt string, worth time.Duration) gauge.Prefetch {
	blocks, _ := blocksOf(prompt)
	return gauge.Prefetch{From: from, Tip: blocks[len(blocks)-1].Sequence, Worth: worth.Seconds()}
}

// hint starts a fetch as a hint does, but has done so when it returns.
func (m *machine) hint(from, prompt string, worth time.Duration) {
	m.Fetch(m.space(), hintFor(from, prompt, worth), time.Now().Add(worth))
}

func (m *machine) count(why purpose, result outcome) int {
	return int(testutil.ToFloat64(m.metrics.fetches.WithLabelValues(string(why), string(result))))
}

func (m *machine) awaitOutcome(result outcome, count int) {
	m.t.Helper()
	testenv.Await(m.t, fmt.Sprint(count, " fetches that end as ", result), func() bool { return m.count(forRequest, result) == count })
}

func (m *machine) awaitUp(others ...*machine) {
	m.t.Helper()
	for _, other := range others {
		testenv.Await(m.t, "a link to come up", func() bool {
			return slices.ContainsFunc(m.Status(), func(s Peer) bool { return s.ID == other.store.ID() && s.State == Up })
		})
	}
}

// awaitEnginesOf waits until the machine has heard of others' engines. A link may come up before its engine has connected.
func (m *machine) awaitEnginesOf(others ...*machine) {
	m.t.Helper()
	for _, other := range others {
		testenv.Await(m.t, "news of a peer's engine", func() bool {
			m.mu.Lock()
			defer m.mu.Unlock()
			l := m.linkTo(other.store.ID())
			return l != nil && len(l.standing.Spaces) > 0
		})
	}
}

// awaitProblem waits until the router has been told of a failing link.
func (m *machine) awaitProblem(words string) {
	m.t.Helper()
	defer func() {
		if m.t.Failed() {
			m.t.Logf("the links are %+v", m.report.Load().Links)
		}
	}()
	testenv.Await(m.t, "a link whose problem is that "+words, func() bool {
		return slices.ContainsFunc(m.report.Load().Links, func(l gauge.Link) bool { return l.Speed == 0 && strings.Contains(l.Problem, words) })
	})
}

// A tamperer sees each chunk that a relay passes from a store, and may change or delay it. It returns how much to pass on. Less than all cuts the connection.
type tamperer func(chunk []byte) int

// A relay is a network that can be made to misbehave.
type relay struct {
	address string
	tamper  atomic.Pointer[tamperer]
	// ended is closed when the test ends.
	ended chan struct{}
}

func startRelay(t testing.TB, to string) *relay {
	port := listen()
	r := &relay{address: port.Addr().String(), ended: make(chan struct{})}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	t.Cleanup(func() {
		close(r.ended)
		cancel()
		port.Close()
		running.Wait()
	})
	running.Go(func() {
		for near, err := port.Accept(); err == nil; near, err = port.Accept() {
			far, err := net.Dial("tcp", to)
			if err != nil {
				near.Close()
				continue
			}
			cut := func() { near.Close(); far.Close() }
			context.AfterFunc(ctx, cut)
			running.Go(func() { defer cut(); _, _ = io.Copy(far, near) })
			running.Go(func() { defer cut(); r.pass(near, far) })
		}
	})
	return r
}

func (r *relay) pass(to, from net.Conn) {
	for buffer := make([]byte, 32<<10); ; {
		n, err := from.Read(buffer)
		passed := n
		if tamper := r.tamper.Load(); tamper != nil && *tamper != nil && n > 0 {
			passed = (*tamper)(buffer[:n])
		}
		if _, failed := to.Write(buffer[:passed]); err != nil || failed != nil || passed < n {
			return
		}
	}
}

func (r *relay) set(tamper tamperer) { r.tamper.Store(&tamper) }

// atBlock returns a tamperer that acts on the chunk in which a block's bytes first show, given where.
func atBlock(prompt string, act func(chunk []byte, at int) int) tamperer {
	_, keys := blocksOf(prompt)
	mark := bytes.Repeat(keys[len(keys)-1][:], 2)
	return func(chunk []byte) int {
		if at := bytes.Index(chunk, mark); at >= 0 {
			return act(chunk, at)
		}
		return len(chunk)
	}
}

// pair returns a source, and a store that reaches it through a relay.
func pair(t *testing.T, with setup) (source, sink *machine, network *relay) {
	source = start(t, with)
	network = startRelay(t, source.address)
	with.deaf = true
	sink = start(t, with, network.address)
	sink.awaitUp(source)
	return source, sink, network
}
