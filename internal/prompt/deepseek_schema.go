package prompt

import (
	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

// recipeFunctions returns the chosen tools as deepseek-recipe lists them.
func (p *deepSeekWriter) recipeFunctions() []*jinja.Dict {
	functions := functionsOf(p.chosenTools())
	for i, given := range functions {
		functions[i] = p.dict("name", entryOf(given, "name"), "description", noText)
		if description := entryOf(given, "description"); description != nil {
			functions[i].Set("description", description)
		}
		parameters := entryOf(given, "parameters")
		switch strict := entryOf(given, "strict") == true; {
		case strict && parameters == nil:
			parameters = p.strictSchema(p.dict("type", p.Text("object"), "properties", nil))
		case strict:
			parameters = p.strictSchema(parameters)
		case parameters == nil:
			parameters = p.Dict(0)
		}
		functions[i].Set("parameters", parameters)
	}
	return functions
}

var numberKeywords = []string{"description", "const", "default", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}

// strictKeywords lists what a strict schema of each type keeps, in order. Other types keep only a description.
var strictKeywords = map[string][]string{
	"object":  {"properties", "additionalProperties", "required", "description", "$def"},
	"string":  {"description", "pattern", "format", "enum"},
	"array":   {"items", "description"},
	"number":  numberKeywords,
	"integer": numberKeywords,
}

// strictSchema rebuilds the parameters of a strict tool as the library does. JSON's depth bounds its own.
func (p *deepSeekWriter) strictSchema(given jinja.Value) jinja.Value {
	kind, keywords := entryOf(given, "type"), []string{"type", "description"}
	switch known := strictKeywords[stringOf(kind)]; {
	case known != nil:
		keywords = append(keywords[:1], known...)
	case kind != nil:
	case entryOf(given, "anyOf") != nil:
		keywords[0] = "anyOf"
	default:
		keywords = []string{"$ref"}
	}
	schema := p.Dict(len(keywords))
	for _, keyword := range keywords {
		switch value := entryOf(given, keyword); {
		case keyword == "additionalProperties":
			schema.Set(keyword, false)
		case keyword == "required":
			names := p.List(4)
			for _, property := range entriesOf(entryOf(given, "properties")) {
				names.Items = append(names.Items, p.Text(property.Key))
			}
			schema.Set(keyword, names)
		case keyword == "properties", keyword == "$def" && value != nil:
			inner := p.Dict(4)
			for _, entry := range entriesOf(value) {
				inner.Set(entry.Key, p.strictSchema(entry.Value))
			}
			schema.Set(keyword, inner)
		case keyword == "items":
			schema.Set(keyword, p.strictSchema(value))
		case value != nil:
			if choices, ok := value.(*jinja.List); ok && keyword == "anyOf" {
				for i, choice := range choices.Items {
					choices.Items[i] = p.strictSchema(choice)
				}
			}
			schema.Set(keyword, value)
		}
	}
	return schema
}
