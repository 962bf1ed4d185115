package catalog

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// lull is the time without requests after which a family's next one is News.
const lull = 5 * time.Second

// Wake lets models have no workers. With no Timeout they may not.
type Wake struct {
	// Timeout is the longest that a request is held for a worker.
	Timeout time.Duration
	// MaxHeld and MaxBytes bound the requests that are held, of all models together.
	MaxHeld  int
	MaxBytes int64
}

// Family returns the name under which the worker is scaled: its base model, or else the first of
// its names. It is "" until the worker has said what it serves.
func (w *Worker) Family() string {
	if !w.servesSeveral() || len(w.Config.Models) == 0 {
		return w.Config.Space.Model
	}
	return slices.Min(w.Config.Models)
}

// A Family is a base model with its adapters. One that has only a Name has never been seen to have a worker.
type Family struct {
	Name   string
	Models []engine.Model
}

// waking holds the requests whose families have no worker.
type waking struct {
	news chan struct{}

	mu         sync.Mutex
	remembered []Family
	familyOf   map[string]string // By every name of those remembered.
	changed    chan struct{}     // Closed and replaced when a held request should look again.
	calls      map[string]time.Time
	held       map[string]int
	count      int
	bytes      int64
}

func newWaking() waking {
	return waking{news: make(chan struct{}, 1), changed: make(chan struct{}), calls: map[string]time.Time{}, held: map[string]int{}}
}

// Workers returns those last published. The caller must not change them.
func (c *Catalog) Workers() []Worker { return c.current.Load().workers }

// News is signalled when the workers have changed, or a request has come for a family that had none lately. It has one reader.
func (c *Catalog) News() <-chan struct{} { return c.waking.news }

// Remember replaces the families for which requests are held even when they have no worker.
// It should name those that are served too, so that none is unknown at the moment when its last worker leaves.
func (c *Catalog) Remember(families []Family) {
	familyOf := map[string]string{}
	for _, f := range families {
		familyOf[f.Name] = f.Name
		for _, model := range f.Models {
			familyOf[model.ID] = f.Name
			for _, alias := range model.Aliases {
				familyOf[alias] = f.Name
			}
		}
	}
	k := &c.waking
	k.mu.Lock()
	defer k.mu.Unlock()
	same := maps.Equal(familyOf, k.familyOf) && len(families) == len(k.remembered)
	k.remembered, k.familyOf = families, familyOf
	if !same {
		k.stir()
	}
}

// stir has every held request look again. The caller holds the lock.
func (k *waking) stir() {
	if k.count > 0 {
		close(k.changed)
		k.changed = make(chan struct{})
	}
}

func (k *waking) published() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.stir()
	pause.Wake(k.news)
}

// dormant appends the models of the remembered families that have no worker.
func (k *waking) dormant(s *snapshot, models []engine.Model) []engine.Model {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, f := range k.remembered {
		for _, model := range f.Models {
			if s.names[f.Name] == nil && s.names[model.ID] == nil && k.familyOf[model.ID] == f.Name {
				models = append(models, model)
			}
		}
	}
	return models
}

// FamilyOf returns the family of a name that is served or remembered, and otherwise the name itself.
func (c *Catalog) FamilyOf(name string) string {
	c.waking.mu.Lock()
	defer c.waking.mu.Unlock()
	family, _ := c.waking.find(c.current.Load(), name)
	return cmp.Or(family, name)
}

// find returns the family that a request for a name would wake. While no model is
// known, any name may be right, and the family is "". The caller holds the lock.
func (k *waking) find(s *snapshot, name string) (family string, found bool) {
	if name == "" && len(s.members) == 1 {
		name = s.models[0].ID
	}
	if o := s.names[name]; o != nil {
		return o.family, true
	}
	if family, found = k.familyOf[name]; found || len(s.names) > 0 {
		return family, found
	}
	seen := 0
	for _, f := range k.remembered {
		if len(f.Models) > 0 {
			family, seen = f.Name, seen+1
		}
	}
	if seen == 0 || seen == 1 && name == "" {
		return family, true
	}
	return "", false
}

// Wakes reports whether a request for the name would be held until it has a worker.
func (c *Catalog) Wakes(name string) bool {
	return c.config.Wake.Timeout > 0 && !c.waking.rulesOut(c.current.Load(), name)
}

// Calls returns when each family last had a request, if that was lately. For one whose requests are held, that is now.
func (c *Catalog) Calls(now time.Time) map[string]time.Time {
	k := &c.waking
	k.mu.Lock()
	defer k.mu.Unlock()
	calls := maps.Clone(k.calls)
	maps.DeleteFunc(k.calls, func(_ string, at time.Time) bool { return now.Sub(at) > lull })
	for family := range k.held {
		calls[family] = now
	}
	return calls
}

// Held counts the requests that wait for a worker.
func (c *Catalog) Held() int {
	c.waking.mu.Lock()
	defer c.waking.mu.Unlock()
	return c.waking.count
}

// AwaitWorker comes before Describe for a client's request. With a Wake.Timeout, it counts the request as a
// call for its model, and holds it until that can be served. The error is an *AbsentError, or that of ctx.
// A name that cannot be woken passes, for Describe to refuse.
func (c *Catalog) AwaitWorker(ctx context.Context, parsed *prompt.Request) error {
	limits, k := c.config.Wake, &c.waking
	if limits.Timeout == 0 {
		return nil
	}
	size := int64(parsed.Size())
	var expired <-chan time.Time
	k.mu.Lock()
	defer k.mu.Unlock()
	for {
		s := c.current.Load()
		family, found := k.find(s, parsed.Model)
		if !found {
			return nil
		}
		k.call(family)
		switch {
		case s.serving[family]:
			return nil
		case k.count >= limits.MaxHeld || k.count > 0 && k.bytes+size > limits.MaxBytes:
			return &AbsentError{parsed.Model, "one has been asked for, but no more requests can be held until it is ready"}
		case expired == nil:
			expired = time.After(limits.Timeout)
		}
		if !k.hold(ctx, family, size, expired) {
			k.call(family)
			return cmp.Or[error](ctx.Err(), &AbsentError{parsed.Model, fmt.Sprintf("one has been asked for, but was not ready within %v (--wake-timeout)", limits.Timeout)})
		}
	}
}

func (k *waking) call(family string) {
	now := time.Now()
	if now.Sub(k.calls[family]) > lull {
		pause.Wake(k.news)
	}
	k.calls[family] = now
}

// hold takes a place and waits without the lock. It reports whether that ended because something has changed.
func (k *waking) hold(ctx context.Context, family string, size int64, expired <-chan time.Time) (changed bool) {
	k.held[family]++
	k.count, k.bytes = k.count+1, k.bytes+size
	stirred := k.changed
	k.mu.Unlock()
	select {
	case <-stirred:
		changed = true
	case <-expired:
	case <-ctx.Done():
	}
	k.mu.Lock()
	k.count, k.bytes = k.count-1, k.bytes-size
	k.held[family]--
	if k.held[family] == 0 {
		delete(k.held, family)
	}
	return changed
}

// serving finds the families whose requests need not be held. A worker on standby counts only
// if its family has been served all along: one that is coming back may still be loading its model.
func serving(workers []Worker, before map[string]bool) map[string]bool {
	able := map[string][]Worker{}
	for i := range workers {
		if w, family := &workers[i], workers[i].Family(); w.Ready || before[family] {
			able[family] = append(able[family], *w)
		}
	}
	now := map[string]bool{}
	for family, list := range able {
		now[family] = family != "" && unready(list) == nil
	}
	return now
}

// rulesOut reports whether some models are remembered, and the name is none of them.
func (k *waking) rulesOut(s *snapshot, name string) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	_, found := k.find(s, name)
	return !found
}
