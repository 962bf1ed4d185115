// Package dialect knows the event stream of each API that generates text.
//
// A Reader turns one engine's events into Events, which mean the same in every API.
// A Reply adds them up to what a client has been sent, and writes further Events in
// that client's API. Each API's reading and writing stand side by side, in chunks.go
// (chat and completions), messages.go, responses.go and generations.go (SGLang's own).
package dialect

import (
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// A Kind is a sort of output.
type Kind uint8

// The kinds.
const (
	Text Kind = iota
	Reasoning
	Call
)

// A Delta is more of a reply's output. The Text of a Call is its arguments.
type Delta struct {
	Kind Kind
	Text string
	// Starts says that it begins a block. Chunks say that only of calls.
	Starts bool
	// Call counts the calls before this one.
	Call int
	// These are known where a call starts. Custom says that its Text is free, and not JSON.
	ID, Name, Namespace string
	Custom              bool

	// spelling is the engine's name for such deltas, where engines differ. Item is a Responses item as it was added.
	spelling, item string
}

// The reasons for which a reply finishes, in the chat API's words. Any other keeps its engine's name.
const (
	Stopped = "stop"
	Limited = "length"
	Called  = "tool_calls"
)

// An Event is what one server-sent event says. Its strings may share memory with the event's data.
type Event struct {
	Deltas []Delta
	// Finish is the reason for which the reply has finished, and StopString the one that stopped it, if any.
	Finish, StopString string
	// StopToken is the token that stopped it, where a chunk names one.
	StopToken uint32
	// Usage is nil unless the event counts tokens.
	Usage *Usage
	// Response is the id of a Responses reply that has just been made.
	Response string
	// Failure is the status that an engine's error stands for, or 0.
	Failure int

	Token   bool // It brings a token, though perhaps one with no text.
	Role    bool // It is a chat's first chunk, with the role alone.
	Ping    bool // It only keeps the connection open.
	Last    bool // It ends the stream.
	Aborted bool // The engine has cut the reply off, as at a shutdown.
	Unread  bool // Some or all of it was not understood.
	Alien   bool // It is unread because its type is unknown.
	Bare    bool // It is a chunk with no choice.

	data     string // Of a chunk.
	head     string // The object that identifies the reply.
	sequence int    // One more than its sequence number, or 0.
	frames   bool   // It opens or closes a block.
	ready    bool   // It leaves a block open for output, or closed.
	closes   bool   // It is the last event of a block.
	extras   bool   // It has token ids, log probabilities or a prefill's progress.
	// A Responses item has a part, whose events are named so, and is given whole when it is done.
	part, done string
}

// Shows reports whether the event has something for a client to show.
func (e *Event) Shows() bool {
	for i := range e.Deltas {
		if d := &e.Deltas[i]; d.Text != "" || d.Kind == Call {
			return true
		}
	}
	return e.extras
}

// Usage is an engine's count of tokens. What it left out is -1.
type Usage struct {
	// Prompt includes Cached, which were read from the cache, and Written, which were put there.
	Prompt, Cached, Written int
	// Output includes Reasoning.
	Output, Reasoning int

	raw string
}

// Counted returns a Usage with no details.
func Counted(promptTokens, output int) Usage {
	return Usage{Prompt: promptTokens, Output: output, Cached: -1, Written: -1, Reasoning: -1}
}

// Kept returns a copy that shares no memory with an event.
func (u Usage) Kept() *Usage {
	u.raw = strings.Clone(u.raw)
	return &u
}

// ReadUsage reads a usage object of an API.
func ReadUsage(api prompt.API, usage gjson.Result) Usage {
	u := Counted(-1, -1)
	u.raw = usage.Raw
	for key, value := range usage.ForEach {
		if !value.IsObject() {
			u.read(key.Str, value)
		} else if strings.HasSuffix(key.Str, "_tokens_details") {
			for key, value := range value.ForEach {
				u.read(key.Str, value)
			}
		}
	}
	if api == prompt.Messages && u.Prompt >= 0 { // Anthropic's input_tokens leaves these out.
		u.Prompt += max(u.Cached, 0) + max(u.Written, 0)
	}
	return u
}

func (u *Usage) read(name string, value gjson.Result) {
	if count := u.named(name); count != nil && value.Type == gjson.Number && value.Num >= 0 && value.Num < 1<<31 {
		*count = int(value.Num)
	}
}

// named returns the count that has this name in some API or engine, or nil.
func (u *Usage) named(name string) *int {
	switch name {
	case "prompt_tokens", "input_tokens":
		return &u.Prompt
	case "cached_tokens", "cache_read_input_tokens":
		return &u.Cached
	case "created_cache_tokens", "cache_write_tokens", "cache_creation_input_tokens":
		return &u.Written
	case "completion_tokens", "output_tokens":
		return &u.Output
	case "reasoning_tokens":
		return &u.Reasoning
	}
	return nil
}

// A dialect reads and writes one API's events.
type dialect interface {
	// read fills r.event from an event's data.
	read(r *Reader, data string)
	// write appends the events that say what e does, and adds its deltas to the reply.
	write(dst []byte, r *Reply, e *Event) []byte
	// end appends what the stream still lacks.
	end(dst []byte, r *Reply) []byte
}

func dialectOf(api prompt.API) dialect {
	switch api {
	case prompt.Messages:
		return messages{}
	case prompt.Responses:
		return responses{}
	case prompt.Generate:
		return generations{}
	}
	return chunks{}
}
