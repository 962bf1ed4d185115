package proxy

import (
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/route"
)

const modelsPath = "/v1/models"

func asksForModels(r *http.Request) bool {
	return r.Method == http.MethodGet && (r.URL.Path == modelsPath || strings.HasPrefix(r.URL.Path, modelsPath+"/"))
}

func (p *Proxy) models(w http.ResponseWriter, r *http.Request) {
	d := familyOf(r)
	if _, f := p.authenticate(r.Header); f != nil {
		f.write(w, d)
	} else if body, f := p.listModels(r); f != nil {
		f.write(w, d)
	} else {
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(body)
	}
}

// familyOf tells whose client has asked, on a route that both APIs have.
func familyOf(r *http.Request) family {
	if r.Header.Get("Anthropic-Version") != "" {
		return anthropic
	}
	return openAI
}

// listModels returns all models and aliases, or the one that the path names. Anthropic's clients get their fields too.
func (p *Proxy) listModels(r *http.Request) ([]byte, *failure) {
	name, d := strings.TrimPrefix(strings.TrimPrefix(r.URL.Path, modelsPath), "/"), familyOf(r)
	models, entries := p.Rules.Models(), []json.RawMessage{}
	for _, model := range models {
		if model.ID == name {
			return modelEntry(model, d), nil
		} else if name == "" {
			entries = append(entries, modelEntry(model, d))
		}
	}
	if name != "" {
		return nil, routingFailure(p.Fleet.Catalog.Missing(time.Now(), name), &route.Request{Model: name})
	}
	list := object{"object": "list", "data": entries}
	if d == anthropic {
		list["has_more"], list["first_id"], list["last_id"] = false, nil, nil
		if len(models) > 0 {
			list["first_id"], list["last_id"] = models[0].ID, models[len(models)-1].ID
		}
	}
	return marshal(list), nil
}

func modelEntry(model engine.Model, d family) []byte {
	entry := model.JSON
	if d == anthropic {
		created := time.Unix(gjson.GetBytes(entry, "created").Int(), 0).UTC().Format(time.RFC3339)
		for _, field := range [][2]string{{"type", "model"}, {"display_name", model.ID}, {"created_at", created}} {
			entry, _ = sjson.SetBytes(entry, field[0], field[1]) // It makes a copy, and fails only for a bad path.
		}
	}
	return entry
}
