package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/stoker-llm/stoker/internal/proxy/picker/rpc"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func handle(call *rpc.Call) error {
	switch call.Method {
	case "/t/Echo":
		err := call.Answer(call.Context, func(dst, message []byte) ([]byte, bool) { return append(dst, message...), string(message) != "last" })
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	case "/t/Deaf":
		_ = call.Send(call.Context, nil)
		<-call.Context.Done()
	case "/t/Panic":
		panic("on purpose")
	}
	return status.Error(codes.NotFound, "100% not\nhere é")
}

// A failOnLog makes a test of every panic that the server survives.
type failOnLog struct{ testing.TB }

func (f failOnLog) Write(line []byte) (int, error) {
	if !bytes.Contains(line, []byte("on purpose")) {
		f.Errorf("%s", line)
	}
	return len(line), nil
}

func serve(tb testing.TB, maxCalls int64) (*rpc.Server, string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	s := rpc.Serve(listener, rpc.Config{Handle: handle, MaxCalls: maxCalls, MaxMessage: 1 << 20, MaxMemory: 16 << 20, Log: slog.New(slog.NewTextHandler(failOnLog{tb}, nil))})
	tb.Cleanup(s.Close)
	return s, listener.Addr().String()
}

type rawCodec struct{}

func (rawCodec) Name() string                  { return "proto" }
func (rawCodec) Marshal(v any) ([]byte, error) { return v.([]byte), nil }

func (rawCodec) Unmarshal(data []byte, v any) error {
	*v.(*[]byte) = bytes.Clone(data)
	return nil
}

// dial returns gRPC's own client, with the smallest windows that it has.
func dial(t *testing.T, address string) func(ctx context.Context, method string) grpc.ClientStream {
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(1<<16), grpc.WithStaticConnWindowSize(1<<16), grpc.WithDefaultCallOptions(grpc.ForceCodec(rawCodec{})))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return func(ctx context.Context, method string) grpc.ClientStream {
		stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/t/"+method)
		if err != nil {
			t.Fatal(err)
		}
		return stream
	}
}

func receive(stream grpc.ClientStream) (message []byte, err error) {
	err = stream.RecvMsg(&message)
	return message, err
}

func TestMessagesOfEverySizeComeBackInOrderBesideCallsThatAreStuck(t *testing.T) {
	_, address := serve(t, 100)
	open := dial(t, address)
	ctx, hangUp := context.WithCancel(t.Context())
	var stuck, clients sync.WaitGroup
	for _, method := range []string{"Deaf", "Echo"} { // The server does not read the one, and the client not the other.
		stream := open(ctx, method)
		stuck.Go(func() {
			sent := 0
			for ; stream.SendMsg(make([]byte, 1000)) == nil; sent++ {
			}
			if sent > 1000 {
				t.Errorf("%s took %d kB", method, sent)
			}
		})
	}
	for seed := range uint64(6) {
		random, stream := rand.New(rand.NewPCG(seed, 0)), open(ctx, "Echo")
		messages := make([][]byte, 200)
		for i := range messages {
			messages[i] = bytes.Repeat([]byte{byte(i)}, 1+random.IntN(1<<random.IntN(16)))
		}
		messages[100] = make([]byte, 600_000)
		clients.Go(func() {
			for _, message := range messages {
				_ = stream.SendMsg(message)
			}
			_ = stream.CloseSend()
		})
		clients.Go(func() {
			for i, want := range messages {
				if got, err := receive(stream); !bytes.Equal(got, want) {
					t.Errorf("message %d has %d bytes, want %d: %v", i, len(got), len(want), err)
					return
				}
			}
			if _, err := receive(stream); !errors.Is(err, io.EOF) {
				t.Errorf("the call ended with %v", err)
			}
		})
	}
	clients.Wait()
	hangUp()
	stuck.Wait()
}

func TestErrorsAndBounds(t *testing.T) {
	_, address := serve(t, 2)
	open := dial(t, address)
	want := func(stream grpc.ClientStream, code codes.Code, text string) {
		t.Helper()
		if _, err := receive(stream); status.Code(err) != code || !strings.Contains(status.Convert(err).Message(), text) {
			t.Errorf("got %v, want %v with %q", err, code, text)
		}
	}
	want(open(t.Context(), "Other"), codes.NotFound, "100% not\nhere é")
	want(open(t.Context(), "Panic"), codes.Internal, "")
	large := open(t.Context(), "Echo")
	_ = large.SendMsg(make([]byte, 1<<20+1))
	want(large, codes.ResourceExhausted, "a message is over")
	for range 2 {
		if _, err := receive(open(t.Context(), "Deaf")); err != nil {
			t.Fatal(err)
		}
	}
	want(open(t.Context(), "Deaf"), codes.ResourceExhausted, "2 calls")
}

func TestGoAwayLetsCallsEnd(t *testing.T) {
	s, address := serve(t, 100)
	stream := dial(t, address)(t.Context(), "Echo")
	for _, message := range []string{"first", "after", "last"} {
		if !s.Busy() {
			t.Error("the server is not busy")
		}
		_ = stream.SendMsg([]byte(message))
		if got, err := receive(stream); string(got) != message {
			t.Fatalf("got %q: %v", got, err)
		}
		s.GoAway()
	}
	if _, err := receive(stream); !errors.Is(err, io.EOF) {
		t.Errorf("the call ended with %v", err)
	}
	<-s.Ended()
	if s.Busy() {
		t.Error("the server is still busy")
	}
}

// FuzzFrames checks that no bytes after a call's start make the server panic, hang or keep anything.
func FuzzFrames(f *testing.F) {
	frames := func(write func(*http2.Framer)) []byte {
		var data bytes.Buffer
		write(http2.NewFramer(&data, nil))
		return data.Bytes()
	}
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	_ = encoder.WriteField(hpack.HeaderField{Name: ":path", Value: "/t/Echo"})
	_ = encoder.WriteField(hpack.HeaderField{Name: "content-type", Value: "application/grpc"})
	start := frames(func(w *http2.Framer) {
		_ = w.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block.Bytes(), EndHeaders: true})
	})
	f.Add(start)
	f.Add(frames(func(w *http2.Framer) {
		_ = w.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: 3}, http2.Setting{ID: http2.SettingHeaderTableSize})
		_ = w.WriteData(1, false, []byte{0, 0, 0})
		_ = w.WriteDataPadded(1, false, []byte{0, 2, 'h', 'i', 0, 0, 0, 0, 0}, make([]byte, 4))
		_ = w.WriteWindowUpdate(1, 100)
		_ = w.WritePing(false, [8]byte{})
		_ = w.WriteData(1, true, []byte{1, 0, 0, 0, 1, 'x'})
		_ = w.WriteRSTStream(1, http2.ErrCodeCancel)
	}))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, address := serve(t, 100)
		conn, err := net.Dial("tcp", address)
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		_, _ = conn.Write(bytes.Join([][]byte{[]byte(http2.ClientPreface), start, data}, nil))
		_ = conn.(*net.TCPConn).CloseWrite()
		_, _ = io.Copy(io.Discard, conn)
		testenv.Await(t, "the calls to end", func() bool { return !s.Busy() })
	})
}
