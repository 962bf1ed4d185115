package mock

import (
	"cmp"
	"encoding/json/jsontext"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// chatBatch is vLLM's route for several conversations, which never streams.
func (s *Server) chatBatch(c *call) error {
	j, err := s.newJob(c, prompt.ChatBatch, "chatcmpl-", "messages")
	if err != nil {
		return err
	}
	j.limit, err = c.count("max_completion_tokens", "max_tokens")
	if err != nil {
		return err
	}
	var prompts [][]uint32
	for _, conversation := range c.fields["messages"].Array() {
		one, err := prompt.Parse(prompt.Chat, []byte(`{"messages":`+conversation.Raw+"}"))
		if err != nil || !conversation.IsArray() {
			return invalid("messages", "messages must be a list of conversations.")
		}
		tokens, err := s.tokens(one, len(conversation.Raw))
		if err != nil {
			return err
		}
		prompts = append(prompts, tokens)
	}
	if len(prompts) == 0 {
		return invalid("messages", "messages must have at least one conversation.")
	}
	if err := s.add(j, prompts...); err != nil {
		return err
	}
	return s.generate(j, s.newCompletion(j, ""))
}

// nativeJob reads a generate route's request, whose prompts are in the last of these fields that it has.
func (s *Server) nativeJob(c *call, api prompt.API, limit int, fields ...string) (*job, error) {
	j, err := s.newJob(c, api, "generate-")
	if err != nil {
		return nil, err
	}
	field := fields[0]
	for _, name := range fields {
		if c.fields[name].Exists() {
			field = name
		}
	}
	if err := c.require(field); err != nil {
		return nil, err
	}
	prompts, err := s.prompts(j, field)
	if err != nil {
		return nil, err
	}
	j.limit, j.choices = cmp.Or(j.request.MaxTokens, limit), j.request.Choices
	return j, s.add(j, prompts...)
}

func (s *Server) generateTokens(c *call) error {
	j, err := s.nativeJob(c, prompt.TokenGenerate, 0, "token_ids")
	if err != nil {
		return err
	}
	return s.generate(j, tokenReply{s.newCompletion(j, "")})
}

// A tokenReply speaks vLLM's /inference/v1/generate.
type tokenReply struct{ *completion }

func (t tokenReply) choice(sequence, from, to int) object {
	q := t.sequences[sequence]
	choice := object{"index": sequence, "logprobs": nil, "finish_reason": nil, "token_ids": q.tokens[q.PromptTokens:][from:to]}
	if to == len(q.words) {
		choice["finish_reason"] = finishReason(q)
	}
	return choice
}

func (t tokenReply) whole() any {
	var choices []object
	for i, q := range t.sequences {
		choices = append(choices, t.choice(i, 0, len(q.words)))
	}
	return object{"request_id": t.id, "choices": choices, "usage": t.usageObject()}
}

func (t tokenReply) appendToken(dst []byte, sequence, token int) []byte {
	return appendEvent(dst, object{"request_id": t.id, "choices": []object{t.choice(sequence, token, token+1)}, "usage": nil})
}

func (t tokenReply) appendEnd(dst []byte) []byte {
	if t.fields["stream_options"].Get("include_usage").Bool() {
		dst = appendEvent(dst, object{"request_id": t.id, "choices": []object{}, "usage": t.usageObject()})
	}
	return append(dst, "data: [DONE]\n\n"...)
}

func (s *Server) sglangGenerate(c *call) error {
	j, err := s.nativeJob(c, prompt.Generate, 128, "text", "input_ids")
	if err != nil {
		return err
	}
	batch := j.choices > 1 || c.fields["text"].IsArray() || c.fields["input_ids"].Get("0").IsArray()
	return s.generate(j, generation{s.newCompletion(j, ""), batch})
}

// A generation speaks SGLang's /generate, each of whose events has all of its sequence so far.
type generation struct {
	*completion
	batch bool
}

func (g generation) upTo(q *sequence, n int) object {
	var text strings.Builder
	for i := range n {
		text.WriteString(q.delta(i).text)
	}
	meta := object{"id": g.id, "finish_reason": nil, "prompt_tokens": q.PromptTokens, "completion_tokens": n, "cached_tokens": *cmp.Or(q.toldCached, &q.CachedTokens)}
	if n == len(q.words) {
		meta["finish_reason"] = object{"type": finishReason(q)}
	}
	return object{"text": jsontext.Value(`"` + text.String() + `"`), "output_ids": q.tokens[q.PromptTokens:][:n], "meta_info": meta}
}

func (g generation) whole() any {
	var replies []object
	for _, q := range g.sequences {
		replies = append(replies, g.upTo(q, len(q.words)))
	}
	if g.batch {
		return replies
	}
	return replies[0]
}

func (g generation) appendToken(dst []byte, sequence, token int) []byte {
	event := g.upTo(g.sequences[sequence], token+1)
	if g.batch {
		event["index"] = sequence
	}
	return appendEvent(dst, event)
}

func (generation) appendEnd(dst []byte) []byte { return append(dst, "data: [DONE]\n\n"...) }
