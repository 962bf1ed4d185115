package activity

import (
	"net/http"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/route"
)

type outcome uint8

const (
	served      outcome = iota
	refused             // With 429, for load or a rate limit.
	failed              // By the router or an engine.
	clientError         // Any other 4xx, or the client left.
)

var outcomeNames = [...]string{served: "served", refused: "refused", failed: "failed", clientError: "client_error"}

const statusHungUp = 499

// A decision holds the facts of one request. Of its errors it has only their kinds, as their texts may quote a prompt.
type decision struct {
	id, route, model string
	origin           dispatch.Origin
	stage            dispatch.Stage
	// arrived is a Unix time, and the others count from it. All are in microseconds.
	arrived, took, ttft, wait int64
	status                    int
	refusal                   string

	attempts, retries, migrations int
	tried                         [dispatch.MaxTries]dispatch.Try
	// counted says that the engine gave a count of cached tokens.
	counted                     bool
	cached, output, transferred int
	// placed says that the last attempt has a placement. If it was split, that is of the prefiller.
	placed bool
	placement
}

// A placement is what the router knew when it chose a worker.
type placement struct {
	candidates, occupancy int
	pinned, light, blind  bool
	// Lengths in tokens, as in route.Reservation.
	prompt, confirmed, predicted, held, elsewhere, fetched, expected int
	fetchedFrom                                                      string
	barred                                                           route.Barred
}

// take fills an empty decision from a report.
func (d *decision) take(r *dispatch.Report) {
	since := func(t time.Time) int64 {
		if t.IsZero() {
			return 0
		}
		return t.Sub(r.Arrived).Microseconds()
	}
	d.id, d.route, d.model, d.origin, d.stage, d.status, d.refusal = r.ID, r.Route, r.Model, r.Origin, r.Stage, r.Status, r.Refusal
	d.arrived, d.took, d.ttft, d.wait = r.Arrived.UnixMicro(), since(r.Ended), since(r.FirstToken), since(r.Placed)
	d.attempts, d.retries, d.migrations = r.Attempts, r.Retries, r.Migrations
	d.counted, d.cached, d.output = r.CachedTokens >= 0, r.CachedTokens, r.OutputTokens
	copy(d.tried[:], r.Tries)
	res := r.Reservation
	if res == nil || r.Attempts == 0 {
		return
	}
	if res.Prefill != nil {
		d.transferred, res = res.TransferTokens, res.Prefill
	}
	d.placed, d.placement = true, placement{
		candidates: res.Candidates, occupancy: res.Occupancy,
		pinned: r.Request.Pin != "", light: r.Request.Light, blind: res.Blind,
		prompt: res.PromptTokens, confirmed: res.ConfirmedTokens, predicted: res.PredictedTokens, held: res.HeldTokens, elsewhere: res.ElsewhereTokens,
		fetched: res.FetchedTokens, fetchedFrom: res.FetchedFrom, expected: res.ExpectedTokens(), barred: res.Barred,
	}
}

func (d *decision) tries() []dispatch.Try { return d.tried[:min(d.attempts, len(d.tried))] }

// last returns the latest attempt, or an empty one.
func (d *decision) last() *dispatch.Try { return &d.tried[max(len(d.tries())-1, 0)] }

func (d *decision) outcome() outcome {
	switch {
	case d.status == http.StatusTooManyRequests:
		return refused
	case d.status >= http.StatusInternalServerError:
		return failed
	case d.status >= http.StatusBadRequest:
		return clientError
	}
	return served
}

func (d *decision) troubled() bool {
	return d.outcome() == refused || d.outcome() == failed || d.retries > 0 || d.migrations > 0
}

// own returns the prompt tokens that the chosen worker was thought to hold, on any tier, apart from a fetch.
func (p *placement) own() int {
	if p.fetched > 0 {
		return max(p.expected-p.fetched, 0)
	}
	return max(p.predicted, p.held)
}
