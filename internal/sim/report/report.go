package report

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
)

// A Report is a set of runs to compare.
type Report struct {
	// Title names the workload and the set-up in one line.
	Title string `json:"-"`
	// Lead has the sentences that come before the table. In the JSON they are the first notes.
	Lead []string `json:"-"`
	// Search is set if the runs are the answers to a question of size.
	Search *Search `json:"-"`
	// Notes are sentences that follow the table.
	Notes []string `json:"notes,omitempty"`
	Runs  []Run    `json:"runs"`
	// Sweep may hold runs of the same policies at other loads.
	Sweep []Run `json:"sweep,omitempty"`
	// Extra holds further top-level fields for the JSON.
	Extra map[string]any `json:",embed"`
}

// WriteJSON writes {"runs":[…]}, indented.
func (r *Report) WriteJSON(w io.Writer) error {
	all := *r
	all.Notes = slices.Concat(r.Lead, r.Notes)
	text, err := json.Marshal(&all, json.Deterministic(true), jsontext.WithIndent("  "), jsontext.AllowInvalidUTF8(true))
	if err != nil {
		return err
	}
	_, err = w.Write(append(text, '\n'))
	return err
}

// WriteTable writes the title, a row for each run and the notes, as plain text.
func (r *Report) WriteTable(w io.Writer) error {
	rows, winners := r.table(), r.winners()
	for _, i := range winners {
		rows[1+i][0] += " *"
	}
	var b strings.Builder
	if lead := r.lead(); len(lead) > 0 {
		for _, sentence := range lead {
			fmt.Fprintln(&b, printable(sentence))
		}
		b.WriteByte('\n')
	}
	if r.Title != "" {
		fmt.Fprintf(&b, "%s\n\n", printable(r.Title))
	}
	writeRows(&b, rows)
	if head, accounts := r.missTable(); len(accounts) > 0 {
		rows = [][]string{head}
		for _, a := range accounts {
			rows = append(rows, append([]string{a.Name}, a.Cells...))
		}
		writeRows(&b, rows)
	}
	if len(winners) > 0 {
		b.WriteString("* marks the best answer.\n")
	}
	for _, note := range r.footnotes() {
		fmt.Fprintln(&b, printable(note))
	}
	_, err := io.WriteString(w, b.String())
	return err
}

// writeRows writes a table, and an empty line after it.
func writeRows(b *strings.Builder, rows [][]string) {
	widths := make([]int, len(rows[0]))
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	for _, row := range rows {
		fmt.Fprintf(b, "%-*s", widths[0], row[0])
		for i := 1; i < len(row); i++ {
			fmt.Fprintf(b, "  %*s", widths[i], row[i])
		}
		b.WriteByte('\n')
	}
	b.WriteByte('\n')
}

var columns = []string{"policy", "requests", "errors", "hit rate", "TTFT mean", "p50", "p90", "p99", "E2E mean", "p99", "goodput"}

// table returns the columns' names, and then a row for each run.
func (r *Report) table() [][]string {
	rows := [][]string{slices.Clone(columns)}
	for i := range r.Runs {
		rows = append(rows, r.Runs[i].cells())
	}
	add := func(at int, name string, cell func(i int) string) {
		rows[0] = slices.Insert(rows[0], at, name)
		for i := range r.Runs {
			rows[1+i] = slices.Insert(rows[1+i], at, cell(i))
		}
	}
	if r.scales() {
		add(len(columns), "worker-hours", func(i int) string { return strconv.FormatFloat(r.Runs[i].WorkerHours, 'f', 2, 64) })
	}
	if r.Search != nil {
		add(1, r.Search.unit(), r.answer)
	}
	return rows
}

// scales reports whether some run's fleet was sized as it went.
func (r *Report) scales() bool {
	return slices.ContainsFunc(r.Runs, func(run Run) bool { return len(run.Sizes) > 0 })
}

func (run *Run) cells() []string {
	cells := []string{printable(run.Name()), humanize.Comma(int64(run.Requests)), humanize.Comma(int64(run.Errors)), percent(run.HitRate)}
	for _, ms := range []float64{run.TTFT.Mean, run.TTFT.P50, run.TTFT.P90, run.TTFT.P99, run.E2E.Mean, run.E2E.P99} {
		switch {
		case run.Errors == run.Requests:
			cells = append(cells, "-")
		case ms < 100:
			cells = append(cells, strconv.FormatFloat(ms, 'f', 1, 64))
		default:
			cells = append(cells, humanize.Comma(int64(ms+0.5)))
		}
	}
	return append(cells, percent(run.Goodput))
}

func (r *Report) simulated() bool {
	return slices.ContainsFunc(r.Runs, func(run Run) bool { return run.Simulated })
}

func (r *Report) footnotes() []string {
	var notes []string
	if len(r.Runs) > 0 {
		o := r.Runs[0].objective
		notes = append(notes, fmt.Sprintf("Times are in ms. Goodput is the share of requests with TTFT within %v and %v between tokens.", o.TTFT, o.ITL))
	}
	if r.simulated() {
		notes = append(notes, "These are simulated engines, not measured GPUs.")
	}
	return append(notes, r.Notes...)
}

func percent(x float64) string { return strconv.FormatFloat(100*x, 'f', 1, 64) + "%" }

// printable keeps a name from moving the cursor or breaking a line.
func printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, s)
}
