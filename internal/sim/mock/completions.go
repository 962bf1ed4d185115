package mock

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/stoker-llm/stoker/internal/prompt"
)

func (s *Server) chat(c *call) error {
	j, err := s.chatJob(c)
	if err != nil {
		return err
	}
	return s.generate(j, newCompletion(j, "chat.completion.chunk"))
}

func (s *Server) chatJob(c *call) (*job, error) {
	j, err := s.newJob(c, prompt.Chat, "chatcmpl-", "messages")
	if err != nil {
		return nil, err
	}
	if !c.fields["messages"].Get("0").IsObject() {
		return nil, invalid("messages", "messages must be a list of at least one message.")
	}
	if err := j.readOptions(); err != nil {
		return nil, err
	}
	return j, s.addChat(j, "max_completion_tokens", "max_tokens")
}

func (s *Server) completions(c *call) error {
	j, err := s.completionsJob(c)
	if err != nil {
		return err
	}
	return s.generate(j, newCompletion(j, "text_completion"))
}

func (s *Server) completionsJob(c *call) (*job, error) {
	j, err := s.newJob(c, prompt.Completion, "cmpl-", "prompt")
	if err != nil {
		return nil, err
	}
	j.limit, err = c.count("max_tokens")
	if err := cmp.Or(err, j.readOptions()); err != nil {
		return nil, err
	}
	j.limit = cmp.Or(j.limit, 16)
	prompts, err := s.prompts(j, "prompt")
	if err != nil {
		return nil, err
	}
	return j, s.add(j, prompts...)
}

func (j *job) readOptions() error {
	if j.fields["stream_options"].Exists() && !j.request.Stream {
		return invalid("stream_options", "Stream options can only be defined when `stream=True`.")
	}
	n, err := j.count("n")
	j.choices = max(n, 1)
	return err
}

// A completion speaks OpenAI's chat and text completion APIs.
type completion struct {
	*job
	chat, withIDs bool
	head          string // what every chunk starts with
}

func newCompletion(j *job, chunkType string) *completion {
	return &completion{
		job: j, chat: j.request.API == prompt.Chat, withIDs: j.fields["return_token_ids"].Bool(),
		head: fmt.Sprintf(`data: {"id":%s,"object":"%s","created":%d,"model":%s,"choices":[`,
			appendJSON(nil, j.id), chunkType, j.created, appendJSON(nil, j.model)),
	}
}

func (c *completion) whole() any {
	reply := object{"id": c.id, "object": "text_completion", "created": c.created, "model": c.model, "usage": c.usageObject()}
	var choices []object
	for i, q := range c.sequences {
		choice := object{"index": i, "logprobs": nil, "finish_reason": q.ending("length", "stop"), "stop_reason": nil}
		promptHolder := choice
		if c.chat {
			reply["object"], promptHolder = "chat.completion", reply
			choice["message"] = object{"role": "assistant", "content": q.text()}
		} else {
			choice["text"] = q.text()
		}
		if c.withIDs {
			promptHolder["prompt_token_ids"], choice["token_ids"] = q.tokens[:q.PromptTokens], q.tokens[q.PromptTokens:]
		}
		choices = append(choices, choice)
	}
	reply["choices"] = choices
	return reply
}

func (c *completion) usageObject() object {
	prompt, cached, output := c.usage()
	return object{
		"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output,
		"prompt_tokens_details": object{"cached_tokens": cached},
	}
}

func (c *completion) appendToken(dst []byte, sequence, token int) []byte {
	q, index, promptIDs := c.sequences[sequence], strconv.Itoa(sequence), ""
	if token == 0 && c.withIDs {
		promptIDs = `,"prompt_token_ids":` + string(appendJSON(nil, q.tokens[:q.PromptTokens]))
	}
	if !c.chat {
		dst = appendText(dst, c.head, `{"index":`, index, `,"text":"`, q.words[token], `"`, promptIDs)
	} else {
		if token == 0 {
			dst = appendText(dst, c.head, `{"index":`, index,
				`,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}]`, promptIDs, "}\n\n")
		}
		dst = appendText(dst, c.head, `{"index":`, index, `,"delta":{"content":"`, q.words[token], `"}`)
	}
	if c.withIDs {
		dst = fmt.Appendf(dst, `,"token_ids":[%d]`, q.tokens[q.PromptTokens+token])
	}
	if token < len(q.words)-1 {
		return append(dst, `,"logprobs":null,"finish_reason":null}]}`+"\n\n"...)
	}
	return appendText(dst, `,"logprobs":null,"finish_reason":"`, q.ending("length", "stop"), `","stop_reason":null}]}`+"\n\n")
}

func (c *completion) appendEnd(dst []byte) []byte {
	if c.request.IncludeUsage {
		dst = append(appendJSON(appendText(dst, c.head, `],"usage":`), c.usageObject()), "}\n\n"...)
	}
	return append(dst, "data: [DONE]\n\n"...)
}
