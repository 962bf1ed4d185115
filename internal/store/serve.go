package store

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

const (
	maxConnections   = 1024
	maxRequestBlocks = 65536
	greetingTimeout  = 10 * time.Second
	replyTimeout     = time.Minute
	// acceptPause lets a shortage of descriptors pass.
	acceptPause = 100 * time.Millisecond
)

var le = binary.LittleEndian

// Serve answers clients until ctx ends, and then closes the listener and their connections.
func (s *Store) Serve(ctx context.Context, listener *net.UnixListener) {
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	var clients sync.WaitGroup
	defer clients.Wait()
	seats := make(chan struct{}, maxConnections)
	for {
		socket, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			s.warn("cannot accept a connection", "error", err)
			time.Sleep(acceptPause)
			continue
		}
		c := &conn{store: s, socket: socket, reader: bufio.NewReaderSize(socket, 64<<10)}
		select {
		case seats <- struct{}{}:
			clients.Go(func() {
				defer func() { <-seats }()
				c.serve(ctx)
			})
		default:
			c.refuse(0, fmt.Errorf("the store already has %d connections", maxConnections))
			socket.Close()
		}
	}
}

// A conn is one client's connection.
type conn struct {
	store   *Store
	socket  *net.UnixConn
	reader  *bufio.Reader
	session *Session
	loads   sync.WaitGroup
	awaits  sync.WaitGroup

	writing sync.Mutex
	mute    bool // No more replies are sent.
}

func (c *conn) serve(ctx context.Context) {
	defer c.socket.Close()
	defer context.AfterFunc(ctx, func() { c.socket.Close() })()
	var request wire.Frame
	talk, hangUp := context.WithCancel(ctx)
	err := c.converse(talk, &request)
	hangUp()
	if _, broken := errors.AsType[*net.OpError](err); err != nil && !broken && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		c.refuse(request.ID, err)
	}
	if c.session != nil {
		// The client may still be writing to the memory until it closes its end.
		_, _ = io.Copy(io.Discard, c.reader)
		c.awaits.Wait()
		c.session.Close()
	}
	c.loads.Wait()
}

// converse answers requests until the connection ends or one breaks the protocol.
func (c *conn) converse(ctx context.Context, request *wire.Frame) error {
	_ = c.socket.SetReadDeadline(time.Now().Add(greetingTimeout)) // It fails only on a closed socket, as the read then will.
	if err := request.Read(c.reader, wire.MaxGreeting); errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("no greeting came within %v", greetingTimeout)
	} else if err != nil {
		return err
	}
	_ = c.socket.SetReadDeadline(time.Time{})
	if request.Type != wire.Hello && request.Type != wire.Join && request.Type != wire.Watch {
		return fmt.Errorf("the first request must be Hello, Join or Watch, not type %d", request.Type)
	}
	var greeting wire.Greeting
	if err := json.Unmarshal(request.Body, &greeting); err != nil {
		return fmt.Errorf("the greeting is malformed: %w", err)
	}
	if greeting.Version != wire.Version {
		return fmt.Errorf("the client speaks version %d of the protocol, and the store version %d", greeting.Version, wire.Version)
	}
	if request.Type == wire.Watch {
		return c.watch(ctx, request.ID, greeting.Engine)
	}
	if err := c.welcome(request, greeting); err != nil {
		return err
	}
	for {
		if err := request.Read(c.reader, wire.MaxBody); err != nil {
			return err
		}
		if err := c.answer(ctx, *request); err != nil {
			return err
		}
	}
}

func (c *conn) welcome(request *wire.Frame, greeting wire.Greeting) (err error) {
	if request.Type == wire.Hello {
		c.session, err = c.store.Hello(greeting.Engine)
	} else {
		c.session, err = c.store.Join(greeting.Session)
	}
	if err != nil {
		return err
	}
	memory, earlier := c.store.memory, c.session.Earlier()
	body, err := json.Marshal(wire.Welcome{
		Version: wire.Version, Session: c.session.id, MemoryBytes: len(memory.bytes), Also: len(earlier) > 0 && earlier[0], Earlier: earlier,
		Await: len(c.store.sources) > 0,
	})
	if err != nil {
		return err
	}
	// The socket's buffer is empty, and so takes the whole reply.
	_, _, err = c.socket.WriteMsgUnix(wire.Frame{ID: request.ID, Type: request.Type, Body: body}.Encode(), unix.UnixRights(int(memory.file.Fd())), nil)
	return err
}

// Lengths in requests.
const (
	keySize    = len(Key{})
	parentSize = keySize + 8
	blockSize  = keySize + 16
	awaitSize  = 12
)

func (c *conn) answer(ctx context.Context, request wire.Frame) (err error) {
	body, reply := request.Body, wire.Frame{ID: request.ID, Type: request.Type}
	lists := func(start, each int) bool {
		return len(body) >= start && (len(body)-start)%each == 0 && (len(body)-start)/each <= maxRequestBlocks
	}
	switch {
	case request.Type == wire.Lookup && lists(0, keySize):
		reply.Body = c.lookup(parseKeys(body))
	case request.Type == wire.Await && lists(awaitSize, keySize):
		c.await(ctx, reply, body)
		return nil
	case request.Type == wire.Load && len(body) == 16:
		return c.load(reply, LeaseID(le.Uint64(body)), int(le.Uint32(body[8:])), int(le.Uint32(body[12:])))
	case request.Type == wire.Reserve && lists(parentSize, blockSize):
		reply.Body, err = c.reserve(body)
	case request.Type == wire.Commit && len(body) == 8:
		err = c.session.Commit(LeaseID(le.Uint64(body)))
	case request.Type == wire.Release && len(body) == 24:
		err = c.session.Release(LeaseID(le.Uint64(body)))
		c.session.Copied(le.Uint64(body[8:]), time.Duration(le.Uint64(body[16:])))
	case request.Type == wire.Earlier && len(body) == 0:
		reply.Body, err = json.Marshal(c.session.Earlier())
	default:
		err = fmt.Errorf("a request of type %d and %d bytes is unknown, has a wrong length, or names over %d blocks", request.Type, len(body), maxRequestBlocks)
	}
	if err == nil {
		c.send(reply)
	}
	return err
}

func parseKeys(body []byte) []Key {
	keys := make([]Key, 0, len(body)/keySize)
	for key := range slices.Chunk(body, keySize) {
		keys = append(keys, Key(key))
	}
	return keys
}

func (c *conn) await(ctx context.Context, reply wire.Frame, body []byte) {
	keys := parseKeys(body[awaitSize:])
	finish := func() {
		reply.Body = c.lookup(keys)
		c.send(reply)
	}
	wait := c.session.Await(keys, int(le.Uint32(body[8:])), time.Duration(min(le.Uint64(body), uint64(maxPerBlock))))
	if wait == nil {
		finish()
		return
	}
	c.awaits.Go(func() {
		wait.Wait(ctx)
		finish()
	})
}

func (c *conn) lookup(keys []Key) []byte {
	lease, tiers := c.session.Lookup(keys)
	host, disk := c.session.Speeds()
	reply := le.AppendUint64(le.AppendUint64(le.AppendUint64(nil, uint64(lease)), uint64(host)), uint64(disk))
	for _, tier := range tiers {
		reply = append(reply, byte(tier))
	}
	return reply
}

func (c *conn) load(reply wire.Frame, lease LeaseID, first, count int) error {
	load, err := c.session.Load(lease, first, count)
	if err != nil {
		return err
	}
	finish := func() {
		reply.Body = appendOffsets(nil, load.Wait())
		c.send(reply)
	}
	if load.Ready() {
		finish()
	} else {
		c.loads.Go(finish) // At most one for each lease.
	}
	return nil
}

func (c *conn) reserve(body []byte) ([]byte, error) {
	run := Run{Parent: Key(body)}
	for b := range slices.Chunk(body[parentSize:], blockSize) {
		run.Blocks = append(run.Blocks, Block{Key(b), kv.LocalHash(le.Uint64(b[keySize:])), kv.SequenceHash(le.Uint64(b[keySize+8:]))})
	}
	lease, offsets, stop, err := c.session.Reserve(run)
	return appendOffsets(append(le.AppendUint64(nil, uint64(lease)), byte(stop)), offsets), err
}

func appendOffsets(b []byte, offsets []int64) []byte {
	for _, offset := range offsets {
		b = le.AppendUint64(b, uint64(offset))
	}
	return b
}

// watch sends an engine's view of the store, and then its changes, until the client leaves.
func (c *conn) watch(ctx context.Context, id uint32, engine wire.Engine) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	w := c.store.watch(engine)
	defer w.close()
	var hints sync.WaitGroup
	defer hints.Wait()
	defer c.socket.Close()
	hints.Go(func() {
		defer cancel()
		var frame wire.Frame
		for frame.Read(c.reader, wire.MaxGreeting) == nil {
			if frame.Type != wire.Prefetch {
				continue
			}
			if hint, err := gauge.ParsePrefetch(frame.Body); err != nil {
				c.store.warn("a watcher sent a bad hint", "error", err)
			} else {
				w.hint(hint)
			}
		}
	})
	for ok := true; ok; {
		view, changes, err := w.next(ctx)
		if err != nil {
			break
		}
		if view != nil {
			body, err := json.Marshal(view)
			if err != nil {
				return err
			}
			ok = c.send(wire.Frame{ID: id, Type: wire.Watch, Body: body})
		}
		for body := range slices.Chunk(changes, changesInFrame*wire.ChangeSize) {
			ok = c.send(wire.Frame{ID: id, Type: wire.Changes, Body: body})
		}
		if body, err := w.newReport(); err != nil {
			return err
		} else if body != nil {
			ok = c.send(wire.Frame{ID: id, Type: wire.Speeds, Body: body})
		}
	}
	return nil
}

// send reports whether the client is still being answered.
func (c *conn) send(frame wire.Frame) bool {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.mute {
		return false
	}
	_ = c.socket.SetWriteDeadline(time.Now().Add(replyTimeout))
	if _, err := c.socket.Write(frame.Encode()); err != nil || frame.Type == wire.Error {
		c.mute = true
		_ = c.socket.CloseWrite() // The client may have gone.
	}
	return !c.mute
}

func (c *conn) refuse(id uint32, cause error) {
	c.store.warn("a client was refused", "error", cause)
	c.send(wire.Frame{ID: id, Type: wire.Error, Body: []byte(cause.Error())})
}
