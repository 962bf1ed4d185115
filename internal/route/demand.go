package route

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route/speed"
)

// A space keeps maxJobs between two calls of Demand, and knows about refusalSlots refused prompts when they come again.
const maxJobs, refusalSlots = 2048, 1 << 11

const maxUnfinished = 32

// A Demand is what has been asked of a base model's workers, through any router that shares its requests.
type Demand struct {
	Model string
	// Arrivals counts the requests since the last call, whether they were served, refused or still wait.
	// One that comes back after a refusal counts once. Others counts those that generate nothing.
	Arrivals, Others int
	// Yielding counts the requests that take only what others leave, as they come and for as long as they wait. They are in no other count but Running.
	Yielding int
	// Waiting counts the requests in the queue now, and Foreign those that engines have from other senders.
	Waiting, Foreign int
	// Overloaded says that requests are being refused, which may empty the queue.
	Overloaded bool
	// Crews has an entry for each role that a worker has, routable or not.
	Crews []Crew
}

// A Crew is the workers of one base model and role.
type Crew struct {
	Role gauge.Role
	// Workers has the ids of those that may be sent requests, in order.
	Workers []string
	// Ranks is the most that one of them has. Each has room for Slots requests, unless that is 0, and for RunningTokens
	// of their prompts. It keeps CacheTokens on all its tiers.
	Ranks, Slots               int
	RunningTokens, CacheTokens float64
	// Speed is that of a typical rank.
	Speed speed.Model
	// Running counts the requests that they have now. Jobs have been served since the last call.
	Running int
	Jobs    []Job
	// Unfinished has up to maxUnfinished of the running requests, with a guess at their Output.
	Unfinished []Job
}

// A Job is a request that a worker has served, or its half of one. Lengths are in tokens.
type Job struct {
	Worker string
	Half   Half
	// Arrived is in seconds since a fixed moment.
	Arrived float64
	// Prompt is its length, and Output that of each of its Choices.
	Prompt, Output, Choices int
	// Objective has both figures.
	Objective Objective
	reuse
}

// A reuse says how much of a prompt need not be computed, and where.
type reuse struct {
	// Held is what the best worker held of it, and Common what any other did.
	Held, Common float64
	// History is its conversation's previous prompt, held or not. Since then the fleet has had to keep Distance other tokens.
	History, Distance float64
}

// demand is a space's part of its model's Demand.
type demand struct {
	arrivals, others, yielding int
	jobs                       [gauge.Roles][]Job
	kept                       int
	refused                    [refusalSlots]uint64
}

// demandOf returns where a request counts, or nil if its model is unknown.
func (r *Router) demandOf(req *Request) *demand {
	if p := r.pools[req.Model]; p != nil && !req.Clerical && !req.Resumed {
		return &p.workers[0].space.demand
	}
	return nil
}

// fingerprint names a request's prompt, and is 0 if that has no hashes.
func (req *Request) fingerprint() uint64 {
	if len(req.Prompts) == 0 || len(req.Prompts[0].Hashes) == 0 {
		return 0
	}
	p := &req.Prompts[0]
	return p.anchor(len(p.Hashes))*31 + uint64(p.Tokens)
}

func (r *Router) noteArrival(req *Request) {
	d, key := r.demandOf(req), req.fingerprint()
	switch {
	case d == nil:
	case req.Light:
		d.others++
	case r.yields(req):
		d.yielding++
	case key != 0 && d.refused[key%refusalSlots] == key:
		d.refused[key%refusalSlots] = 0
	default:
		d.arrivals++
	}
}

func (r *Router) noteRefusal(req *Request) {
	if d, key := r.demandOf(req), req.fingerprint(); d != nil {
		d.refused[key%refusalSlots] = key
	}
}

// noteReuse notes what the fleet holds of the surveyed prompt. One candidate, a different one each time, stands for all but the best.
func (res *Reservation) noteReuse(c *choice) {
	res.reuse.Held, res.reuse.Common = max(c.holder.credit, res.target.credit), c.rebate*c.hot
	if others := len(c.targets) - 1; others > 0 {
		other := c.targets[res.space.traffic.admitted%others]
		if other == c.holder {
			other = c.targets[others]
		}
		res.reuse.Common = min(max(res.reuse.Common, other.credit), res.reuse.Held)
	}
}

func (res *Reservation) job(output int) Job {
	return Job{
		Worker: res.Worker.id, Half: res.half, Arrived: res.sentAt - res.queued,
		Prompt: res.PromptTokens, Output: output, Choices: res.choices, Objective: res.aim, reuse: res.reuse,
	}
}

// noteJob is called when a request has been served.
func (res *Reservation) noteJob(outcome Outcome) {
	if d, role := &res.space.demand, res.target.role(); res.Worker.router.sized && !res.yields && d.kept < maxJobs {
		d.kept++
		d.jobs[role] = append(d.jobs[role], res.job(outcome.OutputTokens))
	}
}

// Demand returns that of each base model, in order of name. Jobs are kept from its first call on.
func (r *Router) Demand(now time.Time) []Demand {
	r.lock(now)
	defer r.mu.Unlock()
	r.sized = true
	models := map[string]*Demand{}
	of := func(w *Worker) *Demand {
		name := cmp.Or(w.space.key.Model, w.config.Models[0]) // It has no base if it runs several models.
		if models[name] == nil {
			models[name] = &Demand{Model: name}
		}
		return models[name]
	}
	for _, id := range slices.Sorted(maps.Keys(r.workers)) {
		if w := r.workers[id]; len(w.config.Models) > 0 {
			of(w).add(w)
		}
	}
	for _, p := range r.poolList {
		d := of(p.workers[0])
		d.Waiting, d.Yielding = d.Waiting+p.waiting, d.Yielding+p.yielding
		d.Overloaded = d.Overloaded || p.overloaded()
	}
	for _, w := range r.queue.held.waiters {
		if p := r.pools[w.req.Model]; p != nil {
			of(p.workers[0]).Waiting++
		}
	}
	all := make([]Demand, 0, len(models))
	for _, name := range slices.Sorted(maps.Keys(models)) {
		all = append(all, *models[name])
	}
	return all
}

// add takes in a worker, and empties what its space has gathered.
func (d *Demand) add(w *Worker) {
	gathered, role := &w.space.demand, w.config.Pairing.Role
	i, found := slices.BinarySearchFunc(d.Crews, role, func(c Crew, role gauge.Role) int { return cmp.Compare(c.Role, role) })
	if !found {
		d.Crews = slices.Insert(d.Crews, i, Crew{Role: role})
	}
	crew := &d.Crews[i]
	d.Arrivals, d.Others, crew.Jobs = d.Arrivals+gathered.arrivals, d.Others+gathered.others, append(crew.Jobs, gathered.jobs[role]...)
	d.Yielding += gathered.yielding
	gathered.arrivals, gathered.others, gathered.yielding, gathered.kept, gathered.jobs[role] = 0, 0, 0, 0, nil
	crew.Running += w.inFlight
	if !w.standing.Routable && !w.standing.Standby {
		return
	}
	crew.Workers = append(crew.Workers, w.id)
	crew.Ranks, crew.Slots = max(crew.Ranks, len(w.ranks)), max(crew.Slots, w.config.Slots)
	for _, t := range w.ranks {
		d.Foreign += t.foreign
		for _, res := range t.open[:min(len(t.open), maxUnfinished-len(crew.Unfinished))] {
			if !res.light && !res.yields {
				crew.Unfinished = append(crew.Unfinished, res.job(max(res.tokensPerChoice(Outcome{}), int(w.space.traffic.outputTokens))))
			}
		}
		crew.RunningTokens = max(crew.RunningTokens, t.capacity)
		crew.CacheTokens = max(crew.CacheTokens, t.cacheTokens())
	}
	if learned := w.ranks[0].speed; learned.Samples >= crew.Speed.Samples {
		crew.Speed = *learned
	}
}
