package report

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// A Search looked for the fewest workers, or else the highest rate, with which a share Goal of the requests met the objective.
type Search struct {
	Goal    float64
	Workers bool
	// Outcomes has one for each of the report's runs.
	Outcomes []Outcome
}

// An Outcome says whether a search met its goal anywhere, and whether it did so at the end of its range. Tried has all its runs.
type Outcome struct {
	Found, AtLimit bool
	Tried          []Run
}

func (s *Search) unit() string {
	if s.Workers {
		return "workers"
	}
	return "requests/s"
}

// value returns what the search varied.
func (s *Search) value(run *Run) float64 {
	if s.Workers {
		return float64(run.Workers)
	}
	return run.Rate
}

// answer returns what the search found for one run, as a table shows it.
func (r *Report) answer(i int) string {
	switch outcome := r.Search.Outcomes[i]; {
	case !outcome.Found:
		return "none"
	case r.Search.Workers:
		return strconv.Itoa(r.Runs[i].Workers)
	case outcome.AtLimit:
		return short(r.Runs[i].Rate) + "+"
	}
	return short(r.Runs[i].Rate)
}

// best returns the places of the runs that share the best answer.
func (r *Report) best() (places []int) {
	if r.Search == nil {
		return nil
	}
	for i, outcome := range r.Search.Outcomes {
		switch {
		case !outcome.Found:
		case places == nil:
			places = []int{i}
		case r.answer(i) == r.answer(places[0]):
			places = append(places, i)
		case r.Search.Workers == (r.Search.value(&r.Runs[i]) < r.Search.value(&r.Runs[places[0]])):
			places = []int{i}
		}
	}
	return places
}

// winners returns the best runs, unless there are no others.
func (r *Report) winners() []int {
	if best := r.best(); len(best) < len(r.Runs) {
		return best
	}
	return nil
}

// lead returns the sentences that a report starts with. The first is the answer.
func (r *Report) lead() []string {
	if r.Search == nil || len(r.Runs) < 2 {
		return r.Lead
	}
	best, goal := r.best(), short(100*r.Search.Goal)+"% goodput"
	if len(best) == 0 {
		return append([]string{"No policy reaches " + goal + "."}, r.Lead...)
	}
	var names []string
	for _, i := range best {
		names = append(names, r.Runs[i].Name())
	}
	who := strings.Join(names, ", ")
	if len(best) == len(r.Runs) {
		who = "every policy"
	}
	headline := fmt.Sprintf("Highest rate for %s: %s requests/s, with %s.", goal, r.answer(best[0]), who)
	if r.Search.Workers {
		headline = fmt.Sprintf("Fewest workers for %s: %s, with %s.", goal, r.answer(best[0]), who)
	}
	return append([]string{headline}, r.Lead...)
}

// searchPlot shows every run of the search, the goal, and where the best answer meets it.
func (r *Report) searchPlot() plot {
	s := r.Search
	const caption = "Each dot is a whole run, and a ring marks the best answer."
	p := plot{Title: "Goodput against load", XLabel: "requests a second", Caption: caption}
	if s.Workers {
		p.Title, p.XLabel = "Goodput against workers", "workers"
	}
	all := r.eachRun(func(*Run) []point { return nil })
	// A policy that never reaches the goal tries hundreds of workers, which would crowd the answers into a corner.
	reach := 0
	for i, outcome := range s.Outcomes {
		if s.Workers && outcome.Found {
			reach = max(reach, 4*r.Runs[i].Workers)
		}
	}
	for i, outcome := range s.Outcomes {
		for n, run := range outcome.Tried {
			if reach == 0 || run.Workers <= reach || n == 0 {
				all[i].points = append(all[i].points, point{s.value(&run), run.Goodput})
			} else {
				p.Caption = fmt.Sprintf("%s Further runs with over %d workers are left out.", caption, reach)
			}
		}
		slices.SortStableFunc(all[i].points, func(a, b point) int { return cmp.Compare(a.x, b.x) })
	}
	low, high := extent(all)
	x := linearAxis(high.x, short)
	if s.Workers {
		x = countAxis(high.x)
	}
	if low.x > 0 && high.x > 12*low.x { // A search strides by doubling.
		x = doublingAxis(low.x, high.x)
		p.XLabel += ", on a logarithmic scale"
	}
	p.Level = tick{shareAxis.place(s.Goal, plotBottom, plotTop), "goal " + shareAxis.format(s.Goal)}
	for _, i := range r.best() {
		run := &r.Runs[i]
		p.Rings = append(p.Rings, dot{x.place(s.value(run), plotLeft, plotRight), shareAxis.place(run.Goodput, plotBottom, plotTop), run.Name() + ": " + r.answer(i) + " " + s.unit()})
	}
	p.Wide = true
	return p.draw(x, shareAxis, all)
}
