package engine

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

func TestWhatACanaryShows(t *testing.T) {
	t.Parallel()
	const completions, embeddings = "/v1/completions", "/v1/embeddings"
	for name, c := range map[string]struct {
		kind     Kind
		statuses map[string]int // Any other path gives 404. A status of -1 never answers.
		body     string
		want     gauge.Verdict
	}{
		"a model that generates":         {VLLM, map[string]int{completions: 200}, "", gauge.Passed},
		"a model that pools":             {LlamaCpp, map[string]int{completions: 500, embeddings: 200}, "", gauge.Passed},
		"an error":                       {Generic, map[string]int{completions: 500}, "", gauge.Failed},
		"an error under status 200":      {VLLM, map[string]int{completions: 200}, `{"error":{"code":500}}`, gauge.Failed},
		"no choice":                      {VLLM, map[string]int{completions: 200}, `{"choices":[]}`, gauge.Failed},
		"an abort":                       {VLLM, map[string]int{completions: 200}, `{"choices":[{"finish_reason":"abort"}]}`, gauge.Failed},
		"a page in place of a reply":     {VLLM, map[string]int{completions: 200}, "<html>", gauge.Failed},
		"a known engine with no routes":  {VLLM, nil, "", gauge.Failed},
		"an unknown one":                 {Generic, map[string]int{completions: 422}, "", gauge.Unfit},
		"one that loads models as asked": {Ollama, map[string]int{completions: 200}, "", gauge.Unfit},
		"a full one":                     {SGLang, map[string]int{completions: 429}, "", gauge.Busy},
		"a hung one":                     {VLLM, map[string]int{completions: -1}, "", gauge.Unanswered},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			if rank, key := r.Header.Get(RankHeader), r.Header.Get("Authorization"); rank != "5" || key != "Bearer k" {
				t.Errorf("%s: it was sent to rank %q with %q", name, rank, key)
			}
			if c.statuses[r.URL.Path] < 0 {
				cancel()
				<-r.Context().Done()
				return
			}
			w.WriteHeader(cmp.Or(c.statuses[r.URL.Path], http.StatusNotFound))
			_, _ = io.WriteString(w, cmp.Or(c.body, `{"error":null}`))
		}))
		spec, err := ParseSpec(server.URL + ",api-key=k")
		if err != nil {
			t.Fatal(err)
		}
		info := Info{Kind: c.kind, Models: []Model{{ID: "m"}}, Ranks: 2, HeaderRank: 4}
		if got := NewClient(spec, server.Client()).Canary(ctx, &info, 1); got.Verdict != c.want {
			t.Errorf("%s: got %+v, want verdict %d", name, got, c.want)
		}
		cancel()
		server.Close()
	}
}

func TestTokenCountersShowThatARankComputes(t *testing.T) {
	loads := vllmLoads.read([]byte(`vllm:num_requests_running{engine="0"} 1
vllm:num_requests_running{engine="1"} 1
vllm:generation_tokens_total{engine="1"} 7.0
vllm:prompt_tokens_total{engine="1"} 3e+09
`), time.Time{})
	if len(loads) != 2 || loads[0].Computed != 0 || loads[1].Computed != 3e9+7+2 {
		t.Errorf("got %+v", loads)
	}
}
