package scale

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/stoker-llm/stoker/internal/route"
)

const maxWanted = 4096

type group struct {
	since  float64
	sample []route.Job
	jobs   float64
	worth  map[string]float64
	need   int
	needs  []need
	wanted int

	leaving []string
	namedAt float64
}

type need struct {
	at, until      float64
	workers        int
	rate, expected float64
}

// An occasion is what one advice for a group goes by.
type occasion struct {
	now       float64
	objective route.Objective
	model     *model
	demand    *route.Demand
	crew      *route.Crew
	Supply
}

func (g *group) note(elapsed float64, crew *route.Crew) {
	g.jobs = g.jobs*decay(elapsed, 60) + float64(len(crew.Jobs))
	g.sample = append(g.sample, crew.Jobs...)
	g.sample = g.sample[max(len(g.sample)-int(K("S", 1000)), 0):]
	worth, kept := map[string]float64{}, decay(elapsed, K("WM", 60))
	for _, id := range crew.Workers {
		worth[id] = g.worth[id] * kept
	}
	for _, job := range crew.Jobs {
		if _, serves := worth[job.Worker]; serves {
			worth[job.Worker] += max(job.Held-job.Common, 0)
		}
	}
	g.worth = worth
}

func (g *group) advise(o *occasion) Advice {
	workers := len(o.crew.Workers)
	startup := cmp.Or(o.Startup, DefaultStartup).Seconds()
	hold := K("H0", 60) + K("H", 0.5)*startup
	n := need{at: o.now, until: o.now + hold, workers: max(workers+o.Starting, 1)}
	n.rate, n.expected = o.model.arrivals.forecast(startup + K("LAG", 15))
	if len(g.sample) >= 16 && o.crew.Samples > 0 && workers > 0 {
		n.workers = g.size(o, n.expected, startup)
		// A rise that no forecast saw may come again.
		if i := slices.IndexFunc(g.needs, func(old need) bool { return old.at >= o.now-startup-K("BW", 60) }); i >= 0 && g.needs[i].expected > 0 && n.rate > K("BF", 1.5)*g.needs[i].expected {
			n.until = o.now + min(K("BH", 6)*startup, memory)
		}
	}
	if o.now-g.since < hold {
		g.needs = append(g.needs, need{at: o.now, until: g.since + hold, workers: workers})
	}
	g.needs = append(slices.DeleteFunc(g.needs, func(old need) bool { return old.until < o.now && old.at < o.now-startup-K("BW", 60)-10 }), n)
	most := func(at float64) (w int) {
		for _, old := range g.needs {
			if old.until >= at {
				w = max(w, old.workers)
			}
		}
		return max(w, n.workers)
	}
	a := Advice{Workers: workers, Wanted: most(o.now)}
	soon := most(o.now + K("NOTICE", 30))
	if float64(soon) < 0.9*float64(workers)-1e-9 {
		ids := slices.Sorted(maps.Keys(g.worth))
		slices.SortStableFunc(ids, func(x, y string) int {
			b := func(id string) int {
				if slices.Contains(g.leaving, id) {
					return 0
				}
				return 1
			}
			return cmp.Or(cmp.Compare(b(x), b(y)), cmp.Compare(g.worth[x], g.worth[y]))
		})
		a.Leaving = ids[:workers-soon]
	}
	g.leaving = a.Leaving
	a.Why = fmt.Sprintf("%.2f -> %.2f requests/s need %d", n.rate, n.expected, n.workers)
	return a
}

func (g *group) size(o *occasion, rate, startup float64) int {
	rate *= g.jobs / max(o.model.ended, 1e-9)
	r := newReplay(o.crew, o.objective, g.sample)
	enough := func(workers int) bool {
		ranks := workers * o.crew.Ranks
		return (rate+float64(o.demand.Waiting)/max(startup, 60))*r.work(ranks) < float64(ranks) && (rate <= 0 || r.loss(ranks, rate) <= K("D", 0.03))
	}
	n := max(g.need, 1)
	if enough(n) {
		for n > 1 && enough(n-1) {
			n--
		}
	} else {
		for n++; n < 200 && !enough(n); n++ {
		}
	}
	g.need = n
	_ = math.Pi
	return n
}
