package fleet

import (
	"context"
	"math/rand/v2"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

// Tokens returns the tokens that a model's engines make of a request. If it
// must ask one, it passes over the workers in avoid.
func (f *Fleet) Tokens(ctx context.Context, model string, r *prompt.Request, avoid []string) ([]uint32, error) {
	c := f.catalog.Load()
	offer := c.names[model]
	if offer == nil {
		return nil, route.ErrUnknownModel
	}
	v := offer.views[0]
	servers := slices.DeleteFunc(slices.Clone(c.servers[v.space.Model]), func(w *Worker) bool { return slices.Contains(avoid, w.ID) })
	var remote prompt.Remote
	if len(servers) > 0 {
		w := servers[rand.IntN(len(servers))]
		remote = w.Kind().Remote(w.client.Post)
	}
	return v.hasher.Tokens(ctx, r, remote)
}

// Kind returns the family of the worker's engine, or "" if it has never answered.
func (w *Worker) Kind() engine.Kind {
	w.fleet.mu.Lock()
	defer w.fleet.mu.Unlock()
	return w.info.Kind
}
