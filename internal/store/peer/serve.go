package peer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/util/pause"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// maxServed bounds the connections from peers. Any more are closed.
	maxServed = 4096
	// idleTimeout ends a connection whose dialler has gone without a word. Checks keep the others in use.
	idleTimeout = 2 * time.Minute
	// maxLoans bounds the Reads that are answered at once. The others wait.
	maxLoans = 32
	// A reader must take a Read's blocks within the patience, and a second for each minReadSpeed bytes.
	minReadSpeed = 16 << 20
	// acceptPause lets a shortage of descriptors pass.
	acceptPause = 100 * time.Millisecond
)

func (n *Node) accept() {
	port := n.config.Listener
	defer port.Close()
	defer context.AfterFunc(n.life, func() { port.Close() })()
	seats := make(chan struct{}, maxServed)
	for {
		socket, err := port.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			n.warn("cannot accept a peer's connection", "error", err)
			pause.For(n.life, acceptPause)
			continue
		}
		select {
		case seats <- struct{}{}:
			n.tasks.Go(func() {
				defer func() { <-seats }()
				n.serve(socket)
			})
		default:
			n.warn("a peer was turned away, since the store has too many connections", "limit", maxServed)
			socket.Close()
		}
	}
}

func (n *Node) serve(socket net.Conn) {
	defer socket.Close()
	defer context.AfterFunc(n.life, func() { socket.Close() })()
	remote := socket.RemoteAddr().String()
	err := n.trust(remote)
	var c *conn
	var theirs hello
	if err == nil {
		c, theirs, err = n.shake(socket, listener)
	}
	if err != nil {
		if _, broken := errors.AsType[*net.OpError](err); !broken && !errors.Is(err, io.EOF) { // A port check is no news.
			n.warn("a peer was refused", "peer", remote, "problem", explain(err))
		}
		return
	}
	n.meet(theirs, inbound, remote)
	if err := n.converse(c); errors.Is(err, errMalformed) || errors.Is(err, errDamaged) {
		_ = c.send(kindRefusal, []byte("the request is malformed or damaged")) // The peer may have gone.
		n.warn("a peer sent a bad request", "peer", remote, "problem", explain(err))
	}
}

// converse answers requests until one fails.
func (n *Node) converse(c *conn) error {
	for {
		k, body, err := readFrame(&patientReader{c, idleTimeout}, maxRequest)
		if err == nil {
			err = n.answer(c, k, body)
		}
		if err != nil {
			return err
		}
	}
}

func (n *Node) answer(c *conn, k kind, body []byte) error {
	var reply []byte
	switch {
	case k == kindStanding && len(body) == 0:
		reply = encodeStanding(n.store.Standing())
	case k == kindProbe && len(body) == 4 && le.Uint32(body) <= maxProbe:
		return c.answerProbe(int(le.Uint32(body)))
	case k == kindFind && len(body) == spaceSize+8:
		reply = encodeChain(n.store.ChainAt(parseSpace(body), kv.SequenceHash(le.Uint64(body[spaceSize:]))))
	case k == kindList && len(body) == prefixSize:
		reply = encodeChain(n.store.Chain(parsePrefix(body)))
	case k == kindRead && len(body) > spaceSize:
		keys, err := parseKeys(body[spaceSize+1:])
		if err != nil {
			return err
		}
		return n.lend(c, parseSpace(body), body[spaceSize] != 0, keys)
	case k == kindTaken && len(body) == prefixSize:
		n.store.Spare(parsePrefix(body))
	case k == kindHottest && len(body) == spaceSize:
		reply = appendKeys(nil, n.hottest.of(n, parseSpace(body)))
	case k == kindOffer && len(body) == prefixSize+4:
		reply = n.takeOffer(c.id, parsePrefix(body), time.Duration(le.Uint32(body[prefixSize:]))*time.Millisecond).encode()
	default:
		return fmt.Errorf("%w: a request of type %d and %d bytes is unknown or has a wrong length", errMalformed, k, len(body))
	}
	return c.send(k, reply)
}

// lend answers a Read. One that no request waits for lets the others go first, for a while.
func (n *Node) lend(c *conn, space store.Space, live bool, keys []store.Key) error {
	if live {
		n.countLiveRead(1)
		defer n.countLiveRead(-1)
	} else if quiet := n.countLiveRead(0); quiet != nil {
		pause.OrWake(n.life, n.config.Patience/3, quiet)
	}
	if !acquire(n.life, n.lending) {
		return n.life.Err()
	}
	defer func() { <-n.lending }()
	loan := n.store.Lend(space, keys)
	defer loan.Return()
	bytes := len(loan.Blocks) * int(space.BlockBytes)
	_ = c.SetWriteDeadline(time.Now().Add(c.patience + time.Duration(bytes)*time.Second/minReadSpeed))
	err := c.sendBlocks(encodeFrame(kindRead, le.AppendUint32(nil, uint32(len(loan.Blocks)))), space, keys, loan.Blocks)
	if err == nil {
		n.metrics.sent.Add(float64(bytes))
	}
	return err
}

// AwaitLull returns when no peer's request waits for this store's blocks, when ctx ends, or after a while.
func (n *Node) AwaitLull(ctx context.Context) {
	if quiet := n.countLiveRead(0); quiet != nil {
		pause.OrWake(ctx, n.config.Patience, quiet)
	}
}

// countLiveRead returns a channel that is closed when no live Read is left, or nil if there is none.
func (n *Node) countLiveRead(change int) <-chan struct{} {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.liveReads += change
	switch {
	case n.liveReads > 0 && n.quiet == nil:
		n.quiet = make(chan struct{})
	case n.liveReads == 0 && n.quiet != nil:
		close(n.quiet)
		n.quiet = nil
	}
	return n.quiet
}
