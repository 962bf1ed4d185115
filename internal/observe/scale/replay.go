package scale

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/route/speed"
)

const (
	// A larger fleet is judged by replayedRanks of it, with their share of the requests.
	replayedRanks = 32
	// A replay sends so many jobs, of which the first quarter only fill the fleet.
	replayedJobs = 2400
	// It takes bunchJobs to tell how arrivals bunch.
	bunchJobs = 400
	// A job that comes near the objective on an idle rank, or misses it, may take ownTimes its time there.
	ownTimes = 2
	// These stand for the routing policy. A second of prefill counts for prefillPrice of waiting, and a longer step for stepPrice of them.
	prefillPrice, stepPrice = 2, 30
)

// A replay tries a sample on a rough model of a fleet. Each rank computes prompts one at a time, and
// decodes all its replies together whenever it has none. A conversation's history is on any one rank.
type replay struct {
	*route.Crew
	jobs []route.Job // In order of arrival.
	// times has each job's arrival on a clock that ticks once for each job, on average over its neighbours.
	// It keeps how they bunch, and leaves out how their rate has changed.
	times []float64
}

func newReplay(crew *route.Crew, sample []route.Job) *replay {
	const neighbours = 32
	r := &replay{Crew: crew, jobs: slices.Clone(sample), times: make([]float64, len(sample))}
	slices.SortStableFunc(r.jobs, func(a, b route.Job) int { return cmp.Compare(a.Arrived, b.Arrived) })
	// A few bunches may be chance, and would ask for a worker for each of their jobs at any rate. So a small sample is mostly taken to come at random.
	clock, trust, random := 0.0, min(float64(len(sample))/bunchJobs, 1), rand.New(rand.NewPCG(1, 0))
	for i := range r.jobs {
		from, to, gap := max(i-neighbours, 0), min(i+neighbours, len(r.jobs)-1), 1.0
		if span := r.jobs[to].Arrived - r.jobs[from].Arrived; i > 0 && span > 0 {
			gap = (r.jobs[i].Arrived - r.jobs[i-1].Arrived) * float64(to-from) / span
		}
		clock += trust*gap + (1-trust)*random.ExpFloat64()
		r.times[i] = clock
	}
	for i := range r.times {
		r.times[i] *= float64(len(r.times)) / clock
	}
	return r
}

// prefill returns the seconds that a job's prompt takes on a rank that has so much of it.
func (r *replay) prefill(job *route.Job, cached float64) float64 {
	if job.Half == route.DecodeHalf {
		return 0
	}
	return r.Speed.Prefill(min(cached, float64(job.Prompt)), float64(job.Prompt))
}

func (r *replay) step(context float64) float64 {
	return r.Speed.Seconds[speed.PerStep] + r.Speed.Seconds[speed.PerStepContext]*context
}

// alone returns a job's time to its first token on an idle rank that has its history.
func (r *replay) alone(job *route.Job) float64 {
	return r.Speed.Seconds[speed.PerRequest] + r.prefill(job, max(job.Held, job.History)) + r.step(0)
}

// hopeless reports whether a job misses the objective in a fleet of any size.
func (r *replay) hopeless(job *route.Job) bool {
	return r.alone(job) > job.Objective.TTFT.Seconds() || job.Half != route.PrefillHalf && job.Output > 1 && r.step(float64(job.Prompt)) > job.Objective.ITL.Seconds()
}

// evicts reports whether so many ranks would have lost a job's history before it came.
func (r *replay) evicts(job *route.Job, ranks int) bool {
	return job.History > 0 && job.Distance > route.UsableCache*float64(ranks)*r.CacheTokens
}

// kept returns the most of a job's prompt that one of so many ranks would hold.
func (r *replay) kept(job *route.Job, ranks int) float64 {
	if r.evicts(job, ranks) {
		return job.Common
	}
	return max(job.Held, job.History)
}

func (r *replay) mean(of func(*route.Job) float64) (sum float64) {
	for i := range r.jobs {
		sum += of(&r.jobs[i])
	}
	return sum / float64(len(r.jobs))
}

// work returns the mean seconds of a rank's time that a job takes from all others.
func (r *replay) work(ranks int) float64 {
	return r.mean(func(job *route.Job) float64 {
		return r.prefill(job, r.kept(job, ranks)) + float64(job.Output*job.Choices)*(r.step(float64(job.Prompt))-r.step(0))
	})
}

// loss returns the share of jobs that would miss the objective for want of more ranks than these, at a rate. It stops at 1 once that is a third.
func (r *replay) loss(size int, rate float64) float64 {
	if rate <= 0 {
		return 0
	}
	const warm, counted = replayedJobs / 4, replayedJobs - replayedJobs/4
	ranks, homes, missed := make([]rank, min(size, replayedRanks)), rand.New(rand.NewPCG(1, 1)), 0
	for i := range replayedJobs {
		if i == warm {
			missed = 0
		}
		nth := i * size / len(ranks)
		now := (float64(nth-nth%len(r.times)) + r.times[nth%len(r.times)]) / rate
		job, best := &r.jobs[i%len(r.jobs)], &ranks[0]
		for n := range ranks {
			k := &ranks[n]
			missed += k.advance(r, now)
			if k.freeAt < best.freeAt || k.freeAt == best.freeAt && k.context < best.context {
				best = k
			}
		}
		home, prefill := &ranks[int(homes.Float64()*float64(len(ranks)))], r.prefill(job, job.Common)
		if there := r.prefill(job, r.kept(job, size)); home.freeAt-best.freeAt+stepPrice*(r.step(home.context)-r.step(best.context)) < prefillPrice*(prefill-there) {
			best, prefill = home, there
		}
		if !best.start(r, now, job, prefill) {
			missed++
		}
		if missed > counted/3 {
			return 1
		}
	}
	return float64(missed) / counted
}

// A rank is an engine in a replay.
type rank struct {
	freeAt  float64 // When it will have computed its prompts. It has decoded up to then.
	steps   float64 // Of decoding, so far.
	context float64 // The tokens that a step attends to.
	held    float64 // Those that take memory.
	replies []reply // The next to end is last.
}

type reply struct {
	endStep, context, held float64
	due                    float64 // When it must end to meet the objective, or +Inf if it has missed already.
}

// start takes a job whose prompt needs so many seconds, and reports whether its first token is on time.
func (k *rank) start(r *replay, now float64, job *route.Job, prefill float64) bool {
	k.freeAt += prefill
	own := float64(job.Prompt) - job.Common
	full := len(k.replies) > 0 && (k.held+own > r.RunningTokens || r.Slots > 0 && len(k.replies) >= r.Slots)
	onTime := !full && r.Speed.Seconds[speed.PerRequest]+k.freeAt+r.step(k.context)-now <= max(job.Objective.TTFT.Seconds(), ownTimes*r.alone(job))
	if steps := float64(job.Output - 1); job.Half != route.PrefillHalf && steps > 0 {
		choices := float64(job.Choices)
		added := reply{endStep: k.steps + steps, context: float64(job.Prompt) * choices, held: own + choices*steps/2, due: math.Inf(1)}
		if onTime {
			added.due = k.freeAt + steps*max(job.Objective.ITL.Seconds(), ownTimes*r.step(added.context))
		}
		i, _ := slices.BinarySearchFunc(k.replies, added, func(a, b reply) int { return cmp.Compare(b.endStep, a.endStep) })
		k.replies, k.context, k.held = slices.Insert(k.replies, i, added), k.context+added.context, k.held+added.held
	}
	return onTime
}

// advance decodes up to a time, and returns how many replies ended late.
func (k *rank) advance(r *replay, to float64) (late int) {
	for k.freeAt < to && len(k.replies) > 0 {
		last := len(k.replies) - 1
		next, step := k.replies[last], r.step(k.context)
		end := k.freeAt + (next.endStep-k.steps)*step
		if end > to {
			k.steps += (to - k.freeAt) / step
			break
		}
		if end > next.due {
			late++
		}
		k.freeAt, k.steps, k.context, k.held, k.replies = end, next.endStep, k.context-next.context, k.held-next.held, k.replies[:last]
	}
	k.freeAt = max(k.freeAt, to)
	return late
}
