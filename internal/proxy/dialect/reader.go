package dialect

import (
	"strings"
	"unsafe"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// A Reader reads one engine's stream. Set API before use.
type Reader struct {
	API prompt.API
	// Skims says that only tokens, usage, failures and the end matter from now on. Other chunks may then go unread.
	Skims bool

	event Event
	usage Usage
	// text and number are the values of the event in hand that would differ in the next like it.
	text, number gjson.Result
	pattern      pattern

	blocks, calls int  // How many have started.
	open          bool // The last block has not been closed.
	kind          Kind // Of the last block.
	callID        string
	// A Messages stream has given a reason for its end, or has said that there is none.
	finished, unfinished bool
	sequences            []sequence // Of /generate.
}

// Read returns what an event's data says. That is valid until the next call, and for as long as data is.
func (r *Reader) Read(data string) *Event {
	e := &r.event
	if text, number, ok := r.pattern.match(data); ok {
		e.Deltas[0].Text = text
		if r.API == prompt.Responses {
			e.sequence = number
		} else if e.data != "" {
			e.data, e.head, e.Unread = data, data, number > 1
		}
		return e
	}
	*e = Event{Deltas: e.Deltas[:0]}
	r.text, r.number, r.pattern.known = gjson.Result{}, gjson.Result{}, false
	switch {
	case data == "[DONE]":
		e.Last = true
	case isPing(data):
		e.Ping = true
	case IsError(data):
		e.Failure, e.Last = ErrorStatus(data), r.API == prompt.Messages || r.API == prompt.Responses
	default:
		dialectOf(r.API).read(r, data)
	}
	// The event is reused for each that fits the pattern, so it may hold nothing else of this one's data.
	plain := len(e.Deltas) == 1 && e.Token && e.Finish == "" && e.Usage == nil && !e.Deltas[0].Starts && e.Deltas[0].Name == ""
	if plain && r.text.Type == gjson.String && (!e.Unread || e.data != "") { // The chunks of several choices are unread, and may be many.
		e.Deltas[0].ID = ""
		r.pattern.learn(data, r.text, r.number)
	}
	return e
}

// isPing knows an event that only keeps the connection open.
func isPing(data string) bool {
	const longest = 64
	if len(data) > longest {
		return false
	}
	kind := gjson.Get(data, "type").Str
	return data == "" || data[0] != '{' || data == "{}" || kind == "ping" || kind == "keepalive"
}

func (r *Reader) readUsage(usage gjson.Result) {
	if usage.IsObject() {
		r.usage = ReadUsage(r.API, usage)
		r.event.Usage = &r.usage
	}
}

// add reads the text of a delta.
func (r *Reader) add(d Delta, text gjson.Result) {
	d.Text, r.text = text.Str, text
	r.event.Deltas = append(r.event.Deltas, d)
	r.event.Unread = r.event.Unread || text.Type != gjson.String && text.Type != gjson.Null
}

// start reads the opening of a block, in an API whose blocks are numbered and follow each other.
func (r *Reader) start(d Delta, index, text gjson.Result) {
	e := &r.event
	e.frames, e.Unread = true, e.Unread || r.open
	d.Starts, d.Call = true, r.calls
	if d.Kind == Call {
		r.calls++
	}
	r.blocks, r.open, r.kind = r.blocks+1, true, d.Kind
	r.within(index)
	r.add(d, text)
}

// extend reads more of the open block.
func (r *Reader) extend(d Delta, index, text gjson.Result) {
	r.within(index)
	d.Call = r.calls - 1
	r.event.Unread = r.event.Unread || d.Kind != r.kind
	r.add(d, text)
}

// within checks that an event belongs to the open block.
func (r *Reader) within(index gjson.Result) {
	r.event.Unread = r.event.Unread || !r.open || index.Exists() && index.Num != float64(r.blocks-1)
}

// maxPattern is the longest event that later ones are compared with.
const maxPattern = 512

// A pattern is an event with two holes: its text, and perhaps a number. Most events differ from the one
// before only in these, and so need no parsing.
type pattern struct {
	known bool
	data  []byte
	// The holes lie between these parts of data.
	before, between, after string
	numberFirst, numbered  bool
	decoded                []byte
}

func (p *pattern) learn(data string, text, number gjson.Result) {
	if len(data) > maxPattern || text.Index == 0 || number.Exists() && (number.Index == 0 || strings.Trim(number.Raw, "0123456789") != "") {
		return
	}
	p.data = append(p.data[:0], data...)
	data = view(p.data)
	first := [2]int{text.Index + 1, text.Index + len(text.Raw) - 1}
	second := [2]int{len(data), len(data)}
	p.numbered = number.Exists()
	if p.numbered {
		second = [2]int{number.Index, number.Index + len(number.Raw)}
	}
	p.numberFirst = second[0] < first[0]
	if p.numberFirst {
		first, second = second, first
	}
	p.known, p.before, p.between, p.after = true, data[:first[0]], data[first[1]:second[0]], data[second[1]:]
}

// match returns the text of data, and one more than its number, or 0 if it has none.
func (p *pattern) match(data string) (text string, number int, ok bool) {
	if !p.known {
		return "", 0, false
	}
	if data, ok = strings.CutPrefix(data, p.before); !ok {
		return "", 0, false
	}
	if p.numberFirst {
		number, data = cutNumber(data)
	} else {
		text, data = p.cutText(data)
	}
	if data, ok = strings.CutPrefix(data, p.between); !ok {
		return "", 0, false
	}
	if p.numberFirst {
		text, data = p.cutText(data)
	} else if p.numbered {
		number, data = cutNumber(data)
	}
	return text, number, data == p.after && text != "" && p.numbered == (number > 0)
}

// cutText decodes the inside of a JSON string, up to its closing quote.
func (p *pattern) cutText(data string) (text, rest string) {
	escaped := false
	for i := 0; i < len(data) && data[i] >= ' '; i++ {
		switch data[i] {
		case '\\':
			if i++; i == len(data) || !strings.Contains(`"\/bfnrt`, data[i:i+1]) { // The rest is for a parser.
				return "", ""
			}
			escaped = true
		case '"':
			if !escaped {
				return data[:i], data[i:]
			}
			p.decoded = jsonscan.AppendDecoded(p.decoded[:0], data[:i])
			return view(p.decoded), data[i:]
		}
	}
	return "", ""
}

func cutNumber(data string) (successor int, rest string) {
	const mostDigits = 9
	n, i := 0, 0
	for ; i < min(len(data), mostDigits) && data[i]-'0' <= 9; i++ {
		n = 10*n + int(data[i]-'0')
	}
	if i == 0 || i > 1 && data[0] == '0' {
		return 0, ""
	}
	return n + 1, data[i:]
}

// view reads bytes as a string without a copy.
func view(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }
