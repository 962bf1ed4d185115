package prompt

import (
	"encoding/json/jsontext"
	"slices"
	"unsafe"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// A Field is a member of a body's top level. Its value is JSON, or empty for a member that is to be left out.
type Field struct{ Name, Value string }

// Get returns a member of the body's top level.
func (r *Request) Get(name string) jsonscan.Value { return r.body.Get(name) }

// Size returns the length of the body.
func (r *Request) Size() int {
	if r.form != nil {
		return len(r.form.text)
	}
	return len(r.body.Raw())
}

// Fingerprint is the same for bodies that differ only in the id which a client may give each try:
// vLLM's request_id, or SGLang's rid.
func (r *Request) Fingerprint(seed uint64) uint64 {
	if r.form != nil {
		return seed + r.form.digest
	}
	for name, value := range r.body.Members() {
		if name != "request_id" && name != "rid" {
			seed = xxh3.HashStringSeed(value.Raw(), seed+xxh3.HashString(name))
		}
	}
	return seed
}

// AppendWith appends the body with these fields in place of any of their names. Of two fields with one name the last counts.
// Every other value keeps its bytes and its order.
func (r *Request) AppendWith(dst []byte, fields ...Field) []byte {
	if r.form != nil {
		return r.form.appendWith(dst, fields)
	}
	dst = append(slices.Grow(dst, len(r.body.Raw())), '{')
	add := func(name, value string) {
		if dst[len(dst)-1] != '{' {
			dst = append(dst, ',')
		}
		dst = append(append(append(dst, Quote(name)...), ':'), value...)
	}
	for name, value := range r.body.Members() {
		if !slices.ContainsFunc(fields, func(f Field) bool { return f.Name == name }) {
			add(name, value.Raw())
		}
	}
	for i, f := range fields {
		if f.Value != "" && !slices.ContainsFunc(fields[i+1:], func(later Field) bool { return later.Name == f.Name }) {
			add(f.Name, f.Value)
		}
	}
	return append(dst, '}')
}

// Renamed returns the request for another model, and its body, which it appends to an empty dst. No byte changes
// but those of the name, and none at all if the body has no place for one.
func (r *Request) Renamed(dst []byte, model string) (*Request, []byte, error) {
	name := Quote(model)
	if r.form != nil {
		dst = r.AppendWith(dst, Field{"model", name})
		renamed, f := *r, *r.form
		f.text = unsafe.String(unsafe.SliceData(dst), len(dst))
		f.modelEnd += len(dst) - len(r.form.text)
		renamed.Model, renamed.form = model, &f
		return &renamed, dst, nil
	}
	dst, rest := slices.Grow(dst, len(r.text)+len(name)), r.text
	if old := r.body.Get("model").Raw(); old != "" {
		start := int(uintptr(unsafe.Pointer(unsafe.StringData(old))) - uintptr(unsafe.Pointer(unsafe.StringData(r.text))))
		dst, rest = append(append(dst, r.text[:start]...), name...), r.text[start+len(old):]
	}
	dst = append(dst, rest...)
	renamed, err := Parse(r.route, dst)
	if err == nil {
		renamed.Model, renamed.Trial = model, r.Trial
	}
	return renamed, dst, err
}

// MayAskForUsage reports whether asking for usage would only add a last chunk to the stream.
func (r *Request) MayAskForUsage() bool {
	options := r.body.Get("stream_options")
	return !r.IncludeUsage && (!options.Present() || options.Kind() == jsonscan.Object) && !options.Get("continuous_usage_stats").Present()
}

// AskingForUsage returns the body's stream_options, with include_usage set.
func (r *Request) AskingForUsage() Field {
	options := Request{body: r.body.Get("stream_options")}
	return Field{"stream_options", string(options.AppendWith(nil, Field{"include_usage", "true"}))}
}

// Quote returns text as a JSON string.
func Quote(text string) string {
	quoted, _ := jsontext.AppendQuote(nil, text) // It replaces invalid UTF-8, and says so.
	return string(quoted)
}
