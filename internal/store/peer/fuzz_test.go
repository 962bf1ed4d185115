package peer

import (
	"bytes"
	"context"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
)

// A script is a connection that plays back bytes, and keeps what is written to it.
type script struct {
	net.Conn
	in  io.Reader
	out *bytes.Buffer
}

func (s script) Read(p []byte) (int, error)     { return s.in.Read(p) }
func (s script) Write(p []byte) (int, error)    { return s.out.Write(p) }
func (script) Close() error                     { return nil }
func (script) SetDeadline(time.Time) error      { return nil }
func (script) SetReadDeadline(time.Time) error  { return nil }
func (script) SetWriteDeadline(time.Time) error { return nil }

func playing(data []byte) (*conn, *bytes.Buffer) {
	s := script{in: bytes.NewReader(data), out: new(bytes.Buffer)}
	return &conn{Conn: s, socket: s, id: "fuzzer"}, s.out
}

func FuzzHandshake(f *testing.F) {
	m := start(f, setup{Config: Config{Secret: secret("our secret")}, deaf: true})
	opening := slices.Concat([]byte(magic), []byte{Version, 0, 0}, make([]byte, nonceSize))
	text := hello{"ID", "node:1"}.encode()
	f.Add(append(opening, encodeFrame(kindHello, append(make([]byte, 32), text...))...))
	f.Add(append(opening, encodeFrame(kindRefusal, []byte("no\n\x1b[0m"))...))
	f.Add(text)
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, role := range []string{dialler, listener} {
			c, _ := playing(data)
			if _, _, err := m.shake(c.socket, role); err == nil || bytes.ContainsAny([]byte(explain(err)), "\n\x1b") {
				t.Errorf("a %s that met no secret ends with %q", role, err)
			}
		}
		if h, err := parseHello(data); err == nil && must(parseHello(h.encode())) != h {
			t.Errorf("%+v changes on its way", h)
		}
	})
}

// FuzzRequests gives a store a frame that is sound, whatever it holds, and then any bytes.
func FuzzRequests(f *testing.F) {
	m := start(f, setup{blockBytes: 100, deaf: true})
	m.put("abc")
	_, keys := blocksOf("abc")
	space, prefix := appendSpace(nil, m.space()), encodePrefix(store.Prefix{Space: m.space(), Tip: keys[2]})
	for k, body := range map[kind][]byte{
		kindStanding: nil, kindProbe: {9, 0, 0, 0}, kindFind: le.AppendUint64(slices.Clone(space), uint64(hintFor("", "abc", 0).Tip)), kindList: prefix,
		kindRead: appendKeys(append(slices.Clone(space), 1), keys), kindTaken: prefix, kindHottest: space, kindOffer: le.AppendUint32(slices.Clone(prefix), 1),
	} {
		f.Add(uint8(k), body, encodeFrame(k, body))
	}
	f.Fuzz(func(t *testing.T, k uint8, body, rest []byte) {
		c, out := playing(append(encodeFrame(kind(k), body), rest...))
		_ = m.converse(c)                                                                             // It always ends in an error.
		if got, _, err := readFrame(out, maxProbe); err != io.EOF && (err != nil || got != kind(k)) { //nolint:errorlint // A reply cut short must not match.
			t.Errorf("a request of type %d got one of type %d, and %v", k, got, err)
		}
		if m.holds("abc") != 3 {
			t.Error("a request took blocks away")
		}
	})
}

// FuzzReplies answers a fetch with a list and a count in sound frames, and then any bytes.
func FuzzReplies(f *testing.F) {
	m := start(f, setup{blockBytes: 100, deaf: true})
	blocks, keys := blocksOf("abc")
	var chain []store.Entry
	var bodies [][]byte
	for _, b := range blocks {
		chain, bodies = append(chain, store.Entry{Block: b}), append(bodies, contents(b.Key, 100))
	}
	c, stream := playing(nil)
	ok(f, c.sendBlocks(nil, m.space(), keys, bodies))
	f.Add(encodeChain(chain), []byte{3, 0, 0, 0}, stream.Bytes())
	f.Add(encodeChain(chain), []byte{2, 0, 0, 0}, stream.Bytes()[108:])
	f.Add(encodeStanding(m.store.Standing()), []byte{}, []byte{})
	f.Fuzz(func(t *testing.T, list, count, rest []byte) {
		m.t = t
		defer func() { m.t = f }()
		c, _ := playing(slices.Concat(encodeFrame(kindFind, list), encodeFrame(kindRead, count), rest))
		// The link's address is no address, so nothing is dialled when the script's connection has been closed.
		l := &link{node: m.Node, address: "script", id: c.id, idle: []*conn{c}, seats: make(chan struct{}, 1), turn: make(chan struct{}, 1), meter: meter{bytes: 1e9, seconds: 1}}
		arrival := must(m.store.Expect(context.Background(), store.Want{Space: m.space(), Live: true}))
		fetch := &fetch{link: l, purpose: forRequest, arrival: arrival, space: m.space()}
		_, result := fetch.end(fetch.runLive(blocks[2].Sequence, time.Now().Add(time.Minute)))
		sound := bytes.Equal(list, encodeChain(chain)) && bytes.Equal(count, []byte{3, 0, 0, 0}) && bytes.HasPrefix(rest, stream.Bytes())
		if got := m.get("abc", 1); sound && (result != done || got != "hhh") || l.promised != 0 || l.reads != 0 {
			t.Errorf("the fetch ended as %s with %q, and is owed %d bytes", result, got, l.promised)
		}
		m.idle()
		if standing, err := parseStanding(list); err == nil && standing.FreeBytes < 0 {
			t.Error("a peer has less than no room")
		}
	})
}
