package main

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/stoker-llm/stoker/internal/observe/activity"
)

type ctlRequest struct {
	ID string `arg:"" help:"The request's X-Request-Id."`
}

func (c *ctlRequest) Run(ctx context.Context, ctl *ctlCommand) error {
	var found activity.Decisions
	if err := ctl.askRouter(ctx, http.MethodGet, "/decisions?id="+url.QueryEscape(c.ID), nil, &found); err != nil {
		return err
	}
	kept := "none that runs, nor among its last " + humanize.Comma(activity.Kept)
	if found.Troubled != nil { // An older router answers with its lists.
		kept = "it is too old to keep more than the last 64"
		found = activity.Decisions{Latest: slices.DeleteFunc(found.Latest, func(d activity.Decision) bool { return d.ID != c.ID })}
	}
	if len(found.Latest) == 0 {
		return fmt.Errorf("this router knows no request %.200q: %s; if there are several routers, ask each with --admin", c.ID, kept)
	}
	var tables [][][]any
	for i := range found.Latest {
		tables = append(tables, requestRows(&found.Latest[i]), attemptRows(found.Latest[i].Attempts))
	}
	if found.More {
		tables = append(tables, [][]any{{"Earlier requests had this id too."}})
	}
	return ctl.print(found, tables...)
}

func requestRows(d *activity.Decision) (rows [][]any) {
	add := func(label, value string) {
		if value != "" {
			rows = append(rows, []any{label + ":", value})
		}
	}
	result := fmt.Sprintf("%s with status %d, after %v", d.Outcome, d.Status, span(d.DurationMS))
	if d.Stage != "" {
		result = fmt.Sprintf("running (%s), for %v so far", d.Stage, span(d.DurationMS))
	}
	add("Request", d.ID)
	add("Arrived", time.UnixMilli(d.AtMS).Add(-span(d.DurationMS)).Format("2006-01-02 15:04:05.000 MST"))
	add("Result", result)
	add("Problem", d.Problem)
	add("Route", d.Route)
	add("Model", d.Model)
	add("Alias", d.Alias)
	add("Class", d.Class)
	add("Key", d.Key)
	add("Tenant", d.Tenant)
	if d.Why != d.Problem {
		add("Why", d.Why)
	}
	if d.PromptTokens > 0 {
		cached := fmt.Sprint(d.PredictedTokens, " expected in the cache")
		if d.CachedTokens != nil {
			cached = fmt.Sprint(*d.CachedTokens, " cached")
		}
		add("Tokens", fmt.Sprintf("%d in the prompt, %s, %d in the reply", d.PromptTokens, cached, d.OutputTokens))
	}
	if d.TTFTMS > 0 {
		add("First token", fmt.Sprint("after ", span(d.TTFTMS)))
	}
	return rows
}

func attemptRows(attempts []activity.Attempt) [][]any {
	if len(attempts) == 0 {
		return nil
	}
	split := slices.ContainsFunc(attempts, func(a activity.Attempt) bool { return a.PrefillWorker != "" })
	row := func(prefiller string, cells ...any) []any {
		if split {
			return slices.Insert(cells, 3, any(cmp.Or(prefiller, "-")))
		}
		return cells
	}
	rows := [][]any{row("PREFILLER", "ATTEMPT", "WORKER", "RANK", "START", "TOOK", "OUTCOME", "NOTE")}
	for _, a := range attempts {
		rows = append(rows, row(a.PrefillWorker, a.Number, a.Worker, a.Rank, span(a.StartMS), span(a.DurationMS), a.Outcome, a.Problem))
	}
	return rows
}

func span(ms float64) time.Duration {
	return time.Duration(ms * float64(time.Millisecond)).Round(100 * time.Microsecond)
}
