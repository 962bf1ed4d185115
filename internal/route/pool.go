package route

import (
	"math"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// A pool is the workers that answer to a model name. Names that have the same
// workers, as a model and its adapters usually do, share one pool and so one queue.
type pool struct {
	workers []*Worker // In the order added, so that choices repeat.
	key     uint64    // The sum of their marks.
	names   int
	cursor  int // Round-robin's next turn.

	stale      bool // The fields below need refresh.
	targets    []*target
	prompts    []*surveyed
	hybrids    []*target // Those of targets and standby that serve a hybrid model.
	minContext int
	standby    []*target // Those that only a retry or an allow-list may need.
	starting   []*Worker // Those in a slow start.
	silent     bool      // Some worker is.
	roles      bool      // Some worker has one.
	cordoned   bool      // Some worker is.

	poolQueue
	// gates judge its overload. The first is shared by all pools that are linked by
	// their workers. If there are several of those, each also has a gate of its own.
	gates []*gate
}

// refresh lists the ranks of the routable workers.
func (p *pool) refresh() {
	if !p.stale {
		return
	}
	p.stale, p.targets, p.prompts, p.minContext = false, nil, nil, math.MaxInt
	p.spare, p.standby, p.starting, p.silent = false, nil, nil, false
	p.changed, p.hybrids, p.roles, p.cordoned = true, nil, false, false
	served := slices.ContainsFunc(p.workers, func(w *Worker) bool { return w.standing == Standing{Routable: true} })
	for _, w := range p.workers {
		if !w.standing.Routable && !w.standing.Standby {
			continue
		}
		p.silent, p.roles = p.silent || w.avoided(), p.roles || w.config.Pairing.Role != gauge.NoRole
		p.cordoned = p.cordoned || w.cordoned
		if w.startsSlowly() {
			p.starting = append(p.starting, w)
		}
		if w.standing.Routable || !served {
			p.targets = append(p.targets, w.ranks...)
		} else {
			p.standby = append(p.standby, w.ranks...)
		}
		if w.retention.hybrid {
			p.hybrids = append(p.hybrids, w.ranks...)
		}
		if !slices.Contains(p.prompts, w.prompt) {
			p.prompts = append(p.prompts, w.prompt)
		}
		if w.config.MaxContext > 0 {
			p.minContext = min(p.minContext, w.config.MaxContext)
		}
	}
}

func (w *Worker) stalePools() {
	for _, p := range w.pools {
		p.stale = true
	}
}

// mark stands for the worker in a pool's key.
func (w *Worker) mark() uint64 {
	x := uint64(w.indexID) * 0x9e3779b97f4a7c15
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	return x ^ x>>32
}

func (w *Worker) serves(model string) bool {
	_, found := slices.BinarySearch(w.config.Models, model)
	return found
}

// setModels moves the worker into the pools of these models and out of the rest.
func (w *Worker) setModels(models []string) {
	r, before := w.router, w.config.Models
	w.config.Models = slices.Compact(slices.Sorted(slices.Values(models)))
	w.stalePools()
	if slices.Equal(before, w.config.Models) {
		return
	}
	// The names of one pool all gain the worker, or all lose it.
	var from []*pool
	changed := map[*pool][]string{}
	for _, name := range slices.Concat(before, w.config.Models) {
		if _, had := slices.BinarySearch(before, name); had != w.serves(name) {
			p := r.pools[name]
			if changed[p] == nil {
				from = append(from, p)
			}
			changed[p] = append(changed[p], name)
		}
	}
	for _, p := range from {
		r.toggle(w, p, changed[p])
	}
	r.regroup()
	r.queue.refile(r.pools)
}

// toggle adds a worker to those of some names, or takes it away. They come from one pool, which is nil if they are new.
func (r *Router) toggle(w *Worker, from *pool, names []string) {
	workers, key := []*Worker{w}, w.mark()
	switch {
	case from == nil:
	case slices.Contains(from.workers, w):
		workers, key = remove(slices.Clone(from.workers), w), from.key-key
	default:
		workers, key = append(slices.Clone(from.workers), w), from.key+key
	}
	var to *pool
	if from != nil {
		from.names -= len(names)
	}
	switch i := slices.IndexFunc(r.poolList, func(p *pool) bool { return p.key == key && p.names > 0 }); {
	case i >= 0:
		to = r.poolList[i]
	case len(workers) == 0:
		for _, name := range names {
			delete(r.pools, name)
		}
		return
	case from != nil && from.names == 0:
		to = from
	default:
		to = &pool{}
		r.poolList = append(r.poolList, to)
	}
	if to.names == 0 {
		to.workers, to.key, to.stale = workers, key, true
		r.align(to)
	}
	to.names += len(names)
	for _, name := range names {
		r.pools[name] = to
	}
}

// regroup drops the pools that have no name left, and gives those that are linked by their workers one gate.
func (r *Router) regroup() {
	r.poolList = slices.DeleteFunc(r.poolList, func(p *pool) bool { return p.names == 0 })
	for _, w := range r.workers {
		w.pools, w.listed = w.pools[:0], false
	}
	for _, p := range r.poolList {
		for _, w := range p.workers {
			w.pools = append(w.pools, p)
		}
	}
	grouped, taken := map[*pool]bool{}, map[*gate]bool{}
	for _, first := range r.poolList {
		if grouped[first] {
			continue
		}
		grouped[first] = true
		pools, workers := []*pool{first}, []*Worker{}
		for i := 0; i < len(pools); i++ {
			for _, w := range pools[i].workers {
				if w.listed {
					continue
				}
				w.listed, workers = true, append(workers, w)
				for _, p := range w.pools {
					if !grouped[p] {
						grouped[p], pools = true, append(pools, p)
					}
				}
			}
		}
		// An overload outlasts the coming and going of workers and adapters.
		shared := &gate{}
		if i := slices.IndexFunc(workers, func(w *Worker) bool { return w.gate != nil && !taken[w.gate] }); i >= 0 {
			shared = workers[i].gate
		}
		shared.pools, shared.workers, taken[shared] = pools, workers, true
		for _, w := range workers {
			w.gate, w.listed = shared, false
		}
		for _, p := range pools {
			p.setGates(shared)
		}
	}
}

func (p *pool) setGates(shared *gate) {
	if len(shared.pools) == 1 {
		p.gates = []*gate{shared}
		return
	}
	if len(p.gates) < 2 {
		p.gates = []*gate{nil, {pools: []*pool{p}}}
	}
	p.gates[0], p.gates[1].workers = shared, p.workers
}
