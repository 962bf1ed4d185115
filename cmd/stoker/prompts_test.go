package main

import (
	"maps"
	"strings"
	"testing"
)

func TestTemplateDefaults(t *testing.T) {
	for text, want := range map[string]map[string]string{
		`{"a":"x=y"}`:                        {"": `{"a":"x=y"}`},
		` org/m = { "a": false } `:           {"org/m": `{ "a": false }`},
		`m={"a": "} n="} n={"b": 1} {"c":2}`: {"m": `{"a": "} n="}`, "n": `{"b": 1}`, "": `{"c":2}`},
	} {
		if got, err := templateDefaults([]string{text}); err != nil || !maps.Equal(got, want) {
			t.Errorf("%s: got %v, %v", text, got, err)
		}
	}
	for text, fault := range map[string]string{
		``: "not a JSON object", `{enable_thinking:false}`: "single quotes", `{"a":False}`: "not a JSON object", `enable_thinking=false`: "not a JSON object",
		`{"a":1,"a":2}`: "not a JSON object", `{} x`: "not a JSON object", `{} {}`: "the second",
	} {
		if _, err := templateDefaults([]string{text}); err == nil || !strings.Contains(err.Error(), fault) {
			t.Errorf("%s: got %v, want %q", text, err, fault)
		}
	}
}
