package admin

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/rules"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/util/httpjson"
)

// An Explanation is the reply of POST /explain.
type Explanation struct {
	// Model is set if the request names an alias, and is the model that would serve it.
	Model        string `json:"model,omitempty"`
	PromptTokens int    `json:"prompt_tokens"`
	Chosen       string `json:"chosen"`
	ChosenRank   uint32 `json:"chosen_rank"`
	// PrefillWorker is set if the request would be split. Chosen is then its decoder.
	PrefillWorker  string      `json:"prefill_worker,omitempty"`
	PrefillRank    uint32      `json:"prefill_rank,omitempty"`
	TransferTokens int         `json:"transfer_tokens,omitempty"`
	Workers        []Candidate `json:"workers"`
}

// A Candidate is one rank that could serve the request.
type Candidate struct {
	ID            string       `json:"id"`
	Rank          uint32       `json:"rank"`
	InFlight      int          `json:"in_flight"`
	CostMS        float64      `json:"cost_ms"`
	CachedTokens  CachedTokens `json:"cached_tokens"`
	FetchedFrom   string       `json:"fetched_from,omitempty"`
	Role          string       `json:"role,omitempty"`
	PrefillCostMS float64      `json:"prefill_cost_ms,omitempty"`
	DecodeCostMS  float64      `json:"decode_cost_ms,omitempty"`
}

// CachedTokens says how much of the prompt a rank holds, and where.
type CachedTokens struct {
	Device    int `json:"device"`
	Host      int `json:"host"`
	Disk      int `json:"disk"`
	Predicted int `json:"predicted"`
	Fetched   int `json:"fetched,omitempty"`
}

func (a admin) explain(r *http.Request) (int, any) {
	body, status, err := httpjson.ReadBody(r, a.MaxBody)
	if err != nil {
		return status, err
	}
	parsed, err := prompt.ParseAs(r.URL.Query().Get("api"), body)
	if err != nil {
		return http.StatusBadRequest, err
	}
	parsed.Trial = true
	var aliasName, model string
	if alias := a.Rules.Alias(parsed.Model); alias != nil {
		aliasName, model = alias.Name, a.Rules.Choose(r.Context(), alias, rules.Query{Request: parsed, Header: r.Header})
		if parsed, _, err = parsed.Renamed(nil, model); err != nil {
			return http.StatusBadRequest, err
		}
	}
	var peeked route.Explanation
	req, err := a.Fleet.Catalog.Describe(r.Context(), parsed)
	if err == nil {
		peeked, err = a.Fleet.Router.Peek(time.Now(), req)
	}
	switch err = catalog.BehindAlias(err, aliasName, model); {
	case errors.Is(err, route.ErrUnknownModel):
		return http.StatusNotFound, fmt.Errorf("no worker serves the model %.200q", parsed.Model)
	case errors.Is(err, route.ErrTooLong), errors.Is(err, catalog.ErrNoModel):
		return http.StatusBadRequest, err
	case err != nil:
		return http.StatusServiceUnavailable, err
	}
	reply := Explanation{
		Model: model, PromptTokens: peeked.PromptTokens, Chosen: peeked.Chosen, ChosenRank: peeked.ChosenRank,
		PrefillWorker: peeked.Prefiller, PrefillRank: peeked.PrefillerRank, TransferTokens: peeked.TransferTokens,
	}
	for _, c := range peeked.Workers {
		reply.Workers = append(reply.Workers, Candidate{
			ID: c.ID, Rank: c.Rank, InFlight: c.InFlight, CostMS: c.CostMS,
			CachedTokens: CachedTokens{c.Device, c.Host, c.Disk, c.Predicted, c.Fetched}, FetchedFrom: c.FetchedFrom,
			Role: c.Role.String(), PrefillCostMS: c.PrefillMS, DecodeCostMS: c.DecodeMS,
		})
	}
	return http.StatusOK, reply
}
