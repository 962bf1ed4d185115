package activity

import (
	"cmp"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
)

const (
	// Kept is how many of the latest requests can be found by their ids, at least.
	Kept = 100_000
	// mostShown bounds each list of decisions.
	mostShown = 64
)

// Decisions is the reply of GET /decisions. Each list has the newest first.
type Decisions struct {
	Latest []Decision `json:"decisions"`
	// Troubled has those that failed, or were refused, retried or migrated. A
	// busy router pushes them out of Latest before anyone can read them. It is nil in the reply of Find.
	Troubled []Decision `json:"troubled,omitzero"`
	// More says that further requests had the id.
	More bool `json:"more,omitempty"`
}

// A Decision says where a request went in its last attempt, why, and how it ended.
type Decision struct {
	ID      string `json:"id"`
	AtMS    int64  `json:"at_ms"` // The Unix time of its end, or of now if it runs.
	Route   string `json:"route"`
	Model   string `json:"model,omitempty"`
	Worker  string `json:"worker,omitempty"`
	Rank    uint32 `json:"rank"`
	Why     string `json:"why"`
	Status  int    `json:"status"`
	Outcome string `json:"outcome"`
	// Stage is empty unless the request runs.
	Stage string `json:"stage,omitempty"`
	// Problem says what went wrong, and Error is the code of the router's own refusal.
	Problem string `json:"problem,omitempty"`
	Error   string `json:"error,omitempty"`

	Alias  string `json:"alias,omitempty"`
	Class  string `json:"class,omitempty"`
	Key    string `json:"key,omitempty"`
	Tenant string `json:"tenant,omitempty"`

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
	OutputTokens int  `json:"output_tokens,omitempty"`

	// WaitMS is the time from arrival to the first choice of a worker.
	WaitMS     float64 `json:"wait_ms,omitempty"`
	TTFTMS     float64 `json:"ttft_ms,omitempty"`
	DurationMS float64 `json:"duration_ms,omitempty"`
	Retries    int     `json:"retries,omitempty"`
	Migrations int     `json:"migrations,omitempty"`

	Attempts []Attempt `json:"attempts,omitempty"`
}

// An Attempt is one worker's try at a request.
type Attempt struct {
	// Number counts from 1. Of many attempts, some before the last are left out.
	Number        int    `json:"number"`
	Worker        string `json:"worker"`
	Rank          uint32 `json:"rank"`
	PrefillWorker string `json:"prefill_worker,omitempty"`
	PrefillRank   uint32 `json:"prefill_rank,omitempty"`
	// StartMS counts from the request's arrival.
	StartMS    float64 `json:"start_ms"`
	DurationMS float64 `json:"duration_ms"`
	Outcome    string  `json:"outcome"`
	// Status is that of the engine's error, if it gave one.
	Status  int    `json:"status,omitempty"`
	Problem string `json:"problem,omitempty"`
}

// Decisions returns the latest requests to have ended. They name only models that an engine has listed.
func (l *Log) Decisions() Decisions {
	list := func(j *journal) []Decision {
		kept := j.latest("", mostShown)
		for i := range kept {
			if d := &kept[i]; !d.placed && !l.config.Expects(time.Now(), d.model) {
				d.model = ""
			}
		}
		return l.describe(kept)
	}
	return Decisions{Latest: list(&l.all), Troubled: list(&l.troubled)}
}

// Find returns the requests with an id: first those that run, and then those that have ended.
// The calls are those with that id that may still run. Each must have been observed before it is no longer among them.
func (l *Log) Find(id string, calls []*dispatch.Call) Decisions {
	slices.SortFunc(calls, func(a, b *dispatch.Call) int { return b.Arrived.Compare(a.Arrived) })
	found := make([]decision, min(len(calls), mostShown+1))
	for i := range found {
		found[i].take(new(calls[i].Glance(time.Now())))
		found[i].decode(found[i].encode(nil)) // Its names are cut as they will be.
	}
	running := len(found)
	for _, d := range l.all.latest(id, mostShown+1) {
		// It may have ended since the glance.
		if i := slices.IndexFunc(found[:running], func(r decision) bool { return r.arrived == d.arrived }); i >= 0 {
			found, running = slices.Delete(found, i, i+1), running-1
		}
		found = append(found, d)
	}
	return Decisions{Latest: l.describe(found[:min(len(found), mostShown)]), More: len(found) > mostShown}
}

func (l *Log) describe(kept []decision) []Decision {
	list := make([]Decision, len(kept))
	for i := range kept {
		list[i] = kept[i].describe(l.config.Policy)
	}
	return list
}

func (d *decision) describe(policy string) Decision {
	ms := func(microseconds int64) float64 { return float64(microseconds) / 1000 }
	shown := Decision{
		ID: d.id, AtMS: (d.arrived + d.took) / 1000, Route: d.route, Model: d.model,
		Why: d.why(policy), Status: d.status, Outcome: outcomeNames[d.outcome()], Problem: d.problem(), Error: d.refusal,
		Alias: d.origin.Alias, Class: d.origin.Class, Key: d.origin.Key, Tenant: d.origin.Tenant,
		TransferTokens: d.transferred, PromptTokens: d.prompt, PredictedTokens: d.expected, FetchedTokens: d.fetched, FetchedFrom: d.fetchedFrom,
		OutputTokens: d.output, WaitMS: ms(d.wait), TTFTMS: ms(d.ttft), DurationMS: ms(d.took), Retries: d.retries, Migrations: d.migrations,
	}
	if d.stage != dispatch.Ended {
		shown.Outcome, shown.Stage = "running", stages[d.stage].name
	}
	if t := d.last(); d.placed {
		shown.Worker, shown.Rank, shown.PrefillWorker, shown.PrefillRank = t.Worker, t.Rank, t.Prefiller, t.PrefillerRank
	}
	if d.counted {
		shown.CachedTokens = new(d.cached)
	}
	for i, t := range d.tries() {
		a := Attempt{
			Number: i + 1, Worker: t.Worker, Rank: t.Rank, PrefillWorker: t.Prefiller, PrefillRank: t.PrefillerRank,
			StartMS: ms(t.Began.Microseconds()), DurationMS: ms(max(cmp.Or(t.Ended.Microseconds(), d.took)-t.Began.Microseconds(), 0)),
		}
		if i == len(d.tries())-1 {
			a.Number = d.attempts
		}
		a.Outcome, a.Status, a.Problem = d.ending(&t)
		shown.Attempts = append(shown.Attempts, a)
	}
	return shown
}
