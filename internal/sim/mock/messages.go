package mock

import (
	"encoding/json/jsontext"
	"strconv"

	"github.com/stoker-llm/stoker/internal/prompt"
)

func (s *Server) messages(c *call) error {
	j, err := s.newJob(c, prompt.Messages, "chatcmpl-", "model", "messages", "max_tokens")
	if err != nil {
		return err
	}
	if err := s.addChat(j, "max_tokens"); err != nil {
		return err
	}
	return s.generate(j, message{j, s.config.Engine == SGLang})
}

func (s *Server) countTokens(c *call) error {
	j, err := s.newJob(c, prompt.Messages, "", "model", "messages")
	if err != nil {
		return err
	}
	tokens, err := s.tokens(j.request, len(c.body))
	if err != nil {
		return err
	}
	return c.reply(object{"input_tokens": len(tokens)})
}

// A message speaks Anthropic's messages API.
type message struct {
	*job
	sglang bool // It counts the prompt at the start alone.
}

func stopReason(q *sequence) string { return q.ending("max_tokens", "end_turn", "tool_use") }

func (m message) whole() any {
	q := m.sequences[0]
	var content []object
	for _, b := range q.blocks() {
		whole := contentBlock(b, b.text)
		if b.kind == reasoningBlock {
			whole["signature"] = newID()
		}
		content = append(content, whole)
	}
	return m.withParameters(m.object(content, stopReason(q), len(q.words)))
}

// contentBlock describes a block that has this text so far.
func contentBlock(b block, text string) object {
	switch b.kind {
	case reasoningBlock:
		return object{"type": "thinking", "thinking": text}
	case callBlock:
		input := jsontext.Value(text)
		if !input.IsValid() {
			input = jsontext.Value("{}")
		}
		return object{"type": "tool_use", "id": b.id, "name": b.name, "input": input}
	default:
		return object{"type": "text", "text": text}
	}
}

func (m message) object(content []object, stopReason any, outputTokens int) object {
	return object{
		"id": m.id, "type": "message", "role": "assistant", "model": m.model, "content": content,
		"stop_reason": stopReason, "stop_sequence": nil, "usage": m.usageObject(outputTokens),
	}
}

// usageObject leaves the cached tokens out of input_tokens, as this API does.
func (m message) usageObject(outputTokens int) object {
	prompt, cached, _ := m.usage()
	return object{"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": outputTokens}
}

// blockDeltas holds the start of each kind of block's delta.
var blockDeltas = [...]string{
	textBlock:      `,"delta":{"type":"text_delta","text":"`,
	reasoningBlock: `,"delta":{"type":"thinking_delta","thinking":"`,
	callBlock:      `,"delta":{"type":"input_json_delta","partial_json":"`,
}

func (m message) appendToken(dst []byte, _, token int) []byte {
	q := m.sequences[0]
	if token == 0 {
		dst = appendEvent(dst, object{"type": "message_start", "message": m.object(nil, nil, 0)})
	}
	d := q.delta(token)
	if d.opens {
		blocks := q.blocks()
		dst = closeBlock(dst, blocks[:d.block])
		dst = appendEvent(dst, object{"type": "content_block_start", "index": d.block, "content_block": contentBlock(blocks[d.block], "")})
	}
	if d.text == "" {
		return dst
	}
	return appendText(dst, "event: content_block_delta\n",
		`data: {"type":"content_block_delta","index":`, strconv.Itoa(d.block), blockDeltas[d.kind], d.text, "\"}}\n\n")
}

// closeBlock ends the last of these blocks, if there is one.
func closeBlock(dst []byte, blocks []block) []byte {
	last := len(blocks) - 1
	if last < 0 {
		return dst
	}
	if blocks[last].kind == reasoningBlock {
		dst = appendEvent(dst, object{"type": "content_block_delta", "index": last, "delta": object{"type": "signature_delta", "signature": newID()}})
	}
	return appendEvent(dst, object{"type": "content_block_stop", "index": last})
}

func (m message) appendFailure(dst []byte, r *refusal) []byte {
	dst = appendEvent(dst, object{"type": "message_start", "message": m.object(nil, nil, 0)})
	dst = appendEvent(dst, object{"type": "error", "error": object{"type": "internal_error", "message": r.message}})
	if m.sglang {
		dst = appendEvent(dst, object{"type": "message_stop"})
	}
	return dst
}

func (m message) appendEnd(dst []byte) []byte {
	q := m.sequences[0]
	usage := m.usageObject(len(q.words))
	if m.sglang {
		usage = object{"output_tokens": len(q.words)}
	}
	dst = appendEvent(closeBlock(dst, q.blocks()), object{
		"type": "message_delta", "usage": usage,
		"delta": object{"stop_reason": stopReason(q), "stop_sequence": nil},
	})
	return appendEvent(dst, object{"type": "message_stop"})
}
