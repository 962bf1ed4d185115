package main

import (
	"fmt"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/routers"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// streams compares two builds by the cost of a whole stream of 256 tokens, each in a write of its own.
// It uses the built-in model, which can call tools.
func (b bench) streams() (rows []measure.Row, err error) {
	if routers.OtherBinary == "" {
		return nil, nil
	}
	b.config = mock.Config{Coalesce: time.Microsecond}
	const tools = `"tools":[{"type":"function","function":{"name":"edit","description":"` + mock.CallMe + ` with 256 words","parameters":{"type":"object"}}}]`
	for _, c := range []struct {
		name, fields string
		api          api
	}{
		{"a 256-token chat", `"max_tokens":256,"messages"`, chatAPI},
		{"a 256-token Messages stream", `"max_tokens":256,"messages"`, messagesAPI},
		{"a 256-token Responses stream", `"max_output_tokens":256,"store":false,"input"`, responsesAPI},
		{"a chat with a 256-token tool call", tools + `,"messages"`, chatAPI},
	} {
		b.api = c.api
		more, err := b.compare(c.name, openStreams, func() (bodies [][]byte) {
			for range openStreams {
				bodies = append(bodies, fmt.Appendf(nil, `{"model":%q,"stream":true,%s:[%s]}`, routers.Model, c.fields, b.Message("user", 40)))
			}
			return bodies
		})
		if err != nil {
			return nil, err
		}
		rows = append(rows, more...)
	}
	return rows, nil
}
