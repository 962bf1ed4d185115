package mock

import "github.com/stoker-llm/stoker/internal/prompt"

func (s *Server) messages(c *call) error {
	j, err := s.newJob(c, prompt.Messages, "chatcmpl-", "model", "messages", "max_tokens")
	if err != nil {
		return err
	}
	if err := s.addChat(j, "max_tokens"); err != nil {
		return err
	}
	return s.generate(j, message{j})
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
type message struct{ *job }

func (m message) whole() any {
	q := m.sequences[0]
	return m.object([]object{{"type": "text", "text": q.text()}}, q.ending("max_tokens", "end_turn"), len(q.words))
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

func (m message) appendToken(dst []byte, _, token int) []byte {
	if token == 0 {
		dst = appendEvent(dst, object{"type": "message_start", "message": m.object(nil, nil, 0)})
		dst = appendEvent(dst, object{"type": "content_block_start", "index": 0, "content_block": object{"type": "text", "text": ""}})
	}
	return appendText(dst, "event: content_block_delta\n",
		`data: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"`, m.sequences[0].words[token], "\"}}\n\n")
}

func (m message) appendEnd(dst []byte) []byte {
	q := m.sequences[0]
	dst = appendEvent(dst, object{"type": "content_block_stop", "index": 0})
	dst = appendEvent(dst, object{
		"type": "message_delta", "usage": m.usageObject(len(q.words)),
		"delta": object{"stop_reason": q.ending("max_tokens", "end_turn"), "stop_sequence": nil},
	})
	return appendEvent(dst, object{"type": "message_stop"})
}
