package scale

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/route/speed"
)

// testCrew computes 10,000 tokens a second.
func testCrew(workers ...string) route.Crew {
	learned := speed.Model{Samples: 100, Seconds: speed.Usage{speed.PerRequest: 0.01, speed.PerToken: 1e-4, speed.PerStep: 0.01, speed.PerStepContext: 1e-8}}
	return route.Crew{Workers: workers, Ranks: 1, RunningTokens: 1e6, CacheTokens: 1e6, Speed: learned}
}

// jobs returns some that each take half a second of prefill, and come at random.
func jobs(n int, edit func(*route.Job)) (all []route.Job) {
	random, at := rand.New(rand.NewPCG(1, 2)), 0.0
	for range n {
		at += random.ExpFloat64()
		job := route.Job{Arrived: at, Prompt: 5000, Output: 20, Choices: 1, Objective: route.Objective{TTFT: 2 * time.Second, ITL: time.Second}}
		edit(&job)
		all = append(all, job)
	}
	return all
}

func TestSizes(t *testing.T) {
	same := func(*route.Job) {}
	for _, c := range []struct {
		name        string
		job         func(*route.Job)
		crew        func(*route.Crew)
		load        load
		least, most int
		why         string
	}{
		{"no requests", same, nil, load{}, 1, 1, "needs 1 worker."},
		{"work for ten", same, nil, load{usual: 20}, 11, 13, "by waiting"},
		{"work for a thousand", same, nil, load{usual: 2000}, 1001, 1200, "by waiting"},
		{"four ranks each", same, func(c *route.Crew) { c.Ranks = 4 }, load{usual: 20}, 3, 4, ""},
		{"one slot each", func(j *route.Job) { j.Output = 500 }, func(c *route.Crew) { c.Slots = 1 }, load{usual: 2}, 12, 18, ""},
		{"a backlog", same, nil, load{usual: 2, backlog: 18}, 11, 11, "that wait"},
		{"a surge", same, nil, load{usual: 2, surge: 20}, 11, 13, "no room"},
		{"decoders", func(j *route.Job) { j.Half = route.DecodeHalf }, nil, load{usual: 20}, 1, 1, ""},
		{"an objective that no size meets", func(j *route.Job) { j.Objective = route.Objective{TTFT: 1, ITL: 1}; j.Output = 1 }, nil, load{usual: 20}, 11, 16, "100% of the requests"},
		{"histories that fit", func(j *route.Job) { j.Prompt, j.History, j.Distance = 100_000, 99_000, 5e5 }, nil, load{usual: 1}, 1, 1, ""},
		{"histories that do not", func(j *route.Job) { j.Prompt, j.History, j.Distance = 100_000, 99_000, 4e6 }, nil, load{usual: 1}, 6, 6, "caches would lose"},
	} {
		crew := testCrew()
		if c.crew != nil {
			c.crew(&crew)
		}
		r := newReplay(&crew, jobs(300, c.job))
		for _, guess := range []int{1, 40} {
			n := r.size(c.load, guess)
			if why := n.explain(&outlook{}, 5); n.workers < c.least || n.workers > c.most || !strings.Contains(why, c.why) {
				t.Errorf("%s, from %d: got %q, want %d to %d and %q", c.name, guess, why, c.least, c.most, c.why)
			}
		}
	}
}

func TestOutlooks(t *testing.T) {
	const startup = 120
	step := func(from, to float64) func(float64) float64 {
		return func(s float64) float64 { return map[bool]float64{true: 30, false: 10}[s > from && s <= to] }
	}
	for name, c := range map[string]struct {
		rate                 func(s float64) float64
		now, expected, burst float64
	}{
		"steady":             {func(float64) float64 { return 10 }, 10, 10, 0},
		"a ramp":             {func(s float64) float64 { return 10 + s/100 }, 19.7, 21.35, 0},
		"a fall":             {func(s float64) float64 { return 20 - s/100 }, 10.3, 10.3, 0},
		"a step 15 s ago":    {step(985, 1000), 29, 29, 29},
		"a burst, long over": {step(300, 400), 10, 10, 30},
	} {
		var a arrivals
		var o outlook
		for s := 0.0; s <= 1000; s += 5 {
			a.add(s, 5*c.rate(s))
			o.update(s, startup, a)
		}
		if math.Abs(o.rate-c.now)+math.Abs(o.expected-c.expected)+math.Abs(o.burst-c.burst) > 2.5 {
			t.Errorf("%s: now %.1f, expected %.1f, burst %.1f", name, o.rate, o.expected, o.burst)
		}
	}
}

func TestASampleFollowsAChangeOfTraffic(t *testing.T) {
	var s sample
	s.add(jobs(1000, func(*route.Job) {}))
	if len(s.jobs) != 1000 {
		t.Fatalf("%d are kept of like jobs", len(s.jobs))
	}
	s.add(jobs(changeJobs, func(j *route.Job) { j.Prompt *= 2 }))
	if len(s.jobs) != changeJobs {
		t.Errorf("%d are kept after the prompts have doubled", len(s.jobs))
	}
}

// watch gives a model the same demand for some minutes, and returns each advice.
func watch(m *model, minutes float64, demand route.Demand, supply Supply) (all []Advice) {
	for end := m.seenAt + 60*minutes; m.seenAt < end; {
		m.note(m.seenAt+Interval.Seconds(), &demand)
		all = append(all, m.groups[0].advise(m.seenAt, m, &demand.Crews[0], supply))
	}
	return all
}

func TestTheWorkerWithTheLeastCacheIsNamedBeforeItGoes(t *testing.T) {
	crew := testCrew("a", "b", "c")
	for _, id := range []string{"a", "c"} {
		crew.Jobs = append(crew.Jobs, jobs(1, func(j *route.Job) { j.Worker, j.Held = id, 4000 })...)
	}
	all := watch(&model{}, 30, route.Demand{Arrivals: 2, Crews: []route.Crew{crew}}, Supply{})
	named, shrunk := slices.IndexFunc(all, func(a Advice) bool { return a.Leaving != nil }), slices.IndexFunc(all, func(a Advice) bool { return a.Wanted < 3 })
	if named < 0 || shrunk-named < 10 || !slices.Equal(all[shrunk].Leaving, []string{"b"}) || all[len(all)-1].Wanted != 1 {
		t.Errorf("named at %d and shrunk at %d, to end with %+v", named, shrunk, all[len(all)-1])
	}
}

func TestTrafficThatCannotBeSizedKeepsTheSize(t *testing.T) {
	for name, demand := range map[string]route.Demand{"embeddings": {Others: 50}, "past the router": {Foreign: 20}} {
		m := &model{}
		demand.Crews = []route.Crew{testCrew("a", "b", "c", "d")}
		watch(m, 2, demand, Supply{})
		demand.Crews = []route.Crew{testCrew("a", "b", "c", "d", "surge")}
		if all := watch(m, 60, demand, Supply{Starting: 1}); all[len(all)-1].Wanted != 4 || m.activeAt != m.seenAt {
			t.Errorf("%s: %+v", name, all[len(all)-1])
		}
	}
}

func TestARouterWithNoBusCountsTheOthersRequests(t *testing.T) {
	crew := testCrew("a")
	crew.Running, crew.Jobs = 10, jobs(50, func(*route.Job) {})
	if all := watch(&model{}, 2, route.Demand{Arrivals: 50, Foreign: 10, Crews: []route.Crew{crew}}, Supply{}); !strings.HasPrefix(all[len(all)-1].Why, "The load of 20 requests/s") {
		t.Error(all[len(all)-1].Why)
	}
}

func TestAnEmbeddingModelKeepsItsSizeThroughALull(t *testing.T) {
	crews := []route.Crew{testCrew("a", "b", "c", "d")}
	for arrivals, want := range []int{4, 1} { // A model that also generates can grow again.
		m := &model{}
		watch(m, 2, route.Demand{Others: 50, Arrivals: arrivals, Crews: crews}, Supply{})
		if all := watch(m, 60, route.Demand{Crews: crews}, Supply{}); all[len(all)-1].Wanted != want {
			t.Errorf("got %+v, want %d", all[len(all)-1], want)
		}
	}
}

func TestASleepEndsTheMemoryOfABurst(t *testing.T) {
	demand := func(arrivals int, served []route.Job) route.Demand {
		crew := testCrew("a")
		crew.Jobs = served
		return route.Demand{Arrivals: arrivals, Crews: []route.Crew{crew}}
	}
	for _, slept := range []bool{false, true} {
		m := &model{}
		watch(m, 6, demand(1, nil), Supply{})
		watch(m, 0.01, demand(100, jobs(50, func(j *route.Job) { j.Arrived /= 1000 })), Supply{})
		watch(m, 2, demand(100, nil), Supply{})
		watch(m, 6, demand(0, nil), Supply{})
		all := slices.Concat(watch(m, 0.01, demand(1, nil), Supply{Slept: slept}),
			watch(m, 0.01, demand(1, jobs(20, func(j *route.Job) { j.Arrived += 1000 })), Supply{}), watch(m, 3, demand(1, nil), Supply{}))
		if i := slices.IndexFunc(all, func(a Advice) bool { return (a.Wanted == 1) != slept }); i >= 0 {
			t.Errorf("slept is %v, and advice %d is %+v", slept, i, all[i])
		}
	}
}

func TestOneBunchIsNotTakenForAHabit(t *testing.T) {
	crew, l := testCrew(), load{usual: 0.2, surge: 0.24}
	inBunches := func(j *route.Job) { j.Arrived = 1000 * math.Floor(j.Arrived/30) }
	once, always := newReplay(&crew, jobs(36, inBunches)).size(l, 1), newReplay(&crew, jobs(600, inBunches)).size(l, 1)
	if once.workers > 2 || always.workers < 6 {
		t.Errorf("one bunch asks for %d workers, and twenty for %d", once.workers, always.workers)
	}
}
