package zmtp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"
)

// hello returns what a peer of a type and minor version sends first.
func hello(socketType string, minor byte) []byte {
	g := greeting
	g[11] = minor
	properties := fmt.Sprintf("\x08Identity\x00\x00\x00\x00\x0bsocket-type\x00\x00\x00%c%s", len(socketType), socketType)
	return appendCommand(g[:], "READY", []byte(properties))
}

// A script is a connection whose peer has sent fixed bytes.
type script struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)       { return s.in.Read(p) }
func (s *script) Write(p []byte) (int, error)      { return s.out.Write(p) }
func (s *script) Close() error                     { return nil }
func (s *script) SetReadDeadline(time.Time) error  { return nil }
func (s *script) SetWriteDeadline(time.Time) error { return nil }

// readAll returns the messages in a peer's bytes, what we sent, and the error that ended them.
func readAll(in io.Reader) (messages []string, sent string, err error) {
	peer := &script{in: in}
	conn, err := open(context.Background(), peer, Sub, Options{MaxMessage: 1000}.withDefaults())
	for err == nil {
		var frames [][]byte
		if frames, err = conn.Recv(time.Time{}); err == nil {
			messages = append(messages, string(bytes.Join(frames, []byte("|"))))
		}
	}
	return messages, peer.out.String(), err
}

func after(frames string) []byte { return append(hello("PUB", 1), frames...) }

var faults = []struct {
	name string
	in   []byte
	want string
}{
	{"HTTP", []byte("HTTP/1.1 400 Bad Request\r\n"), "does not speak ZMTP 3"},
	{"ZMTP 2", []byte("\xff\x00\x00\x00\x00\x00\x00\x00\x01\x7f\x01\x01"), "does not speak ZMTP 3"},
	{"CURVE", bytes.Replace(hello("PUB", 1), []byte("NULL\x00"), []byte("CURVE"), 1), `"CURVE" security`},
	{"replay socket", hello("ROUTER", 1), `a "ROUTER" socket, not PUB`},
	{"no READY", append(greeting[:], "\x00\x01x"...), "did not name its socket type"},
	{"cut property", appendCommand(greeting[:], "READY", []byte("\x01a\xff\xff\xff\xff")), "did not name its socket type"},
	{"refusal", appendCommand(greeting[:], "ERROR", []byte("\x03no\n")), `refused: "no\n"`},
	{"frame of 2^60 bytes", after("\x02\x10\x00\x00\x00\x00\x00\x00\x00"), "the limit is 1000 bytes"},
	{"frames too large together", after(strings.Repeat("\x01\xff"+strings.Repeat("x", 255), 4)), "the limit is 1000 bytes"},
	{"endless frames", after(strings.Repeat("\x01\x00", 17)), "the limit is 16 frames"},
	{"reserved flag", after("\x80\x00"), "invalid flags"},
	{"command inside a message", after("\x01\x00\x04\x00"), "invalid flags"},
	{"cut message", after("\x01\x01a\x00\x05ab"), "EOF"},
}

func TestFaultyPeers(t *testing.T) {
	for _, fault := range faults {
		messages, _, err := readAll(bytes.NewReader(fault.in))
		if len(messages) > 0 || !strings.Contains(err.Error(), fault.want) {
			t.Errorf("%s: got %q and %v, want %q", fault.name, messages, err, fault.want)
		}
	}
}

func TestCommandsAreNotMessages(t *testing.T) {
	in := after("\x01\x01a\x00\x01b" + "\x04\x0a\x04PING\x00\x09abc" + "\x04\x04\x03NEW" + "\x04\x00" + "\x02\x00\x00\x00\x00\x00\x00\x00\x01c")
	messages, sent, _ := readAll(bytes.NewReader(in))
	if !slices.Equal(messages, []string{"a|b", "c"}) || !strings.HasSuffix(sent, "\x04\x0a\x09SUBSCRIBE\x04\x08\x04PONGabc") {
		t.Errorf("got %q, sent %q", messages, sent[len(greeting):])
	}
}

// FuzzRecv checks that what is read does not depend on how the bytes arrive.
func FuzzRecv(f *testing.F) {
	for _, fault := range faults {
		f.Add(fault.in)
	}
	f.Add(after("\x01\x02kv\x01\x01s\x00\x03abc\x04\x07\x04PING\x00\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, in []byte) {
		whole, sent, _ := readAll(bytes.NewReader(in))
		bytewise, sentBytewise, _ := readAll(iotest.OneByteReader(bytes.NewReader(in)))
		if !slices.Equal(whole, bytewise) || sent != sentBytewise {
			t.Errorf("read at once: %q; a byte at a time: %q", whole, bytewise)
		}
	})
}

// pipe returns a connection to a peer that has shaken hands and answers nothing.
func pipe(ctx context.Context, t *testing.T, minor byte) (*Conn, net.Conn) {
	ours, theirs := net.Pipe()
	t.Cleanup(func() { theirs.Close() })
	go func() { _, _ = io.Copy(io.Discard, theirs) }()
	go func() { _, _ = theirs.Write(hello("PUB", minor)) }()
	return must(open(ctx, ours, Sub, Options{}.withDefaults())), theirs
}

func TestDeadPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, _ := pipe(t.Context(), t, 1)
		start := time.Now()
		if _, err := conn.Recv(time.Time{}); !errors.Is(err, ErrDead) || time.Since(start) != 25*time.Second {
			t.Errorf("got %v after %v", err, time.Since(start))
		}
	})
}

func TestOldPeerIsNotPinged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, _ := pipe(t.Context(), t, 0)
		if _, err := conn.Recv(time.Now().Add(time.Hour)); !errors.Is(err, ErrIdle) {
			t.Errorf("got %v", err)
		}
	})
}

func TestDeadlineInsideAMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, peer := pipe(t.Context(), t, 1)
		go func() {
			must(peer.Write([]byte("\x00\x04ab")))
			time.Sleep(2 * time.Second)
			must(peer.Write([]byte("cd")))
		}()
		if _, err := conn.Recv(time.Now().Add(time.Second)); !errors.Is(err, ErrIdle) {
			t.Fatalf("got %v", err)
		}
		if frames := must(conn.Recv(time.Time{})); string(frames[0]) != "abcd" {
			t.Errorf("got %q", frames)
		}
	})
}

func TestContextInterruptsRecv(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		conn, _ := pipe(ctx, t, 1)
		start := time.Now()
		if _, err := conn.Recv(time.Time{}); err == nil || time.Since(start) != time.Second {
			t.Errorf("got %v after %v", err, time.Since(start))
		}
	})
}

func TestMemoryFollowsTheBytes(t *testing.T) {
	claim := after("\x02\x00\x00\x00\x00\x01\x00\x00\x00")
	large := appendFrame(hello("PUB", 1), 0, make([]byte, 4<<20))
	for name, in := range map[string][]byte{"claimed": claim, "past": large} {
		conn := must(open(t.Context(), &script{in: bytes.NewReader(in)}, Sub, Options{}.withDefaults()))
		for err := error(nil); err == nil; {
			_, err = conn.Recv(time.Time{})
		}
		if len(conn.buf) > busyBuffer {
			t.Errorf("a %s large message holds %d bytes", name, len(conn.buf))
		}
	}
}

func TestBackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Subscriber
		pause := func() time.Duration {
			start := time.Now()
			if err := s.backOff(t.Context()); err != nil {
				t.Fatal(err)
			}
			return time.Since(start)
		}
		for _, ms := range []time.Duration{0, 50, 100, 200, 400, 800, 1600, 2000, 2000} {
			if got, want := pause(), ms*time.Millisecond; got > want || got < want*3/4 {
				t.Errorf("paused %v, want nearly %v", got, want)
			}
		}
		time.Sleep(time.Minute)
		if got := pause(); got != 0 {
			t.Errorf("paused %v after a lasting connection", got)
		}
	})
}

func TestBindFailures(t *testing.T) {
	first := bound(t)
	second := Subscriber{Endpoint: first.Endpoint, Mode: Bind}
	if _, err := second.Next(t.Context()); !errors.Is(err, ErrTaken) {
		t.Errorf("a taken address gave %v", err)
	}
	first.Options.Heartbeat = time.Millisecond
	if _, err := first.Next(t.Context()); err == nil || !strings.Contains(err.Error(), "no publisher has connected") {
		t.Errorf("waiting in vain gave %v", err)
	}
}

func TestParseEndpoint(t *testing.T) {
	for _, text := range []string{"tcp://*:5557", "tcp://host:1", "tcp://[::1]:65535", "ipc:///run/kv.sock"} {
		if got, err := ParseEndpoint(text); err != nil || got.String() != text {
			t.Errorf("%s: got %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "host:1", "tcp://host", "tcp://:1", "tcp://h:0", "tcp://h:65536", "ipc://", "inproc://a", "http://h:1", "tcp://u@h:1"} {
		if got, err := ParseEndpoint(text); err == nil {
			t.Errorf("%s: got %v", text, got)
		}
	}
}
