package mock

import (
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"sync"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// An engine forgets its oldest responses beyond these bounds.
const (
	maxStoredResponses = 10_000
	maxStoredBytes     = 64 << 20
)

type storedResponse struct {
	body    jsontext.Value
	history []jsontext.Value // input items, then the output
	bytes   int
}

type responseStore struct {
	mu    sync.Mutex
	byID  map[string]storedResponse
	order []string
	bytes int
}

func (s *responseStore) put(id string, r storedResponse) {
	r.bytes = len(r.body)
	for _, item := range r.history {
		r.bytes += len(item)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byID == nil {
		s.byID = map[string]storedResponse{}
	}
	s.byID[id], s.order, s.bytes = r, append(s.order, id), s.bytes+r.bytes
	for len(s.order) > maxStoredResponses || s.bytes > maxStoredBytes {
		s.bytes -= s.byID[s.order[0]].bytes
		delete(s.byID, s.order[0])
		s.order = s.order[1:]
	}
}

func (s *responseStore) get(id string) (storedResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r, ok := s.byID[id]
	if !ok {
		return r, missing("response_id", "Response with id '%s' not found.", id)
	}
	return r, nil
}

func (s *Server) getResponse(c *call) error {
	r, err := s.responses.get(c.PathValue("id"))
	if err != nil {
		return err
	}
	return c.reply(r.body)
}

func (s *Server) cancelResponse(c *call) error {
	if _, err := s.responses.get(c.PathValue("id")); err != nil {
		return err
	}
	return badRequest("response_id", "Cannot cancel a synchronous response.")
}

func (s *Server) createResponse(c *call) error {
	j, err := s.newJob(c, prompt.Responses, "", "input")
	if err != nil {
		return err
	}
	j.id = "resp_" + newID() // It is a key of the store, so the client does not choose it.
	r := &response{job: j, itemID: "msg_" + newID(), store: &s.responses}
	if input := c.fields["input"]; input.Type == gjson.String {
		r.history = append(r.history, jsontext.Value(`{"role":"user","content":`+input.Raw+"}"))
	} else {
		for _, item := range input.Array() {
			r.history = append(r.history, jsontext.Value(item.Raw))
		}
	}
	if j.request.PreviousResponseID != "" {
		if err := r.continuePrevious(); err != nil {
			return err
		}
	}
	if err := s.addChat(j, "max_output_tokens"); err != nil {
		return err
	}
	return s.generate(j, r)
}

// A response speaks OpenAI's responses API.
type response struct {
	*job
	itemID  string
	history []jsontext.Value
	store   *responseStore
	events  int
}

// continuePrevious replaces the request by one that spells out the conversation.
func (r *response) continuePrevious() error {
	previous, err := r.store.get(r.request.PreviousResponseID)
	if err != nil {
		return err
	}
	r.history = slices.Concat(previous.history, r.history)
	body := object{}
	for name, value := range r.fields {
		body[name] = jsontext.Value(value.Raw)
	}
	body["input"] = r.history
	delete(body, "previous_response_id")
	r.request, err = prompt.Parse(prompt.Responses, appendJSON(nil, body))
	return err
}

func (r *response) object(status string, output ...object) object {
	return object{
		"id": r.id, "object": "response", "created_at": r.created, "model": r.model, "status": status, "output": output,
		"instructions": orNull(r.fields["instructions"].Str), "previous_response_id": orNull(r.fields["previous_response_id"].Str),
		"parallel_tool_calls": true, "tool_choice": "auto", "tools": []object{}, "incomplete_details": nil, "usage": nil,
	}
}

func (r *response) item(status string, content ...object) object {
	return object{"id": r.itemID, "type": "message", "role": "assistant", "status": status, "content": content}
}

func textPart(text string) object {
	return object{"type": "output_text", "text": text, "annotations": []object{}}
}

// whole also stores the response, unless the request says not to.
func (r *response) whole() any {
	q := r.sequences[0]
	reply := r.object(q.ending("incomplete", "completed"), r.item("completed", textPart(q.text())))
	if q.cut {
		reply["incomplete_details"] = object{"reason": "max_output_tokens"}
	}
	prompt, cached, output := r.usage()
	reply["usage"] = object{
		"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output,
		"input_tokens_details": object{"cached_tokens": cached}, "output_tokens_details": object{"reasoning_tokens": 0},
	}
	body := jsontext.Value(appendJSON(nil, reply))
	if r.fields["store"].Type != gjson.False {
		answer := appendJSON(nil, object{"role": "assistant", "content": q.text()})
		r.store.put(r.id, storedResponse{body: body, history: append(r.history, answer)})
	}
	return body
}

func (r *response) appendEvent(dst []byte, name string, data object) []byte {
	data["type"], data["sequence_number"] = "response."+name, r.events
	r.events++
	return appendEvent(dst, data)
}

// inPart adds the fields that locate an event in the reply's one text part.
func (r *response) inPart(data object) object {
	data["item_id"], data["output_index"], data["content_index"] = r.itemID, 0, 0
	return data
}

func (r *response) appendToken(dst []byte, _, token int) []byte {
	if token == 0 {
		dst = r.appendEvent(dst, "created", object{"response": r.object("in_progress")})
		dst = r.appendEvent(dst, "in_progress", object{"response": r.object("in_progress")})
		dst = r.appendEvent(dst, "output_item.added", object{"output_index": 0, "item": r.item("in_progress")})
		dst = r.appendEvent(dst, "content_part.added", r.inPart(object{"part": textPart("")}))
	}
	r.events++
	return fmt.Appendf(dst, "event: response.output_text.delta\n"+
		`data: {"type":"response.output_text.delta","sequence_number":%d,"item_id":"%s","output_index":0,"content_index":0,"delta":"%s","logprobs":[]}`+"\n\n",
		r.events-1, r.itemID, r.sequences[0].words[token])
}

func (r *response) appendEnd(dst []byte) []byte {
	text := r.sequences[0].text()
	dst = r.appendEvent(dst, "output_text.done", r.inPart(object{"text": text, "logprobs": []object{}}))
	dst = r.appendEvent(dst, "content_part.done", r.inPart(object{"part": textPart(text)}))
	dst = r.appendEvent(dst, "output_item.done", object{"output_index": 0, "item": r.item("completed", textPart(text))})
	return r.appendEvent(dst, "completed", object{"response": r.whole()})
}
