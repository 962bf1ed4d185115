package openapi_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"

	"github.com/getkin/kin-openapi/openapi3"

	"github.com/stoker-llm/stoker/internal/store/control"
)

// An api is one admin port.
type api struct {
	title, address string
	operations     []operation
}

type operation struct {
	pattern     string // As http.ServeMux has it.
	id, summary string
	open        bool // It needs no token.
	parameters  []*openapi3.Parameter
	// body is a value of the request's type, or nil.
	body         any
	optionalBody bool
	example      string
	replies      []reply
}

type reply struct {
	status      int
	description string
	// body is a value of the reply's type, a media, an either, or nil.
	body any
}

type (
	media  string // The type of a body that is not JSON.
	either []any
)

func refusal(status int, description string) reply { return reply{status, description, Failure{}} }

func path(name, description string) *openapi3.Parameter {
	return openapi3.NewPathParameter(name).WithDescription(description).WithSchema(openapi3.NewStringSchema())
}

func query(name, description string) *openapi3.Parameter {
	return openapi3.NewQueryParameter(name).WithDescription(description).WithSchema(openapi3.NewStringSchema())
}

// route returns a ServeMux pattern as OpenAPI has it.
func route(pattern string) (method, path string) {
	method, path, _ = strings.Cut(strings.NewReplacer("{$}", "", "...}", "}").Replace(pattern), " ")
	return method, path
}

// generate returns the port's file.
func (a api) generate() ([]byte, error) {
	schemas := schemaSet{}
	token := openapi3.NewSecurityScheme().WithType("http").WithScheme("bearer").WithDescription("The value of --admin-token. A port with no token serves only loopback.")
	doc := openapi3.T{
		OpenAPI:    "3.0.3",
		Info:       &openapi3.Info{Title: a.title, Version: "1", Description: "Later releases may add routes, fields and values."},
		Servers:    openapi3.Servers{{URL: "/", Description: "The admin port, by default " + a.address + "."}},
		Components: &openapi3.Components{Schemas: openapi3.Schemas(schemas), SecuritySchemes: openapi3.SecuritySchemes{"token": {Value: token}}},
		Security:   openapi3.SecurityRequirements{{"token": {}}, {}},
	}
	for _, o := range a.operations {
		op := &openapi3.Operation{OperationID: o.id, Summary: o.summary}
		for _, parameter := range o.parameters {
			op.AddParameter(parameter)
		}
		if o.body != nil {
			content := schemas.content(o.body)
			content.Get("application/json").Example = json.RawMessage(o.example)
			op.RequestBody = &openapi3.RequestBodyRef{Value: &openapi3.RequestBody{Required: !o.optionalBody, Content: content}}
		}
		if o.open {
			op.Security = &openapi3.SecurityRequirements{}
		} else {
			o.replies = append(o.replies, refusal(401, "The token is missing or wrong."), refusal(403, "Another site's page made the request."))
		}
		op.Responses = openapi3.NewResponsesWithCapacity(len(o.replies))
		for _, r := range o.replies {
			op.AddResponse(r.status, openapi3.NewResponse().WithDescription(r.description).WithContent(schemas.content(r.body)))
		}
		method, path := route(o.pattern)
		doc.AddOperation(path, method, op)
	}
	text, err := json.MarshalIndent(&doc, "", "  ")
	return append(text, '\n'), err
}

// A schemaSet gathers a schema for each struct that has a name.
type schemaSet openapi3.Schemas

func (set schemaSet) content(body any) openapi3.Content {
	switch body := body.(type) {
	case nil:
		return nil
	case media:
		return openapi3.Content{string(body): openapi3.NewMediaType()}
	case either:
		var choice openapi3.Schema
		for _, one := range body {
			choice.OneOf = append(choice.OneOf, set.of(reflect.TypeOf(one)))
		}
		return openapi3.NewContentWithJSONSchema(&choice)
	}
	return openapi3.NewContentWithJSONSchemaRef(set.of(reflect.TypeOf(body)))
}

func (set schemaSet) of(t reflect.Type) *openapi3.SchemaRef {
	hash := openapi3.NewStringSchema().WithPattern(`^[0-9]{1,20}$`)
	switch zero := reflect.Zero(t); {
	case t == reflect.TypeFor[control.Hash]():
		return hash.NewRef()
	case t == reflect.TypeFor[hashInput]():
		return openapi3.NewOneOfSchema(hash, openapi3.NewIntegerSchema().WithMin(0)).NewRef()
	case t == reflect.TypeFor[anyObject]():
		return openapi3.NewObjectSchema().WithAnyAdditionalProperties().NewRef()
	case zero.CanInt() || zero.CanUint():
		return openapi3.NewInt64Schema().NewRef()
	case zero.CanFloat():
		return openapi3.NewFloat64Schema().WithFormat("double").NewRef()
	}
	switch t.Kind() {
	case reflect.String:
		return openapi3.NewStringSchema().NewRef()
	case reflect.Bool:
		return openapi3.NewBoolSchema().NewRef()
	case reflect.Pointer:
		return set.of(t.Elem())
	case reflect.Slice:
		list := openapi3.NewArraySchema()
		list.Items = set.of(t.Elem())
		return list.NewRef()
	case reflect.Struct:
		object := openapi3.NewObjectSchema()
		set.addFields(object, t)
		if t.Name() == "" {
			return object.NewRef()
		}
		object.Description = descriptions[schemaName(t)]
		set[schemaName(t)] = object.NewRef()
		return openapi3.NewSchemaRef("#/components/schemas/"+schemaName(t), object)
	}
	panic(fmt.Sprint("no schema for ", t))
}

func schemaName(t reflect.Type) string { return cmp.Or(schemaNames[t.String()], t.Name()) }

func (set schemaSet) addFields(object *openapi3.Schema, t reflect.Type) {
	for field := range t.Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case field.Anonymous && name == "":
			set.addFields(object, field.Type)
		case field.IsExported() && name != "-":
			property, always := set.of(field.Type), !strings.Contains(options, "omit")
			if property.Ref == "" { // In OpenAPI 3.0, a reference has nothing beside it.
				property.Value.Description = descriptions[schemaName(t)+"."+name]
				property.Value.Nullable = always && field.Type.Kind() == reflect.Pointer
			}
			object.Properties[name] = property
			if always {
				object.Required = append(object.Required, name)
			}
		}
	}
}
