package server_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestMetricsByModel(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 1, mock.Config{Speedup: 1})
	_, others := startMocks(t, 1, mock.Config{Model: "other"})
	r := start(t, append(others, urls...))
	const own = `model="` + builtin.Model + `"`
	r.do(http.MethodPost, urls[0]+"/v1/load_lora_adapter", object{"lora_name": "tuned", "lora_path": "/tuned"})
	r.ok(chatPath, with(with(with(chat("hi"), "stream", true), "max_tokens", 30), "model", "tuned"))
	r.ok(chatPath, with(chat("hi"), "model", "other"))
	r.post(chatPath, with(chat("hi"), "model", "made-up"))
	r.await("the reports", func() bool { return r.metric("stoker_model_requests_total") == 3 })
	for name, want := range map[string]float64{
		"requests_total": 1, "ready_workers": 1, "time_to_first_token_seconds_count": 1, "request_duration_seconds_count": 1, "wait_seconds_count": 1,
	} {
		if got := r.metric("stoker_model_"+name, own); got != want {
			t.Errorf("%s is %v, want %v", name, got, want)
		}
	}
	if n := r.metric("stoker_model_time_between_tokens_seconds_count", own); n < 1 || n > 29 {
		t.Errorf("30 tokens had %v times between them", n)
	}
	for line := range strings.Lines(r.do(http.MethodGet, r.AdminURL+"/metrics", nil).body) {
		if strings.Contains(line, "made-up") || strings.HasPrefix(line, "stoker_model_") && strings.Contains(line, "tuned") {
			t.Errorf("a client's name or an adapter has the series %s", line)
		}
	}

	engines[0].Close()
	r.await("the model to be down", func() bool { return r.metric("stoker_model_ready_workers", own) == 0 })
	r.do(http.MethodDelete, r.AdminURL+"/workers/"+id(urls[0]), nil)
	r.post(chatPath, chat("hi"))
	r.await("the failure, under its model", func() bool { return r.metric("stoker_model_requests_total", own, `code="503"`) == 1 })
	if page := r.do(http.MethodGet, r.AdminURL+"/metrics", nil).body; !strings.Contains(page, "stoker_model_ready_workers{"+own+"} 0\n") {
		t.Error("a model whose worker has left has no series")
	}
}
