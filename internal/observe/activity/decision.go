package activity

import (
	"net/http"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
)

// keptDecisions bounds each of the two lists.
const keptDecisions = 64

type outcome uint8

const (
	served      outcome = iota
	refused             // With 429, for load or a rate limit.
	failed              // By the router or an engine.
	clientError         // Any other 4xx, or the client left.
)

var outcomeNames = [...]string{served: "served", refused: "refused", failed: "failed", clientError: "client_error"}

// A decision holds the facts of one request. It points into no request, which
// would keep a prompt's hashes alive.
type decision struct {
	id, route, model, worker string
	ended                    time.Time
	ttft, wait               time.Duration
	status                   int
	outcome                  outcome
	retries, migrations      int
	cached                   int // The engine's count, or -1.
	rank                     uint32
	// prefiller, unless it is empty, computed the prompt, and the placement is then of that choice.
	prefiller     string
	prefillerRank uint32
	transferred   int
	placement
}

// A placement is what the router knew when it chose a worker. It is zero if it chose none.
type placement struct {
	candidates, occupancy int
	pinned, light, blind  bool
	// Lengths in tokens, as in route.Reservation.
	prompt, confirmed, predicted, held, elsewhere, fetched, expected int
	fetchedFrom                                                      string
}

func newDecision(r *dispatch.Report) decision {
	d := decision{
		id: r.ID, route: r.Route, worker: r.Worker, ended: r.Ended, status: r.Status,
		retries: r.Retries, migrations: r.Migrations, cached: r.CachedTokens,
	}
	switch {
	case r.Status == http.StatusTooManyRequests:
		d.outcome = refused
	case r.Status >= http.StatusInternalServerError:
		d.outcome = failed
	case r.Status >= http.StatusBadRequest:
		d.outcome = clientError
	}
	if !r.FirstToken.IsZero() {
		d.ttft = r.FirstToken.Sub(r.Arrived)
	}
	if !r.Placed.IsZero() {
		d.wait = r.Placed.Sub(r.Arrived)
	}
	if res := r.Reservation; res != nil {
		d.model = r.Request.Model // An engine has listed it, so it is not just a client's text.
		d.rank = res.Rank
		if res.Prefill != nil {
			d.prefiller, d.prefillerRank, d.transferred = r.PrefillWorker, res.Prefill.Rank, res.TransferTokens
			res = res.Prefill
		}
		d.placement = placement{
			candidates: res.Candidates, occupancy: res.Occupancy,
			pinned: r.Request.Pin != "", light: r.Request.Light, blind: res.Blind,
			prompt: res.PromptTokens, confirmed: res.ConfirmedTokens, predicted: res.PredictedTokens, held: res.HeldTokens, elsewhere: res.ElsewhereTokens,
			fetched: res.FetchedTokens, fetchedFrom: res.FetchedFrom, expected: res.ExpectedTokens(),
		}
	}
	return d
}

func (d *decision) troubled() bool {
	return d.outcome == refused || d.outcome == failed || d.retries > 0 || d.migrations > 0
}

// own returns the prompt tokens that the chosen worker was thought to hold, on any tier, apart from a fetch.
func (p *placement) own() int {
	if p.fetched > 0 {
		return max(p.expected-p.fetched, 0)
	}
	return max(p.predicted, p.held)
}

// Decisions is the reply of GET /decisions. Each list has the newest first.
type Decisions struct {
	Latest []Decision `json:"decisions"`
	// Troubled has those that failed, or were refused, retried or migrated. A
	// busy router pushes them out of Latest before anyone can read them.
	Troubled []Decision `json:"troubled"`
}

// A Decision says where a request went in its last attempt, why, and how it ended.
type Decision struct {
	ID      string `json:"id"`
	AtMS    int64  `json:"at_ms"` // The Unix time of its end.
	Route   string `json:"route"`
	Model   string `json:"model,omitempty"`
	Worker  string `json:"worker,omitempty"`
	Rank    uint32 `json:"rank"`
	Why     string `json:"why"`
	Status  int    `json:"status"`
	Outcome string `json:"outcome"`
	// PrefillWorker computed the prompt of a split request, and Worker took TransferTokens from it. The counts below are of its cache.
	PrefillWorker  string `json:"prefill_worker,omitempty"`
	PrefillRank    uint32 `json:"prefill_rank,omitempty"`
	TransferTokens int    `json:"transfer_tokens,omitempty"`

	PromptTokens    int `json:"prompt_tokens"`
	PredictedTokens int `json:"predicted_tokens"`
	// FetchedTokens is how many of those its store was asked to fetch, from that of the worker FetchedFrom.
	FetchedTokens int    `json:"fetched_tokens,omitempty"`
	FetchedFrom   string `json:"fetched_from,omitempty"`
	// CachedTokens is the engine's count, if it gave one.
	CachedTokens *int `json:"cached_tokens,omitempty"`

	// WaitMS is the time from arrival to the first choice of a worker.
	WaitMS     float64 `json:"wait_ms,omitempty"`
	TTFTMS     float64 `json:"ttft_ms,omitempty"`
	Retries    int     `json:"retries,omitempty"`
	Migrations int     `json:"migrations,omitempty"`
}

// Decisions returns the latest requests to have ended.
func (l *Log) Decisions() Decisions {
	return Decisions{l.describe(&l.latest), l.describe(&l.troubled)}
}

func (l *Log) describe(from *ring[decision]) []Decision {
	l.mu.Lock()
	kept := from.list()
	l.mu.Unlock()
	list := make([]Decision, 0, len(kept))
	for _, d := range slices.Backward(kept) {
		shown := Decision{
			ID: d.id, AtMS: d.ended.UnixMilli(), Route: d.route, Model: d.model, Worker: d.worker, Rank: d.rank,
			Why: d.why(l.config.Policy), Status: d.status, Outcome: outcomeNames[d.outcome],
			PrefillWorker: d.prefiller, PrefillRank: d.prefillerRank, TransferTokens: d.transferred,
			PromptTokens: d.prompt, PredictedTokens: d.expected, FetchedTokens: d.fetched, FetchedFrom: d.fetchedFrom,
			WaitMS: milliseconds(d.wait), TTFTMS: milliseconds(d.ttft), Retries: d.retries, Migrations: d.migrations,
		}
		if d.cached >= 0 {
			shown.CachedTokens = &d.cached
		}
		list = append(list, shown)
	}
	return list
}
