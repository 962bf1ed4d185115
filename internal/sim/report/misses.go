package report

import (
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/stoker-llm/stoker/internal/observe/misses"
)

// A missRow is one miss account, ready to show.
type missRow struct {
	Name   string
	Style  string
	Cells  []string
	Shares []float64 // Of the five parts, in percent.
	// Workers divides a run's row.
	Workers []missRow
}

func newMissRow(name string, a misses.Account, fetches bool) missRow {
	row := missRow{Name: printable(name), Cells: []string{humanize.Comma(a.PromptTokens)}}
	for _, part := range a.Parts() {
		row.Shares = append(row.Shares, 100*a.Share(part.Tokens))
	}
	for _, part := range a.Columns(fetches) {
		row.Cells = append(row.Cells, percent(a.Share(part.Tokens)))
	}
	return row
}

// missTable returns the columns, and a row for each run that has a miss account.
func (r *Report) missTable() (head []string, rows []missRow) {
	fetches := slices.ContainsFunc(r.Runs, func(run Run) bool { return run.Misses != nil && run.Misses.HasFetches() })
	for i, run := range r.Runs {
		if run.Misses == nil || run.Errors == run.Requests {
			continue
		}
		row := newMissRow(run.Name(), run.Misses.Account, fetches)
		row.Style, head = style(i), []string{"miss account", "prompt tokens"}
		for _, part := range run.Misses.Columns(fetches) {
			head = append(head, part.Label())
		}
		for _, e := range run.Misses.LargerCache {
			head, row.Cells = append(head, fmt.Sprintf("hit at %dx cache", e.Factor)), append(row.Cells, percent(e.HitRate))
		}
		for _, w := range run.Misses.Workers {
			row.Workers = append(row.Workers, newMissRow("worker "+w.ID, w.Account, fetches))
		}
		rows = append(rows, row)
	}
	return head, rows
}
