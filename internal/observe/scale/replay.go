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
	// A larger fleet is judged by a part of it, of replayedRanks.
	replayedRanks = 32
	// A replay has so many requests, of which the first quarter only fill the fleet.
	replayedJobs = 2400
)

// A replay tries a sample of jobs on a rough model of a fleet: each rank computes
// prompts one at a time, and decodes all its replies together whenever it has none.
type replay struct {
	crew      *route.Crew
	objective route.Objective
	jobs      []route.Job
	// gaps has the time before each job, in mean gaps of the time when it came.
	gaps  []float64
	ranks []rank

	tried, missed int
}

type rank struct {
	at, freeAt float64 // The time of this state, and when its prompts will all be computed.
	steps      float64 // Of decoding, so far.
	context    float64 // Tokens that a step attends to.
	held       float64 // Those that no other request shares.
	replies    []reply // The next to end is last.
}

type reply struct {
	endStep, context, held float64
	due                    float64 // When it must end to meet the objective, or +Inf if it has been judged.
}

func newReplay(crew *route.Crew, objective route.Objective, sample []route.Job) *replay {
	r := &replay{crew: crew, objective: objective, jobs: slices.Clone(sample), gaps: make([]float64, len(sample))}
	slices.SortStableFunc(r.jobs, func(a, b route.Job) int { return cmp.Compare(a.Arrived, b.Arrived) })
	const around = 32
	sum := 0.0
	for i := range r.jobs {
		from, to := max(i-around, 0), min(i+around, len(r.jobs)-1)
		r.gaps[i] = 1
		if span := r.jobs[to].Arrived - r.jobs[from].Arrived; i > 0 && span > 0 {
			r.gaps[i] = (r.jobs[i].Arrived - r.jobs[i-1].Arrived) * float64(to-from) / span
		}
		sum += r.gaps[i]
	}
	for i := range r.gaps {
		r.gaps[i] *= float64(len(r.gaps)) / sum
	}
	return r
}

// prefill returns the seconds that a job's prompt takes on a rank that has so much of it.
func (r *replay) prefill(job *route.Job, cached float64) float64 {
	if job.Half == route.DecodeHalf {
		return 0
	}
	var u speed.Usage
	u.AddPrefill(min(cached, float64(job.Prompt)), float64(job.Prompt))
	return u[speed.PerToken]*r.crew.Seconds[speed.PerToken] + u[speed.PerPair]*r.crew.Seconds[speed.PerPair]
}

func (r *replay) step(context float64) float64 {
	return r.crew.Seconds[speed.PerStep] + r.crew.Seconds[speed.PerStepContext]*context
}

// kept returns what some rank of a fleet of this size would hold of a job's prompt.
func (r *replay) kept(job *route.Job, size int) float64 {
	switch {
	case job.History == 0:
		return job.Held
	case job.Distance < K("ETA", 0.7)*float64(size)*r.crew.CacheTokens:
		return max(job.Held, job.History)
	}
	return job.Common
}

// work returns the mean seconds of a rank's time that a job takes from all others.
func (r *replay) work(size int) (sum float64) {
	for i := range r.jobs {
		job := &r.jobs[i]
		sum += r.prefill(job, r.kept(job, size)) + float64(job.Output*job.Choices*job.Prompt)*r.crew.Seconds[speed.PerStepContext]
	}
	return sum / float64(len(r.jobs))
}

// loss returns the share of jobs that so many ranks would keep outside the objective, though an idle one would not.
func (r *replay) loss(size int, rate float64) float64 {
	n := min(size, replayedRanks)
	rate *= float64(n) / float64(size)
	r.ranks, r.tried, r.missed = make([]rank, n), 0, 0
	homes, now := rand.New(rand.NewPCG(1, 1)), 0.0
	for i := range replayedJobs {
		if i == replayedJobs/4 {
			r.tried, r.missed = 0, 0
		}
		job := &r.jobs[i%len(r.jobs)]
		now += r.gaps[i%len(r.jobs)] / rate
		best := &r.ranks[0]
		for k := range r.ranks {
			other := &r.ranks[k]
			r.advance(other, now)
			if other.freeAt < best.freeAt || other.freeAt == best.freeAt && other.context < best.context {
				best = other
			}
		}
		home := &r.ranks[int(homes.Float64()*float64(n))]
		warm, cold := r.prefill(job, r.kept(job, size)), r.prefill(job, job.Common)
		if home.freeAt-best.freeAt+K("BAL", 30)*(r.step(home.context)-r.step(best.context)) < K("PRICE", 2)*(cold-warm) {
			r.start(home, job, warm)
		} else {
			r.start(best, job, cold)
		}
		if r.missed > replayedJobs/4 {
			return 1
		}
	}
	return float64(r.missed) / float64(r.tried)
}

// start gives a rank a job whose prompt takes so many seconds there.
func (r *replay) start(k *rank, job *route.Job, prefill float64) {
	k.freeAt += prefill
	latency, prompt := r.crew.Seconds[speed.PerRequest], float64(job.Prompt)
	alone := latency + r.prefill(job, max(job.Held, job.History))
	full := len(k.replies) > 0 && (k.held+prompt-job.Common > r.crew.RunningTokens || r.crew.Slots > 0 && len(k.replies) >= r.crew.Slots)
	late := full || latency+k.freeAt+r.step(k.context)-k.at > max(r.objective.TTFT.Seconds(), K("REL", 2)*alone)
	r.tried++
	if late {
		r.missed++
	}
	if steps := float64(job.Output - 1); job.Half != route.PrefillHalf && steps > 0 {
		added := reply{endStep: k.steps + steps, context: prompt * float64(job.Choices), held: prompt - job.Common + steps/2, due: math.Inf(1)}
		if !late {
			added.due = k.freeAt + steps*max(r.objective.ITL.Seconds(), 2*r.step(added.context))
		}
		i, _ := slices.BinarySearchFunc(k.replies, added, func(a, b reply) int { return cmp.Compare(b.endStep, a.endStep) })
		k.replies, k.context, k.held = slices.Insert(k.replies, i, added), k.context+added.context, k.held+added.held
	}
}

// advance brings a rank up to a time.
func (r *replay) advance(k *rank, to float64) {
	for at := k.freeAt; at < to && len(k.replies) > 0; {
		last := len(k.replies) - 1
		next, step := k.replies[last], r.step(k.context)
		if end := at + (next.endStep-k.steps)*step; end > to {
			k.steps += (to - at) / step
			break
		} else if at = end; end > next.due {
			r.missed++
		}
		k.steps, k.context, k.held, k.replies = next.endStep, k.context-next.context, k.held-next.held, k.replies[:last]
		if last == 0 {
			k.context, k.held = 0, 0
		}
	}
	k.at, k.freeAt = to, max(k.freeAt, to)
}
