package scale

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/stoker-llm/stoker/internal/route"
)

// A group is what is remembered of a Group.
type group struct {
	// crew is as it last was while it had a worker.
	crew    route.Crew
	sample  sample
	release release
	// jobs is a count that decays as its model's ended does.
	jobs    float64
	outlook outlook
	damper  damper
	worths  worths
	leaving []string

	// need was found for this load, when the sample had had so many jobs.
	need    need
	load    load
	sampled int
}

// note takes in what a crew has done in some seconds.
func (g *group) note(elapsed float64, crew *route.Crew) {
	g.jobs, g.worths = g.jobs*decay(elapsed, meanSeconds)+float64(len(crew.Jobs)), g.worths.next(elapsed, crew)
	g.release.spread(crew.Jobs)
	g.sample.add(crew.Jobs)
	if len(crew.Workers) > 0 {
		g.crew = *crew
		g.crew.Jobs, g.crew.Unfinished = nil, nil
	}
}

func (g *group) advise(now float64, m *model, crew *route.Crew, supply Supply) Advice {
	workers, startup := len(crew.Workers), cmp.Or(supply.Startup, DefaultStartup).Seconds()
	size := max(workers+supply.Starting, 1)
	// One request must not bring back the fleet that a burst needed before a sleep. But a model that cannot be sized would never grow again.
	if supply.Slept && m.generates {
		g.outlook, g.damper, g.sample, g.need = outlook{}, damper{}, sample{}, need{}
	}
	// Workers come into view one by one, so a new router goes by the most that it sees at first.
	if g.damper.recent == nil || now-m.since < meanSeconds && size > g.damper.size(0) {
		g.damper = newDamper(now, size)
	}
	g.outlook.update(now, startup, m.arrivals)
	needed, why := g.needed(m, crew)
	g.damper.add(now, needed)
	g.leaving = g.worths.leaving(g.damper.size(noticeSeconds), g.leaving)
	advice := Advice{Workers: workers, Wanted: g.damper.size(0), Why: why, Leaving: g.leaving}
	if advice.Wanted > needed {
		advice.Why += " The fleet shrinks slowly, to keep its caches."
	}
	if supply.Starting > 0 {
		advice.Why += fmt.Sprintf(" It counts %s starting.", count(supply.Starting, "worker"))
	}
	return advice
}

// needed returns the workers that the group needs now, and why.
func (g *group) needed(m *model, crew *route.Crew) (int, string) {
	o, size := &g.outlook, g.damper.size(0) // The count of workers would follow a rollout's surge, and every failure.
	jobs := g.sample.jobs
	if len(jobs) < firstJobs { // In a fleet that is swamped from the start, replies may take minutes to end.
		jobs = slices.Concat(jobs, crew.Unfinished)
	}
	switch learned := len(jobs) >= firstJobs && g.crew.Speed.Samples > 0; {
	case m.bypassed():
		return size, "The engines' requests do not come through this router, so the fleet keeps its size."
	case m.others > max(o.rate, 1.0/mostWindow), m.embeds && !m.generates: // What it gave up in a lull it would never get back.
		return size, "Most requests generate no text, and those are not timed, so the fleet keeps its size."
	case !learned && o.rate == 0 && crew.Running+m.waiting == 0:
		return 1, "There are no requests."
	case !learned && m.seenAt-m.clearAt >= meanSeconds:
		return max(size, 2*len(crew.Workers)), "Requests have waited for a minute, and the workers are too busy to be timed, so the fleet doubles."
	case !learned:
		return min(max(crew.Running+m.waiting, 1), size), "Too few requests have been served to tell what they need."
	}
	share := 1.0
	if m.ended > 0 && g.jobs > 0 {
		share = g.jobs / m.ended
	}
	l := load{usual: share * o.rate, backlog: share * float64(m.waiting) / max(o.startup, leastWindow), surge: share * o.surge()}
	if g.need.workers == 0 || !l.near(g.load) || g.sample.added-g.sampled > len(g.sample.jobs)/20 {
		g.need, g.load, g.sampled = newReplay(&g.crew, jobs).size(l, cmp.Or(g.need.workers, size)), l, g.sample.added
	}
	return g.need.workers, g.need.explain(o, m.waiting)
}
