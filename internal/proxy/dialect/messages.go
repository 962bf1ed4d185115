package dialect

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// messages is the dialect of Anthropic's Messages API.
type messages struct{}

// messageBlocks has the API's names for each kind of block, for its deltas, and for their text.
var messageBlocks = [...]struct{ block, delta, text string }{
	Text:      {"text", "text_delta", "text"},
	Reasoning: {"thinking", "thinking_delta", "thinking"},
	Call:      {"tool_use", "input_json_delta", "partial_json"},
}

var (
	finishOfReason = map[string]string{"end_turn": Stopped, "stop_sequence": Stopped, "max_tokens": Limited, "tool_use": Called}
	reasonOfFinish = map[string]string{Stopped: "end_turn", Limited: "max_tokens", Called: "tool_use"}
)

func (m messages) read(r *Reader, data string) {
	e := &r.event
	var kind, index, body gjson.Result
	for key, value := range gjson.Parse(data).ForEach {
		switch key.Str {
		case "type":
			kind = value
		case "index":
			index = value
		case "message", "content_block", "delta":
			if value.IsObject() {
				body = value
			}
		case "usage":
			r.readUsage(value)
		}
	}
	e.Token, e.Unread = strings.HasSuffix(kind.Str, "delta") && kind.Str != "message_delta", !gjson.Valid(data)
	switch kind.Str {
	case "message_start":
		e.head, e.Unread = body.Raw, e.Unread || body.Get("content.0").Exists()
		r.readUsage(body.Get("usage"))
	case "content_block_start":
		m.readStart(r, index, body)
	case "content_block_delta":
		m.readDelta(r, index, body)
	case "content_block_stop":
		r.within(index)
		e.ready, e.closes, r.open = true, true, false
	case "message_delta":
		reason := body.Get("stop_reason").Str
		e.Finish, e.StopString = cmp.Or(finishOfReason[reason], reason), body.Get("stop_sequence").Str
		e.frames, r.unfinished = true, reason == "" && !r.finished
		r.finished = r.finished || reason != ""
	case "message_stop":
		e.Last, e.Aborted = !r.unfinished, r.unfinished
	default:
		e.Unread, e.Alien = true, true
	}
}

func (messages) readStart(r *Reader, index, block gjson.Result) {
	for kind, names := range messageBlocks {
		if block.Get("type").Str == names.block {
			r.start(Delta{Kind: Kind(kind), ID: block.Get("id").Str, Name: block.Get("name").Str}, index, block.Get(names.text))
			r.event.ready = true
			r.event.Unread = r.event.Unread || len(block.Get("input").Map()) > 0
			return
		}
	}
	r.event.Unread = true
}

func (messages) readDelta(r *Reader, index, delta gjson.Result) {
	name := delta.Get("type").Str
	for kind, names := range messageBlocks {
		if name == names.delta {
			r.extend(Delta{Kind: Kind(kind)}, index, delta.Get(names.text))
			return
		}
	}
	r.event.frames, r.event.Token = true, name != "signature_delta"
	r.event.Unread = r.event.Unread || r.event.Token
}

func (m messages) write(dst []byte, r *Reply, e *Event) []byte {
	for i := range e.Deltas {
		d := &e.Deltas[i]
		names := messageBlocks[d.Kind]
		if r.begins(d) {
			members := `"` + names.text + `":""`
			if d.Kind == Call {
				members = fmt.Sprintf(`"id":%s,"name":%s,"input":{}`, prompt.Quote(cmp.Or(d.ID, newID("toolu"))), prompt.Quote(d.Name))
			}
			dst = appendTyped(m.close(dst, r), "content_block_start", `,"index":%d,"content_block":{"type":"%s",%s}`, len(r.blocks), names.block, members)
		}
		if r.add(d); d.Text != "" {
			dst = appendTyped(dst, "content_block_delta", `,"index":%d,"delta":{"type":"%s","%s":%s}`, len(r.blocks)-1, names.delta, names.text, prompt.Quote(d.Text))
		}
	}
	return dst
}

func (messages) close(dst []byte, r *Reply) []byte {
	last, index := r.last(), len(r.blocks)-1
	if last == nil || last.closed {
		return dst
	}
	if last.Kind == Reasoning { // Clients send only signed thinking back. No engine checks the signature.
		dst = appendTyped(dst, "content_block_delta", `,"index":%d,"delta":{"type":"signature_delta","signature":"%s"}`, index, rand.Text())
	}
	return appendTyped(dst, "content_block_stop", `,"index":%d`, index)
}

func (m messages) end(dst []byte, r *Reply) []byte {
	if !r.whole {
		reason, stop := cmp.Or(reasonOfFinish[r.finish], r.finish), "null"
		switch {
		case r.finish != Limited && r.stopString != "":
			reason, stop = "stop_sequence", prompt.Quote(r.stopString)
		case r.finish == Stopped && r.calls > 0:
			reason = "tool_use"
		}
		dst = appendTyped(m.close(dst, r), "message_delta", `,"delta":{"stop_reason":%s,"stop_sequence":%s},"usage":{%s}`, prompt.Quote(reason), stop, m.usage(r))
	}
	return appendTyped(dst, "message_stop", "")
}

// usage replaces every count that message_start gave, so that the prompt's parts add up.
func (messages) usage(r *Reply) string {
	u := cmp.Or(r.usage, &Usage{Prompt: -1, Output: r.pieces})
	members := fmt.Sprintf(`"output_tokens":%d`, max(u.Output, 0))
	if u.Prompt < 0 {
		return members
	}
	first := ReadUsage(prompt.Messages, gjson.Get(r.head, "usage"))
	rest := cmp.Or(max(first.Prompt, 0), u.Prompt) // An engine of another kind writes another prompt.
	cached := min(max(u.Cached, 0), rest)
	written := min(max(u.Written, 0), rest-cached)
	if u.Cached >= 0 || first.Cached >= 0 {
		members += fmt.Sprintf(`,"cache_read_input_tokens":%d`, cached)
	}
	if u.Written >= 0 || first.Written >= 0 {
		members += fmt.Sprintf(`,"cache_creation_input_tokens":%d`, written)
	}
	return fmt.Sprintf(`"input_tokens":%d,%s`, rest-cached-written, members)
}

func newID(prefix string) string { return prefix + "_" + strings.ToLower(rand.Text()) }
