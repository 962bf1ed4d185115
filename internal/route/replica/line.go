package replica

import (
	"context"
	"encoding/binary"
	"errors"

	"github.com/stoker-llm/stoker/internal/bus"
)

// maxUntold bounds the messages that wait for a stalled bus. Further ones are dropped.
const maxUntold = 4096

// suspectsSubject carries the dispatchers' news of requests that fail. Routers that share none do not listen to it.
const suspectsSubject = "suspects"

// Tell sends a message to every other router's Listen. It does not block.
func (l *Link) Tell(message []byte) {
	if !l.out.heard.Load() {
		return
	}
	select {
	case l.untold <- append(binary.LittleEndian.AppendUint64(nil, l.id), message...):
	default:
	}
}

// Listen hands over what other routers Tell, until the bus closes.
func (l *Link) Listen(b *bus.Bus, hear func(message []byte) error) error {
	_, err := b.Subscribe(b.Subject(suspectsSubject), func(m bus.Message) error {
		const senderSize = 8
		switch {
		case len(m.Payload) < senderSize:
			return errors.New("a router's message has no sender")
		case binary.LittleEndian.Uint64(m.Payload) == l.id:
			return nil
		}
		return hear(m.Payload[senderSize:])
	})
	return err
}

func (l *Link) tell(ctx context.Context, b *bus.Bus) {
	for {
		select {
		case message := <-l.untold:
			_ = b.Publish(b.Subject(suspectsSubject), message) // The bus counts what it cannot send.
		case <-ctx.Done():
			return
		}
	}
}

// Turn returns this router's place among those that it hears, from 1, or 0 if it is alone.
func (r *Replica) Turn() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	turn := min(len(r.peers), 1)
	for id := range r.peers {
		if id < r.id {
			turn++
		}
	}
	return turn
}
