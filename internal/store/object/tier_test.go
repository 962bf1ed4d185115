package object

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

func aFleetRestartsWarm(t *testing.T, s site) {
	seed(t, s.url, prompt("", 30, 30), prompt("long", 0, 150))
	m := start(t, s.url)
	equal(t, "objects known", m.status().Objects, 4+5)

	m.want(prompt("cold", 0, 40), 0)
	equal(t, "reads for a cold prompt", s.objectRequests("GET"), 0)
	m.want(prompt("leaves early", 27, 40), 24)
	m.want(prompt("next turn", 30, 40), 30)
	equal(t, "reads for two prompts", s.objectRequests("GET"), 4)
	m.put(prompt("long", 0, 70))
	m.want(prompt("long", 0, 160), 150)
	m.settle()
	equal(t, "blocks read", m.count().ReadBlocks, 30+80)
	equal(t, "objects written again", m.count().WrittenObjects, 0)

	other := boot(t, s.url, store.Config{HostBytes: 1 << 20}).connect("other model", smallBlock).ready()
	other.want(prompt("", 30, 30), 0)
}

func blocksOfEverySize(t *testing.T, s site) {
	for size, objects := range map[int]int{1: 2, 3<<20 + 1: 2, 8<<20 + 1: 3} {
		config, chain := store.Config{HostBytes: 4*int64(size) + 1<<16}, prompt("", 3, 3)
		first := boot(t, s.url, config).connect("model", size).ready()
		first.put(chain)
		first.drain()
		first.stop()
		second := boot(t, s.url, config).connect("model", size).ready()
		equal(t, fmt.Sprint("objects of blocks of ", size), second.status().Objects, objects)
		second.want(chain, 3)
		second.stop()
	}
}

func onlyReusedPrefixesAreWritten(t *testing.T, s site) {
	m, other := start(t, s.url), start(t, s.url)
	m.put(prompt("once", 0, 10))
	m.put(prompt("first", 20, 25))
	for range 3 {
		m.want(prompt("second", 20, 25), 20)
		m.settle()
	}
	equal(t, "writes", s.objectRequests("PUT"), 2)
	testenv.Await(t, "another store to list them", func() bool { return other.status().Objects == 2 })
	other.want(prompt("third", 20, 25), 20)
	other.settle()
	equal(t, "writes in all", s.objectRequests("PUT"), 2)
}

func aRunningStoreHearsOfADrain(t *testing.T, s site) {
	leaving, staying := start(t, s.url), start(t, s.url)
	s.Fail(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Query().Has("list-type") {
			<-r.Context().Done()
		} else {
			server.ServeHTTP(w, r)
		}
	})
	chain := prompt("", 7, 7)
	leaving.put(chain)
	leaving.session.Close() // An engine stops before its store does.
	leaving.session = nil
	leaving.drain()
	testenv.Await(t, "the news", func() bool { return staying.status().Objects == 3 })
	staying.want(chain, 7)
}

func aDrainTakesTheDisk(t *testing.T, s site) {
	config := store.Config{HostBytes: 1 << 20, Disk: must(disk.LockFolder(t.TempDir())), DiskBytes: 1 << 20, DiskTurnover: 1e9}
	m, chain := boot(t, s.url, config).connect("model", smallBlock).ready(), prompt("", 21, 21)
	m.put(chain)
	equal(t, "the error of Flush", m.store.Flush(t.Context()), nil)
	equal(t, "the error of Reset", m.store.Reset(t.Context(), kv.Host), nil)
	m.drain()
	start(t, s.url).want(chain, 21)
}

// onObjects applies a fault to the requests for objects that have a method.
func (s site) onObjects(method string, fault func(http.ResponseWriter, *http.Request, http.Handler)) {
	s.Fail(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Method == method && isObject(r.URL.Path) {
			fault(w, r, server)
		} else {
			server.ServeHTTP(w, r)
		}
	})
}

func aDrainStartsWithTheBest(t *testing.T, s site) {
	m := start(t, s.url)
	const prompts = 3 * parallelWrites
	for i := range prompts {
		m.put(prompt(fmt.Sprint(i), 0, 1))
	}
	s.onObjects("PUT", hang)
	grace, cancel := context.WithCancel(t.Context())
	var draining sync.WaitGroup
	draining.Go(func() { m.store.Drain(grace) })
	testenv.Await(t, "the first writes", func() bool { return s.objectRequests("PUT") == parallelWrites })
	begun := strings.Join(s.Requests(), "\n")
	cancel()
	draining.Wait()
	for i, prefix := range m.store.Sole()[:parallelWrites] {
		if !strings.Contains(begun, nameOf(m.space, prefix.Tip)) {
			t.Errorf("the prefix of rank %d is not among the first", i)
		}
	}
}

func writesYieldAndHoldNothing(t *testing.T, s site) {
	m, chain := start(t, s.url), prompt("", 8, 8)
	s.onObjects("PUT", hang)
	m.put(chain)
	live := must(m.store.Expect(t.Context(), store.Want{Space: m.space, Live: true}))
	m.want(chain, 8)
	polls := len(s.Requests())
	testenv.Await(t, "some time to pass", func() bool { return len(s.Requests()) > polls+2 })
	equal(t, "writes beside a live fetch", s.objectRequests("PUT"), 0)
	live.End()
	testenv.Await(t, "the write", func() bool { return s.objectRequests("PUT") == 1 })
	status, _ := m.store.Status(kv.Host)
	equal(t, "blocks held by a write that hangs", status.ActiveBlocks, 0)
}

// The lookups want more objects than are read at once, and far more blocks than may be reserved at once.
func manyLookupsShareASmallHost(t *testing.T, s site) {
	var chains [][]store.Block
	for i := range parallelReads + 8 {
		chains = append(chains, prompt(fmt.Sprint(i), 0, 6))
	}
	seed(t, s.url, chains...)
	m := boot(t, s.url, store.Config{HostBytes: 256 * smallBlock}).connect("model", smallBlock).ready()
	var lookups sync.WaitGroup
	for _, chain := range append(chains, chains...) {
		lookups.Go(func() {
			if found := m.get(chain, 0, patient); found != 6 {
				t.Errorf("a lookup found %d blocks", found)
			}
		})
	}
	lookups.Wait()
	m.settle()
	equal(t, "blocks read", m.count().ReadBlocks, int64(6*len(chains)))
}

func readsThatDoNotPayAreNotMade(t *testing.T, s site) {
	chain := prompt("", 16, 20)
	seed(t, s.url, chain[:16])
	m := start(t, s.url)
	equal(t, "blocks for an engine that is quicker than a request", m.get(chain, 0, time.Nanosecond), 0)
	equal(t, "blocks for a device that has them", m.get(chain, 16, patient), 0)
	equal(t, "reads", s.objectRequests("GET"), 0)
	equal(t, "declined", m.count().Declined, 1)
	equal(t, "blocks for a device that lacks one", m.get(chain, 15, patient), 16)
}

func anExpiredObjectIsWrittenAnew(t *testing.T, s site) {
	m, chain := start(t, s.url), prompt("", 4, 4)
	m.put(chain)
	m.want(chain, 4)
	m.settle()
	s.server.Remove(t, s.object(m, chain, 4))
	testenv.Await(t, "a listing to miss it", func() bool { return m.status().Objects == 0 })
	m.want(chain, 4)
	m.settle()
	start(t, s.url).want(chain, 4)
}

func TestNamesKeepTheNewest(t *testing.T) {
	n, chain := newNames(1000), prompt("", 5000, 5000)
	for i, b := range chain {
		if n.add(b.Key, time.Unix(int64(i), 0)); len(n.known) > 1000 {
			t.Fatalf("%d names are known", len(n.known))
		}
		if n.strike(store.Key(digest(fmt.Sprint(i))), 1, false); len(n.suspects) > maxSuspects {
			t.Fatalf("%d names are suspect", len(n.suspects))
		}
	}
	for _, b := range chain[len(chain)-700:] {
		equal(t, "a recent name is known", n.readable(b.Key), true)
	}
}

func TestSpacesAreBounded(t *testing.T) {
	m := boot(t, "http://127.0.0.1:"+testenv.Port(t)+"/absent", store.Config{HostBytes: 1 << 20})
	for i := range 2 * maxFolders {
		m.connect(fmt.Sprint(i), smallBlock)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	equal(t, "folders", len(m.folders), maxFolders)
}
