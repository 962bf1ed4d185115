package mock

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/go-zeromq/zmq4/security/null"
)

const redialDelay = 100 * time.Millisecond // ZMQ's default

// sockets serves a rank's event log over ZMQ until ctx ends.
//
// The handshake and framing are zmq4's, so that a router's subscriber meets an
// implementation other than its own. Its Socket types are not used: a PUB leaks
// a goroutine when closed, and one stalled peer holds up all the others.
type sockets struct {
	ctx   context.Context
	tasks *sync.WaitGroup
	host  string
	log   *eventLog
}

// publish starts a PUB socket and returns its endpoint.
func (s sockets) publish(endpoint string) (string, error) {
	address, ok := strings.CutPrefix(endpoint, "tcp://")
	if !ok || strings.HasPrefix(address, "*:") {
		return s.bind(endpoint, zmq4.Pub, s.feed)
	}
	s.tasks.Go(func() {
		for s.ctx.Err() == nil {
			if conn, err := new(net.Dialer).DialContext(s.ctx, "tcp", address); err == nil {
				s.serve(conn, zmq4.Pub, s.feed)
			}
			select {
			case <-s.ctx.Done():
			case <-time.After(redialDelay):
			}
		}
	})
	return endpoint, nil
}

// replay starts a ROUTER socket and returns its endpoint.
func (s sockets) replay(endpoint string) (string, error) {
	return s.bind(endpoint, zmq4.Router, s.answer)
}

func (s sockets) bind(endpoint string, kind zmq4.SocketType, talk func(*peer)) (string, error) {
	port, ok := strings.CutPrefix(endpoint, "tcp://*:")
	if !ok {
		return "", fmt.Errorf("cannot bind %q: write tcp://*:PORT", endpoint)
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(s.host, port))
	if err != nil {
		return "", err
	}
	s.tasks.Go(func() {
		<-s.ctx.Done()
		listener.Close()
	})
	s.tasks.Go(func() {
		for s.ctx.Err() == nil {
			if conn, err := listener.Accept(); err == nil {
				s.tasks.Go(func() { s.serve(conn, kind, talk) })
			} else if s.ctx.Err() == nil {
				time.Sleep(redialDelay) // Out of file descriptors, most likely.
			}
		}
	})
	return fmt.Sprintf("tcp://*:%d", listener.Addr().(*net.TCPAddr).Port), nil
}

func (s sockets) serve(conn net.Conn, kind zmq4.SocketType, talk func(*peer)) {
	defer conn.Close()
	defer context.AfterFunc(s.ctx, func() { conn.Close() })()
	p := &peer{Conn: conn, in: bufio.NewReader(conn), out: bufio.NewWriterSize(conn, 64<<10)}
	var err error
	p.zmq, err = zmq4.Open(p, null.Security(), kind, nil, false, nil)
	if err == nil && p.out.Flush() == nil {
		talk(p)
	}
}

// feed sends a subscriber every batch published after its subscription. The
// topic is empty, as vLLM's is by default, so no other subscription matches.
func (s sockets) feed(p *peer) {
	for {
		frames, err := p.receive()
		if err != nil {
			return
		}
		if len(frames) == 1 && string(frames[0]) == "\x01" {
			break
		}
	}
	next := s.log.head()
	s.log.subscribers.Add(1)
	defer s.log.subscribers.Add(-1)
	gone := make(chan struct{})
	s.tasks.Go(func() {
		defer close(gone)
		for err := error(nil); err == nil; {
			_, err = p.receive()
		}
	})
	for {
		batches, more := s.log.since(next)
		var messages []zmq4.Msg
		for _, b := range batches {
			if next = b.seq + 1; !b.dropped {
				messages = append(messages, zmq4.NewMsgFrom(nil, seqFrame(b.seq), b.payload))
			}
		}
		if p.send(messages) != nil {
			return
		}
		select {
		case <-more:
		case <-gone:
			return
		}
	}
}

// answer replies to each ["", seq] with the batches from seq on and an end mark.
func (s sockets) answer(p *peer) {
	for {
		frames, err := p.receive()
		if err != nil {
			return
		}
		if len(frames) != 2 || len(frames[1]) != 8 {
			continue
		}
		head := s.log.head()
		batches, _ := s.log.since(max(binary.BigEndian.Uint64(frames[1]), head-min(head, s.log.replayable)))
		var messages []zmq4.Msg
		for _, b := range batches {
			messages = append(messages, zmq4.NewMsgFrom(nil, nil, seqFrame(b.seq), b.payload))
		}
		if p.send(append(messages, zmq4.NewMsgFrom(nil, nil, seqFrame(math.MaxUint64), nil))) != nil {
			return
		}
	}
}

func seqFrame(seq uint64) []byte { return binary.BigEndian.AppendUint64(nil, seq) }

// A peer buffers the many small reads and writes that zmq4 makes.
type peer struct {
	net.Conn
	in  *bufio.Reader
	mu  sync.Mutex // guards out and zmq, which writes a PONG while it reads
	out *bufio.Writer
	zmq *zmq4.Conn
}

func (p *peer) Write(b []byte) (int, error) { return p.out.Write(b) }

func (p *peer) Read(b []byte) (int, error) {
	if err := p.out.Flush(); err != nil {
		return 0, err
	}
	return p.in.Read(b)
}

func (p *peer) receive() ([][]byte, error) {
	if _, err := p.in.Peek(1); err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	message, err := p.zmq.RecvMsg()
	if err != nil {
		return nil, err
	}
	return message.Frames, p.out.Flush()
}

func (p *peer) send(messages []zmq4.Msg) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, message := range messages {
		if err := p.zmq.SendMsg(message); err != nil {
			return err
		}
	}
	return p.out.Flush()
}
