package main

import (
	"bytes"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestReadersNoticeAnyLostOrRepeatedEvent(t *testing.T) {
	engine, err := mock.Start(mock.Config{NoDelay: true, NoEvents: true})
	if err != nil {
		t.Fatal(err)
	}
	defer engine.Close()
	for i, api := range apis {
		resp, err := http.Post(engine.URL()+api.path, "application/json", bytes.NewReader((&session{task: 3, api: i}).body()))
		if err != nil {
			t.Fatal(err)
		}
		text, _ := io.ReadAll(resp.Body)
		resp.Body.Close()
		want, err := readTurn(bytes.NewReader(text), api.newReader())
		if err != nil || want.parts[0].kind != reasoningPart || want.parts[len(want.parts)-1].kind != callPart {
			t.Fatalf("%s gives %q and %v", api.name, want.parts, err)
		}
		events := strings.SplitAfter(string(text), "\n\n")
		for n, event := range events[:len(events)-1] {
			for _, copies := range []int{0, 2} {
				changed := strings.Join(events[:n], "") + strings.Repeat(event, copies) + strings.Join(events[n+1:], "")
				if got, err := readTurn(strings.NewReader(changed), api.newReader()); err == nil && got.ending == want.ending && slices.Equal(got.parts, want.parts) {
					t.Errorf("%s passes with %d of %s", api.name, copies, event)
				}
			}
		}
	}
}
