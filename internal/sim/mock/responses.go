package mock

import (
	"cmp"
	"encoding/json/jsontext"
	"net/http"
	"slices"
	"strconv"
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
	old, replaces := s.byID[id]
	if !replaces {
		s.order = append(s.order, id)
	}
	s.byID[id], s.bytes = r, s.bytes+r.bytes-old.bytes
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
	j.id = cmp.Or(c.fields["request_id"].Str, "resp_"+newID())
	r := &response{job: j, store: &s.responses, sglang: s.config.Engine == SGLang}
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
	itemIDs []string // for each block so far
	history []jsontext.Value
	store   *responseStore
	events  int
	sglang  bool
}

// continuePrevious replaces the request by one that spells out the conversation.
func (r *response) continuePrevious() error {
	previous, err := r.store.get(r.request.PreviousResponseID)
	if err != nil {
		return err
	}
	r.history = slices.Concat(previous.history, r.history)
	r.request, err = prompt.Parse(prompt.Responses, r.bodyWith("input", r.history))
	return err
}

func (r *response) object(status string, output ...object) object {
	return object{
		"id": r.id, "object": "response", "created_at": r.created, "model": r.model, "status": status, "output": output,
		"instructions": orNull(r.fields["instructions"].Str), "previous_response_id": orNull(r.fields["previous_response_id"].Str),
		"parallel_tool_calls": true, "tool_choice": "auto", "tools": []object{}, "incomplete_details": nil, "usage": nil,
	}
}

// itemKinds gives, for each kind of block, the start of its item's id, the name of its
// deltas' events, and what follows the item's place and the text in one of those.
var itemKinds = [...]struct{ idPrefix, event, afterPlace, afterText string }{
	textBlock:      {"msg_", "output_text", `,"content_index":0`, `,"logprobs":[]`},
	reasoningBlock: {"rs_", "reasoning_text", `,"content_index":0`, ""},
	callBlock:      {"fc_", "function_call_arguments", "", ""},
}

// itemID returns the id of block i's item.
func (r *response) itemID(i int) string {
	for len(r.itemIDs) <= i {
		r.itemIDs = append(r.itemIDs, itemKinds[r.sequences[0].blocks()[len(r.itemIDs)].kind].idPrefix+newID())
	}
	return r.itemIDs[i]
}

// item describes block i, as it starts or when it is done.
func (r *response) item(i int, b block, done bool) object {
	item, text, content := object{"id": r.itemID(i), "status": "in_progress"}, "", []object{}
	if done {
		item["status"], text, content = "completed", b.text, []object{contentPart(b.kind, b.text)}
	}
	switch b.kind {
	case reasoningBlock:
		item["type"], item["summary"], item["content"] = "reasoning", []object{}, content
	case callBlock:
		item["type"], item["call_id"], item["name"], item["arguments"] = "function_call", b.id, b.name, text
	default:
		item["type"], item["role"], item["content"] = "message", "assistant", content
	}
	return item
}

func contentPart(kind blockKind, text string) object {
	if kind == reasoningBlock {
		return object{"type": "reasoning_text", "text": text}
	}
	return object{"type": "output_text", "text": text, "annotations": []object{}}
}

// whole also stores the response, unless the request says not to.
func (r *response) whole() any {
	q := r.sequences[0]
	var items []object
	for i, b := range q.blocks() {
		items = append(items, r.item(i, b, true))
	}
	reply := r.object(q.ending("incomplete", "completed", "completed"), items...)
	if q.cut {
		reply["incomplete_details"] = object{"reason": "max_output_tokens"}
	}
	prompt, cached, output := r.usage()
	reply["usage"] = object{
		"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output,
		"input_tokens_details": object{"cached_tokens": cached}, "output_tokens_details": object{"reasoning_tokens": q.reasoningTokens(output)},
	}
	body := jsontext.Value(appendJSON(nil, r.withParameters(reply)))
	if r.fields["store"].Type != gjson.False {
		for _, item := range items {
			r.history = append(r.history, appendJSON(nil, item))
		}
		r.store.put(r.id, storedResponse{body: body, history: r.history})
	}
	return body
}

func (r *response) appendEvent(dst []byte, name string, data object) []byte {
	data["type"], data["sequence_number"] = "response."+name, r.events
	r.events++
	return appendEvent(dst, data)
}

// inPart adds the fields that locate an event in the one part of item i.
func (r *response) inPart(i int, data object) object {
	data["item_id"], data["output_index"], data["content_index"] = r.itemID(i), i, 0
	return data
}

func (r *response) appendStart(dst []byte) []byte {
	dst = r.appendEvent(dst, "created", object{"response": r.object("in_progress")})
	return r.appendEvent(dst, "in_progress", object{"response": r.object("in_progress")})
}

// appendFailure cuts the connection on vLLM, whose own schema refuses the event that it makes of the error.
func (r *response) appendFailure(dst []byte, failure *refusal) []byte {
	if !r.sglang {
		r.flush(r.appendStart(dst))
		panic(http.ErrAbortHandler)
	}
	failed := r.object("failed")
	failed["error"] = object{"code": "server_error", "message": failure.message}
	return r.appendEvent(r.appendStart(dst), "failed", object{"response": failed})
}

func (r *response) appendToken(dst []byte, _, token int) []byte {
	q := r.sequences[0]
	if token == 0 {
		dst = r.appendStart(dst)
	}
	d := q.delta(token)
	if d.opens {
		blocks := q.blocks()
		dst = r.closeItem(dst, blocks[:d.block])
		dst = r.appendEvent(dst, "output_item.added", object{"output_index": d.block, "item": r.item(d.block, blocks[d.block], false)})
		if d.kind != callBlock {
			dst = r.appendEvent(dst, "content_part.added", r.inPart(d.block, object{"part": contentPart(d.kind, "")}))
		}
	}
	if d.text == "" {
		return dst
	}
	kind := &itemKinds[d.kind]
	r.events++
	return appendText(dst, "event: response.", kind.event, ".delta\n", `data: {"type":"response.`, kind.event, `.delta","sequence_number":`, strconv.Itoa(r.events-1),
		`,"item_id":"`, r.itemID(d.block), `","output_index":`, strconv.Itoa(d.block), kind.afterPlace, `,"delta":"`, d.text, `"`, kind.afterText, "}\n\n")
}

// closeItem ends the item of the last of these blocks, if there is one.
func (r *response) closeItem(dst []byte, blocks []block) []byte {
	i := len(blocks) - 1
	if i < 0 {
		return dst
	}
	b := blocks[i]
	done := r.inPart(i, object{"text": b.text})
	switch b.kind {
	case textBlock:
		done["logprobs"] = []object{}
	case callBlock:
		done = object{"item_id": r.itemID(i), "output_index": i, "name": b.name, "arguments": b.text}
	}
	dst = r.appendEvent(dst, itemKinds[b.kind].event+".done", done)
	if b.kind != callBlock {
		dst = r.appendEvent(dst, "content_part.done", r.inPart(i, object{"part": contentPart(b.kind, b.text)}))
	}
	return r.appendEvent(dst, "output_item.done", object{"output_index": i, "item": r.item(i, b, true)})
}

func (r *response) appendEnd(dst []byte) []byte {
	return r.appendEvent(r.closeItem(dst, r.sequences[0].blocks()), "completed", object{"response": r.whole()})
}
