package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
)

// A Model is a name that an engine answers to.
type Model struct {
	ID string
	// Aliases are further names that the engine takes for it.
	Aliases []string
	// Root is where the weights came from, and Parent is an adapter's base model.
	Root, Parent string
	// MaxContext is the most tokens that a request may have, or 0 if unknown.
	MaxContext int
	// JSON is the model's entry in /v1/models.
	JSON []byte
}

// Same reports whether two models differ at most in their entries, which vLLM stamps anew each time that it is asked.
func (m Model) Same(other Model) bool {
	return m.ID == other.ID && m.Root == other.Root && m.Parent == other.Parent && m.MaxContext == other.MaxContext && slices.Equal(m.Aliases, other.Aliases)
}

// AdapterAlias returns the name that an engine with the trait JoinsAdapters takes for an adapter.
func AdapterAlias(base, adapter string) string { return base + ":" + adapter }

// Named returns the models with the aliases that this kind of engine takes and does not list.
func (k Kind) Named(models []Model) []Model {
	if !k.Traits().JoinsAdapters {
		return models
	}
	models = slices.Clone(models)
	for i, model := range models {
		if model.Parent != "" {
			models[i].Aliases = append(slices.Clip(model.Aliases), AdapterAlias(model.Parent, model.ID))
		}
	}
	return models
}

// BaseModel returns the name of the one set of weights that the engine runs, or
// "" for a server such as Ollama that runs several.
func (i *Info) BaseModel() string {
	var base *Model
	for n, model := range i.Models {
		switch {
		case model.Parent != "":
		case base == nil:
			base = &i.Models[n]
		case model.Root == "" || model.Root != base.Root:
			return ""
		}
	}
	if base == nil {
		return ""
	}
	return base.ID
}

// BaseNames returns the names of the engine's models, without its adapters.
func (i *Info) BaseNames() (names []string) {
	for _, model := range i.Models {
		if model.Parent == "" {
			names = append(names, model.ID)
		}
	}
	return names
}

// Models returns the models and adapters that the engine serves now.
func (c *Client) Models(ctx context.Context) ([]Model, error) {
	models, _, err := c.listModels(ctx)
	return models, err
}

// listModels also returns the models' owner, where engines put their own name.
func (c *Client) listModels(ctx context.Context) (models []Model, owner string, err error) {
	reply, err := c.getJSON(ctx, "/v1/models")
	if err != nil {
		return nil, "", err
	}
	if !reply.IsArray() {
		reply = reply.Get("data")
	}
	for _, entry := range reply.Array() {
		model := Model{
			ID:         entry.Get("id").Str,
			Root:       entry.Get("root").Str,
			Parent:     entry.Get("parent").Str,
			MaxContext: count(entry.Get("max_model_len")),
			JSON:       []byte(entry.Raw),
		}
		if model.ID == "" {
			continue
		}
		for _, alias := range entry.Get("aliases").Array() {
			if alias.Str != "" && alias.Str != model.ID {
				model.Aliases = append(model.Aliases, alias.Str)
			}
		}
		if name, ok := strings.CutSuffix(model.ID, ":latest"); ok { // Ollama's default tag.
			model.Aliases = append(model.Aliases, name)
		}
		if entry.Get("owned_by").Str == "llamacpp" {
			model.MaxContext = count(entry.Get("meta.n_ctx"))
		}
		if entry.Get("owned_by").Str == rustOwner && model.Root == "" { // Its first releases list names alone, all of one model.
			model.Root = reply.Get("0.id").Str
		}
		owner = cmp.Or(owner, entry.Get("owned_by").Str)
		models = append(models, model)
	}
	if len(models) == 0 {
		return nil, "", fmt.Errorf("GET %s/v1/models: no model is listed", c.Spec().URL)
	}
	contexts := map[string]int{}
	for _, model := range models {
		contexts[model.ID] = model.MaxContext
	}
	for i, model := range models {
		models[i].MaxContext = cmp.Or(model.MaxContext, contexts[model.Parent])
	}
	return models, owner, nil
}
