package prompt

import (
	"errors"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

// A kimiTypeScript writes tools, whose keys are sorted, as Kimi K2.5 is shown them.
type kimiTypeScript struct {
	typeScript
	definitions jinja.Value // the $defs of the function being written
	err         error
}

// errNoTypeScript says that Moonshot's code gives up on a schema.
var errNoTypeScript = errors.New("the tools cannot be written in TypeScript")

// require notes a failure unless ok. Whatever else is wrong, Moonshot's code would have given up.
func (s *kimiTypeScript) require(ok bool, err error) bool {
	if !ok && (s.err == nil || errors.Is(err, errNoTypeScript)) {
		s.err = err
	}
	return ok
}

func (s *kimiTypeScript) hasRoom() bool { return s.require(len(s.out) <= s.limit, errDeepSchema) }

func (s *kimiTypeScript) namespace(tools []jinja.Value) {
	s.require(len(tools) > 0, errNoTypeScript)
	s.write("# Tools\n\n## functions\nnamespace functions {\n")
	for _, tool := range tools {
		function := entryOf(tool, "function")
		parameters := entryOf(function, "parameters")
		s.definitions = entryOf(parameters, "$defs")
		s.require(isDict(s.definitions) || !jinja.Truth(s.definitions), errNoTypeScript)
		for _, definition := range entriesOf(s.definitions) {
			s.require(isDict(definition.Value), errNoTypeScript)
			s.describe(definition.Value, 0)
			s.write("interface ", definition.Key, " ")
			s.schema(definition.Value, 0)
			s.write("\n")
		}
		s.describe(function, 0)
		s.write("type ", stringOf(entryOf(function, "name")), " = (_: ")
		s.object(parameters, 0)
		s.write(") => any;\n")
	}
	s.write("}\n")
}

// describe writes v's description as a comment, in which an empty line stays empty.
func (s *kimiTypeScript) describe(v jinja.Value, indent int) {
	description := entryOf(v, "description")
	if !jinja.Truth(description) || !s.require(stringOf(description) != "", errNoTypeScript) {
		return
	}
	for line := range strings.SplitSeq(stringOf(description), "\n") {
		if line != "" && s.hasRoom() {
			s.indent(indent)
			s.write("// ", line)
		}
		s.write("\n")
	}
}

// kimiKindOf returns the keyword that decides how a schema is written, or else the name of its one type.
func kimiKindOf(v jinja.Value) string {
	for _, keyword := range [...]string{"$ref", "anyOf", "enum"} {
		if _, ok := lookUp(v, keyword); ok {
			return keyword
		}
	}
	return stringOf(entryOf(v, "type"))
}

var kimiLimits = map[string][]string{
	"string": {"maxLength", "minLength", "pattern"}, "array": {"maxItems", "minItems"},
	"number": {"maximum", "minimum"}, "integer": {"maximum", "minimum"},
}

// document writes the comments that go before a type: its description and its limits.
func (s *kimiTypeScript) document(v jinja.Value, indent int) {
	s.describe(v, indent)
	before := "// "
	for _, keyword := range kimiLimits[kimiKindOf(v)] {
		if value, ok := lookUp(v, keyword); ok {
			if before != ", " {
				s.indent(indent)
			}
			s.write(before, keyword, ": ")
			s.python(value)
			before = ", "
		}
	}
	if before == ", " {
		s.write("\n")
	}
}

// python writes what Python's str gives.
func (s *kimiTypeScript) python(v jinja.Value) {
	switch v := v.(type) {
	case nil:
		s.write("None")
	case bool:
		s.write(map[bool]string{true: "True", false: "False"}[v])
	case *jinja.Text:
		s.write(v.String())
	case *jinja.List, *jinja.Dict:
		s.require(false, errUnknownField)
	default:
		s.dumps(v)
	}
}

func (s *kimiTypeScript) dumps(v jinja.Value) {
	if longer, err := jinja.AppendJSON(s.out, v); s.require(err == nil, errUnknownField) {
		s.out = longer
	}
}

// choices writes each item of a list, with bars between them.
func (s *kimiTypeScript) choices(list jinja.Value, write func(jinja.Value)) {
	_, isList := list.(*jinja.List)
	s.require(isList, errUnknownField)
	for i, item := range itemsOf(list) {
		if i > 0 {
			s.write(" | ")
		}
		write(item)
	}
}

var kimiTypes = map[string]string{
	"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null", "object": "{}", "array": "Array<any>",
}

func (s *kimiTypeScript) schema(v jinja.Value, indent int) {
	if !s.hasRoom() {
		return
	}
	kind, hasType := lookUp(v, "type")
	switch name := kimiKindOf(v); {
	case v == true || isDict(v) && !jinja.Truth(v):
		s.write("any")
	case v == false:
		s.write("null")
	case name == "$ref":
		s.reference(stringOf(entryOf(v, name)))
	case name == "anyOf":
		s.choices(entryOf(v, name), func(choice jinja.Value) { s.schema(choice, indent) })
	case name == "enum":
		s.enum(v)
	case name == "object":
		s.require(entryOf(v, "$defs") == nil, errUnknownField)
		s.object(v, indent)
	case name == "array":
		s.array(entryOf(v, "items"), indent)
	case name == "integer":
		s.write("number")
	case name != "":
		s.write(name)
	case s.require(hasType, errNoTypeScript):
		s.choices(kind, func(one jinja.Value) {
			s.require(kimiTypes[stringOf(one)] != "", errNoTypeScript)
			s.write(kimiTypes[stringOf(one)])
		})
	}
}

func (s *kimiTypeScript) reference(path string) {
	name := path[strings.LastIndexByte(path, '/')+1:]
	_, defined := lookUp(s.definitions, name)
	// A reference to the whole, or to a definition further in, may yet be one that Moonshot's code takes.
	if s.require(path != "#", errUnknownField) && s.require(strings.HasPrefix(path, "#/$defs/"), errNoTypeScript) {
		s.require(defined, errUnknownField)
	}
	s.write(name)
}

func (s *kimiTypeScript) enum(v jinja.Value) {
	kind := entryOf(v, "type")
	if kinds, ok := kind.(*jinja.List); ok {
		null := slices.IndexFunc(kinds.Items, func(one jinja.Value) bool { return stringOf(one) == "null" })
		if !s.require(len(kinds.Items) == 1 || len(kinds.Items) == 2 && null >= 0, errNoTypeScript) {
			return
		}
		if kind = kinds.Items[0]; null == 0 {
			kind = kinds.Items[len(kinds.Items)-1]
		}
	}
	s.choices(entryOf(v, "enum"), func(value jinja.Value) {
		text, isText := value.(*jinja.Text)
		_, isFloat := value.(float64)
		_, isBool := value.(bool)
		fits, checked := map[string]bool{"string": isText, "number": !isText, "integer": !isText && !isFloat, "boolean": isBool}[stringOf(kind)]
		if s.require(value == nil || fits || !checked, errNoTypeScript); isText {
			s.write(`"`, text.String(), `"`)
		} else {
			s.python(value)
		}
	})
}

func (s *kimiTypeScript) array(items jinja.Value, indent int) {
	if !jinja.Truth(items) {
		items = true
	}
	s.write("Array<\n")
	start := len(s.out)
	if s.document(items, indent+2); len(s.out) == start { // With no comment it takes one line.
		s.out = s.out[:start-1]
		s.schema(items, indent)
	} else {
		s.indent(indent + 2)
		s.schema(items, indent+2)
		s.write("\n")
		s.indent(indent)
	}
	s.write(">")
}

// object writes the required properties first.
func (s *kimiTypeScript) object(v jinja.Value, indent int) {
	properties, hasProperties := lookUp(v, "properties")
	names, hasRequired := lookUp(v, "required")
	_, isList := names.(*jinja.List)
	s.require(!hasProperties || isDict(properties) && (!hasRequired || names != nil), errNoTypeScript)
	s.require(!hasProperties || !hasRequired || isList, errUnknownField)
	required := s.Dict(len(itemsOf(names)))
	for _, name := range itemsOf(names) {
		_, isText := name.(*jinja.Text)
		s.require(isText, errUnknownField)
		required.Set(stringOf(name), true)
	}
	before := "{\n"
	for _, mark := range [...]string{"", "?"} {
		for _, property := range entriesOf(properties) {
			if (entryOf(required, property.Key) == nil) == (mark == "?") && s.hasRoom() {
				s.write(before)
				s.property(property.Key+mark, property.Value, indent+2)
				before = ",\n"
			}
		}
	}
	if others := entryOf(v, "additionalProperties"); others != nil {
		s.write(before)
		s.indent(indent + 2)
		if s.write("[k: string]: "); others == false {
			s.write("never")
		} else {
			s.schema(others, indent+2)
		}
		before = ",\n"
	}
	if before == "{\n" {
		s.write("{}")
		return
	}
	s.write("\n")
	s.indent(indent)
	s.write("}")
}

func (s *kimiTypeScript) property(name string, v jinja.Value, indent int) {
	s.document(v, indent)
	if value := entryOf(v, "default"); value != nil {
		s.indent(indent)
		if s.write("// Default: "); value == true || value == false {
			s.python(value)
		} else {
			s.dumps(value)
		}
		s.write("\n")
	}
	s.indent(indent)
	s.write(name, ": ")
	s.schema(v, indent)
}
