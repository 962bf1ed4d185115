package object

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/object/s3test"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

func TestMain(m *testing.M) {
	for _, pair := range s3test.Env {
		name, value, _ := strings.Cut(pair, "=")
		os.Setenv(name, value)
	}
	goleak.VerifyTestMain(m)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// patient is an engine's time for a block when no read is to be given up.
const patient = time.Minute

// prompt returns so many blocks. Those from fork on are its own, and the others are shared by all prompts.
func prompt(name string, fork, blocks int) (chain []store.Block) {
	var locals []kv.LocalHash
	for i := range blocks {
		local := kv.LocalHash(i + 1)
		if i >= fork {
			local += kv.LocalHash(fingerprint(store.Key(digest(name))))
		}
		locals = append(locals, local)
	}
	for i, sequence := range kv.AppendSequence(nil, locals) {
		chain = append(chain, store.Block{Key: store.Key(digest(fmt.Sprint(sequence))), Local: locals[i], Sequence: sequence})
	}
	return chain
}

func digest(text string) []byte {
	sum := sha256.Sum256([]byte(text))
	return sum[:16]
}

func keysOf(chain []store.Block) (keys []store.Key) {
	for _, b := range chain {
		keys = append(keys, b.Key)
	}
	return keys
}

func contents(key store.Key, size int) []byte { return bytes.Repeat(key[:], size/len(key)+1)[:size] }

// A machine is a store with an S3 tier, and one engine whose blocks' bytes follow from their keys.
type machine struct {
	*Tier
	t       *testing.T
	session *store.Session
	space   store.Space
	logged  lockedText
	stop    func()
}

type lockedText struct {
	sync.Mutex
	text strings.Builder
}

func (l *lockedText) Write(p []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.text.Write(p)
}

func (l *lockedText) String() string {
	l.Lock()
	defer l.Unlock()
	return l.text.String()
}

// boot starts a machine with no engine. When it stops, no block may be held, and its log may show no credentials.
func boot(t *testing.T, url string, config store.Config) *machine {
	m := &machine{t: t}
	s := must(store.Open(config))
	m.Tier = must(New(must(ParseLocation(url, os.Getenv)), slog.New(slog.NewTextHandler(&m.logged, nil))))
	m.pollPause, m.listingShare = 50*time.Millisecond, 0
	m.Start(s)
	m.stop = sync.OnceFunc(func() {
		if m.session != nil {
			m.session.Close()
		}
		m.Close()
		if err := s.Reset(context.Background(), kv.Host); err != nil {
			t.Error(err)
		}
		if err := s.Close(); err != nil {
			t.Error(err)
		}
		if text := m.logged.String() + m.status().Problem; strings.Contains(text, "canary") || t.Failed() {
			t.Errorf("the log is:\n%s", text)
		}
		equal(t, "objects pending", m.link.pending, 0)
	})
	t.Cleanup(m.stop)
	return m
}

func (m *machine) connect(model string, blockBytes int) *machine {
	m.session = must(m.store.Hello(wire.Engine{BlockBytes: blockBytes, Namespace: fmt.Sprintf("%x", digest(model))}))
	m.mu.Lock()
	defer m.mu.Unlock()
	for m.space = range m.folders {
	}
	return m
}

const smallBlock = 4096

// start returns a machine with small blocks, which has listed the bucket.
func start(t *testing.T, url string) *machine {
	return boot(t, url, store.Config{HostBytes: 8 << 20}).connect("model", smallBlock).ready()
}

func (m *machine) status() S3Status {
	status, _ := m.Status()
	return status
}

func (m *machine) count() Counts {
	_, counts := m.Status()
	return counts
}

func (m *machine) ready() *machine {
	m.t.Helper()
	testenv.Await(m.t, "the tier to be ready", func() bool { return m.status().State == "ready" })
	return m
}

func (m *machine) awaitProblem(text string) {
	m.t.Helper()
	testenv.Await(m.t, "the problem "+text, func() bool { return strings.Contains(m.status().Problem, text) })
}

// settle waits until nothing is being read or written.
func (m *machine) settle() {
	m.t.Helper()
	testenv.Await(m.t, "the tier to be idle", func() bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		return len(m.queued) == 0 && m.link.pending == 0
	})
}

// put stores a prompt, as an engine that has computed it does.
func (m *machine) put(chain []store.Block) {
	m.t.Helper()
	testenv.Await(m.t, "room for a prompt", func() bool {
		lease, offsets, stop, err := m.session.Reserve(store.Run{Blocks: chain})
		for i, offset := range offsets {
			if offset != store.Stored {
				copy(m.session.Bytes(offset), contents(chain[i].Key, int(m.space.BlockBytes)))
			}
		}
		if lease != 0 {
			err = m.session.Commit(lease)
		}
		equal(m.t, "the error of a save", err, nil)
		return stop == store.Done
	})
}

// get looks a prompt up as a connector does, checks what it finds, and returns how many blocks those are.
func (m *machine) get(chain []store.Block, onDevice int, perBlock time.Duration) int {
	m.t.Helper()
	keys := keysOf(chain)
	if wait := m.session.Await(keys, onDevice, perBlock); wait != nil {
		wait.Wait(m.t.Context())
	}
	lease, tiers := m.session.Lookup(keys)
	if lease == 0 {
		return 0
	}
	defer func() { _ = m.session.Release(lease) }()
	entries := m.store.Chain(store.Prefix{Space: m.space, Tip: keys[len(tiers)-1]})
	for i, offset := range must(m.session.Load(lease, 0, len(tiers))).Wait() {
		if !bytes.Equal(m.session.Bytes(offset), contents(keys[i], int(m.space.BlockBytes))) || entries[i].Block != chain[i] {
			m.t.Errorf("block %d has wrong bytes or hashes", i)
		}
	}
	return len(tiers)
}

func (m *machine) want(chain []store.Block, blocks int) {
	m.t.Helper()
	equal(m.t, "blocks found", m.get(chain, 0, patient), blocks)
}

func (m *machine) drain() { m.store.Drain(m.t.Context()) }

// seed leaves prompts in the bucket, and nowhere else.
func seed(t *testing.T, url string, chains ...[]store.Block) {
	m := start(t, url)
	for _, chain := range chains {
		m.put(chain)
	}
	m.drain()
	m.stop()
}

// A site is one test's prefix of the bucket, and a proxy before it.
type site struct {
	*s3test.Proxy
	server      *s3test.Server
	prefix, url string
}

// object returns the name in the bucket of the object that ends after so many blocks of a prompt.
func (s site) object(m *machine, chain []store.Block, end int) string {
	return s.prefix + "/" + nameOf(m.space, chain[end-1].Key)
}

// isObject tells the path of an object from those of the news and of listings.
func isObject(path string) bool { return len(path)-strings.LastIndex(path, "/") == 1+32 }

// objectRequests counts those with a method that have reached the proxy.
func (s site) objectRequests(method string) (n int) {
	for _, request := range s.Requests() {
		if strings.HasPrefix(request, method) && isObject(request) {
			n++
		}
	}
	return n
}

// TestWithAServer runs the tests that need one, which takes seconds to start.
func TestWithAServer(t *testing.T) {
	server := s3test.Start(t)
	var tests sync.WaitGroup // They mostly wait, so more run at once than t.Parallel would allow.
	defer tests.Wait()
	for name, test := range map[string]func(*testing.T, site){
		"AFleetRestartsWarm":           aFleetRestartsWarm,
		"BlocksOfEverySize":            blocksOfEverySize,
		"OnlyReusedPrefixesAreWritten": onlyReusedPrefixesAreWritten,
		"ARunningStoreHearsOfADrain":   aRunningStoreHearsOfADrain,
		"ADrainTakesTheDisk":           aDrainTakesTheDisk,
		"ADrainStartsWithTheBest":      aDrainStartsWithTheBest,
		"WritesYieldAndHoldNothing":    writesYieldAndHoldNothing,
		"ManyLookupsShareASmallHost":   manyLookupsShareASmallHost,
		"ReadsThatDoNotPayAreNotMade":  readsThatDoNotPayAreNotMade,
		"AnExpiredObjectIsWrittenAnew": anExpiredObjectIsWrittenAnew,
		"Format1":                      format1IsReadFromABucket,
		"MistakesShowAtTheStart":       mistakesShowAtTheStart,
		"BadObjects":                   badObjects,
		"BadReplies":                   badReplies,
		"ASlowBucket":                  aSlowBucket,
		"AFullBucket":                  aFullBucket,
		"AnObjectThatNeverComes":       anObjectThatNeverComes,
	} {
		tests.Go(func() { t.Run(name, func(t *testing.T) { test(t, newSite(t, server)) }) })
	}
}

func newSite(t *testing.T, server *s3test.Server) site {
	proxy := server.Proxy(t)
	return site{proxy, server, t.Name(), proxy.URL(t.Name())}
}
