package main

import (
	"reflect"
	"testing"

	"github.com/stoker-llm/stoker/internal/server"
)

func TestServeWithNoFlagsRunsTheDefaultConfig(t *testing.T) {
	var root cli
	parser, err := newParser(&root)
	if err == nil {
		_, err = parser.Parse([]string{"serve"})
	}
	if err != nil {
		t.Fatal(err)
	}
	want := server.DefaultConfig()
	got, err := root.Serve.config(t.Context(), want.Log)
	// The seed is random, and the list of watched files is empty.
	got.Route.Seed, got.Files = 0, nil
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
}
