package prompt

import (
	"bytes"
	"errors"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

// A harmonyTool is a function that the model may call.
type harmonyTool struct {
	name, description *jinja.Text
	parameters        jinja.Value // its JSON schema, or nil
}

// A typeScript writes tools as Harmony shows them to the model.
type typeScript struct {
	*jinja.Arena
	out []byte
	// limit bounds out, as each level of a schema indents every line below it.
	limit int
	json  serdeJSON
}

var errDeepSchema = errors.New("the tools' schemas are nested too deeply for their size")

func (s *typeScript) write(texts ...string) {
	for _, text := range texts {
		s.out = append(s.out, text...)
	}
}

func (s *typeScript) indent(spaces int) {
	for range spaces {
		s.out = append(s.out, ' ')
	}
}

// comment writes a line of comment, if v is a string.
func (s *typeScript) comment(indent int, v jinja.Value) bool {
	text, ok := v.(*jinja.Text)
	if ok {
		s.indent(indent)
		s.write("// ", text.String(), "\n")
	}
	return ok
}

func sameText(a, b jinja.Value) bool {
	x, isText := a.(*jinja.Text)
	y, alsoText := b.(*jinja.Text)
	return isText && alsoText && x.String() == y.String()
}

func (s *typeScript) namespace(tools []harmonyTool) error {
	s.write("# Tools\n\n## functions\n\nnamespace functions {\n\n")
	for _, tool := range tools {
		for line := range strings.Lines(tool.description.String()) {
			if bare, ended := strings.CutSuffix(line, "\n"); ended {
				line = strings.TrimSuffix(bare, "\r")
			}
			s.write("// ", line, "\n")
		}
		s.write("type ", tool.name.String(), " = (")
		if tool.parameters != nil {
			s.write("_: ")
			s.schema(tool.parameters, 0)
		}
		s.write(") => any;\n\n")
	}
	if s.write("} // namespace functions"); len(s.out) > s.limit {
		return errDeepSchema
	}
	return nil
}

// schema writes a type. Harmony knows neither anyOf nor $ref, and calls them any.
func (s *typeScript) schema(v jinja.Value, indent int) {
	if variants, ok := entryOf(v, "oneOf").(*jinja.List); ok {
		for _, variant := range variants.Items {
			s.write("\n")
			s.variant(variant, indent, entryOf(variant, "description"), true)
		}
		return
	}
	if s.union(itemsOf(entryOf(v, "type")), func(name string) {
		if name == "integer" {
			name = "number"
		}
		s.write(name)
	}) {
		return
	}
	kind := ""
	if text, ok := entryOf(v, "type").(*jinja.Text); ok {
		kind = text.String()
	}
	switch kind {
	case "object":
		s.object(v, indent)
	case "string":
		if !s.union(itemsOf(entryOf(v, "enum")), func(name string) { s.write(`"`, name, `"`) }) {
			s.write(kind)
		}
	case "number", "integer":
		s.write("number")
	case "boolean":
		s.write(kind)
	case "array":
		if items, ok := lookUp(v, "items"); ok {
			s.schema(items, indent)
			s.write("[]")
		} else {
			s.write("Array<any>")
		}
	default:
		s.write("any")
	}
}

// union writes the strings among items with bars between them, and reports whether there were any.
func (s *typeScript) union(items []jinja.Value, write func(string)) (found bool) {
	for _, item := range items {
		if text, ok := item.(*jinja.Text); ok {
			if found {
				s.write(" | ")
			}
			write(text.String())
			found = true
		}
	}
	return found
}

// nullable is schema, with null added to a nullable type whose text lacks that word.
func (s *typeScript) nullable(v jinja.Value, indent int) {
	start := len(s.out)
	s.schema(v, indent)
	if entryOf(v, "nullable") == true && bytes.LastIndex(s.out[start:], []byte("null")) < 0 {
		s.write(" | null")
	}
}

// variant writes one choice of a oneOf. Only a property's own choices show an enum's default bare.
func (s *typeScript) variant(v jinja.Value, indent int, description jinja.Value, nested bool) {
	if len(s.out) > s.limit {
		return
	}
	s.indent(indent)
	s.write(" | ")
	s.nullable(v, indent+3)
	before := " // "
	if text, ok := description.(*jinja.Text); ok {
		s.write(before, text.String())
		before = " "
	}
	s.defaultOf(v, before, nested)
}

// defaultOf writes before and then v's default, and reports whether it has one.
func (s *typeScript) defaultOf(v jinja.Value, before string, enumAsJSON bool) bool {
	value, ok := lookUp(v, "default")
	if !ok {
		return false
	}
	s.write(before, "default: ")
	switch text, isText := value.(*jinja.Text); {
	case isText && len(itemsOf(entryOf(v, "enum"))) == 0:
		s.write(`"`, text.String(), `"`)
	case isText && !enumAsJSON:
		s.write(text.String())
	default:
		s.out = s.json.append(s.out, value)
	}
	return true
}

func (s *typeScript) object(v jinja.Value, indent int) {
	s.comment(indent, entryOf(v, "description"))
	s.write("{\n")
	if properties, ok := entryOf(v, "properties").(*jinja.Dict); ok {
		names := itemsOf(entryOf(v, "required"))
		required := s.Dict(len(names))
		for _, name := range names {
			if text, ok := name.(*jinja.Text); ok {
				required.Set(text.String(), nil)
			}
		}
		for _, property := range properties.Entries() {
			colon := "?:"
			if _, ok := required.Get(property.Key); ok {
				colon = ":"
			}
			if len(s.out) <= s.limit {
				s.property(property.Key, colon, property.Value, indent)
			}
		}
	}
	s.indent(indent)
	s.write("}")
}

func (s *typeScript) property(name, colon string, v jinja.Value, indent int) {
	if s.comment(indent, entryOf(v, "title")) {
		s.indent(indent)
		s.write("//\n")
	}
	description := entryOf(v, "description")
	oneOf, hasOneOf := lookUp(v, "oneOf")
	if !hasOneOf {
		s.comment(indent, description)
	}
	for i, example := range itemsOf(entryOf(v, "examples")) {
		if i == 0 {
			s.comment(indent, s.Text("Examples:"))
		}
		if text, ok := example.(*jinja.Text); ok && len(s.out) <= s.limit {
			s.indent(indent)
			s.write(`// - "`, text.String(), "\"\n")
		}
	}
	variants, ok := oneOf.(*jinja.List)
	if !ok {
		s.indent(indent)
		s.write(name, colon, " ")
		s.nullable(v, indent+4)
		if s.write(","); !hasOneOf {
			s.defaultOf(v, " // ", false)
		}
		s.write("\n")
		return
	}
	repeated := len(variants.Items) > 0 && sameText(description, entryOf(variants.Items[0], "description"))
	described := !repeated && s.comment(indent, description)
	if s.indent(indent); s.defaultOf(v, "// ", false) {
		s.write("\n")
		s.indent(indent)
	}
	s.write(name, colon, "\n")
	for i, variant := range variants.Items {
		own := entryOf(variant, "description")
		if i == 0 && described || sameText(own, description) {
			own = nil
		}
		s.variant(variant, indent, own, false)
		s.write("\n")
	}
	s.indent(indent)
	s.write(",\n")
}
