package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// errLost marks a stream that failed for all to see. Any other error is of one that is wrong.
var errLost = errors.New("the stream was lost")

const reasoningPart, textPart, callPart = "reasoning", "text", "call"

// A part is reasoning, text, or a call of the named tool with its arguments as text.
type part struct{ kind, name, text string }

// A turn is what no fault may change in an agent's stream.
type turn struct {
	parts []part
	ending
}

type ending struct {
	finish                                      string
	promptTokens, outputTokens, reasoningTokens int64
}

// A reader follows one API's events. It shares no code with the router, and forgives nothing.
type reader interface {
	// take reports whether an event may come where it does.
	take(event gjson.Result) bool
	state() *progress
}

// A progress is what any reader knows so far.
type progress struct {
	turn
	id      string
	callIDs []string
	open    bool // The last part may grow.
	done    bool
}

func (p *progress) state() *progress { return p }

// identify reports whether id is the stream's only one.
func (p *progress) identify(id string) bool {
	if p.id == "" {
		p.id = id
	}
	return id != "" && id == p.id
}

// begin opens a part. A call must have a name, and an id of its own.
func (p *progress) begin(kind, name, callID string) bool {
	if kind == callPart {
		if name == "" || callID == "" || slices.Contains(p.callIDs, callID) {
			return false
		}
		p.callIDs = append(p.callIDs, callID)
	}
	p.parts, p.open = append(p.parts, part{kind: kind, name: name}), true
	return kind != "" && p.finish == ""
}

// within reports whether the open part has this index.
func (p *progress) within(index gjson.Result) bool { return p.open && equals(index, len(p.parts)-1) }

func (p *progress) last() *part { return &p.parts[len(p.parts)-1] }

func (p *progress) grow(kind, text string) bool {
	if !p.open || p.last().kind != kind {
		return false
	}
	p.last().text += text
	return true
}

func equals(number gjson.Result, n int) bool {
	return number.Type == gjson.Number && number.Num == float64(n)
}

func readTurn(body io.Reader, r reader) (turn, error) {
	p, name := r.state(), ""
	lines := bufio.NewScanner(body)
	for lines.Scan() {
		switch field, value, _ := strings.Cut(lines.Text(), ": "); field {
		case "event":
			name = value
		case "data":
			event := gjson.Parse(value)
			kind := event.Get("type").Str
			if kind == "error" || kind == "response.failed" || kind == "" && event.Get("error").Exists() {
				return p.turn, fmt.Errorf("%w: %.600s", errLost, value)
			}
			if p.done || kind != name || value != "[DONE]" && !gjson.Valid(value) || !r.take(event) {
				return p.turn, fmt.Errorf("an event does not fit: %.2000s", value)
			}
			name = ""
		}
	}
	if !p.done || lines.Err() != nil {
		return p.turn, errors.Join(errLost, lines.Err())
	}
	return p.turn, nil
}

type chatReader struct {
	progress
	hasRole, hasUsage bool
}

func (r *chatReader) take(event gjson.Result) bool {
	if event.Raw == "[DONE]" {
		r.done = true
		return r.hasUsage
	}
	if !r.identify(event.Get("id").Str) || r.hasUsage {
		return false
	}
	choice := event.Get("choices.0")
	if usage := event.Get("usage"); usage.IsObject() {
		r.hasUsage, r.promptTokens, r.outputTokens = true, usage.Get("prompt_tokens").Int(), usage.Get("completion_tokens").Int()
		r.reasoningTokens = usage.Get("completion_tokens_details.reasoning_tokens").Int()
		return r.finish != "" && !choice.Exists() && usage.Get("total_tokens").Int() == r.promptTokens+r.outputTokens
	}
	delta := choice.Get("delta")
	if r.finish != "" || (delta.Get("role").Str == "assistant") == r.hasRole {
		return false
	}
	r.hasRole = true
	for _, piece := range [...][2]string{{reasoningPart, delta.Get("reasoning").Str}, {textPart, delta.Get("content").Str}} {
		if kind, text := piece[0], piece[1]; text != "" && !r.grow(kind, text) {
			r.begin(kind, "", "")
			r.grow(kind, text)
		}
	}
	for _, call := range delta.Get("tool_calls").Array() {
		id, name := call.Get("id").Str, call.Get("function.name").Str
		if id+name != "" && !r.begin(callPart, name, id) || !equals(call.Get("index"), len(r.callIDs)-1) || !r.grow(callPart, call.Get("function.arguments").Str) {
			return false
		}
	}
	r.finish = choice.Get("finish_reason").Str
	return true
}

type messagesReader struct {
	progress
	signed bool // The open block has had its signature.
}

var blockKinds = map[string]string{"thinking": reasoningPart, "text": textPart, "tool_use": callPart}

func (r *messagesReader) take(event gjson.Result) bool {
	kind := event.Get("type").Str
	if kind == "ping" {
		return true
	}
	if (kind == "message_start") != (r.id == "") {
		return false
	}
	switch kind {
	case "message_start":
		r.count(event.Get("message.usage"))
		return r.identify(event.Get("message.id").Str)
	case "content_block_start":
		block := event.Get("content_block")
		r.signed = false
		return !r.open && equals(event.Get("index"), len(r.parts)) && block.Get("text").Str+block.Get("thinking").Str == "" &&
			r.begin(blockKinds[block.Get("type").Str], block.Get("name").Str, block.Get("id").Str)
	case "content_block_delta":
		return r.within(event.Get("index")) && !r.signed && r.takeDelta(event.Get("delta"))
	case "content_block_stop":
		fits := r.within(event.Get("index")) && r.signed == (r.last().kind == reasoningPart)
		r.open = false
		return fits
	case "message_delta":
		fits := !r.open && r.finish == ""
		r.finish = event.Get("delta.stop_reason").Str
		r.count(event.Get("usage"))
		return fits
	case "message_stop":
		r.done = true
		return r.finish != ""
	}
	return false
}

func (r *messagesReader) takeDelta(delta gjson.Result) bool {
	switch delta.Get("type").Str {
	case "thinking_delta":
		return r.grow(reasoningPart, delta.Get("thinking").Str)
	case "text_delta":
		return r.grow(textPart, delta.Get("text").Str)
	case "input_json_delta":
		return r.grow(callPart, delta.Get("partial_json").Str)
	case "signature_delta":
		r.signed = true
		return delta.Get("signature").Str != ""
	}
	return false
}

// count adds up the prompt, of which this API gives the cached tokens apart.
func (r *messagesReader) count(usage gjson.Result) {
	if input := usage.Get("input_tokens"); input.Exists() {
		r.promptTokens = input.Int() + usage.Get("cache_read_input_tokens").Int() + usage.Get("cache_creation_input_tokens").Int()
	}
	r.outputTokens = usage.Get("output_tokens").Int()
}

type responsesReader struct {
	progress
	events  int
	itemIDs []string
	steps   string // The open item's events so far, but for its deltas.
}

var (
	itemKinds  = map[string]string{"reasoning": reasoningPart, "message": textPart, "function_call": callPart}
	deltaKinds = map[string]string{"reasoning_text.delta": reasoningPart, "output_text.delta": textPart, "function_call_arguments.delta": callPart}
	// itemSteps gives the events of an item that come before its deltas, and after them.
	itemSteps = map[string][2]string{
		reasoningPart: {" content_part.added", " reasoning_text.done content_part.done"},
		textPart:      {" content_part.added", " output_text.done content_part.done"},
		callPart:      {"", " function_call_arguments.done"},
	}
)

func (r *responsesReader) take(event gjson.Result) bool {
	kind := strings.TrimPrefix(event.Get("type").Str, "response.")
	if !equals(event.Get("sequence_number"), r.events) || (kind == "created") != (r.events == 0) {
		return false
	}
	r.events++
	switch kind {
	case "created", "in_progress":
		return r.identify(event.Get("response.id").Str)
	case "completed", "incomplete":
		return !r.open && r.takeFinal(event.Get("response"))
	case "output_item.added":
		item := event.Get("item")
		id := item.Get("id").Str
		fits := !r.open && equals(event.Get("output_index"), len(r.parts)) && id != "" && !slices.Contains(r.itemIDs, id) && itemText(item) == ""
		r.itemIDs, r.steps = append(r.itemIDs, id), ""
		return fits && r.begin(itemKinds[item.Get("type").Str], item.Get("name").Str, item.Get("call_id").Str)
	}
	return r.within(event.Get("output_index")) && r.takeInItem(kind, event)
}

func (r *responsesReader) takeInItem(kind string, event gjson.Result) bool {
	i, steps := len(r.parts)-1, itemSteps[r.last().kind]
	if kind == "output_item.done" {
		r.open = false
		return r.steps == steps[0]+steps[1] && r.describes(event.Get("item"), i)
	}
	if event.Get("item_id").Str != r.itemIDs[i] || r.last().kind != callPart && !equals(event.Get("content_index"), 0) {
		return false
	}
	if of, isDelta := deltaKinds[kind]; isDelta {
		return r.steps == steps[0] && r.grow(of, event.Get("delta").Str)
	}
	r.steps += " " + kind
	return event.Get("text").Str+event.Get("part.text").Str+event.Get("arguments").Str == r.last().text
}

func itemText(item gjson.Result) string {
	text := item.Get("arguments").Str
	for _, content := range item.Get("content").Array() {
		text += content.Get("text").Str
	}
	return text
}

// describes reports whether an item is what the events have made of part i.
func (r *responsesReader) describes(item gjson.Result, i int) bool {
	calls := 0
	for _, p := range r.parts[:i] {
		if p.kind == callPart {
			calls++
		}
	}
	return item.Get("id").Str == r.itemIDs[i] && (part{itemKinds[item.Get("type").Str], item.Get("name").Str, itemText(item)}) == r.parts[i] &&
		(r.parts[i].kind != callPart || item.Get("call_id").Str == r.callIDs[calls])
}

func (r *responsesReader) takeFinal(response gjson.Result) bool {
	output, usage := response.Get("output").Array(), response.Get("usage")
	r.done, r.ending = true, ending{
		finish:       response.Get("status").Str + response.Get("incomplete_details.reason").Str,
		promptTokens: usage.Get("input_tokens").Int(), outputTokens: usage.Get("output_tokens").Int(),
		reasoningTokens: usage.Get("output_tokens_details.reasoning_tokens").Int(),
	}
	fits := r.identify(response.Get("id").Str) && len(output) == len(r.parts) && usage.Get("total_tokens").Int() == r.promptTokens+r.outputTokens
	for i, item := range output {
		fits = fits && r.describes(item, i)
	}
	return fits
}
