package engine

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"unicode/utf8"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// anyReplies is an engine with no socket. It has one reply for its models, one
// for its metrics and loads, and one for every other route.
type anyReplies struct{ models, loads, other string }

func (a anyReplies) RoundTrip(r *http.Request) (*http.Response, error) {
	reply := httptest.NewRecorder()
	switch r.URL.Path {
	case "/v1/models":
		reply.Body.WriteString(a.models)
	case "/metrics", "/metrics/", "/v1/loads", "/slots":
		reply.Body.WriteString(a.loads)
	default:
		reply.Body.WriteString(a.other)
	}
	return reply.Result(), nil
}

// FuzzProbe checks that whatever an engine says of itself is in range, and fit for a metric's label.
func FuzzProbe(f *testing.F) {
	system := net.DefaultResolver
	f.Cleanup(func() { net.DefaultResolver = system })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("made-up names are not looked up")
	}}
	f.Add("[{\"id\":\"Latin-1: \xe9\"}]", "", "")
	f.Add(vllm["/v1/models"], vllmPage, vllm["/kv_event_sources"])
	f.Add(sglang["/v1/models"], sglang["/v1/loads"], sglang["/server_info"])
	f.Add(sglang["/v1/models"], `{"timestamp":"2026-12-30T08:01:25.5+00:00","process_start_time":1,"loads":[{}]}`,
		`{"chat_template":"chatml","nnodes":2,"dp_size":2,"kv_events":{},"internal_states":[{"memory_usage":{"token_capacity_swa":1,"token_capacity_window":{"window_127":1}}}]}`)
	f.Add(llama["/v1/models"], llama["/slots"], llama["/props"])
	f.Add(`[{"id":"m:latest"}]`, "", `{"version":"1"}`)
	f.Fuzz(func(t *testing.T, models, loads, other string) {
		client := NewClient(must(ParseSpec(remote)), &http.Client{Transport: anyReplies{models, loads, other}})
		info, err := client.Probe(t.Context())
		if err != nil {
			return
		}
		if min(info.BlockSize, info.CapacityTokens, info.Slots, info.Ranks-1, len(info.Models)-1) < 0 || info.Ranks > gauge.MaxRanks || len(info.Sources) > info.Ranks {
			t.Fatalf("got %+v", info)
		}
		for _, model := range info.Models {
			if model.MaxContext < 0 || !utf8.ValidString(model.ID) || !utf8.ValidString(model.Parent) {
				t.Fatalf("got the model %q of %q, with a context of %d", model.ID, model.Parent, model.MaxContext)
			}
		}
		ranks, _ := client.Loads(t.Context())
		for _, load := range ranks {
			if min(load.Running, load.Waiting) < 0 || load.Rank >= gauge.MaxRanks || load.KVUsage != -1 && load.KVUsage != share(load.KVUsage) {
				t.Fatalf("got %+v", load)
			}
		}
	})
}
