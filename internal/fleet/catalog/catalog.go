// Package catalog knows which models a fleet serves, and how to hash a request
// for each. The fleet publishes its workers here whenever one changes, and
// requests read the result with no lock.
package catalog

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

// Config sets up a Catalog. Only Log is required.
type Config struct {
	// Codecs holds the tokenizers that the operator chose, by model. The one
	// under "" serves every other model. Without one, a model's tokenizer is
	// loaded from where its engine says that it came.
	Codecs map[string]*prompt.Codec
	// PromptCacheBytes bounds what is remembered of recent prompts.
	PromptCacheBytes int
	// LookUp has the engines asked for their models. It returns when known reports true, or they have answered.
	LookUp func(ctx context.Context, known func() bool)
	Log    *slog.Logger
}

// A Worker is what the catalog needs to know of one. It must not change once published.
type Worker struct {
	Config route.WorkerConfig
	Info   *engine.Info
	// Post calls its engine.
	Post prompt.PostFunc
	// Starting says that it has never been ready, Ready that it gets requests now,
	// and Usable that it may get some. Answers says that it can be asked for tokens.
	Starting, Ready, Usable, Answers bool
}

// A Catalog is safe for concurrent use, but calls of Publish and Close must not overlap.
type Catalog struct {
	config  Config
	cache   *prompt.Cache
	current atomic.Pointer[snapshot]
	absent  absences

	unusedCodecs map[string]bool
	ctx          context.Context
	stop         context.CancelFunc
	loading      sync.WaitGroup
}

// A snapshot is what the fleet serves at one moment. It is never changed.
type snapshot struct {
	ready   bool
	models  []engine.Model
	names   map[string]*offer
	hashers map[string]*prompt.Hasher // By base model.
	servers map[string][]*Worker      // Those of each base model that answer.
}

// An offer is how one model name is served.
type offer struct {
	views []view
	// roomiest is the id of the ready worker with the longest context, or empty.
	roomiest   string
	maxContext int
	// joinsAdapters says that it is a base model, of which some engine reads lora_path.
	joinsAdapters bool
}

// A view is how the workers of one space hash a model's prompts.
type view struct {
	space route.Space
	// base names the weights. It is the space's model, unless the workers run several.
	base    string
	adapter string
	hasher  *prompt.Hasher
}

// New returns an empty catalog, which loads tokenizers in the background until Close.
func New(config Config) *Catalog {
	c := &Catalog{config: config, cache: prompt.NewCache(config.PromptCacheBytes), unusedCodecs: map[string]bool{}}
	c.ctx, c.stop = context.WithCancel(context.Background())
	c.current.Store(&snapshot{})
	return c
}

// Close stops the background work and waits for it.
func (c *Catalog) Close() {
	c.stop()
	c.loading.Wait()
	for _, hasher := range c.current.Load().hashers {
		hasher.Close()
	}
}

// Publish replaces the list of workers, which is in order of id.
func (c *Catalog) Publish(workers []Worker) {
	old := c.current.Load()
	s := &snapshot{names: map[string]*offer{}, hashers: map[string]*prompt.Hasher{}, servers: map[string][]*Worker{}}
	var loads []func()
	starting := false
	for i := range workers {
		w := &workers[i]
		s.ready, starting = s.ready || w.Usable, starting || w.Starting
		for _, model := range w.Info.Models {
			space := w.Config.Space
			v := view{space: space, base: cmp.Or(space.Model, model.Parent, model.ID)}
			// Models that share a worker's index are kept apart as adapters are.
			if model.Parent != "" || space.Model == "" {
				v.adapter = model.ID
			}
			v.hasher = cmp.Or(s.hashers[v.base], old.hashers[v.base])
			if v.hasher == nil {
				v.hasher = c.newHasher(v.base, w.Info.Kind)
				names, source := w.Config.Models, w.Info.Tokenizer
				if space.Model == "" {
					names, source = []string{v.base}, ""
				}
				loads = append(loads, func() { c.findCodec(v.hasher, v.base, names, source) })
			}
			s.add(w, model, v)
		}
	}
	if s.ready && !starting {
		c.reportUnusedCodecs(s)
	}
	c.current.Store(s)
	for _, load := range loads { // They call engines through the new snapshot.
		c.loading.Go(load)
	}
}

func (s *snapshot) add(w *Worker, model engine.Model, v view) {
	s.hashers[v.base] = v.hasher
	if s.names[model.ID] == nil {
		s.models = append(s.models, model)
	}
	if servers := s.servers[v.base]; w.Answers && (len(servers) == 0 || servers[len(servers)-1] != w) {
		s.servers[v.base] = append(servers, w)
	}
	for _, name := range append([]string{model.ID}, model.Aliases...) {
		o := cmp.Or(s.names[name], &offer{})
		s.names[name] = o
		o.joinsAdapters = o.joinsAdapters || model.Parent == "" && w.Info.Kind.Traits().JoinsAdapters
		if !slices.ContainsFunc(o.views, func(other view) bool { return other.space == v.space }) {
			o.views = append(o.views, v)
		}
		if w.Ready && w.Config.MaxContext > o.maxContext {
			o.roomiest, o.maxContext = w.Config.ID, w.Config.MaxContext
		}
	}
}

// Ready reports whether any worker can serve.
func (c *Catalog) Ready() bool { return c.current.Load().ready }

// Models returns every model and adapter that a worker serves or last served.
func (c *Catalog) Models() []engine.Model { return c.current.Load().models }

// Roomiest returns the id of the model's ready worker with the longest context, or "".
func (c *Catalog) Roomiest(model string) string {
	if o := c.current.Load().names[model]; o != nil {
		return o.roomiest
	}
	return ""
}

// Servers returns the workers of a base model that can be asked for tokens. The caller must not change them.
func (c *Catalog) Servers(base string) []*Worker { return c.current.Load().servers[base] }

// Hasher returns what hashes a base model's prompts, or nil.
func (c *Catalog) Hasher(base string) *prompt.Hasher { return c.current.Load().hashers[base] }

// HasherStats says how each base model's prompts have been hashed.
func (c *Catalog) HasherStats() map[string]prompt.HasherStats {
	stats := map[string]prompt.HasherStats{}
	for base, hasher := range c.current.Load().hashers {
		stats[base] = hasher.Stats()
	}
	return stats
}

// CacheStats describes the memory of recent prompts.
func (c *Catalog) CacheStats() prompt.CacheStats { return c.cache.Stats() }
