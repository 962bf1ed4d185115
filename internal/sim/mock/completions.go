package mock

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/stoker-llm/stoker/internal/prompt"
)

func (s *Server) chat(c *call) error {
	j, err := s.chatJob(c)
	if err != nil {
		return err
	}
	return s.generate(j, s.newCompletion(j, "chat.completion.chunk"))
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
	return s.generate(j, s.newCompletion(j, "text_completion"))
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
	chat, withIDs, sglang bool
	runningUsage          bool   // every chunk has the usage so far
	head                  string // what every chunk starts with
}

func (s *Server) newCompletion(j *job, chunkType string) *completion {
	return &completion{
		job: j, chat: j.request.API == prompt.Chat, withIDs: j.fields["return_token_ids"].Bool(), sglang: s.config.Engine == SGLang,
		runningUsage: j.request.IncludeUsage && j.fields["stream_options"].Get("continuous_usage_stats").Bool(),
		head: fmt.Sprintf(`data: {"id":%s,"object":"%s","created":%d,"model":%s,"choices":[`,
			appendJSON(nil, j.id), chunkType, j.created, appendJSON(nil, j.model)),
	}
}

func finishReason(q *sequence) string { return q.ending("length", "stop", "tool_calls") }

// field names the part of a message that holds text or reasoning.
func (c *completion) field(kind blockKind) string {
	switch {
	case kind == textBlock:
		return "content"
	case c.sglang:
		return "reasoning_content"
	}
	return "reasoning"
}

func (c *completion) whole() any {
	reply := object{"id": c.id, "object": "text_completion", "created": c.created, "model": c.model, "usage": c.usageObject()}
	var choices []object
	for i, q := range c.sequences {
		choice := object{"index": i, "logprobs": nil, "finish_reason": finishReason(q), "stop_reason": nil}
		promptHolder := choice
		if c.chat {
			reply["object"], promptHolder = "chat.completion", reply
			choice["message"] = c.message(q)
		} else {
			choice["text"] = q.blocks()[0].text
		}
		if c.withIDs {
			promptHolder["prompt_token_ids"], choice["token_ids"] = q.tokens[:q.PromptTokens], q.tokens[q.PromptTokens:]
		}
		choices = append(choices, choice)
	}
	reply["choices"] = choices
	return c.withParameters(reply)
}

func (c *completion) message(q *sequence) object {
	message := object{"role": "assistant", "content": nil}
	var calls []object
	for _, b := range q.blocks() {
		if b.kind == callBlock {
			calls = append(calls, object{"id": b.id, "type": "function", "function": object{"name": b.name, "arguments": b.text}})
			message["tool_calls"] = calls
		} else {
			message[c.field(b.kind)] = b.text
		}
	}
	return message
}

func (c *completion) usageObject() object {
	prompt, cached, output := c.usage()
	reasoning := 0
	for _, q := range c.sequences {
		reasoning += q.reasoningTokens(len(q.words))
	}
	usage := c.counts(prompt, output, reasoning)
	usage["prompt_tokens_details"] = object{"cached_tokens": cached}
	return usage
}

func (c *completion) counts(prompt, output, reasoning int) object {
	usage := object{"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
	if c.sequences[0].parsed != nil {
		usage["completion_tokens_details"] = object{"reasoning_tokens": reasoning}
	}
	return usage
}

// closeChunk ends a chunk that follows n tokens of a sequence. SGLang gives no usage with the role, or with a finish alone.
func (c *completion) closeChunk(dst []byte, q *sequence, n int) []byte {
	if c.runningUsage && (!c.sglang || n > 0 && q.delta(n-1) != delta{}) {
		dst = appendJSON(append(dst, `,"usage":`...), c.counts(q.PromptTokens, n, q.reasoningTokens(n)))
	}
	return append(dst, "}\n\n"...)
}

// roleChoice follows the index in the first chunk of a chat's choice.
const roleChoice = `,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}]`

func (c *completion) appendToken(dst []byte, sequence, token int) []byte {
	q, index, promptIDs := c.sequences[sequence], strconv.Itoa(sequence), ""
	if token == 0 && c.withIDs {
		promptIDs = `,"prompt_token_ids":` + string(appendJSON(nil, q.tokens[:q.PromptTokens]))
	}
	if token == 0 && c.chat {
		dst = appendText(dst, c.head, `{"index":`, index, roleChoice, promptIDs)
		dst = c.closeChunk(dst, q, 0)
	}
	d, last := q.delta(token), token == len(q.words)-1
	switch {
	case !c.chat:
		dst = appendText(dst, c.head, `{"index":`, index, `,"text":"`, d.text, `"`, promptIDs)
	case d.kind == callBlock:
		dst = appendCall(appendText(dst, c.head, `{"index":`, index), q.blocks(), d)
	case d.text == "" && !last && !c.withIDs:
		return dst
	default:
		dst = appendText(dst, c.head, `{"index":`, index, `,"delta":{"`, c.field(d.kind), `":"`, d.text, `"}`)
	}
	if c.withIDs {
		dst = fmt.Appendf(dst, `,"token_ids":[%d]`, q.tokens[q.PromptTokens+token])
	}
	if last {
		stop := "null"
		if q.stopToken != 0 {
			stop = strconv.Itoa(int(q.stopToken))
		}
		dst = appendText(dst, `,"logprobs":null,"finish_reason":"`, finishReason(q), `","stop_reason":`, stop, "}]")
		if c.parameters != nil && sequence == 0 {
			dst = appendJSON(append(dst, `,"`+transferField+`":`...), c.parameters())
		}
	} else {
		dst = append(dst, `,"logprobs":null,"finish_reason":null}]`...)
	}
	return c.closeChunk(dst, q, token+1)
}

// appendCall appends the delta of a tool call. Calls are the last blocks.
func appendCall(dst []byte, blocks []block, d delta) []byte {
	first := slices.IndexFunc(blocks, func(b block) bool { return b.kind == callBlock })
	dst = appendText(dst, `,"delta":{"tool_calls":[{"index":`, strconv.Itoa(d.block-first))
	if b := blocks[d.block]; d.opens {
		return append(appendJSON(appendText(dst, `,"id":"`, b.id, `","type":"function","function":{"name":`), b.name), "}}]}"...)
	}
	return appendText(dst, `,"function":{"arguments":"`, d.text, `"}}]}`)
}

func (c *completion) appendFailure(dst []byte, r *refusal) []byte {
	if c.chat && !c.sglang {
		dst = appendText(dst, c.head, `{"index":0`, roleChoice, "}\n\n")
	}
	return append(appendEvent(dst, r.object()), "data: [DONE]\n\n"...)
}

func (c *completion) appendEnd(dst []byte) []byte {
	if c.request.IncludeUsage {
		dst = append(appendJSON(appendText(dst, c.head, `],"usage":`), c.usageObject()), "}\n\n"...)
	}
	return append(dst, "data: [DONE]\n\n"...)
}
