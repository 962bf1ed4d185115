package store

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

// socketPath is shorter than one under t.TempDir.
func socketPath(t testing.TB) string {
	dir := must(os.MkdirTemp("", "store"))
	t.Cleanup(func() { os.RemoveAll(dir) })
	return filepath.Join(dir, "socket")
}

func serve(t testing.TB, s *Store) (path string) {
	path = socketPath(t)
	listener := must(Listen(path))
	ctx, stop := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() { s.Serve(ctx, listener) })
	t.Cleanup(func() { stop(); serving.Wait() })
	return path
}

// A peer speaks the protocol from its document, as a connector does.
type peer struct {
	*net.UnixConn
	t       testing.TB
	welcome wire.Welcome
	memory  []byte
}

func dial(t testing.TB, path string) *peer {
	conn := must(net.DialUnix("unix", nil, &net.UnixAddr{Name: path}))
	ok(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	t.Cleanup(func() { conn.Close() })
	return &peer{UnixConn: conn, t: t}
}

func (p *peer) greet(kind wire.Type, greeting wire.Greeting) *peer {
	greeting.Version = wire.Version
	p.send(kind, must(json.Marshal(greeting)))
	reply, control := make([]byte, 1024), make([]byte, unix.CmsgSpace(4))
	n, _, _, _, err := p.ReadMsgUnix(reply, control)
	ok(p.t, err)
	ok(p.t, json.Unmarshal(reply[9:n], &p.welcome))
	fd := must(unix.ParseUnixRights(&must(unix.ParseSocketControlMessage(control))[0]))[0]
	defer unix.Close(fd)
	p.memory = must(unix.Mmap(fd, 0, p.welcome.MemoryBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	p.t.Cleanup(func() { ok(p.t, unix.Munmap(p.memory)) })
	return p
}

func hello(t testing.TB, path string) *peer {
	return dial(t, path).greet(wire.Hello, wire.Greeting{Engine: engineOf("m", pageSize)})
}

func (p *peer) send(kind wire.Type, body []byte) {
	must(p.Write(wire.Frame{ID: uint32(kind) + 100, Type: kind, Body: body}.Encode()))
}

func (p *peer) receive(kind wire.Type) []byte {
	p.t.Helper()
	var reply wire.Frame
	ok(p.t, reply.Read(p, wire.MaxBody))
	if reply.Type != kind || kind != wire.Error && reply.ID != uint32(kind)+100 {
		p.t.Fatalf("got type %d and id %d with %.200q, want type %d", reply.Type, reply.ID, reply.Body, kind)
	}
	return reply.Body
}

func (p *peer) call(kind wire.Type, body []byte) []byte {
	p.t.Helper()
	p.send(kind, body)
	return p.receive(kind)
}

func reserveBody(prompt string) []byte {
	body := make([]byte, parentSize)
	for _, b := range chain("m", prompt) {
		body = le.AppendUint64(le.AppendUint64(append(body, b.Key[:]...), uint64(b.Local)), uint64(b.Sequence))
	}
	return body
}

func lookupBody(prompt string) (body []byte) {
	for _, key := range keysOf(chain("m", prompt)) {
		body = append(body, key[:]...)
	}
	return body
}

func leaseBody(lease uint64, rest ...uint32) []byte {
	body := le.AppendUint64(nil, lease)
	for _, n := range rest {
		body = le.AppendUint32(body, n)
	}
	return body
}

func TestProtocol(t *testing.T) {
	folder := newMemFolder()
	s := open(t, pagesConfig(8, 8, folder))
	path, blocks := serve(t, s), chain("m", "ab")
	writer, reader := hello(t, path), hello(t, path)

	reserved := writer.call(wire.Reserve, reserveBody("ab"))
	equal(t, "stop", Stop(reserved[8]), Done)
	for i, b := range blocks {
		copy(writer.memory[le.Uint64(reserved[9+8*i:]):], contents(b.Key, pageSize))
	}
	writer.call(wire.Commit, reserved[:8])
	equal(t, "reply for stored blocks", string(writer.call(wire.Reserve, reserveBody("a"))), strings.Repeat("\x00", 9)+strings.Repeat("\xff", 8))
	idle(t, s)
	ok(t, s.Reset(t.Context(), kv.Host))
	clear(writer.memory)

	found := reader.call(wire.Lookup, lookupBody("abc"))
	equal(t, "tiers", string(found[24:]), "\x02\x02")
	gate := closeGate(folder, "read")
	reader.send(wire.Load, leaseBody(le.Uint64(found), 1, 1))
	equal(t, "a miss that overtakes the load", len(reader.call(wire.Lookup, lookupBody("x"))), 24)
	gate.open(nil)
	offset := le.Uint64(reader.receive(wire.Load))
	equal(t, "bytes", string(reader.memory[offset:][:pageSize]), string(contents(blocks[1].Key, pageSize)))

	reader.call(wire.Release, leaseBody(le.Uint64(found), 5000, 0, 1e9, 0))
	found = reader.call(wire.Lookup, lookupBody("ab"))
	equal(t, "host speed", le.Uint64(found[8:]), 5000)
	equal(t, "tiers", string(found[24:]), "\x02\x01")
}

func TestFaultClientKilledMidWrite(t *testing.T) {
	s := open(t, pagesConfig(8, 0, nil))
	path := serve(t, s)
	connect(t, s, "m", pageSize).put("x")
	scheduler := hello(t, path)
	rank := dial(t, path).greet(wire.Join, wire.Greeting{Session: scheduler.welcome.Session})
	scheduler.call(wire.Reserve, reserveBody("abc"))
	scheduler.call(wire.Lookup, lookupBody("x"))

	// Even after a refusal, a rank may be writing for as long as it is connected.
	scheduler.send(99, nil)
	scheduler.receive(wire.Error)
	scheduler.Close()
	testenv.Await(t, "the store notices", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.sessions[1].members == 1
	})
	equal(t, "active blocks", status(s, kv.Host).ActiveBlocks, 4)

	rank.Close()
	idle(t, s)
	equal(t, "empty blocks", status(s, kv.Host).EmptyBlocks, 7)
	connect(t, s, "m", pageSize).want("abc", "")
}

func TestBadRequests(t *testing.T) {
	s := open(t, pagesConfig(8, 0, nil))
	path := serve(t, s)
	connect(t, s, "m", pageSize).put("x")
	const namespace = `"namespace":"00112233445566778899aabbccddeeff"`
	for _, test := range []struct {
		kind       wire.Type
		body, want string
	}{
		{wire.Lookup, "", "first request"},
		{wire.Hello, "{", "malformed"},
		{wire.Hello, `{"version":2}`, "version 2"},
		{wire.Hello, `{"version":1,"block_bytes":1,"namespace":"zz"}`, "namespace"},
		{wire.Hello, `{"version":1,"block_bytes":1,"also_namespace":"00",` + namespace + `}`, "also_namespace"},
		{wire.Hello, `{"version":1,"block_bytes":1,"also_block_bytes":-1,` + namespace + `}`, "also_block_bytes"},
		{wire.Hello, `{"version":1,"block_bytes":0,` + namespace + `}`, "block_bytes"},
		{wire.Hello, `{"version":1,"block_bytes":1000000,` + namespace + `}`, "--host-size"},
		{wire.Hello, strings.Repeat(" ", wire.MaxGreeting+1), "too long"},
		{wire.Join, `{"version":1,"session":"none"}`, "ended"},
	} {
		p := dial(t, path)
		p.send(test.kind, []byte(test.body))
		if got := string(p.receive(wire.Error)); !strings.Contains(got, test.want) {
			t.Errorf("%.60q: got %q, want %q in it", test.body, got, test.want)
		}
	}

	const found, reserved = 1, 2
	for _, test := range []struct {
		kind wire.Type
		body []byte
		want string
	}{
		{wire.Hello, nil, "unknown"},
		{wire.Lookup, make([]byte, 17), "length"},
		{wire.Lookup, make([]byte, 16*(maxRequestBlocks+1)), "over 65536"},
		{wire.Reserve, make([]byte, 3), "length"},
		{wire.Reserve, make([]byte, parentSize+blockSize), "zeros"},
		{wire.Load, leaseBody(reserved, 0, 1), "not that of a Lookup"},
		{wire.Load, leaseBody(found, 1, 1<<32-1), "not among"},
		{wire.Commit, leaseBody(found), "not that of a Reserve"},
		{wire.Release, leaseBody(7, 0, 0, 0, 0), "no lease 7"},
	} {
		p := hello(t, path)
		p.call(wire.Lookup, lookupBody("x"))
		p.call(wire.Reserve, reserveBody("a"))
		p.send(test.kind, test.body)
		if got := string(p.receive(wire.Error)); !strings.Contains(got, test.want) {
			t.Errorf("type %d: got %q, want %q in it", test.kind, got, test.want)
		}
		if _, err := p.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Errorf("after an error: got %v, want the end", err)
		}
		p.Close()
		idle(t, s)
	}
}

func FuzzRequests(f *testing.F) {
	var script []byte
	for _, frame := range []wire.Frame{
		{Type: wire.Reserve, Body: reserveBody("abc")}, {Type: wire.Commit, Body: leaseBody(1)},
		{Type: wire.Lookup, Body: lookupBody("xyz")}, {Type: wire.Load, Body: leaseBody(2, 0, 2)}, {Type: wire.Release, Body: leaseBody(2, 1, 0, 1, 0)},
	} {
		script = append(script, frame.Encode()...)
	}
	f.Add(script)
	f.Fuzz(func(t *testing.T, script []byte) {
		s := open(t, pagesConfig(4, 4, newMemFolder()))
		c := connect(t, s, "m", pageSize)
		c.put("xy")
		c.resetHost()
		p := hello(t, serve(t, s))
		_, _ = p.Write(script)
		ok(t, p.CloseWrite())
		_, _ = io.Copy(io.Discard, p)
		testenv.Await(t, "the session ends", func() bool { return s.Stats().Sessions == 1 })
		idle(t, s)
	})
}

func TestListen(t *testing.T) {
	path := socketPath(t)
	refused := func(path, want string) {
		t.Helper()
		if _, err := Listen(path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	first := must(Listen(path))
	equal(t, "mode", must(os.Stat(path)).Mode().Perm(), 0o600)
	refused(path, "another store")

	first.SetUnlinkOnClose(false) // As after kill -9.
	first.Close()
	must(Listen(path)).Close()

	ok(t, os.WriteFile(path, nil, 0o600))
	refused(path, "not a socket")
	refused(path+strings.Repeat("x", 100), "longer than")
}
