package store

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

func (c client) itsSpace() Space {
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	return c.store.spaces[c.space]
}

// expect starts a live arrival of a prompt.
func (c client) expect(prompt string) *Arrival {
	a := must(c.store.Expect(context.Background(), Want{Space: c.itsSpace(), Live: true, Keep: time.Now().Add(time.Hour)}))
	if prompt != "" {
		a.Name(keysOf(c.chain(prompt)), 0)
	}
	return a
}

// deliver fills a batch, and says that so many of its blocks are good.
func (c client) deliver(b *Batch, prompt string, good int) {
	var entries []Entry
	for i, block := range c.chain(prompt)[b.First:][:len(b.Buffers)] {
		copy(b.Buffers[i], contents(block.Key, c.engine.BlockBytes))
		if i >= good {
			clear(b.Buffers[i])
		}
		entries = append(entries, Entry{Block: block})
	}
	b.Done(entries[:good])
}

// await returns a channel that is closed when a lookup has waited.
func (c client) await(prompt string, onDevice int, perBlock time.Duration) <-chan struct{} {
	c.t.Helper()
	wait, done := c.Await(keysOf(c.chain(prompt)), onDevice, perBlock), make(chan struct{})
	if wait == nil {
		c.t.Fatalf("a lookup of %s does not wait", prompt)
	}
	go func() {
		defer close(done)
		wait.Wait(c.t.Context())
	}()
	return done
}

func TestArrivalCommitsInPrefixOrder(t *testing.T) {
	s := open(t, pagesConfig(32, 0, nil))
	c := connect(t, s, "m", 100)
	c.put("ab")
	a := c.expect("abcdef")
	first, second := must(a.Reserve(2)), must(a.Reserve(9))
	equal(t, "the batches' starts", [2]int{first.First, second.First}, [2]int{2, 4})
	equal(t, "a third batch", must(a.Reserve(1)), nil)
	c.deliver(second, "abcdef", 2)
	c.want("abcdef", "hh")
	c.deliver(first, "abcdef", 2)
	if arrived, whole := a.End(); arrived != 4 || !whole {
		t.Errorf("%d blocks arrived, whole: %v", arrived, whole)
	}
	equal(t, "blocks kept for the lookup", status(s, kv.Host).ActiveBlocks, 6)
	c.want("abcdefg", "hhhhhh")
	idle(t, s)
}

func TestLateWriterKeepsItsMemory(t *testing.T) {
	s := open(t, pagesConfig(16, 0, nil))
	c := connect(t, s, "m", pageSize)
	a := c.expect("abcd")
	first, late := must(a.Reserve(2)), must(a.Reserve(2))
	c.deliver(first, "abcd", 1)
	if _, err := a.Reserve(1); !errors.Is(err, ErrIncomplete) {
		t.Errorf("after a bad block, Reserve gives %v", err)
	}
	a.End()
	c.put("0123456789ABCDEF")
	c.deliver(late, "abcd", 2)
	c.want("0123456789ABCDEF", "hhhhhhhhhhhhh")
	c.want("abcd", "h")
	idle(t, s)
}

func TestKeptBlocksYieldToTheEngine(t *testing.T) {
	s := open(t, pagesConfig(8, 0, nil))
	c := connect(t, s, "m", pageSize)
	a := c.expect("ab")
	c.deliver(must(a.Reserve(2)), "ab", 2)
	a.End()
	c.put("01234567")
	c.want("01234567", "hhhhhhhh")
}

func TestChainThatIsNoPrefixIsRefused(t *testing.T) {
	s := open(t, pagesConfig(32, 0, nil))
	c := connect(t, s, "m", pageSize)
	c.put("xy")
	fresh, stored := c.chain("a")[0].Key, c.chain("xy")[1].Key
	for _, keys := range [][]Key{{fresh, fresh}, {fresh, stored}, {stored}, {fresh, {}}} {
		a := c.expect("")
		a.Name(keys, 0)
		b, err := a.Reserve(4)
		if err == nil {
			_, err = a.Reserve(4)
			b.Done(nil)
		}
		if a.End(); !errors.Is(err, ErrBadChain) {
			t.Errorf("%x: %v", keys, err)
		}
	}
	idle(t, s)
}

func TestBackgroundArrivalYields(t *testing.T) {
	s := open(t, pagesConfig(8, 0, nil))
	c := connect(t, s, "m", pageSize)
	c.put("0123456")
	live, background := c.expect(""), must(s.Expect(t.Context(), Want{Space: c.itsSpace()}))
	background.Name(keysOf(c.chain("ab")), pool.Past(time.Hour.Milliseconds())<<16)
	batches := make(chan *Batch, 1)
	go func() { batches <- must(background.Reserve(2)) }()
	testenv.Await(t, "the arrival pauses", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.inbound.changed != nil
	})
	equal(t, "batches beside a live arrival", len(batches), 0)
	live.End()
	c.deliver(<-batches, "ab", 1)
	if _, err := background.Reserve(1); !errors.Is(err, ErrNoRoom) {
		t.Errorf("an old block that would evict a new one: %v", err)
	}
	background.End()
	c.want("0123456", "hhhhhhh")
}

func TestResetStopsArrivals(t *testing.T) {
	s := open(t, pagesConfig(16, 0, nil))
	c := connect(t, s, "m", pageSize)
	a := c.expect("abc")
	b := must(a.Reserve(2))
	context.AfterFunc(a.Context(), func() {
		c.deliver(b, "abc", 2)
		a.End()
	})
	ok(t, s.Reset(t.Context(), kv.Host))
	c.want("abc", "")

	a = must(s.Expect(t.Context(), Want{Space: c.itsSpace()}))
	defer a.End()
	a.Name(keysOf(c.chain("abc")), 1<<16)
	if _, err := a.Reserve(1); !errors.Is(err, ErrUnwanted) {
		t.Errorf("blocks from before the reset, which no request asks for: %v", err)
	}
}

func TestAwaitJoinsAnArrival(t *testing.T) {
	s := open(t, pagesConfig(32, 0, nil))
	c := connect(t, s, "m", pageSize)
	noWait := func(prompt string, onDevice int) {
		t.Helper()
		equal(t, "the wait for "+prompt, c.Await(keysOf(c.chain(prompt)), onDevice, time.Minute), nil)
	}
	noWait("abcd", 0)
	a := c.expect("abc")
	noWait("xyz", 0)
	noWait("abcd", 3)
	done := c.await("abcd", 1, time.Minute)
	c.deliver(must(a.Reserve(2)), "abc", 2)
	b := must(a.Reserve(2))
	select {
	case <-done:
		t.Error("the wait ended before the last block")
	default:
	}
	c.deliver(b, "abc", 1)
	<-done
	a.End()
	c.want("abcd", "hhh")
}

func TestAwaitGivesUp(t *testing.T) {
	s := open(t, pagesConfig(32, 0, nil))
	c := connect(t, s, "m", pageSize)
	stalled := c.expect("abc")
	<-c.await("abc", 0, 30*time.Millisecond)
	equal(t, "why the stalled arrival should stop", context.Cause(stalled.Context()), ErrUnwanted)
	stalled.End()

	slow := c.expect("abc")
	slow.Promise(time.Hour)
	equal(t, "the wait for a source that is slower than the engine", c.Await(keysOf(c.chain("abc")), 0, time.Minute), nil)
	slow.End()

	silent := c.expect("")
	<-c.await("abc", 0, time.Minute)
	silent.End()
}

// A stubSource answers each miss with a named arrival, which the test drives.
type stubSource struct {
	store    *Store
	arrivals chan *Arrival
	reused   chan []Key
}

func (s stubSource) Missed(m Miss) {
	a := must(s.store.Expect(context.Background(), Want{Space: m.Space, Live: true}))
	a.Name(m.Keys, 0)
	s.arrivals <- a
}
func (s stubSource) Reused(_ Space, keys []Key) { s.reused <- keys }
func (stubSource) Drain(context.Context)        {}

func TestAwaitOnTheSocket(t *testing.T) {
	s := open(t, pagesConfig(32, 0, nil))
	source := stubSource{s, make(chan *Arrival, 2), make(chan []Key, 1)}
	s.AddSource(source)
	p, c := hello(t, serve(t, s)), connect(t, s, "m", pageSize)
	equal(t, "await in the welcome", p.welcome.Await, true)
	await := func(prompt string) {
		p.send(wire.Await, append(leaseBody(uint64(time.Minute), 0), lookupBody(prompt)...))
	}
	await("abc")
	equal(t, "the length of a later lookup's reply", len(p.call(wire.Lookup, lookupBody("abc"))), 24)
	a := <-source.arrivals
	c.deliver(must(a.Reserve(3)), "abc", 3)
	a.End()
	equal(t, "tiers", string(p.receive(wire.Await)[24:]), "\x01\x01\x01")
	equal(t, "reused blocks", len(<-source.reused), 3)

	await("xyz") // A client that dies while it waits leaves nothing behind.
	a = <-source.arrivals
	p.Close()
	<-a.Context().Done()
	a.End()
	idle(t, s)
}

func TestLendReadsTheDiskAside(t *testing.T) {
	s := open(t, pagesConfig(4, 32, newMemFolder()))
	c := connect(t, s, "m", 100)
	c.put("abc", "wxyz")
	blocks := c.chain("abcd")
	equal(t, "sole prefixes", len(s.Sole()), 2)
	equal(t, "the chain's length", len(s.Chain(Prefix{c.itsSpace(), blocks[2].Key})), 3)
	loan := s.Lend(c.itsSpace(), keysOf(blocks))
	equal(t, "blocks lent", len(loan.Blocks), 3)
	for i, got := range loan.Blocks {
		equal(t, "the bytes are right", bytes.Equal(got, contents(blocks[i].Key, 100)), true)
	}
	loan.Return()
	c.want("wxyz", "hhhh")
	loan = s.Lend(Space{1, 100}, keysOf(blocks))
	equal(t, "blocks lent to another namespace", len(loan.Blocks), 0)
	loan.Return()
	idle(t, s)
}
