package proxy

import (
	"context"
	"log/slog"
	"strings"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
)

// maxTextBytes bounds a client's or an engine's text in a log line or a span.
const maxTextBytes = 256

// logAccess writes the request's line. What is not known is left out.
func logAccess(log *slog.Logger, r *dispatch.Report, traceID, client string) {
	since := func(key string, t time.Time) slog.Attr {
		return slog.Float64(key, float64(t.Sub(r.Arrived).Microseconds())/1000)
	}
	attrs := append(make([]slog.Attr, 0, 20), slog.String("request_id", r.ID))
	if traceID != "" {
		attrs = append(attrs, slog.String("trace_id", traceID))
	}
	attrs = append(attrs, slog.String("client", client), slog.String("route", r.Route), slog.Int("status", r.Status), since("duration_ms", r.Ended))
	if r.Request != nil && r.Request.Model != "" {
		attrs = append(attrs, slog.String("model", clip(r.Request.Model)))
	}
	for _, name := range [...][2]string{{"alias", r.Alias}, {"class", r.Class}, {"key", r.Key}, {"tenant", r.Tenant}} {
		if name[1] != "" {
			attrs = append(attrs, slog.String(name[0], clip(name[1])))
		}
	}
	if r.Worker != "" {
		attrs = append(attrs, slog.String("worker", r.Worker), since("wait_ms", r.Placed))
	}
	if r.PrefillWorker != "" {
		attrs = append(attrs, slog.String("prefill_worker", r.PrefillWorker))
	}
	if !r.FirstToken.IsZero() {
		attrs = append(attrs, since("ttft_ms", r.FirstToken))
	}
	for _, count := range counts(r) {
		if count.value >= 0 {
			attrs = append(attrs, slog.Int(count.logKey, count.value))
		}
	}
	log.LogAttrs(context.Background(), slog.LevelInfo, "request", attrs...)
}

// A count is a figure of a request, under its names in the log and in a span. It is -1 if there is none.
type count struct {
	logKey, spanKey string
	value           int
}

func counts(r *dispatch.Report) [7]count {
	prompt, predicted, fetched := r.PromptTokens, -1, 0
	if r.Reservation != nil && r.Reservation.PromptTokens > 0 {
		fetched = r.Reservation.Computes().FetchedTokens
		if predicted = r.Reservation.Computes().ExpectedTokens(); prompt < 0 {
			prompt = r.Reservation.PromptTokens
		}
	}
	positive := func(n int) int {
		if n == 0 {
			return -1
		}
		return n
	}
	return [...]count{
		{"prompt_tokens", "gen_ai.usage.input_tokens", prompt},
		{"predicted_tokens", predictedKey, predicted},
		{"fetched_tokens", fetchedKey, positive(fetched)},
		{"cached_tokens", "gen_ai.usage.cache_read.input_tokens", r.CachedTokens},
		{"output_tokens", "gen_ai.usage.output_tokens", positive(r.OutputTokens)},
		{"retries", "stoker.retries", positive(r.Retries)},
		{"migrations", "stoker.migrations", positive(r.Migrations)},
	}
}

// clip bounds outside text, and makes it UTF-8: one bad string would spoil a whole batch of spans.
func clip(text string) string {
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), maxTextBytes)], "\ufffd"))
}
