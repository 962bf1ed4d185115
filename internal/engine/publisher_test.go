package engine

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/zmtp"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

// A fakeRank has an engine's two sockets, and the faults that a test asks for.
type fakeRank struct {
	t              *testing.T
	events, replay zmtp.Endpoint

	mu       sync.Mutex
	live     []net.Conn
	history  [][]byte // By sequence number.
	clock    float64
	requests []uint64
	faults
}

type faults struct {
	oldest     int  // The replay buffer starts here.
	noTopic    bool // Replies have the framing of vLLM 0.25.
	queue      int  // Replies beyond this many are dropped, but for the last batch...
	dropEnd    bool // ...unless that and the end mark are too.
	replayDown bool
	eventsDown bool
}

func newFakeRank(t *testing.T) *fakeRank {
	f := &fakeRank{t: t}
	f.events, f.replay = serve(t, f.publishTo), serve(t, f.replayTo)
	t.Cleanup(f.cut)
	return f
}

func serve(t *testing.T, handle func(net.Conn)) zmtp.Endpoint {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go handle(conn)
		}
	}()
	return must(zmtp.ParseEndpoint("tcp://" + listener.Addr().String()))
}

// greet shakes hands as a ZMTP 3.0 socket, then reads n frames and returns the last.
func greet(conn net.Conn, socketType string, n int) (last []byte) {
	hello := make([]byte, 64)
	copy(hello, "\xff\x00\x00\x00\x00\x00\x00\x00\x00\x7f\x03\x00NULL")
	ready := append([]byte("\x05READY\x0bSocket-Type\x00\x00\x00"), byte(len(socketType)))
	_, _ = conn.Write(slices.Concat(hello, []byte{4, byte(len(ready) + len(socketType))}, ready, []byte(socketType)))
	r := bufio.NewReader(conn)
	_, _ = r.Discard(64)
	for range 1 + n {
		_, _ = r.ReadByte()
		size, _ := r.ReadByte()
		last = make([]byte, size)
		_, _ = io.ReadFull(r, last)
	}
	return last
}

func writeFrames(conn net.Conn, frames ...[]byte) {
	var out []byte
	for i, frame := range frames {
		out = append(out, byte(2+min(len(frames)-1-i, 1)))
		out = append(binary.BigEndian.AppendUint64(out, uint64(len(frame))), frame...)
	}
	_, _ = conn.Write(out) // A reader that is gone just misses it.
}

func sequenceFrame(sequence int) []byte { return binary.BigEndian.AppendUint64(nil, uint64(sequence)) }

func (f *fakeRank) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

func (f *fakeRank) set(faults faults) { f.locked(func() { f.faults = faults }) }

func (f *fakeRank) publishTo(conn net.Conn) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.eventsDown {
		conn.Close()
		return
	}
	greet(conn, "PUB", 1)
	f.live = append(f.live, conn)
}

func (f *fakeRank) replayTo(conn net.Conn) {
	defer conn.Close()
	var faults faults
	if f.locked(func() { faults = f.faults }); faults.replayDown {
		return
	}
	request := greet(conn, "ROUTER", 2)
	if len(request) != 8 {
		return
	}
	from := binary.BigEndian.Uint64(request)
	var history [][]byte
	f.locked(func() { history, f.requests = f.history, append(f.requests, from) })
	reply := func(sequence int, payload []byte) {
		if faults.noTopic {
			writeFrames(conn, nil, sequenceFrame(sequence), payload)
		} else {
			writeFrames(conn, nil, []byte("kv"), sequenceFrame(sequence), payload)
		}
	}
	first := max(int(from), faults.oldest)
	full := func(sequence int) bool { return faults.queue > 0 && sequence-first >= faults.queue }
	for sequence := first; sequence < len(history); sequence++ {
		if !full(sequence) || sequence == len(history)-1 && !faults.dropEnd {
			reply(sequence, history[sequence])
		}
	}
	if !full(len(history)) || !faults.dropEnd {
		reply(-1, nil)
	}
	_, _ = io.Copy(io.Discard, conn)
}

// record makes a batch that reaches only the replay buffer, and returns its number.
func (f *fakeRank) record(events ...any) (sequence int) {
	f.locked(func() {
		f.clock++
		sequence, f.history = len(f.history), append(f.history, encode(nil, list{f.clock, list(events)}))
	})
	return sequence
}

// recordUpTo records empty batches until the next has this number.
func (f *fakeRank) recordUpTo(sequence int) {
	for f.record() < sequence-1 {
	}
}

func (f *fakeRank) publish(events ...any) { f.send(f.record(events...)) }

// send publishes recorded batches, once there is a subscriber.
func (f *fakeRank) send(sequences ...int) {
	for _, sequence := range sequences {
		f.sendFrames([]byte("kv"), sequenceFrame(sequence), f.history[sequence])
	}
}

func (f *fakeRank) sendFrames(frames ...[]byte) {
	var live []net.Conn
	testenv.Await(f.t, "a subscriber", func() bool { f.locked(func() { live = f.live }); return len(live) > 0 })
	for _, conn := range live {
		writeFrames(conn, frames...)
	}
}

// cut ends the subscribers' connections.
func (f *fakeRank) cut() {
	f.locked(func() {
		for _, conn := range f.live {
			conn.Close()
		}
		f.live = nil
	})
}

// whileAway runs do with the event socket down.
func (f *fakeRank) whileAway(do func()) {
	f.locked(func() { f.eventsDown = true })
	f.cut()
	do()
	f.locked(func() { f.eventsDown = false })
}

// forget is a restart, but for the connections.
func (f *fakeRank) forget() { f.locked(func() { f.history = nil }) }

// A reader is a stream that feeds an index.
type reader struct {
	*Stream
	t     *testing.T
	index *index.Index

	mu      sync.Mutex
	layouts []layout
	lastID  map[uint32]uint64
	logged  bytes.Buffer
}

type option func(*reader)

func noReplay(r *reader) { r.config.Source.Replay = zmtp.Endpoint{} }

// read starts a reader, which does not poll the replay socket unless an option says so.
func read(t *testing.T, events, replay zmtp.Endpoint, options ...option) *reader {
	r := &reader{t: t, index: index.New(index.Config{}), lastID: map[uint32]uint64{}}
	r.Stream = NewStream(StreamConfig{
		Worker: 1, Source: EventSource{Ranks: 1, Events: events, Replay: replay},
		Sink: r, Log: slog.New(slog.NewTextHandler(r, nil)),
	})
	r.timing.firstPoll, r.timing.replayWait = time.Hour, time.Minute
	for _, option := range options {
		option(r)
	}
	r.rewind()
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { r.Run(ctx) })
	t.Cleanup(func() { cancel(); running.Wait() })
	return r
}

// read starts a reader and, if it has a replay socket, waits until it has asked for one replay.
func (f *fakeRank) read(options ...option) *reader {
	r := read(f.t, f.events, f.replay, options...)
	testenv.Await(f.t, "the first replay", func() (done bool) {
		f.locked(func() { done = len(f.requests) > 0 || f.replayDown })
		return done || !r.canReplay()
	})
	return r
}

func (r *reader) Apply(events []kv.Event) {
	for _, event := range events {
		r.lastID[event.Rank]++
		if event.ID != r.lastID[event.Rank] || event.Worker != r.config.Worker || len(r.layouts) == 0 {
			r.t.Errorf("after id %d and layouts %v came %+v", r.lastID[event.Rank]-1, r.layouts, event)
		}
	}
	r.index.Apply(events)
}

func (r *reader) Reset(rank uint32) {
	r.index.RemoveRank(kv.Source{Worker: r.config.Worker, Rank: rank})
}

func (r *reader) Layout(blockSize int, eagle bool, _ gauge.Hybrid) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.layouts = append(r.layouts, layout{blockSize, eagle})
}

func (r *reader) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.logged.Write(line)
}

func (r *reader) waitForLog(text string) {
	r.t.Helper()
	testenv.Await(r.t, "the log line "+text, func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return strings.Contains(r.logged.String(), text)
	})
}

// waitFor waits until the counters are these. It leaves out Blocks, and Duplicates unless asked.
func (r *reader) waitFor(want StreamStats) {
	r.t.Helper()
	var got StreamStats
	defer func() {
		if got != want {
			r.t.Errorf("stats are %+v\n     want %+v", got, want)
		}
	}()
	testenv.Await(r.t, "the counters", func() bool {
		got = r.Stats()
		got.Connected, got.Problem, got.Blocks = false, "", 0
		if want.Duplicates == 0 {
			got.Duplicates = 0
		}
		return got == want
	})
}

// overlap matches tokens, in the latest layout, against the reader's rank.
func (r *reader) overlap(tokens []uint32) index.Match {
	r.mu.Lock()
	defer r.mu.Unlock()
	latest := r.layouts[len(r.layouts)-1]
	hasher := kv.Hasher{BlockSize: latest.blockSize, Eagle: latest.eagle}
	return r.index.Overlap(kv.Source{Worker: r.config.Worker, Rank: r.config.Source.Rank}, hasher.Append(nil, tokens))
}

func (r *reader) wantOverlap(tokens []uint32, blocks int) {
	r.t.Helper()
	if got := r.overlap(tokens).Device; got != blocks {
		r.t.Errorf("the prompt from token %d overlaps by %d blocks, want %d", tokens[0], got, blocks)
	}
}
