package control

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"

	"github.com/stoker-llm/stoker/internal/bus"
)

// A failure is the reply to a request that was refused.
type failure struct {
	Error *Error `json:"error"`
}

func subject(b *bus.Bus, name string) string { return b.Subject("store", bus.Token(name)) }

// Serve answers requests for the named store, one at a time, until the bus is closed.
func (c *Controller) Serve(ctx context.Context, b *bus.Bus, name string) error {
	_, err := b.Subscribe(subject(b, name), func(m bus.Message) error {
		if m.Reply == "" {
			return errors.New("a request to a store has no subject for its reply")
		}
		var request Request
		var reply any
		err := json.Unmarshal(m.Payload, &request, json.RejectUnknownMembers(true))
		if err != nil {
			err = refuse(http.StatusBadRequest, "the request is malformed: %v", err)
		} else {
			reply, err = c.Do(ctx, request)
		}
		text := encode(reply)
		if err == nil && len(text) > bus.MaxPayload {
			err = refuse(http.StatusRequestEntityTooLarge, "the request was carried out, but its reply is too long for the bus")
		}
		if err != nil {
			text = encode(failure{&Error{statusOf(err), err.Error()}})
		}
		_ = b.Publish(m.Reply, text) // The bus counts what it cannot send, and the caller times out.
		return nil
	})
	return err
}

// Ask sends a request to the named store, and reads the reply into result. A refusal is an *Error.
func Ask(ctx context.Context, b *bus.Bus, name string, request Request, result any) error {
	reply, err := b.Request(ctx, subject(b, name), encode(request))
	if errors.Is(err, bus.ErrNobody) {
		return fmt.Errorf("no store named %q is on the bus", name)
	}
	var refused failure
	if err == nil {
		err = json.Unmarshal(reply, &refused)
	}
	switch {
	case err != nil:
		return err
	case refused.Error != nil:
		return refused.Error
	}
	return json.Unmarshal(reply, result)
}
