package dialect

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// responses is the dialect of OpenAI's Responses API.
type responses struct{}

// The events of an item's text have one of these names, and then ".delta" or ".done".
const (
	outputText    = "response.output_text"
	reasoningText = "response.reasoning_text"
	summaryText   = "response.reasoning_summary_text"
	callArguments = "response.function_call_arguments"
	customInput   = "response.custom_tool_call_input"
)

// contentPart is the usual name for the events of a part.
const contentPart = "response.content_part"

var (
	responseDeltas = map[string]Delta{
		outputText: {Kind: Text, spelling: outputText}, reasoningText: {Kind: Reasoning, spelling: reasoningText}, summaryText: {Kind: Reasoning, spelling: summaryText},
		callArguments: {Kind: Call, spelling: callArguments}, customInput: {Kind: Call, spelling: customInput},
	}
	responseItems = map[string]Kind{"message": Text, "reasoning": Reasoning, "function_call": Call, "custom_tool_call": Call}
)

func (p responses) read(r *Reader, data string) {
	e := &r.event
	var kind, index, body gjson.Result
	for key, value := range gjson.Parse(data).ForEach {
		switch key.Str {
		case "type":
			kind = value
		case "sequence_number":
			r.number, e.sequence = value, int(min(max(value.Int(), -1), 1<<30))+1
		case "output_index":
			index = value
		case "content_index", "summary_index": // Engines give an item one part.
			e.Unread = e.Unread || value.Num != 0
		case "response", "item", "delta":
			body = value
		}
	}
	stem, step := kind.Str, ""
	if dot := strings.LastIndexByte(stem, '.'); dot >= 0 {
		stem, step = stem[:dot], stem[dot+1:]
	}
	if stem == "response" {
		p.readResponse(r, step, body)
		return
	}
	e.Token, e.Unread = strings.HasSuffix(kind.Str, "delta"), e.Unread || step != "done" && !gjson.Valid(data)
	delta, isText := responseDeltas[stem]
	switch isItem, isPart := stem == "response.output_item", strings.HasSuffix(stem, "_part"); {
	case isText && step == "delta":
		r.extend(delta, index, body)
	case isItem && step == "added":
		p.readItem(r, index, body)
	case isItem && step == "done":
		r.within(index)
		e.ready, e.closes, e.done, r.open = true, true, body.Raw, false
	case isPart && step == "added":
		r.within(index)
		e.ready, e.part = true, stem
		e.Unread = e.Unread || strings.ContainsFunc(stem, func(c rune) bool { return c != '.' && c != '_' && (c < 'a' || c > 'z') })
	case (isPart || isText) && step == "done":
		e.frames = true
	default:
		e.Unread, e.Alien = true, true
	}
}

// readResponse reads an event about the whole response. That repeats the request's instructions and tools, and so is not validated.
func (responses) readResponse(r *Reader, step string, response gjson.Result) {
	e := &r.event
	switch step {
	case "created", "queued":
		e.head, e.Response = response.Raw, response.Get("id").Str
	case "in_progress":
	case "completed", "incomplete", "cancelled":
		e.Finish, e.Last = Stopped, true
		for key, value := range response.ForEach {
			switch {
			case key.Str == "usage":
				r.readUsage(value)
			case key.Str == "status" && value.Str == "incomplete":
				e.Finish = Limited
			case key.Str == "status" && value.Str == "cancelled":
				e.Aborted = true
			}
		}
	default:
		e.Unread, e.Alien = true, true
	}
}

func (responses) readItem(r *Reader, index, item gjson.Result) {
	name := item.Get("type").Str
	kind, known := responseItems[name]
	d := Delta{Kind: kind, ID: item.Get("call_id").Str, Name: item.Get("name").Str, Namespace: item.Get("namespace").Str, Custom: name == "custom_tool_call", item: item.Raw}
	r.start(d, index, item.Get(callMember(d.Custom)))
	r.event.Unread = r.event.Unread || !known || item.Get("content.0.text").Str != "" || item.Get("summary.0.text").Str != ""
}

func callMember(custom bool) string {
	if custom {
		return "input"
	}
	return "arguments"
}

func (p responses) write(dst []byte, r *Reply, e *Event) []byte {
	for _, d := range e.Deltas {
		if r.begins(&d) {
			dst = p.open(p.close(dst, r, "completed", d.Kind == Call), r, d)
		}
		d.Starts, d.spelling = false, ""
		if r.add(&d); d.Text != "" && r.size <= maxReply {
			b, logprobs := r.last(), ""
			if b.Kind == Text {
				logprobs = `,"logprobs":[]`
			}
			dst = p.append(dst, r, p.spelling(b)+".delta", `%s,"delta":%s%s`, p.place(r), prompt.Quote(d.Text), logprobs)
		}
	}
	return dst
}

func (responses) append(dst []byte, r *Reply, kind, format string, args ...any) []byte {
	r.sequence++
	return appendTyped(dst, kind, `,"sequence_number":`+strconv.Itoa(r.sequence-1)+format, args...)
}

func (responses) spelling(b *Block) string {
	if b.Custom {
		return customInput
	}
	return cmp.Or(b.spelling, [...]string{Text: outputText, Reasoning: reasoningText, Call: callArguments}[b.Kind])
}

// place returns the members that put an event in the last block.
func (responses) place(r *Reply) string {
	b := r.last()
	place := fmt.Sprintf(`,"output_index":%d,"item_id":%s`, len(r.blocks)-1, cmp.Or(gjson.Get(b.item, "id").Raw, `""`))
	switch {
	case b.Kind == Call:
		return place
	case b.spelling == summaryText:
		return place + `,"summary_index":0`
	}
	return place + `,"content_index":0`
}

func (responses) part(b *Block) string {
	text := prompt.Quote(view(b.Text))
	switch {
	case b.Kind == Text:
		return `{"type":"output_text","text":` + text + `,"annotations":[],"logprobs":[]}`
	case b.spelling == summaryText:
		return `{"type":"summary_text","text":` + text + "}"
	}
	return `{"type":"reasoning_text","text":` + text + "}"
}

func (p responses) open(dst []byte, r *Reply, d Delta) []byte {
	d.Starts, d.Text, d.spelling = true, "", ""
	switch d.Kind {
	case Text:
		d.item = `{"id":"` + newID("msg") + `","type":"message","role":"assistant","content":[],"status":"in_progress"}`
	case Reasoning:
		d.item = `{"id":"` + newID("rs") + `","type":"reasoning","summary":[],"content":[],"status":"in_progress"}`
	case Call:
		prefix, kind, more := "fc", "function_call", `,"status":"in_progress"`
		if d.Custom {
			prefix, kind, more = "ctc", "custom_tool_call", ""
		}
		if d.Namespace != "" {
			more += `,"namespace":` + prompt.Quote(d.Namespace)
		}
		d.item = fmt.Sprintf(`{"id":"%s","type":"%s","call_id":%s,"name":%s%s,"%s":""}`,
			newID(prefix), kind, prompt.Quote(cmp.Or(d.ID, newID("call"))), prompt.Quote(d.Name), more, callMember(d.Custom))
	}
	if r.add(&d); r.size > maxReply {
		return dst
	}
	dst = p.append(dst, r, "response.output_item.added", `,"output_index":%d,"item":%s`, len(r.blocks)-1, d.item)
	if b := r.last(); d.Kind != Call {
		b.part = contentPart
		dst = p.append(dst, r, contentPart+".added", `%s,"part":%s`, p.place(r), p.part(b))
	}
	return dst
}

func (p responses) close(dst []byte, r *Reply, status string, callFollows bool) []byte {
	b := r.last()
	if b == nil || b.closed {
		return dst
	}
	text, item := prompt.Quote(view(b.Text)), cmp.Or(b.item, "{}")
	if !b.Custom {
		item = set(item, "status", `"`+status+`"`)
	}
	if b.Kind == Text && r.NamesPhases && callFollows {
		item = set(item, "phase", `"commentary"`)
	} else if b.Kind == Text && r.NamesPhases {
		item = set(item, "phase", `"final_answer"`)
	}
	members := `,"text":` + text
	switch {
	case b.Kind == Call:
		item, members = set(item, callMember(b.Custom), text), fmt.Sprintf(`,"name":%s,"%s":%s`, prompt.Quote(b.Name), callMember(b.Custom), text)
	case b.Kind == Text:
		item, members = set(item, "content", "["+p.part(b)+"]"), members+`,"logprobs":[]`
	case b.spelling == summaryText: // SGLang streams the reasoning itself under that name.
		item = set(item, "summary", "["+p.part(b)+"]")
		fallthrough
	default:
		item = set(item, "content", `[{"type":"reasoning_text","text":`+text+"}]")
	}
	dst = p.append(dst, r, p.spelling(b)+".done", "%s%s", p.place(r), members)
	if b.part != "" {
		dst = p.append(dst, r, b.part+".done", `%s,"part":%s`, p.place(r), p.part(b))
	}
	b.done = item
	return p.append(dst, r, "response.output_item.done", `,"output_index":%d,"item":%s`, len(r.blocks)-1, item)
}

// end says that the response is not stored, since no engine has it under its id.
func (p responses) end(dst []byte, r *Reply) []byte {
	status, response := "completed", r.head
	if r.finish != Stopped && r.finish != Called {
		reason := prompt.Quote(r.finish)
		if r.finish == Limited {
			reason = `"max_output_tokens"`
		}
		status, response = "incomplete", set(response, "incomplete_details", `{"reason":`+reason+"}")
	}
	event := status
	if r.AlwaysCompletes {
		event = "completed"
	}
	dst = p.close(dst, r, event, false)
	items := make([]string, len(r.blocks))
	for i := range r.blocks {
		items[i] = cmp.Or(r.blocks[i].done, "null")
	}
	if u := r.usage; u != nil && u.Prompt >= 0 && u.Output >= 0 {
		response = set(response, "usage", fmt.Sprintf(
			`{"input_tokens":%d,"input_tokens_details":{"cached_tokens":%d,"cache_write_tokens":%d},"output_tokens":%d,"output_tokens_details":{"reasoning_tokens":%d},"total_tokens":%d}`,
			u.Prompt, max(u.Cached, 0), max(u.Written, 0), u.Output, max(u.Reasoning, 0), u.Prompt+u.Output))
	}
	if !gjson.Get(response, "created_at").Exists() { // llama.cpp's first event has only the id.
		response = set(set(response, "created_at", strconv.FormatInt(time.Now().Unix(), 10)), "model", prompt.Quote(r.Model))
	}
	response = set(set(set(response, "status", `"`+status+`"`), "store", "false"), "output", "["+strings.Join(items, ",")+"]")
	return p.append(dst, r, "response."+event, `,"response":%s`, response)
}
