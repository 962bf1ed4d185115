package fleet

import (
	"cmp"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

// A catalog is what the fleet serves at one moment. It is never changed, so
// requests read it with no lock.
type catalog struct {
	ready   bool
	models  []engine.Model
	names   map[string]*offer
	hashers map[string]*prompt.Hasher // By base model.
	servers map[string][]*Worker      // The ready workers of each base model.
}

// An offer is how one model name is served.
type offer struct {
	views []view
	// roomiest is the ready worker with the longest context, or nil.
	roomiest   *Worker
	maxContext int
}

// A view is how the workers of one space hash a model's prompts.
type view struct {
	space   route.Space
	adapter string
	hasher  *prompt.Hasher
}

// publish replaces the catalog. The caller holds the lock.
func (f *Fleet) publish() {
	if f.Relay != nil {
		f.Relay.Changed() // An agent hashes no prompts, and so needs no catalog.
		return
	}
	if f.postpone() {
		return
	}
	c := &catalog{names: map[string]*offer{}, hashers: map[string]*prompt.Hasher{}, servers: map[string][]*Worker{}}
	var added []func()
	starting := false
	for _, w := range f.sortedWorkers() {
		c.ready, starting = c.ready || w.standing.Routable || w.standing.Standby, starting || w.state == Starting
		for _, model := range w.info.Models {
			v := view{space: w.config.Space}
			// Models that share a worker's index are kept apart as adapters are.
			if model.Parent != "" || v.space.Model == "" {
				v.adapter = model.ID
			}
			base := cmp.Or(v.space.Model, model.Parent, model.ID)
			if v.hasher = cmp.Or(c.hashers[base], f.hashers[base]); v.hasher == nil {
				v.hasher = f.newHasher(base, w.info.Kind)
				names, source := w.config.Models, w.info.Tokenizer
				if v.space.Model == "" {
					names, source = []string{base}, ""
				}
				added = append(added, func() { f.findCodec(v.hasher, base, names, source) })
			}
			c.hashers[base] = v.hasher
			c.add(w, model, base, v)
		}
	}
	if c.ready && !starting {
		f.reportUnusedCodecs(c)
	}
	f.hashers = c.hashers
	f.catalog.Store(c)
	if f.ctx.Err() == nil {
		for _, task := range added { // They call engines through the new catalog.
			f.tasks.Go(task)
		}
	}
}

func (c *catalog) add(w *Worker, model engine.Model, base string, v view) {
	if c.names[model.ID] == nil {
		c.models = append(c.models, model)
	}
	answers := w.state == Ready || w.remote && w.state == Starting // Its agent has found it healthy.
	if servers := c.servers[base]; answers && (len(servers) == 0 || servers[len(servers)-1] != w) {
		c.servers[base] = append(servers, w)
	}
	for _, name := range append([]string{model.ID}, model.Aliases...) {
		o := cmp.Or(c.names[name], &offer{})
		c.names[name] = o
		if !slices.ContainsFunc(o.views, func(other view) bool { return other.space == v.space }) {
			o.views = append(o.views, v)
		}
		if w.state == Ready && w.config.MaxContext > o.maxContext {
			o.roomiest, o.maxContext = w, w.config.MaxContext
		}
	}
}

// Models returns every model and adapter that a worker serves or last served.
func (f *Fleet) Models() []engine.Model { return f.catalog.Load().models }

// HasherStats says how each base model's prompts have been hashed.
func (f *Fleet) HasherStats() map[string]prompt.HasherStats {
	stats := map[string]prompt.HasherStats{}
	for base, hasher := range f.catalog.Load().hashers {
		stats[base] = hasher.Stats()
	}
	return stats
}

// CacheStats describes the memory of recent prompts.
func (f *Fleet) CacheStats() prompt.CacheStats { return f.cache.Stats() }
