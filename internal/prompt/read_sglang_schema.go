package prompt

import (
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

// mendSchemas changes the tools' parameters as SGLang does before it checks them.
func (w *workspace) mendSchemas() {
	if w.tools == nil {
		return
	}
	for _, tool := range w.tools.Items {
		root, ok := entryOf(entryOf(tool, "function"), "parameters").(*jinja.Dict)
		if !ok {
			continue
		}
		buried := false
		walkSchema(root, true, func(schema *jinja.Dict) {
			w.mendType(schema)
			buried = buried || schema != root && (entryOf(schema, "$defs") != nil || entryOf(schema, "definitions") != nil)
		})
		if buried {
			w.hoistDefinitions(root, "$defs")
			w.hoistDefinitions(root, "definitions")
		}
	}
}

// walkSchema visits a schema, or a list of them, and every schema inside.
func walkSchema(v jinja.Value, withDefinitions bool, visit func(*jinja.Dict)) {
	switch v := v.(type) {
	case *jinja.List:
		for _, item := range v.Items {
			walkSchema(item, withDefinitions, visit)
		}
	case *jinja.Dict:
		visit(v)
		for _, e := range v.Entries() {
			switch e.Key {
			case "anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties", "not", "if", "then", "else",
				"contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties":
				walkSchema(e.Value, withDefinitions, visit)
			case "$defs", "definitions", "properties", "patternProperties", "dependentSchemas":
				if named, ok := e.Value.(*jinja.Dict); ok && (withDefinitions || e.Key != "$defs" && e.Key != "definitions") {
					for _, inner := range named.Entries() {
						walkSchema(inner.Value, withDefinitions, visit)
					}
				}
			}
		}
	}
}

func (w *workspace) mendType(schema *jinja.Dict) {
	switch given := entryOf(schema, "type").(type) {
	case *jinja.Text:
		if name := jsonType(given.String()); name != given.String() {
			schema.Set("type", w.Text(name))
		}
	case *jinja.List:
		const types = 7 // SGLang refuses a list that names more than JSON has.
		var names []string
		for _, item := range given.Items {
			if text, ok := item.(*jinja.Text); ok && len(names) < types && !slices.Contains(names, jsonType(text.String())) {
				names = append(names, jsonType(text.String()))
			}
		}
		given.Items = given.Items[:0]
		for _, name := range names {
			given.Items = append(given.Items, w.Text(name))
		}
	}
}

// jsonType returns JSON's name for a type of Python or SQL, such as list[str] or varchar(255).
func jsonType(name string) string {
	base, _, _ := strings.Cut(name, "(")
	switch base = strings.ToLower(strings.TrimSpace(base)); base {
	case "null", "boolean", "object", "array", "number", "string", "integer":
		return base
	case "str", "text", "varchar", "char", "enum", "uuid", "date", "datetime", "time", "timestamp", "binary", "blob", "bytea", "bytes", "varbinary":
		return "string"
	case "bool":
		return "boolean"
	case "bigint", "smallint", "tinyint":
		return "integer"
	case "double", "decimal", "real", "numeric":
		return "number"
	case "arr", "tuple", "set":
		return "array"
	case "map":
		return "object"
	}
	if end := strings.IndexAny(base, "0123456789[< \t"); end >= 0 {
		base = base[:end]
	}
	switch base {
	case "int", "uint", "long", "short", "unsigned":
		return "integer"
	case "num", "float":
		return "number"
	case "list":
		return "array"
	case "dict":
		return "object"
	}
	return name
}

// hoistDefinitions copies to the root those definitions that lie deeper, but are referred to as if they lay there.
func (w *workspace) hoistDefinitions(root *jinja.Dict, key string) {
	if _, given := root.Get(key); given {
		return
	}
	found, scoped := w.Dict(0), false
	walkSchema(root, true, func(schema *jinja.Dict) {
		scoped = scoped || schema != root && (entryOf(schema, "$id") != nil || entryOf(schema, "id") != nil)
		if definitions, ok := entryOf(schema, key).(*jinja.Dict); ok {
			for _, e := range definitions.Entries() {
				found.Set(e.Key, e.Value)
			}
		}
	})
	reached := map[string]bool{}
	for pending := []jinja.Value{root}; len(pending) > 0 && !scoped; pending = pending[1:] {
		walkSchema(pending[0], false, func(schema *jinja.Dict) {
			if ref, ok := entryOf(schema, "$ref").(*jinja.Text); ok && ref.HasPrefix("#/"+key+"/") {
				if name := strings.SplitN(ref.String(), "/", 4)[2]; !reached[name] {
					reached[name], pending = true, append(pending, entryOf(found, name))
				}
			}
		})
	}
	needed := w.Dict(0)
	for _, e := range found.Entries() {
		if reached[e.Key] {
			needed.Set(e.Key, e.Value)
			root.Set(key, needed)
		}
	}
}
