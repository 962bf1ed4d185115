package prompt

import (
	"slices"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

// These read the values that come of a request's JSON, whatever their types turn out to be.

func lookUp(v jinja.Value, key string) (jinja.Value, bool) {
	if d, ok := v.(*jinja.Dict); ok {
		return d.Get(key)
	}
	return nil, false
}

// entryOf returns nil unless v is a dict with that key.
func entryOf(v jinja.Value, key string) jinja.Value {
	value, _ := lookUp(v, key)
	return value
}

func entriesOf(v jinja.Value) []jinja.Entry {
	if d, ok := v.(*jinja.Dict); ok {
		return d.Entries()
	}
	return nil
}

func itemsOf(v jinja.Value) []jinja.Value {
	if list, ok := v.(*jinja.List); ok {
		return list.Items
	}
	return nil
}

// stringOf returns "" for anything but a string.
func stringOf(v jinja.Value) string {
	if text, _ := v.(*jinja.Text); text != nil {
		return text.String()
	}
	return ""
}

func isDict(v jinja.Value) bool {
	_, ok := v.(*jinja.Dict)
	return ok
}

func isBlank(text *jinja.Text) bool { return text == nil || text.Size() == 0 }

// functionsOf returns the definition inside each tool.
func functionsOf(tools *jinja.List) (functions []*jinja.Dict) {
	if tools != nil {
		for _, tool := range tools.Items {
			functions = append(functions, entryOf(tool, "function").(*jinja.Dict))
		}
	}
	return functions
}

func lastIndex[T any](items []T, matches func(T) bool) int {
	for i, item := range slices.Backward(items) {
		if matches(item) {
			return i
		}
	}
	return -1
}
