package rules

import (
	"slices"

	"github.com/tidwall/sjson"

	"github.com/stoker-llm/stoker/internal/engine"
)

// Models returns the fleet's models and then the aliases. An alias hides a model of its name.
func (b *Book) Models() []engine.Model {
	models, aliases := b.catalog.Models(), b.current.Load().aliases
	if len(aliases) == 0 {
		return models
	}
	served := make(map[string]engine.Model, len(models))
	for _, model := range models {
		served[model.ID] = model
	}
	models = slices.DeleteFunc(slices.Clone(models), func(m engine.Model) bool { return aliases[m.ID] != nil })
	for _, name := range sorted(aliases) {
		models = append(models, aliases[name].entry(served))
	}
	return models
}

// entry gives the shortest context of the alias's models, since a client cannot know which it will get.
func (a *Alias) entry(served map[string]engine.Model) engine.Model {
	m := engine.Model{ID: a.Name}
	for _, t := range a.split {
		if length := served[t.model].MaxContext; t.share > 0 && length > 0 && (m.MaxContext == 0 || length < m.MaxContext) {
			m.MaxContext = length
		}
	}
	m.JSON, _ = sjson.SetBytes([]byte(`{"id":"","object":"model","created":0,"owned_by":"stoker"}`), "id", a.Name) // Only a bad path fails.
	if m.MaxContext > 0 {
		m.JSON, _ = sjson.SetBytes(m.JSON, "max_model_len", m.MaxContext)
	}
	return m
}
