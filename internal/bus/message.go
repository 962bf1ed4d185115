package bus

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
)

// Every message starts with the magic byte and the protocol's version.
const (
	magic = 0xd7
	// Version is the version of the protocol that this program speaks.
	Version    = 1
	headerSize = 2
)

const (
	// MaxMessage bounds a message, and is the limit of a NATS server with its
	// default settings. MaxPayload is what is left for the caller.
	MaxMessage = 1 << 20
	MaxPayload = MaxMessage - headerSize

	// A subscription whose handler is behind by more than this loses messages.
	maxPendingMessages = 256 << 10
	maxPendingBytes    = 128 << 20
)

// ErrNobody means that nothing on the bus serves a request's subject.
var ErrNobody = nats.ErrNoResponders

// Subject returns the subject with these tokens, under the fleet's prefix.
func (b *Bus) Subject(tokens ...string) string { return b.prefix + strings.Join(tokens, ".") }

// Token turns any text that is not empty, such as a worker's id, into one token of a subject.
func Token(text string) string { return base64.RawURLEncoding.EncodeToString([]byte(text)) }

// A Message is what a subscription receives.
type Message struct {
	Subject string
	// Reply is the subject on which the sender awaits answers, or empty.
	Reply string
	// Payload belongs to the receiver. It is nil only in the server's notice
	// that nobody serves a subject, which goes to the subject for replies.
	Payload []byte
}

// Publish sends a payload, which it does not retain. It fails at once while the
// bus is unreachable, and blocks for a few seconds at most on a stalled server.
func (b *Bus) Publish(subject string, payload []byte) error { return b.Ask(subject, "", payload) }

// Ask is Publish with a subject for any number of replies.
func (b *Bus) Ask(subject, reply string, payload []byte) error {
	err := nats.ErrMaxPayload
	if len(payload) <= MaxPayload {
		err = b.conn.PublishMsg(&nats.Msg{Subject: subject, Reply: reply, Data: seal(payload)})
	}
	if err != nil {
		b.counts.unsent.Add(1)
	}
	return err
}

// Request sends a payload and returns the first reply's. The error is ErrNobody,
// at once, if nothing subscribes to the subject. A request or its reply can be
// lost, so ctx should have a deadline.
func (b *Bus) Request(ctx context.Context, subject string, payload []byte) ([]byte, error) {
	if !b.Connected() {
		return nil, errors.New("the bus is unreachable")
	}
	reply, err := b.conn.RequestWithContext(ctx, subject, seal(payload))
	if err != nil {
		return nil, err
	}
	return b.unseal(reply)
}

// Subscribe calls handle for each message on a subject, which may have
// wildcards, one at a time and in order of arrival. Foreign and oversized
// messages and those of another version are counted and dropped. If handle
// returns an error, the message is counted as malformed.
func (b *Bus) Subscribe(subject string, handle func(Message) error) (*nats.Subscription, error) {
	subscription, err := b.conn.Subscribe(subject, func(m *nats.Msg) {
		message := Message{Subject: m.Subject, Reply: m.Reply}
		if len(m.Data) > 0 || m.Header.Get("Status") != "503" {
			var err error
			message.Payload, err = b.unseal(m)
			if err != nil {
				return
			}
		}
		if err := handle(message); err != nil {
			b.Reject(message, err)
		}
	})
	if err != nil {
		return nil, err
	}
	return subscription, subscription.SetPendingLimits(maxPendingMessages, maxPendingBytes)
}

// Reject counts a message as malformed, for a handler that finds out only after it has returned.
func (b *Bus) Reject(m Message, why error) {
	b.counts.malformed.Add(1)
	b.warn("dropped a malformed message from the bus", "subject", m.Subject, "error", why)
}

func seal(payload []byte) []byte {
	return append(append(make([]byte, 0, headerSize+len(payload)), magic, Version), payload...)
}

func (b *Bus) unseal(m *nats.Msg) ([]byte, error) {
	switch data := m.Data; {
	case len(data) > MaxMessage:
		b.counts.oversized.Add(1)
		b.warn("dropped an oversized message from the bus", "subject", m.Subject, "bytes", len(data))
		return nil, errors.New("the message is oversized")
	case len(data) < headerSize || data[0] != magic || data[1] < Version:
		b.counts.foreign.Add(1)
		b.warn("dropped a message from the bus that is not Stoker's", "subject", m.Subject)
		return nil, errors.New("the message is not Stoker's")
	case data[1] > Version:
		if b.counts.newer.Add(1) == 1 {
			b.log.Error("a newer Stoker is on the bus, and its messages are dropped; upgrade this one", "its_protocol", data[1], "our_protocol", Version)
		}
		return nil, fmt.Errorf("the message is of protocol version %d, and this program speaks %d", data[1], Version)
	default:
		return data[headerSize:], nil
	}
}
