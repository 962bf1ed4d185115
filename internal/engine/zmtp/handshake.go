package zmtp

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/internal/util/leanconn"
)

// A SocketType is the role of our side of a connection.
type SocketType string

const (
	// Sub receives every message of a publisher, whatever its topic.
	Sub SocketType = "SUB"
	// Dealer sends requests to a router and receives any number of replies.
	Dealer SocketType = "DEALER"
)

var peerTypes = map[SocketType][]string{Sub: {"PUB", "XPUB"}, Dealer: {"ROUTER", "DEALER", "REP"}}

// greeting is the signature, version 3.1 and the name of the security mechanism.
var greeting = [64]byte{0: 0xff, 8: 1, 9: 0x7f, 10: 3, 11: 1, 12: 'N', 'U', 'L', 'L'}

// Dial connects to a peer that has bound the endpoint. The Conn is closed when
// ctx ends.
func Dial(ctx context.Context, endpoint Endpoint, role SocketType, options Options) (*Conn, error) {
	options = options.withDefaults()
	dialer := net.Dialer{Timeout: options.Heartbeat, KeepAliveConfig: options.keepAlive()}
	network, address := endpoint.netAddress()
	conn, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return open(ctx, conn, role, options)
}

// open shakes hands on conn, which it closes on failure.
func open(ctx context.Context, conn net.Conn, role SocketType, options Options) (*Conn, error) {
	conn = leanconn.Wrap(conn)
	c := &Conn{conn: conn, options: options, nextBeat: time.Now().Add(options.Heartbeat)}
	c.release = context.AfterFunc(ctx, func() { conn.Close() })
	if err := c.handshake(role, c.nextBeat); err != nil {
		c.Close()
		return nil, fmt.Errorf("ZeroMQ handshake: %w", err)
	}
	return c, nil
}

func (c *Conn) handshake(role SocketType, deadline time.Time) error {
	modern, err := c.greet(deadline)
	if err != nil {
		return err
	}
	properties := binary.BigEndian.AppendUint32(appendShort(nil, "Socket-Type"), uint32(len(role)))
	if err := c.write(appendCommand(nil, "READY", append(properties, role...))); err != nil {
		return err
	}
	peer, err := c.peerType(deadline)
	if err != nil {
		return err
	}
	if !slices.Contains(peerTypes[role], peer) {
		return fmt.Errorf("the peer is a %.16q socket, not %s", peer, peerTypes[role][0])
	}
	c.modern = modern
	switch {
	case role != Sub:
		return nil
	case modern:
		return c.write(appendCommand(nil, "SUBSCRIBE", nil))
	}
	return c.Send([]byte{1}) // ZMTP 3.0 subscribes with a message.
}

// greet exchanges greetings, and reports whether the peer speaks ZMTP 3.1 or later.
func (c *Conn) greet(deadline time.Time) (modern bool, err error) {
	if err := c.write(greeting[:]); err != nil {
		return false, err
	}
	for c.end < len(greeting) {
		if err := c.fill(deadline); err != nil {
			return false, err
		}
		if c.buf[0] != 0xff || c.end > 10 && (c.buf[9]&1 == 0 || c.buf[10] < 3) {
			return false, errors.New("the peer does not speak ZMTP 3")
		}
	}
	c.start = len(greeting)
	if mechanism := c.buf[12:32]; !bytes.Equal(mechanism, greeting[12:32]) {
		return false, fmt.Errorf("the peer asks for %q security, which is not supported", bytes.TrimRight(mechanism, "\x00"))
	}
	return c.buf[10] > 3 || c.buf[11] > 0, nil
}

// peerType reads the peer's READY command and returns its socket type.
func (c *Conn) peerType(deadline time.Time) (string, error) {
	command, err := c.next(deadline)
	if err != nil {
		return "", err
	}
	name, properties, _ := cutShort(c.frames[0])
	if command && string(name) == "ERROR" {
		return "", c.obey(c.frames[0])
	}
	for command && string(name) == "READY" {
		key, rest, ok := cutShort(properties)
		if !ok || len(rest) < 4 || uint64(binary.BigEndian.Uint32(rest)) > uint64(len(rest)-4) {
			break
		}
		end := 4 + int(binary.BigEndian.Uint32(rest))
		if strings.EqualFold(string(key), "Socket-Type") {
			return string(rest[4:end]), nil
		}
		properties = rest[end:]
	}
	return "", errors.New("the peer did not name its socket type")
}
