package peer

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

// impatient is for the tests in which a peer must be given up on.
var impatient = Config{Patience: 400 * time.Millisecond}

func TestBrokenTransferKeepsItsSoundBlocks(t *testing.T) {
	for name, fault := range map[string]struct {
		act     func(chunk []byte, at int) int
		outcome outcome
		problem string
	}{
		"damaged": {func(chunk []byte, at int) int { chunk[at] ^= 1; return len(chunk) }, damaged, "its data is damaged"},
		"cut off": {func(_ []byte, at int) int { return at }, failed, "it closed the connection"},
	} {
		t.Run(name, func(t *testing.T) {
			source, sink, network := pair(t, setup{Config: Config{Heartbeat: 300 * time.Millisecond}})
			source.put("abcdef")
			network.set(atBlock("abcd", fault.act))
			sink.hint(source.store.ID(), "abcdef", time.Minute)
			equal(t, "tiers", sink.get("abcdef", time.Minute), "hhh")
			sink.awaitOutcome(fault.outcome, 1)
			sink.awaitProblem(fault.problem)

			network.set(nil)
			sink.awaitUp(source)
			sink.hint(source.store.ID(), "abcdef", time.Minute)
			equal(t, "tiers once the link is mended", sink.get("abcdef", time.Minute), "hhhhhh")
		})
	}
}

func TestFrozenPeerIsAMiss(t *testing.T) {
	t.Parallel()
	source, sink, network := pair(t, setup{})
	source.put("abcdef", "uvwxyz")
	freeze := func(chunk []byte, _ int) int { <-network.ended; return 0 }

	// The hint would allow an hour, and the link's patience 20 s. The engine's own limit ends the wait.
	network.set(atBlock("a", freeze))
	sink.hint(source.store.ID(), "abcdef", time.Hour)
	testenv.Await(t, "reserved memory", func() bool { status, _ := sink.store.Status(kv.Host); return status.ActiveBlocks > 0 })
	equal(t, "tiers", sink.get("abcdef", 30*time.Millisecond), "")
	sink.awaitOutcome(abandoned, 1)
	sink.put("abcdef")
	equal(t, "tiers of what the engine computed instead", sink.get("abcdef", 0), "hhhhhh")

	// With no lookup, the hint's own limit ends the fetch.
	network.set(atBlock("u", freeze))
	testenv.Await(t, "a fetch that overruns", func() bool {
		sink.hint(source.store.ID(), "uvwxyz", 100*time.Millisecond)
		return sink.count(forRequest, abandoned) > 1
	})
	equal(t, "blocks", sink.holds("uvwxyz"), 0)
}

func TestSilentAndDeadPeersAreReported(t *testing.T) {
	t.Parallel()
	source, sink, network := pair(t, setup{Config: impatient})
	source.put("abc")
	thaw := make(chan struct{})
	network.set(func(chunk []byte) int {
		select {
		case <-thaw:
		case <-network.ended:
		}
		return len(chunk)
	})
	sink.awaitProblem("it does not answer")
	equal(t, "the failing link's name", sink.report.Load().Links[0].Peer, source.store.ID())
	sink.hint(source.store.ID(), "abc", time.Hour)
	equal(t, "fetches not tried", sink.count(forRequest, unreachable), 1)
	close(thaw)
	sink.awaitUp(source)

	direct := start(t, setup{deaf: true}, source.address)
	direct.awaitUp(source)
	source.halt()
	direct.hint(source.store.ID(), "abc", time.Hour)
	equal(t, "tiers", direct.get("abc", time.Minute), "")
	direct.awaitProblem("nothing listens")
	direct.hint("NOBODY", "abc", time.Hour)
	direct.awaitProblem("none of the peers")
}

func TestSlowLinkIsDeclinedUntilItRecovers(t *testing.T) {
	t.Parallel()
	with := setup{blockBytes: 1 << 20, hostBlocks: 8}
	source := start(t, with)
	network := startRelay(t, source.address)
	network.set(func(chunk []byte) int {
		time.Sleep(time.Duration(len(chunk)) * 2 * time.Microsecond)
		return len(chunk)
	})
	sink := start(t, with, network.address)
	source.put("abcd")
	sink.awaitUp(source)
	sink.hint(source.store.ID(), "abcd", 4*time.Second) // They would take 8 s.
	equal(t, "tiers", sink.get("abcd", time.Second), "")
	sink.awaitOutcome(declined, 1)

	// One block alone is worth it, but not behind two that are promised.
	source.put("pq", "z")
	sink.hint(source.store.ID(), "pq", time.Minute)
	testenv.Await(t, "the first fetch", func() bool { status, _ := sink.store.Status(kv.Host); return status.ActiveBlocks > 0 })
	sink.hint(source.store.ID(), "z", 4*time.Second)
	sink.awaitOutcome(declined, 2)

	network.set(nil)
	testenv.Await(t, "a fetch over the mended link", func() bool {
		sink.hint(source.store.ID(), "abcd", 4*time.Second)
		return sink.holds("abcd") == 4
	})
	equal(t, "tiers", sink.get("abcd", 0), "hhhh")
}

func TestFullStoreTakesWhatFits(t *testing.T) {
	source := start(t, setup{})
	sink := start(t, setup{hostBlocks: 8}, source.address)
	source.put("abcdef")
	sink.put("012345")
	_, keys := blocksOf("012345")
	lease, _ := sink.session.Lookup(keys)
	sink.awaitUp(source)
	sink.hint(source.store.ID(), "abcdef", time.Minute)
	equal(t, "tiers", sink.get("abcdef", time.Minute), "hh")
	sink.awaitOutcome(noRoom, 1)
	equal(t, "the link's state", sink.Status()[0].State, Up)
	ok(t, sink.session.Release(lease))
}

// serveSockets runs a stand-in for a store.
func serveSockets(t *testing.T, serve func(net.Conn)) (address string) {
	port := listen()
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	t.Cleanup(func() { cancel(); port.Close(); running.Wait() })
	running.Go(func() {
		for socket, err := port.Accept(); err == nil; socket, err = port.Accept() {
			context.AfterFunc(ctx, func() { socket.Close() })
			running.Go(func() { serve(socket); _, _ = io.Copy(io.Discard, socket) })
		}
	})
	return port.Addr().String()
}

func TestMismatchedPeersSayWhy(t *testing.T) {
	says := func(text string) string {
		return serveSockets(t, func(socket net.Conn) { _, _ = socket.Write([]byte(text)) })
	}
	ours := Config{Secret: secret("our secret")}
	for _, c := range []struct{ address, problem string }{
		{start(t, setup{Config: Config{Secret: secret("their secret")}}).address, "different secrets"},
		{start(t, setup{}).address, "different secrets"},
		{start(t, setup{Config: Config{Secret: ours.Secret, TLS: true}}).address, "only one of the two stores has --peer-tls"},
		{says(magic + "\x02\x00"), "version 2 of the peer protocol"},
		{says("HTTP/1.1 400 Bad Request\r\n\r\n"), "it is not a store"},
		// A listener without the secret can only send the dialler's own proof back.
		{serveSockets(t, func(socket net.Conn) { _, _ = io.Copy(socket, socket) }), "different secrets"},
	} {
		m := start(t, setup{Config: ours, deaf: true}, c.address)
		testenv.Await(t, c.problem, func() bool { return len(m.Status()) == 1 && strings.Contains(m.Status()[0].Problem, c.problem) })
		m.halt()
	}
}

func TestOnlyLoopbackGoesWithoutASecret(t *testing.T) {
	open, guarded := &Node{config: Config{Secret: secret("")}}, &Node{config: Config{Secret: secret("s")}}
	for address, local := range map[string]bool{"127.0.0.1:1": true, "[::1]:1": true, "192.0.2.1:1": false, "[2001:db8::1]:1": false, "0.0.0.0:1": false} {
		equal(t, "trust in "+address, open.trust(address) == nil, local)
		ok(t, guarded.trust(address))
	}
}

// dial returns a connection on which the test makes the requests.
func (m *machine) dial(address string) *conn {
	socket := must(net.Dial("tcp", address))
	m.t.Cleanup(func() { socket.Close() })
	c, _, err := m.shake(socket, dialler)
	ok(m.t, err)
	return c
}

func TestNothingIsServedBeforeTheProof(t *testing.T) {
	source, stranger := start(t, setup{Config: Config{Secret: secret("our secret")}}), start(t, setup{deaf: true})
	source.put("abc")
	socket := must(net.Dial("tcp", source.address))
	defer socket.Close()
	c := &conn{Conn: socket, socket: socket, patience: time.Minute}
	must(stranger.open(c, dialler))
	if _, err := c.call(kindStanding, nil, maxHello); err == nil || !strings.Contains(err.Error(), "secret") {
		t.Errorf("a request in place of the hello: %v", err)
	}
}

func TestLyingPeer(t *testing.T) {
	_, keys := blocksOf("abc")
	count := func(n uint32) []byte { return encodeFrame(kindRead, le.AppendUint32(nil, n)) }
	chain := func(change func([]store.Entry) []store.Entry) func(*machine, *conn) error {
		return func(m *machine, c *conn) error {
			return c.send(kindFind, encodeChain(change(m.store.Chain(store.Prefix{Space: m.space(), Tip: keys[2]}))))
		}
	}
	for name, lie := range map[string]struct {
		to      kind
		reply   func(*machine, *conn) error
		outcome outcome
		tiers   string
	}{
		"has none of it":       {kindFind, chain(func([]store.Entry) []store.Entry { return nil }), missing, ""},
		"lists another prefix": {kindFind, chain(func(e []store.Entry) []store.Entry { return e[:2] }), failed, ""},
		"lists a block twice":  {kindFind, chain(func(e []store.Entry) []store.Entry { return slices.Insert(e, 1, e[0]) }), failed, "h"},
		"lists what it lacks":  {kindFind, chain(func(e []store.Entry) []store.Entry { e[1].Key[0]++; return e }), missing, "h"},
		"sends too many":       {kindRead, func(_ *machine, c *conn) error { _, err := c.Write(count(4)); return err }, failed, ""},
		"sends another's bytes": {kindRead, func(m *machine, c *conn) error {
			return c.sendBlocks(count(1), m.space(), keys[1:], [][]byte{contents(keys[1], m.setup.blockBytes)})
		}, damaged, ""},
		"answers with a probe": {kindRead, func(_ *machine, c *conn) error { return c.send(kindProbe, make([]byte, 4)) }, failed, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			liar := start(t, setup{deaf: true})
			liar.put("abc")
			address := serveSockets(t, func(socket net.Conn) {
				c, _, err := liar.shake(socket, listener)
				for err == nil {
					k, body, failure := readFrame(&patientReader{c, time.Minute}, maxRequest)
					if err = failure; err == nil && k == lie.to {
						err = lie.reply(liar, c)
					} else if err == nil {
						err = liar.answer(c, k, body)
					}
				}
			})
			sink := start(t, setup{}, address)
			sink.awaitUp(liar)
			sink.hint(liar.store.ID(), "abc", time.Minute)
			sink.awaitOutcome(lie.outcome, 1)
			equal(t, "tiers", sink.get("abc", time.Minute), lie.tiers)
		})
	}
}

func TestSlowReaderLosesItsLoan(t *testing.T) {
	t.Parallel()
	source := start(t, setup{Config: impatient, blockBytes: 1 << 20, hostBlocks: 8})
	source.put("abcd")
	_, keys := blocksOf("abcd")
	c := start(t, setup{deaf: true}).dial(source.address)
	for range 16 { // More than the sockets' buffers take.
		ok(t, c.send(kindRead, appendKeys(append(appendSpace(nil, source.space()), 1), keys)))
	}
	active := func() int { status, _ := source.store.Status(kv.Host); return status.ActiveBlocks }
	testenv.Await(t, "a loan", func() bool { return active() == 4 })
	testenv.Await(t, "its end", func() bool {
		return source.countLiveRead(0) == nil && active() == 0 && c.send(kindStanding, nil) != nil
	})
}

func TestBadRequestIsRefused(t *testing.T) {
	source, client := start(t, setup{}), start(t, setup{deaf: true})
	damagedFrame := encodeFrame(kindStanding, nil)
	damagedFrame[headerSize]++
	for _, request := range [][]byte{
		encodeFrame(99, nil), encodeFrame(kindList, []byte{1}), encodeFrame(kindProbe, le.AppendUint32(nil, maxProbe+1)),
		encodeFrame(kindRead, make([]byte, spaceSize+2)), bytes.Repeat([]byte{0xff}, headerSize), damagedFrame,
	} {
		c := client.dial(source.address)
		must(c.Write(request))
		if _, err := c.receive(kindStanding, maxHello, time.Minute); !errors.As(err, new(refusal)) {
			t.Errorf("%x: %v", request, err)
		}
	}
}

func TestResetStopsAFetch(t *testing.T) {
	source, sink, network := pair(t, setup{hostBlocks: 8})
	source.put("abcdef")
	network.set(atBlock("abcdef", func([]byte, int) int { <-network.ended; return 0 }))
	sink.hint(source.store.ID(), "abcdef", time.Hour)
	testenv.Await(t, "reserved memory", func() bool { status, _ := sink.store.Status(kv.Host); return status.ActiveBlocks > 0 })
	ok(t, sink.store.Reset(t.Context(), kv.Host))
	sink.awaitOutcome(abandoned, 1)
	equal(t, "blocks", sink.holds("abcdef"), 0)
}

func TestFetchesThatNeverHitAreReported(t *testing.T) {
	t.Parallel()
	source, sink, _ := pair(t, setup{})
	for _, prompt := range strings.Fields("ax bx cx dx ex") {
		source.put("their adapter:" + prompt)
		testenv.Await(t, "a fetch", func() bool {
			sink.hint(source.store.ID(), prompt, 300*time.Millisecond)
			return sink.holds("their adapter:"+prompt) == 2
		})
		equal(t, "tiers", sink.get("our adapter:"+prompt, 0), "")
	}
	testenv.Await(t, "the problem", func() bool { return strings.Contains(sink.report.Load().Link.Problem, "its keys differ") })
	equal(t, "links offered", len(sink.report.Load().Links), 0)
	sink.get("their adapter:cx", 0)
	testenv.Await(t, "a late hit to lift it", func() bool { return sink.report.Load().Link.Speed > 0 })
}
