package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const (
	// Sessions are drawn from so many tasks, which share systemPrompts openings of systemWords each.
	tasks, systemPrompts, systemWords = 256, 4, 1000
	turnsOfASession                   = 4
)

type object = map[string]any

// An api is one of the ways in which an agent talks to a model.
type api struct {
	name, path string
	request    func(s *session) object
	newReader  func() reader
}

var apis = [...]api{
	{"chat", "/v1/chat/completions", chatRequest, func() reader { return &chatReader{} }},
	{"Messages", "/v1/messages", messagesRequest, func() reader { return &messagesReader{} }},
	{"Responses", "/v1/responses", responsesRequest, func() reader { return &responsesReader{} }},
}

// A session is a coding agent's conversation. It depends on its task and its API alone. Of eight tasks
// one has no reasoning, one no calls, and one a limit on the reply that may cut it anywhere.
type session struct {
	task    uint64
	api     int
	replies []turn
}

func (s *session) thinks() bool { return s.task%8 != 0 }
func (s *session) calls() bool  { return s.task%8 != 1 }
func (s *session) tight() bool  { return s.task%8 == 2 }

func (s *session) over() bool {
	return len(s.replies) == turnsOfASession || s.tight() && len(s.replies) > 0
}

func (s *session) limit() uint64 {
	if s.tight() {
		return 30 + s.task/2
	}
	return 4096
}

func (s *session) system() string { return words(s.task/8%systemPrompts, systemWords) }

// prompt returns what a user or a tool says after so many replies.
func (s *session) prompt(replies int) string {
	return words(systemPrompts+s.task*turnsOfASession+uint64(replies), 60)
}

func (s *session) tools(schemaKey string) (tools []object) {
	description := "It is there if need be."
	if s.calls() {
		description = mock.CallMe
	}
	schema := object{"type": "object", "properties": object{"text": object{"type": "string"}}}
	for _, name := range []string{"read", "edit"} {
		tools = append(tools, object{"name": name, "description": description, schemaKey: schema})
	}
	return tools
}

func (s *session) body() []byte {
	request := apis[s.api].request(s)
	request["model"], request["stream"], request["temperature"] = builtin.Model, true, 1
	body, _ := json.Marshal(request) // A call's arguments have been checked, and all else always encodes.
	return body
}

func callID(reply, part int) string { return fmt.Sprintf("call_%d_%d", reply, part) }

func chatRequest(s *session) object {
	messages := []object{{"role": "system", "content": s.system()}, {"role": "user", "content": s.prompt(0)}}
	for i, reply := range s.replies {
		message := object{"role": "assistant", "content": ""}
		messages = append(messages, message)
		var calls []object
		for j, p := range reply.parts {
			switch p.kind {
			case reasoningPart:
				message["reasoning_content"] = p.text
			case textPart:
				message["content"] = p.text
			case callPart:
				calls = append(calls, object{"id": callID(i, j), "type": "function", "function": object{"name": p.name, "arguments": p.text}})
				message["tool_calls"] = calls
				messages = append(messages, object{"role": "tool", "tool_call_id": callID(i, j), "content": s.prompt(i + 1)})
			}
		}
		if calls == nil {
			messages = append(messages, object{"role": "user", "content": s.prompt(i + 1)})
		}
	}
	tools := s.tools("parameters")
	for i, tool := range tools {
		tools[i] = object{"type": "function", "function": tool}
	}
	return object{
		"messages": messages, "tools": tools, "max_completion_tokens": s.limit(),
		"stream_options": object{"include_usage": true}, "chat_template_kwargs": object{"enable_thinking": s.thinks()},
	}
}

func messagesRequest(s *session) object {
	messages := []object{{"role": "user", "content": s.prompt(0)}}
	for i, reply := range s.replies {
		var said, heard []object
		for j, p := range reply.parts {
			switch p.kind {
			case reasoningPart:
				said = append(said, object{"type": "thinking", "thinking": p.text, "signature": "signed"})
			case textPart:
				said = append(said, object{"type": "text", "text": p.text})
			case callPart:
				said = append(said, object{"type": "tool_use", "id": callID(i, j), "name": p.name, "input": json.RawMessage(p.text)})
				heard = append(heard, object{"type": "tool_result", "tool_use_id": callID(i, j), "content": s.prompt(i + 1)})
			}
		}
		if heard == nil {
			heard = []object{{"type": "text", "text": s.prompt(i + 1)}}
		}
		messages = append(messages, object{"role": "assistant", "content": said}, object{"role": "user", "content": heard})
	}
	request := object{"system": []object{{"type": "text", "text": s.system()}}, "messages": messages, "tools": s.tools("input_schema"), "max_tokens": s.limit()}
	if s.thinks() {
		request["thinking"], request["output_config"] = object{"type": "adaptive"}, object{"effort": "high"}
	}
	return request
}

func responsesRequest(s *session) object {
	input := []object{{"role": "user", "content": s.prompt(0)}}
	for i, reply := range s.replies {
		var heard []object
		for j, p := range reply.parts {
			switch p.kind {
			case reasoningPart:
				input = append(input, object{"type": "reasoning", "summary": []object{}, "content": []object{{"type": "reasoning_text", "text": p.text}}})
			case textPart:
				input = append(input, object{"type": "message", "role": "assistant", "content": []object{{"type": "output_text", "text": p.text}}})
			case callPart:
				input = append(input, object{"type": "function_call", "call_id": callID(i, j), "name": p.name, "arguments": p.text})
				heard = append(heard, object{"type": "function_call_output", "call_id": callID(i, j), "output": s.prompt(i + 1)})
			}
		}
		if heard == nil {
			heard = []object{{"role": "user", "content": s.prompt(i + 1)}}
		}
		input = append(input, heard...)
	}
	tools := s.tools("parameters")
	for _, tool := range tools {
		tool["type"] = "function"
	}
	request := object{"instructions": s.system(), "input": input, "tools": tools, "max_output_tokens": s.limit(), "store": s.task%3 == 0}
	if s.thinks() {
		request["reasoning"] = object{"effort": "high"}
	}
	return request
}

// A traffic plays sessions, and compares each stream with an undisturbed engine's.
type traffic struct {
	oracle   *mock.Server
	expected sync.Map // A turn for each task, API and number of replies.
}

// play has sessions on each API in turn, through any of the routers, for as long as load is live.
func (t *traffic) play(ctx, load context.Context, random *rand.Rand, routers []*process, note func(api int, err error)) {
	client := newClient()
	defer client.CloseIdleConnections()
	for api := random.IntN(len(apis)); load.Err() == nil; api = (api + 1) % len(apis) {
		for s := (&session{task: random.Uint64N(tasks), api: api}); !s.over() && load.Err() == nil; {
			body, router := s.body(), routers[random.IntN(len(routers))]
			want, err := t.expect(ctx, client, s, body)
			if err != nil {
				note(api, fmt.Errorf("the undisturbed engine: %w", err))
				break
			}
			got, err := stream(ctx, client, router.address, api, body)
			if err == nil && (got.ending != want.ending || !slices.Equal(got.parts, want.parts)) {
				err = fmt.Errorf("got %+v and %q, want %+v and %q", got.ending, got.parts, want.ending, want.parts)
			}
			if err != nil {
				err = fmt.Errorf("turn %d of task %d on %s through %s: %w", len(s.replies), s.task, apis[api].name, router.name, err)
			}
			note(api, err)
			s.replies = append(s.replies, want)
		}
	}
}

func (t *traffic) expect(ctx context.Context, client *http.Client, s *session, body []byte) (turn, error) {
	key := [3]int{int(s.task), s.api, len(s.replies)}
	if want, known := t.expected.Load(key); known {
		return want.(turn), nil
	}
	want, err := stream(ctx, client, strings.TrimPrefix(t.oracle.URL(), "http://"), s.api, body)
	if err == nil {
		t.expected.Store(key, want)
	}
	return want, err
}

// stream sends a request, and reads its reply strictly.
func stream(ctx context.Context, client *http.Client, address string, api int, body []byte) (turn, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+address+apis[api].path, bytes.NewReader(body))
	if err != nil {
		return turn{}, err
	}
	id := fmt.Sprintf("%s-%x", apis[api].name, rand.Uint64())
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("X-Request-Id", id)
	resp, err := client.Do(req)
	if err != nil {
		return turn{}, fmt.Errorf("%s: %w: %w", id, errLost, err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(resp.Body) // The status says enough.
		return turn{}, fmt.Errorf("%s: %w: %w", id, errLost, &refusal{status: resp.StatusCode, body: string(text)})
	}
	got, err := readTurn(resp.Body, apis[api].newReader())
	if err != nil {
		return got, fmt.Errorf("%s: %w; it had brought %q", id, err, got.parts)
	}
	return got, nil
}
