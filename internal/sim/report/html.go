package report

import (
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/observe/misses"
)

//go:embed page.html
var pageSource string

var pageTemplate = sync.OnceValue(func() *template.Template { return template.Must(template.New("page").Parse(pageSource)) })

const (
	colours, dashes = 9, 4 // that page.html has
	maxWindows      = 48   // that a run's time is cut into
)

// style returns the classes of the nth run's line. Neighbours differ in their dashes too, and 36 lines all differ.
func style(n int) string { return fmt.Sprintf("s%d d%d r%d", n%colours, n%dashes, n) }

// mainColumns are those that a narrow screen shows at first.
var mainColumns = []string{"workers", "requests/s", "hit rate", "TTFT mean", "goodput", "worker-hours"}

// WriteHTML writes a page with the table and plots. It has no scripts and loads
// nothing from anywhere.
func (r *Report) WriteHTML(w io.Writer) error {
	type cell struct {
		Text string
		Main bool
	}
	type row struct {
		Style, Name string
		Best        bool
		Cells       []cell
	}
	var rows []row
	table, winners := r.table(), r.winners()
	failures := slices.ContainsFunc(r.Runs, func(run Run) bool { return run.Errors > 0 })
	for i, texts := range table {
		row := row{Style: style(max(i-1, 0)), Name: texts[0], Best: slices.Contains(winners, i-1)}
		for column := 1; column < len(texts); column++ {
			name := table[0][column]
			row.Cells = append(row.Cells, cell{texts[column], slices.Contains(mainColumns, name) || name == "errors" && failures})
		}
		rows = append(rows, row)
	}
	var first []plot
	plots := []plot{r.ttftPlot()}
	if r.Search != nil {
		first = append(first, r.searchPlot())
	} else {
		plots = append(plots, r.goodputPlot())
	}
	if r.scales() {
		first = append(first, r.sizesPlot())
	}
	missColumns, missRows := r.missTable()
	page := map[string]any{
		"Title": r.Title, "Simulated": r.simulated(), "Notes": r.footnotes(), "Head": rows[0], "Rows": rows[1:],
		"MissColumns": missColumns, "Misses": missRows, "Parts": misses.Account{}.Parts(),
		"Search": r.Search != nil, "First": first, "Plots": append(plots, r.timePlots()...),
	}
	if lead := r.lead(); len(lead) > 0 {
		page["Answer"], page["Answers"] = lead[0], lead[1:]
	}
	if len(r.Runs) > 0 && !slices.ContainsFunc(r.Runs, func(run Run) bool { return run.Errors < run.Requests }) {
		page["Plots"] = nil // They would be empty.
	}
	return pageTemplate().Execute(w, page)
}

func (r *Report) eachRun(points func(*Run) []point) (all []series) {
	for i := range r.Runs {
		all = append(all, series{name: r.Runs[i].Name(), style: style(i), points: points(&r.Runs[i])})
	}
	return all
}

// sizesPlot shows each fleet's size up to the last arrival.
func (r *Report) sizesPlot() plot {
	all := r.eachRun(func(run *Run) (points []point) {
		var end float64
		for _, s := range run.samples {
			end = max(end, s.Arrival.Seconds())
		}
		for i, size := range run.Sizes {
			until := end
			if i+1 < len(run.Sizes) {
				until = min(end, run.Sizes[i+1].Seconds)
			}
			if size.Seconds <= end {
				points = append(points, point{size.Seconds, float64(size.Workers)}, point{until, float64(size.Workers)})
			}
		}
		return points
	})
	for i := range all {
		all[i].steps = true
	}
	p := plot{Title: "Workers over time", Caption: "Those that are starting count, and those that drain do not.", Wide: true}
	return p.drawOverTime(func(_, high float64) axis { return countAxis(high) }, all)
}

// drawOverTime takes series whose x is in seconds.
func (p plot) drawOverTime(y func(low, high float64) axis, all []series) plot {
	low, high := extent(all)
	p.XLabel = "seconds from the start"
	if high.x > 600 {
		p.XLabel, high.x = "minutes from the start", high.x/60
		for _, s := range all {
			for i := range s.points {
				s.points[i].x /= 60
			}
		}
	}
	return p.draw(linearAxis(high.x, short), y(low.y, high.y), all)
}

func (r *Report) ttftPlot() plot {
	all := r.eachRun(func(run *Run) (points []point) {
		var times []time.Duration
		for _, s := range run.samples {
			if !s.Failed {
				times = append(times, s.TTFT)
			}
		}
		slices.Sort(times)
		for i, t := range times {
			if i%(len(times)/200+1) == 0 || i == len(times)-1 {
				points = append(points, point{millis(t), share(i+1, run.Requests)})
			}
		}
		return points
	})
	low, high := extent(all)
	x := millisAxis(low.x, high.x)
	p := plot{
		Title: "Time to first token", XLabel: "time to first token",
		Caption: "The share that had a token by each time. Left is better.",
	}
	if len(r.Runs) > 0 {
		if objective := millis(r.Runs[0].objective.TTFT); objective > x.low && objective < x.high {
			p.Rule = tick{x.place(objective, plotLeft, plotRight), "objective"}
		}
	}
	return p.draw(x, shareAxis, all)
}

// A window is an equal part of a run's time, with the requests that arrived in it.
type window struct {
	Run
	middle time.Duration
	// inFlight is the mean number of requests, from any window, being served in it.
	inFlight float64
}

// windows cuts the time up to the last arrival into parts that are long enough
// for their figures to mean something, and returns their length too.
func (run *Run) windows() ([]window, time.Duration) {
	var last time.Duration
	for _, s := range run.samples {
		last = max(last, s.Arrival)
	}
	n := min(max(len(run.samples)/25, 1), maxWindows)
	if last == 0 {
		n, last = 1, time.Duration(run.E2E.P99*float64(time.Millisecond))
	}
	length := last/time.Duration(n) + 1
	windows, arrivals := make([]window, n), make([][]Sample, n)
	for _, s := range run.samples {
		first := int(max(s.Arrival, 0) / length)
		arrivals[first] = append(arrivals[first], s)
		for i := first; i < n && !s.Failed; i++ {
			overlap := min(s.Arrival+s.E2E, time.Duration(i+1)*length) - max(s.Arrival, time.Duration(i)*length)
			windows[i].inFlight += max(float64(overlap), 0) / float64(length)
		}
	}
	for i := range windows {
		windows[i].Run, windows[i].middle = Summarize("", arrivals[i], run.objective), time.Duration(i)*length+length/2
	}
	return windows, length
}

func (r *Report) timePlots() []plot {
	// overTime plots a figure for each window that has one.
	overTime := func(p plot, y func(low, high float64) axis, figure func(window) (float64, bool)) plot {
		all := r.eachRun(func(run *Run) (points []point) {
			windows, _ := run.windows()
			for _, w := range windows {
				if value, ok := figure(w); ok {
					points = append(points, point{w.middle.Seconds(), value})
				}
			}
			return points
		})
		return p.drawOverTime(y, all)
	}
	served := func(w window) bool { return w.Requests > w.Errors }
	return []plot{
		overTime(plot{Title: "Hit rate over time", Caption: "Cached prompt tokens over all prompt tokens, by time of arrival."},
			func(_, high float64) axis { return linearAxis(cmp.Or(high, 1), shareAxis.format) },
			func(w window) (float64, bool) { return w.HitRate, served(w) }),
		overTime(plot{Title: "Load over time", Caption: "Requests in flight. A line that keeps climbing is overload."},
			func(_, high float64) axis { return linearAxis(high, short) },
			func(w window) (float64, bool) { return w.inFlight, true }),
		overTime(plot{Title: "Mean TTFT over time", Caption: "By time of arrival."}, millisAxis,
			func(w window) (float64, bool) { return w.TTFT.Mean, served(w) }),
		overTime(plot{Title: "Time between tokens over time", Caption: "The mean of each request's mean, by time of arrival."}, millisAxis,
			func(w window) (float64, bool) { return w.ITL.Mean, w.ITL.Mean > 0 }),
	}
}

func (r *Report) goodputPlot() plot {
	p := plot{Title: "Goodput against load", XLabel: "requests a second", Caption: "The share inside the objective, in quiet and busy stretches."}
	all := r.eachRun((*Run).goodputByWindow)
	_, high := extent(all)
	return p.draw(linearAxis(high.x, short), shareAxis, all)
}

// goodputByWindow sorts the windows by their load and joins them into six groups.
func (run *Run) goodputByWindow() (points []point) {
	windows, length := run.windows()
	windows = slices.DeleteFunc(windows, func(w window) bool { return w.Requests == 0 })
	slices.SortStableFunc(windows, func(a, b window) int { return a.Requests - b.Requests })
	for group := range slices.Chunk(windows, max((len(windows)+5)/6, 1)) {
		var requests, good float64
		for _, w := range group {
			requests, good = requests+float64(w.Requests), good+w.Goodput*float64(w.Requests)
		}
		points = append(points, point{requests / float64(len(group)) / max(length, time.Millisecond).Seconds(), good / requests})
	}
	return points
}
