package zmtp

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-zeromq/zmq4"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// sizes are those of the payloads that the peers send: each side of the long
// frame's threshold, and more than each size of the read buffer.
var sizes = []int{0, 1, 255, 256, 70_000, 3_000_000}

func soon() time.Time { return time.Now().Add(30 * time.Second) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func wantSizes(t *testing.T, conn *Conn, head string) {
	t.Helper()
	for _, size := range sizes {
		frames, err := conn.Recv(soon())
		if err != nil {
			t.Fatalf("the message of %d bytes: %v", size, err)
		}
		if len(frames) != 2 || string(frames[0]) != head || !bytes.Equal(frames[1], bytes.Repeat([]byte("x"), size)) {
			t.Fatalf("the message of %d bytes came as %.40q", size, frames)
		}
	}
}

// startPyzmq returns the peer's endpoint and its standard input.
func startPyzmq(t *testing.T, role, endpoint string) (Endpoint, io.Writer) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), testenv.Python(t), "testdata/peer.py", role, endpoint)
	cmd.Stderr = os.Stderr
	stdin, stdout := must(cmd.StdinPipe()), must(cmd.StdoutPipe())
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	line := must(bufio.NewReader(stdout).ReadString('\n'))
	return must(ParseEndpoint(strings.TrimSpace(line))), stdin
}

// bound returns a subscriber that has bound a free port.
func bound(t *testing.T) *Subscriber {
	t.Helper()
	s := &Subscriber{Endpoint: Endpoint{Host: "127.0.0.1"}, Mode: Bind}
	if err := s.bind(t.Context(), s.Options.withDefaults()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close() })
	s.Endpoint = must(ParseEndpoint("tcp://" + s.listener.Addr().String()))
	return s
}

func TestPyzmqPublisher(t *testing.T) {
	dir := must(os.MkdirTemp("", "zmtp")) // The path of a Unix socket must be short.
	defer os.RemoveAll(dir)
	for _, address := range []string{"tcp://127.0.0.1:*", "ipc://" + filepath.Join(dir, "events")} {
		endpoint, _ := startPyzmq(t, "binding", address)
		wantSizes(t, must(Dial(t.Context(), endpoint, Sub, Options{})), "topic")
	}
}

func TestPyzmqPublisherThatConnects(t *testing.T) {
	s := bound(t)
	startPyzmq(t, "connecting", s.Endpoint.String())
	wantSizes(t, must(s.Next(t.Context())), "topic")
}

func TestPyzmqRouter(t *testing.T) {
	endpoint, _ := startPyzmq(t, "router", "tcp://127.0.0.1:*")
	conn := must(Dial(t.Context(), endpoint, Dealer, Options{}))
	request := strings.Repeat("long", 100)
	if err := conn.Send([]byte(request), []byte("rest")); err != nil {
		t.Fatal(err)
	}
	wantSizes(t, conn, request)
}

// Each side would hang up during the silence if the other did not answer its PINGs.
func TestPyzmqHeartbeats(t *testing.T) {
	for role, heartbeat := range map[string]time.Duration{"pinging": time.Minute, "quiet": 400 * time.Millisecond} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			endpoint, stdin := startPyzmq(t, role, "tcp://127.0.0.1:*")
			conn := must(Dial(t.Context(), endpoint, Sub, Options{}))
			conn.options.Heartbeat, conn.nextBeat = heartbeat, time.Now()
			if _, err := conn.Recv(time.Now().Add(2500 * time.Millisecond)); !errors.Is(err, ErrIdle) {
				t.Fatalf("the silence ended with %v", err)
			}
			must(io.WriteString(stdin, "\n"))
			wantSizes(t, conn, "topic")
		})
	}
}

func TestPyzmqOfTheWrongType(t *testing.T) {
	endpoint, _ := startPyzmq(t, "router", "tcp://127.0.0.1:*")
	// libzmq may hang up on the mismatch before its own READY is out.
	if _, err := Dial(t.Context(), endpoint, Sub, Options{}); err == nil || !strings.Contains(err.Error(), "handshake") {
		t.Fatalf("got %v", err)
	}
}

func sendSizes(t *testing.T, socket zmq4.Socket, head ...[]byte) {
	for _, size := range sizes {
		if err := socket.SendMulti(zmq4.NewMsgFrom(append(head, bytes.Repeat([]byte("x"), size))...)); err != nil {
			t.Error(err)
		}
	}
}

func listenZmq4(t *testing.T, socket zmq4.Socket) Endpoint {
	t.Helper()
	if err := socket.Listen("tcp://127.0.0.1:0"); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { socket.Close() })
	return must(ParseEndpoint("tcp://" + socket.Addr().String()))
}

func TestZmq4Publisher(t *testing.T) {
	pub := zmq4.NewPub(context.Background())
	// The address is taken, so this subscriber connects.
	s := Subscriber{Endpoint: listenZmq4(t, pub), Mode: BindOrConnect}
	conn := must(s.Next(t.Context()))
	if s.Mode != Connect {
		t.Error("the subscriber would bind the publisher's address during a restart")
	}
	testenv.Await(t, "the subscription", func() bool { return len(pub.(zmq4.Topics).Topics()) > 0 })
	sendSizes(t, pub, []byte("topic"))
	wantSizes(t, conn, "topic")
}

func TestZmq4Router(t *testing.T) {
	router := zmq4.NewRouter(context.Background())
	conn := must(Dial(t.Context(), listenZmq4(t, router), Dealer, Options{}))
	if err := conn.Send(nil, []byte("from")); err != nil {
		t.Fatal(err)
	}
	request := must(router.Recv()).Frames
	if len(request) != 3 || len(request[1]) != 0 || string(request[2]) != "from" {
		t.Fatalf("the router got %q", request)
	}
	done := make(chan struct{})
	go func() { sendSizes(t, router, request[0], nil); close(done) }()
	wantSizes(t, conn, "")
	<-done
}
