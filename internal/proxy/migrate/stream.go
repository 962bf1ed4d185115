// Package migrate continues a streamed chat or completion on another engine.
//
// A Stream notes what the client has been sent (stream.go). When the engine
// fails, Continue writes the request that goes on from there (request.go), having
// checked that it gives the model the same text (verify.go), and Stitch makes
// the new engine's chunks into more of the old stream (stitch.go).
package migrate

import (
	"errors"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

const (
	// maxText bounds the bytes that are kept of one reply: about a million tokens.
	maxText = 4 << 20
	// maxPattern is the longest chunk that later ones are compared with.
	maxPattern = 512
)

// Why a stream cannot be continued. Clients see these words.
var (
	errToolCall   = errors.New("a tool call was under way")
	errUnreadable = errors.New("it holds more than text")
	errTooLong    = errors.New("its text is over 4 MiB")
)

// A Stream is what a client has been sent of one choice. Set Chat before use.
type Stream struct {
	Chat bool
	// fixed says that the request is one whose reply cannot be extended.
	fixed  bool
	engine engine.Continuation // Of the latest attempt.

	// As JSON, from the first chunk.
	id, created, model string
	// text and reasoning keep their JSON escapes, so that noting a chunk is one append.
	text, reasoning []byte
	pieces          int // Chunks that added to either, or to a tool call.
	finished        bool
	usageSent       bool // In or after the chunk that finished it.
	calls           bool
	obstacle        error
	// Most chunks differ from the one before only in their text, which these surround.
	before, after string

	seam *seam // Nil until Continue.
}

// Length grows whenever the client is sent more text.
func (s *Stream) Length() int { return len(s.text) + len(s.reasoning) }

// Note takes the data of an event that the client is sent. It keeps no part of it.
func (s *Stream) Note(data string) {
	if text, ok := s.plainText(data); ok {
		s.add(&s.text, text)
		return
	}
	if data == "[DONE]" {
		return
	}
	c, ok := s.read(data)
	if !ok {
		s.obstacle = errUnreadable
		return
	}
	if s.id == "" {
		s.id, s.created, s.model = strings.Clone(c.id.Raw), strings.Clone(c.created.Raw), strings.Clone(c.model.Raw)
		if s.id == "" {
			s.id = `""`
		}
	}
	s.add(&s.reasoning, encoded(c.reasoning))
	s.add(&s.text, encoded(c.text))
	if c.calls {
		s.pieces++
	}
	s.calls, s.finished = s.calls || c.calls, s.finished || c.finish != ""
	s.usageSent = s.usageSent || s.finished && c.usage.IsObject()
	if c.foreign {
		s.obstacle = errUnreadable
	}
	if c.text.Str != "" && c.reasoning.Str == "" && c.text.Index > 0 && !c.role && !c.calls && len(data) <= maxPattern && !c.usage.IsObject() && strings.IndexByte(c.text.Raw, '\\') < 0 {
		s.before, s.after = strings.Clone(data[:c.text.Index+1]), strings.Clone(data[c.text.Index+len(c.text.Raw)-1:])
	}
}

// plainText returns the text of a chunk that is otherwise the same as an earlier one.
func (s *Stream) plainText(data string) (string, bool) {
	if s.before == "" {
		return "", false
	}
	rest, starts := strings.CutPrefix(data, s.before)
	text, ends := strings.CutSuffix(rest, s.after)
	return text, starts && ends && strings.IndexByte(text, '"') < 0 && strings.IndexByte(text, '\\') < 0
}

func (s *Stream) add(to *[]byte, text string) {
	switch {
	case text == "" || s.obstacle != nil:
	case s.Length()+len(text) > maxText:
		s.obstacle, s.text, s.reasoning = errTooLong, nil, nil
	default:
		*to = append(*to, text...)
		s.pieces++
	}
}

func encoded(v gjson.Result) string {
	if v.Type != gjson.String {
		return ""
	}
	return v.Raw[1 : len(v.Raw)-1]
}

func decoded(text []byte) string { return jsonscan.Decode(string(text)) }

// A chunk is the parts of one event that matter here.
type chunk struct {
	id, created, model, usage gjson.Result
	hasChoice                 bool
	text, reasoning           gjson.Result
	reasoningKeys             []string // Engines have two names for it, and some send both.
	finish                    string
	role, calls               bool
	foreign                   bool // It has a second choice, or a kind of content that we do not know.
}

func (s *Stream) read(data string) (c chunk, ok bool) {
	if !gjson.Valid(data) {
		return c, false
	}
	for key, value := range gjson.Parse(data).ForEach {
		switch key.Str {
		case "id":
			c.id = value
		case "created":
			c.created = value
		case "model":
			c.model = value
		case "usage":
			c.usage = value
		case "choices":
			ok = value.IsArray()
			for _, choice := range value.ForEach {
				c.foreign, c.hasChoice = c.hasChoice, true
				c.readChoice(choice, s.Chat)
			}
		}
	}
	return c, ok
}

func (c *chunk) readChoice(choice gjson.Result, chat bool) {
	for key, value := range choice.ForEach {
		switch {
		case key.Str == "index":
			c.foreign = c.foreign || value.Num != 0
		case key.Str == "finish_reason":
			c.finish = value.Str
		case key.Str == "text" && !chat:
			c.text = value
		case key.Str == "delta" && chat:
			c.readDelta(value)
		}
	}
	c.foreign = c.foreign || c.text.Type != gjson.String && c.text.Type != gjson.Null
}

func (c *chunk) readDelta(delta gjson.Result) {
	for key, value := range delta.ForEach {
		if value.Type == gjson.Null || value.Raw == `""` || value.Raw == "[]" {
			continue
		}
		switch key.Str {
		case "role":
			c.role = true
		case "content":
			c.text = value
		case "reasoning", "reasoning_content":
			c.reasoning, c.reasoningKeys = value, append(c.reasoningKeys, key.Str)
		case "tool_calls", "function_call":
			c.calls = true
		default:
			c.foreign = true
		}
	}
}
