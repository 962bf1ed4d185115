// Package catalog knows which models a fleet serves, and how to hash a request
// for each. The fleet publishes its workers here whenever one changes, and
// requests read the result with no lock.
//
// A worker that starts is examined (exam.go) for the tokenizer that it really runs,
// among those that can be had (library.go). Workers that make the same tokens
// form a dialect, and a request is hashed once for each dialect of its model.
package catalog

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

// Config sets up a Catalog. Only Log and Changed are required.
type Config struct {
	// Codecs holds the tokenizers that the operator chose, by model. The one
	// under "" serves every other model. Without one, or if the engine
	// disagrees with it, a worker's tokenizer is the one that its engine names.
	Codecs map[string]*prompt.Codec
	// TemplateDefaults holds the engines' default chat_template_kwargs as JSON, by model, likewise.
	TemplateDefaults map[string]string
	// Changed is called when a worker's dialect may have changed, and must call Publish.
	Changed func()
	// PromptCacheBytes bounds what is remembered of recent prompts.
	PromptCacheBytes int
	// LookUp has the engines asked for their models. It returns when known reports true, or they have answered.
	LookUp func(ctx context.Context, known func() bool)
	// Awaits names something that may bring more workers, and has been awaited only since a time, or returns "".
	Awaits func(after time.Time) string
	// Blind reports whether a woken worker might go unseen. It is needed only with a Wake.Timeout.
	Blind func() bool
	Wake  Wake
	Log   *slog.Logger
}

// A Worker is what the catalog needs to know of one. It must not change once published.
type Worker struct {
	Config route.WorkerConfig
	Info   *engine.Info
	// Post calls its engine.
	Post prompt.PostFunc
	// Agent is nil if the worker has none.
	Agent Agent
	// Added is when it joined the fleet.
	Added time.Time
	// Starting says that it has never been ready, Ready that it gets requests now,
	// and Usable that it may get some. Answers says that it can be asked for tokens.
	Starting, Ready, Usable, Answers bool
	Draining                         bool
}

func (w *Worker) servesSeveral() bool { return w.Config.Space.Model == "" }

// A Catalog is safe for concurrent use, but calls of Publish and Close must not overlap.
type Catalog struct {
	config  Config
	cache   *prompt.Cache
	current atomic.Pointer[snapshot]
	absent  absences
	waking  waking

	library *library
	probing chan struct{}
	ctx     context.Context
	stop    context.CancelFunc
	tasks   sync.WaitGroup

	mu       sync.Mutex // It comes after the fleet's lock.
	bases    map[string]*baseModel
	members  map[memberKey]*member
	dialects map[dialectKey]*dialect
	unused   map[string]bool // The operator's choices that have been reported as unused.
}

// A snapshot is what the fleet serves at one moment. It is never changed.
type snapshot struct {
	unready error
	workers []Worker
	// serving is by family, and nil without a Wake.Timeout.
	serving map[string]bool
	models  []engine.Model
	names   map[string]*offer
	// newcomer is the latest of the workers that have never said what they serve, or zero.
	newcomer Worker
	// These are by base model.
	members    map[string][]served
	dialects   map[string][]Dialect
	counters   map[string]*prompt.Counters
	replicated map[string]bool
}

// An offer is how one model name is served.
type offer struct {
	family string
	views  []view
	// first, unless nil, ends when the model's first tokenizer has been looked for.
	// Nothing need wait for it if some view has been examined.
	first    *wait
	examined bool
	// roomiest is the id of the ready worker with the longest context, or empty.
	roomiest   string
	maxContext int
	// joinsAdapters says that it is a base model, of which some engine reads lora_path.
	joinsAdapters bool
}

// A view is how the workers of one space and dialect hash a model's prompts.
type view struct {
	space route.Space
	// base names the weights. It is the space's model, unless the workers run several.
	base    string
	adapter string
	dialect *dialect
}

// New returns an empty catalog, which loads tokenizers in the background until Close.
func New(config Config) *Catalog {
	c := &Catalog{
		config: config, cache: prompt.NewCache(config.PromptCacheBytes), library: newLibrary(), probing: make(chan struct{}, maxProbed), waking: newWaking(),
		bases: map[string]*baseModel{}, members: map[memberKey]*member{}, dialects: map[dialectKey]*dialect{}, unused: map[string]bool{},
	}
	c.ctx, c.stop = context.WithCancel(context.Background())
	c.current.Store(&snapshot{unready: route.ErrNoWorker})
	return c
}

// Close stops the background work and waits for it.
func (c *Catalog) Close() {
	c.stop()
	c.tasks.Wait()
	for _, d := range c.dialects {
		d.hasher.Close()
	}
}

// Publish replaces the list of workers, which is in order of id. It returns each one's dialect.
func (c *Catalog) Publish(workers []Worker) []route.Dialect {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &snapshot{unready: unready(workers), workers: workers, names: map[string]*offer{}, members: map[string][]served{}, dialects: map[string][]Dialect{}, counters: map[string]*prompt.Counters{}}
	dialects, present := make([]route.Dialect, len(workers)), make(map[memberKey]*member, len(workers))
	var idle []func() // Adds the views of the workers that get no requests.
	starting := false
	for i := range workers {
		w := &workers[i]
		starting = starting || w.Starting
		family := w.Family()
		if len(w.Info.Models) == 0 && w.Added.After(s.newcomer.Added) {
			s.newcomer = *w
		}
		for _, model := range w.Info.Models {
			v := view{space: w.Config.Space, base: cmp.Or(w.Config.Space.Model, model.Parent, model.ID)}
			// Models that share a worker's index are kept apart as adapters are.
			if model.Parent != "" || w.servesSeveral() {
				v.adapter = model.ID
			}
			key := memberKey{w.Config.ID, v.base}
			m := present[key]
			if m == nil {
				m = c.update(w, v.base)
				present[key], s.members[v.base] = m, append(s.members[v.base], served{w, m.dialect, m.examined})
			}
			v.dialect = m.dialect
			if !w.servesSeveral() {
				dialects[i] = m.dialect.id
			}
			for _, o := range s.add(w, model) {
				if o.family == "" || w.Ready {
					o.family = family
				}
				if w.Usable || w.Answers {
					o.first, o.examined = cmp.Or(o.first, m.first), o.examined || m.dialect.examined
					o.addView(v, !w.servesSeveral())
				} else {
					idle = append(idle, func() { o.addView(v, false) })
				}
			}
		}
	}
	for _, addView := range idle {
		addView()
	}
	for key, m := range c.members {
		if present[key] == nil {
			m.stop()
		}
	}
	c.members = present
	c.group(s)
	s.replicated = map[string]bool{}
	for base, members := range s.members {
		s.replicated[base] = len(members) > 1 || c.current.Load().replicated[base]
	}
	if s.unready == nil && !starting {
		reportUnused(c, s, "--tokenizer", c.config.Codecs)
		reportUnused(c, s, "--chat-template-kwargs", c.config.TemplateDefaults)
	}
	if c.config.Wake.Timeout > 0 {
		s.serving = serving(workers, c.current.Load().serving)
	}
	c.current.Store(s)
	c.waking.published()
	c.absent.prune(time.Now(), s)
	return dialects
}

// add notes that a worker serves a model, and returns the offer for each of its names.
func (s *snapshot) add(w *Worker, model engine.Model) (offers []*offer) {
	if s.names[model.ID] == nil {
		s.models = append(s.models, model)
	}
	for _, name := range append([]string{model.ID}, model.Aliases...) {
		o := cmp.Or(s.names[name], &offer{})
		s.names[name], offers = o, append(offers, o)
		o.joinsAdapters = o.joinsAdapters || model.Parent == "" && w.Info.Kind.Traits().JoinsAdapters
		if w.Ready && w.Config.MaxContext > o.maxContext {
			o.roomiest, o.maxContext = w.Config.ID, w.Config.MaxContext
		}
	}
	return offers
}

// addView adds a view unless its space has one, which must be of the same dialect if that is worth a hashing of its own.
func (o *offer) addView(v view, ownDialect bool) {
	if !slices.ContainsFunc(o.views, func(other view) bool { return other.space == v.space && (other.dialect == v.dialect || !ownDialect) }) {
		o.views = append(o.views, v)
	}
}

// reportUnused names, once each, the models for which the operator chose something and that have no worker.
func reportUnused[T any](c *Catalog, s *snapshot, flag string, choices map[string]T) {
	for name := range choices {
		if name != "" && s.names[name] == nil && !c.unused[flag+name] {
			c.unused[flag+name] = true
			c.config.Log.Warn(flag+" names a model that no worker serves", "model", name)
		}
	}
}

// Models returns every model and adapter that a worker serves or last served, or that a request would wake.
func (c *Catalog) Models() []engine.Model {
	s := c.current.Load()
	return c.waking.dormant(s, slices.Clip(s.models))
}

// Roomiest returns the id of the model's ready worker with the longest context, or "".
func (c *Catalog) Roomiest(model string) string {
	if o := c.current.Load().names[model]; o != nil {
		return o.roomiest
	}
	return ""
}

// Dialects returns those of a base model. The caller must not change them.
func (c *Catalog) Dialects(base string) []Dialect { return c.current.Load().dialects[base] }

// HasherStats says how each base model's prompts have been hashed.
func (c *Catalog) HasherStats() map[string]prompt.HasherStats {
	stats := map[string]prompt.HasherStats{}
	for base, counters := range c.current.Load().counters {
		stats[base] = counters.Stats()
	}
	return stats
}

// CacheStats describes the memory of recent prompts.
func (c *Catalog) CacheStats() prompt.CacheStats { return c.cache.Stats() }
