package main_test

import (
	"net/http"
	"os"
	"path"
	"reflect"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/agent/wire"
)

// addFields adds the path and type of each value in a JSON text, such as "runs[].errors number".
func (s *survey) addFields(prefix, text string) {
	var walk func(path string, value gjson.Result)
	walk = func(path string, value gjson.Result) {
		switch {
		case value.IsArray():
			for _, element := range value.Array() {
				walk(path+"[]", element)
			}
		case value.IsObject():
			for name, member := range value.Map() {
				walk(join(path, name), member)
			}
		case value.IsBool():
			s.add("%s%s boolean", prefix, path)
		case value.Type != gjson.Null:
			s.add("%s%s %s", prefix, path, strings.ToLower(value.Type.String()))
		}
	}
	walk("", gjson.Parse(text))
}

func join(path, name string) string { return strings.TrimPrefix(path+"."+name, ".") }

// findAPI reads the OpenAPI file that a port serves, which unlike a reply has the fields that are left out
// when empty. The tests of package openapi tie that file to the handlers' types and to their replies.
func findAPI(s *survey, p *process) {
	api := gjson.Parse(s.get(p, "/openapi.json"))
	var walk func(prefix, field string, schema gjson.Result)
	walk = func(prefix, field string, schema gjson.Result) {
		if ref := schema.Get("$ref"); ref.Exists() {
			schema = api.Get("components.schemas." + path.Base(ref.Str))
		}
		for _, choice := range schema.Get("oneOf").Array() {
			walk(prefix, field, choice)
		}
		for name, property := range schema.Get("properties").Map() {
			walk(prefix, join(field, name), property)
		}
		for _, value := range schema.Get("enum").Array() {
			s.add("%s %s = %s", prefix, field, value)
		}
		switch kind := schema.Get("type").Str; kind {
		case "array":
			walk(prefix, field+"[]", schema.Get("items"))
		case "string", "integer", "number", "boolean":
			s.add("%s %s %s", prefix, field, kind)
		}
	}
	const body = "content.application/json.schema"
	for pattern, methods := range api.Get("paths").Map() {
		for method, operation := range methods.Map() {
			route := strings.ToUpper(method) + " " + plainRoute(pattern)
			for _, parameter := range operation.Get(`parameters.#(in="query")#`).Array() {
				walk(route+" query", parameter.Get("name").Str, parameter.Get("schema"))
			}
			walk(route+" request", "", operation.Get("requestBody."+body))
			for status, response := range operation.Get("responses").Map() {
				if status < "400" {
					walk(route+" reply", "", response.Get(body))
				} else {
					walk("error", "", response.Get(body))
				}
			}
		}
	}
}

func findRegistration(s *survey) {
	var walk func(path string, t reflect.Type)
	walk = func(path string, t reflect.Type) {
		for t.Kind() == reflect.Slice || t.Kind() == reflect.Pointer {
			t = t.Elem()
		}
		if t.Kind() != reflect.Struct {
			return
		}
		for field := range t.Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			switch {
			case field.Anonymous && name == "":
				walk(path, field.Type)
			case name != "" && name != "-":
				s.add("%s", join(path, name))
				walk(join(path, name), field.Type)
			}
		}
	}
	walk("", reflect.TypeFor[wire.Registration]())
}

func findSimOutput(s *survey) {
	sim := []string{"sim", "--json", "--workload=chat", "--requests=40", "--scale=0.1", "--workers=2"}
	s.addFields("", s.output(s.T, "", sim...))
	s.addFields("", s.output(s.T, "", append(sim, "--find=rate")...))
}

// findBenchOutput reads only the runs: whether there are notes depends on the machine's speed.
func findBenchOutput(s *survey) {
	out := s.output(s.T, "", "bench", "--json", "--url="+s.engineURL, "--workload=chat", "--requests=4", "--scale=0.1", "--speedup=1000")
	s.addFields("", gjson.Get(out, "{runs}").Raw)
}

func findDemoOutput(s *survey) {
	if testing.Short() {
		s.Skip("the demo runs in real time")
	}
	s.addFields("", s.output(s.T, "", "demo", "--exit", "--json"))
}

// findCtlOutput lists the top level of each output. Below it are the types of the admin ports' replies.
func findCtlOutput(s *survey) {
	if got := s.request(http.MethodPost, s.router.adminURL+"/workers", `{"spec":"`+startEngine(s.T)+`,id=spare"}`); got.status != http.StatusCreated {
		s.Fatalf("adding a worker gave %s", gist(got))
	}
	s.awaitReady(s.T, "spare")
	for name, lines := range map[string][]string{
		"router": {"status", "explain", "drain spare"},
		"store":  {"status", "status host", "reset all", "reset host 1"},
	} {
		for _, line := range lines {
			args := append([]string{"ctl", "--json", "--admin=" + s.processes()[name].adminURL, "--admin-token=" + deploymentKey}, strings.Fields(line)...)
			for field := range gjson.Parse(s.output(s.T, chat("Hi"), args...)).Map() {
				s.add("%s (%s) %s", line, name, field)
			}
		}
	}
}

func findTokenizeOutput(s *survey) {
	for name, request := range map[string]string{"chat": chat("Hi"), "batch": `{"prompt":["the","cat"]}`} {
		s.addFields(name+" ", s.output(s.T, request, "tokenize", "--tokenizer=stoker-mock"))
	}
}

func findTraceFields(s *survey) {
	trace, err := os.ReadFile(s.traceFile)
	if err != nil {
		s.Fatal(err)
	}
	line, _, _ := strings.Cut(string(trace), "\n")
	s.addFields("", line)
}

func findAccessLogKeys(s *survey) {
	for _, line := range s.accessLog() {
		s.addFields("", line.Raw)
	}
}
