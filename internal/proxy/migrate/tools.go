package migrate

import (
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

// maxDeferred bounds the bytes that wait for the end of a call.
const maxDeferred = 4 << 20

// tools turns a chat's calls into those of an API whose blocks follow each other, and that has more sorts of tool.
type tools struct {
	// named has a Responses request's tools, by the names of the functions that the model is shown.
	named map[string]dialect.Delta
	// hosted says that there are others too, whose calls only the engine's own route can write.
	hosted bool

	calling bool
	call    dialect.Delta
	// These wait for the call's end: a custom tool's arguments, which hold its input, and text that came meanwhile.
	arguments, text []byte
}

func (t *tools) read(r *prompt.Request) {
	t.named = map[string]dialect.Delta{}
	for tool := range r.Get("tools").Elements() {
		kind, name := tool.Get("type").Text(), strings.Clone(tool.Get("name").Text())
		if kind == "function" || kind == "custom" {
			t.named[name] = dialect.Delta{Name: name, Custom: kind == "custom"}
			continue
		}
		t.hosted = true
		for inner := range tool.Get("tools").Elements() {
			if own := strings.Clone(inner.Get("name").Text()); kind == "namespace" {
				t.named[name+"__"+own] = dialect.Delta{Name: own, Namespace: name, Custom: inner.Get("type").Text() == "custom"}
			}
		}
	}
}

// translate appends what the client gets now for a delta.
func (t *tools) translate(dst []dialect.Delta, d dialect.Delta) ([]dialect.Delta, error) {
	switch {
	case len(t.arguments)+len(t.text) > maxDeferred:
		return dst, ErrDiverged
	case d.Kind == dialect.Text && t.calling:
		t.text = append(t.text, d.Text...)
		return dst, nil
	case d.Kind != dialect.Call:
		return append(t.flush(dst), d), nil
	case d.Starts:
		tool, known := t.named[d.Name]
		if d.Name == "" || t.hosted && !known {
			return dst, ErrDiverged
		}
		if dst = t.flush(dst); known {
			d.Name, d.Namespace, d.Custom = tool.Name, tool.Namespace, tool.Custom
		}
		t.calling, t.call = true, dialect.Delta{Kind: dialect.Call, Call: d.Call, Custom: d.Custom}
	case !t.calling || d.Call != t.call.Call:
		return dst, ErrDiverged
	default:
		d.Name = ""
	}
	if t.call.Custom {
		t.arguments, d.Text = append(t.arguments, d.Text...), ""
		if !d.Starts {
			return dst, nil
		}
	}
	return append(dst, d), nil
}

// flush appends what has waited for the end of a call.
func (t *tools) flush(dst []dialect.Delta) []dialect.Delta {
	if input := t.call; len(t.arguments) > 0 {
		input.Text = string(t.arguments) // Engines pass on arguments that are not in the form that they asked for.
		if v := gjson.Get(input.Text, "input"); v.Type == gjson.String && gjson.Valid(input.Text) {
			input.Text = v.Str
		}
		dst = append(dst, input)
	}
	if len(t.text) > 0 {
		dst = append(dst, dialect.Delta{Text: string(t.text)})
	}
	t.calling, t.arguments, t.text = false, nil, nil
	return dst
}
