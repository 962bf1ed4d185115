package peer

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestNameGivesManyPeers(t *testing.T) {
	t.Parallel()
	first := listen()
	_, port, _ := net.SplitHostPort(first.Addr().String())
	sibling := func(host string) *machine {
		socket, err := net.Listen("tcp", net.JoinHostPort(host, port))
		if err != nil {
			first.Close()
			t.Skip("loopback has one address here:", err)
		}
		return start(t, setup{Config: Config{Listener: socket}})
	}
	second, third := sibling("127.0.0.2"), sibling("127.0.0.3")
	var answer atomic.Value
	answer.Store("")
	lookUp := func(context.Context, string, string) (ips []netip.Addr, err error) {
		for _, ip := range strings.Fields(answer.Load().(string)) {
			ips = append(ips, netip.MustParseAddr(ip))
		}
		if ips == nil {
			return nil, &net.DNSError{Err: "no such host"}
		}
		return ips, nil
	}
	m := start(t, setup{Config: Config{Listener: first, LookUp: lookUp, Heartbeat: 10 * time.Millisecond}}, "stores:"+port)
	testenv.Await(t, "the name's problem", func() bool { return len(m.Status()) == 1 && strings.Contains(m.Status()[0].Problem, "no such host") })
	answer.Store("127.0.0.1 127.0.0.2 127.0.0.3 ::1")
	m.awaitUp(second, third)
	testenv.Await(t, "the store to skip itself", func() bool { return len(m.Status()) == 2 })

	// Both leave the name. The one that still answers stays.
	answer.Store("127.0.0.1")
	third.halt()
	testenv.Await(t, "the dead peer to be forgotten", func() bool { return len(m.Status()) == 1 })
	m.awaitUp(second)
}

func TestRestartedPeerIsKnownByItsNewID(t *testing.T) {
	old := start(t, setup{})
	m := start(t, setup{deaf: true}, old.address)
	m.awaitUp(old)
	old.halt()
	fresh := start(t, setup{Config: Config{Listener: must(net.Listen("tcp", old.address))}})
	fresh.put("abc")
	m.awaitUp(fresh)
	m.hint(fresh.store.ID(), "abc", time.Minute)
	equal(t, "tiers", m.get("abc", time.Minute), "hhh")
}

// A wildcard listens on loopback, but says that it listens everywhere.
type wildcard struct{ net.Listener }

func (w wildcard) Addr() net.Addr { return &net.TCPAddr{Port: w.Listener.Addr().(*net.TCPAddr).Port} }

func TestStoresFindEachOtherOnTheBus(t *testing.T) {
	server := bustest.Start(t)
	// Announcements are too rare here to help, so a newcomer has to ask.
	first := start(t, setup{Config: Config{Listener: wildcard{listen()}, Heartbeat: 4 * time.Second}})
	ok(t, first.Join(server.Join()))
	second := start(t, setup{})
	ok(t, second.Join(server.Join()))
	first.awaitUp(second)
	second.awaitUp(first)
	fetcher := start(t, setup{deaf: true})
	ok(t, fetcher.Join(server.Join()))
	fetcher.awaitUp(first, second)
	equal(t, "origin", fetcher.Status()[0].Origin, "bus")
	equal(t, "the peers of a store that was only fetched from", len(second.Status()), 1)
}

func TestAdvertisedAddress(t *testing.T) {
	for given, want := range map[[2]string]string{
		{"10.0.0.5:8083", ""}: "10.0.0.5:8083", {"[::]:8083", ""}: ":8083", {"0.0.0.0:8083", "node-1"}: "node-1:8083",
		{"[::]:8083", "10.0.0.5:30000"}: "10.0.0.5:30000", {"[::]:8083", "fd00::5"}: "[fd00::5]:8083", {"[::]:8083", "[fd00::5]"}: "[fd00::5]:8083",
		{"[::]:8083", "0.0.0.0"}: "", {"[::]:8083", "http://node"}: "", {"[::]:8083", "node:0"}: "", {"[::]:8083", "a b"}: "",
	} {
		if got, err := advertised(given[0], given[1]); (err != nil) != (want == "") || err == nil && got != want {
			t.Errorf("%q: got %q and %v, want %q", given, got, err, want)
		}
	}
}
