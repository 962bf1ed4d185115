package dialect

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// chunks is the dialect of chats and completions.
type chunks struct{}

// Engines have two names for reasoning, and some send both.
const newReasoning, oldReasoning, bothReasonings = "reasoning", "reasoning_content", "both"

func (c chunks) read(r *Reader, data string) {
	e := &r.event
	if r.Skims && onlyToken(data) {
		e.Token, e.Unread = true, true
		return
	}
	e.data, e.head = data, data
	var choices gjson.Result
	prefilling := false
	for key, value := range gjson.Parse(data).ForEach {
		switch key.Str {
		case "choices":
			choices = value
		case "usage":
			r.readUsage(value)
		case "prompt_progress": // llama.cpp's.
			prefilling = value.IsObject()
		}
	}
	n := 0
	if choices.IsArray() {
		for _, choice := range choices.ForEach {
			n++
			c.readChoice(r, choice)
		}
	}
	e.Unread = e.Unread || n > 1 || !choices.IsArray() || !r.Skims && !gjson.Valid(data)
	if e.Unread {
		r.text = gjson.Result{}
	}
	e.Unread, e.Alien, e.Bare = e.Unread || r.number.Num != 0, !choices.Exists(), n == 0
	if prefilling {
		e.Token, e.Role, e.extras = false, false, true
	}
}

// onlyToken reports whether a chunk surely brings a token, and nothing else that routing learns from.
// Inside generated text the quotes would be escaped, so it finds only keys and whole values.
func onlyToken(data string) bool {
	_, delta, chat := strings.Cut(data, `"delta":`)
	if chat && (strings.HasPrefix(strings.TrimLeft(delta, " {"), "}") || strings.Contains(delta, `"role":"`)) || !chat && !strings.Contains(data, `"text":`) {
		return false
	}
	return !strings.Contains(data, `_tokens"`) && !strings.Contains(data, `"abort"`)
}

func (c chunks) readChoice(r *Reader, choice gjson.Result) {
	e := &r.event
	for key, value := range choice.ForEach {
		switch key.Str {
		case "index":
			r.number = value
		case "finish_reason":
			e.Finish, e.Aborted = value.Str, e.Aborted || value.Str == "abort" && aborted(choice)
		case "stop_reason", "matched_stop":
			e.StopString, e.StopToken = value.Str, uint32(value.Num)
		case "token_ids":
			e.Token, e.extras = e.Token || value.IsArray(), e.extras || value.IsArray()
		case "logprobs":
			e.extras = e.extras || value.IsObject()
		case "text":
			e.Token = true
			if r.API != prompt.Chat && value.Raw != `""` && value.Type != gjson.Null {
				r.add(Delta{}, value)
			}
		case "delta":
			c.readDelta(r, value)
		}
	}
}

func (c chunks) readDelta(r *Reader, delta gjson.Result) {
	e := &r.event
	var text, reasoning, calls gjson.Result
	members, hasRole, filled, spelling := 0, false, false, ""
	for key, value := range delta.ForEach {
		members++
		hasRole = hasRole || key.Str == "role"
		if key.Str == "role" || value.Type == gjson.Null || value.Raw == `""` || value.Raw == "[]" {
			continue
		}
		filled = true
		switch key.Str {
		case "content":
			text = value
		case newReasoning:
			reasoning, spelling = value, newReasoning
		case oldReasoning:
			reasoning, spelling = value, oldReasoning
		case "tool_calls":
			calls = value
		default:
			e.Unread = true
		}
	}
	// A token's text is empty if it is a special one, or part of a character.
	e.Token, e.Role = e.Token || filled || members > 0 && !hasRole, hasRole && !filled
	if reasoning.Exists() {
		r.add(Delta{Kind: Reasoning, spelling: spelling}, reasoning)
		if strings.Contains(delta.Raw, `"reasoning":`) && delta.Get(newReasoning).Str != "" && delta.Get(oldReasoning).Str != "" {
			e.Deltas[len(e.Deltas)-1].spelling, r.text = bothReasonings, gjson.Result{}
		}
	}
	if text.Exists() {
		r.add(Delta{}, text)
	}
	e.Unread = e.Unread || r.API != prompt.Chat || calls.Exists() && !calls.IsArray()
	if calls.IsArray() {
		for _, call := range calls.ForEach {
			c.readCall(r, call)
		}
	}
}

func (chunks) readCall(r *Reader, call gjson.Result) {
	function := call.Get("function")
	d := Delta{Kind: Call, Call: int(call.Get("index").Int()), ID: call.Get("id").Str, Name: function.Get("name").Str}
	switch {
	case d.Call == r.calls:
		d.Starts, r.calls, r.callID = true, r.calls+1, strings.Clone(d.ID)
	case d.Call < 0 || d.Call > r.calls || d.ID != "" && d.Name != "" && d.ID != r.callID: // Some servers give every call one index.
		r.event.Unread = true
	}
	r.event.Unread = r.event.Unread || !function.IsObject() && d.ID == ""
	r.add(d, function.Get("arguments"))
}

// write gives the chunk the members of the engine's own that no Event has, such as its logprobs.
func (c chunks) write(dst []byte, r *Reply, e *Event) []byte {
	var choice []byte
	source := gjson.Parse(e.data)
	if r.API == prompt.Chat {
		choice = append(c.appendDelta([]byte(`"delta":{`), r, e), '}')
	} else {
		text := ""
		for _, d := range e.Deltas {
			text += d.Text
		}
		choice = append([]byte(`"text":`), prompt.Quote(text)...)
	}
	for i := range e.Deltas {
		d := e.Deltas[i]
		d.spelling = ""
		r.add(&d)
	}
	finish := "null"
	if e.Finish != "" {
		finish = prompt.Quote(e.Finish)
	}
	choice = appendOthers(choice, source.Get("choices.0"), "index", "delta", "text", "finish_reason")
	r.whole = r.whole || r.finish != "" && (e.Usage != nil || !r.WantsUsage)
	return c.appendChunk(dst, r, fmt.Sprintf(`{"index":0,%s,"finish_reason":%s}`, choice, finish), e.Usage, source)
}

func (chunks) appendDelta(dst []byte, r *Reply, e *Event) []byte {
	var text, reasoning, spelling string
	var calls, members []string
	for _, d := range e.Deltas {
		switch {
		case d.Kind == Text:
			text += d.Text
		case d.Kind == Reasoning:
			reasoning, spelling = reasoning+d.Text, d.spelling
		case d.Starts:
			calls = append(calls, fmt.Sprintf(`{"index":%d,"id":%s,"type":"function","function":{"name":%s,"arguments":%s}}`,
				d.Call, prompt.Quote(d.ID), prompt.Quote(d.Name), prompt.Quote(d.Text)))
		default:
			calls = append(calls, fmt.Sprintf(`{"index":%d,"function":{"arguments":%s}}`, d.Call, prompt.Quote(d.Text)))
		}
	}
	if i := slices.IndexFunc(r.blocks, func(b Block) bool { return b.Kind == Reasoning }); i >= 0 && reasoning != "" {
		spelling = cmp.Or(r.blocks[i].spelling, spelling)
	}
	for _, name := range []string{newReasoning, oldReasoning} {
		if reasoning != "" && (name == cmp.Or(spelling, newReasoning) || spelling == bothReasonings) {
			members = append(members, `"`+name+`":`+prompt.Quote(reasoning))
		}
	}
	if text != "" {
		members = append(members, `"content":`+prompt.Quote(text))
	}
	if calls != nil {
		members = append(members, `"tool_calls":[`+strings.Join(calls, ",")+"]")
	}
	return append(dst, strings.Join(members, ",")...)
}

func (c chunks) end(dst []byte, r *Reply) []byte {
	if r.WantsUsage && r.usage != nil {
		dst = c.appendChunk(dst, r, "", r.usage, gjson.Result{})
	}
	return append(dst, "data: [DONE]\n\n"...)
}

func (chunks) appendChunk(dst []byte, r *Reply, choice string, usage *Usage, source gjson.Result) []byte {
	object := "text_completion"
	if r.API == prompt.Chat {
		object = "chat.completion.chunk"
	}
	dst = fmt.Appendf(dst, `data: {"id":%s,"object":"%s"`, cmp.Or(gjson.Get(r.head, "id").Raw, `""`), object)
	for _, name := range []string{"created", "model"} {
		if v := gjson.Get(r.head, name); v.Exists() {
			dst = fmt.Appendf(dst, `,"%s":%s`, name, v.Raw)
		}
	}
	dst = appendOthers(fmt.Appendf(dst, `,"choices":[%s]`, choice), source, "id", "object", "created", "model", "choices", "usage")
	if usage != nil {
		dst = append(append(dst, `,"usage":`...), chunkUsage(usage)...)
	}
	return append(dst, "}\n\n"...)
}

// appendOthers appends an object's members, but for those named.
func appendOthers(dst []byte, object gjson.Result, names ...string) []byte {
	if object.IsObject() {
		for key, value := range object.ForEach {
			if !slices.Contains(names, key.Str) {
				dst = fmt.Appendf(dst, ",%s:%s", key.Raw, value.Raw)
			}
		}
	}
	return dst
}

// chunkUsage corrects the counts in the engine's own object, if there is one.
func chunkUsage(u *Usage) string {
	object := cmp.Or(u.raw, `{"prompt_tokens":0,"completion_tokens":0,"total_tokens":0}`)
	for _, path := range []string{
		"prompt_tokens", "prompt_tokens_details.cached_tokens", "prompt_tokens_details.created_cache_tokens",
		"completion_tokens", "completion_tokens_details.reasoning_tokens", "reasoning_tokens",
	} {
		if count := *u.named(path[strings.LastIndexByte(path, '.')+1:]); count >= 0 && gjson.Get(object, path).Type == gjson.Number {
			object = set(object, path, strconv.Itoa(count))
		}
	}
	if u.Reasoning > 0 && !strings.Contains(object, `"reasoning_tokens"`) { // A completion has no such count.
		object = set(object, "completion_tokens_details", `{"reasoning_tokens":`+strconv.Itoa(u.Reasoning)+"}")
	}
	return set(object, "total_tokens", strconv.Itoa(max(u.Prompt, 0)+max(u.Output, 0)))
}

// set changes a value in valid JSON. A path that runs through something other than an object changes nothing.
func set(data, path, value string) string {
	if changed, err := sjson.SetRaw(data, path, value); err == nil {
		return changed
	}
	return data
}
