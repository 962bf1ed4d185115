package proxy

import (
	"net/http"

	"github.com/stoker-llm/stoker/internal/fleet/rules"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// unalias puts a model in the place of an alias, in the body itself, so that nothing after it need know of aliases.
// It returns the request as it is then.
func (x *exchange) unalias(parsed *prompt.Request) (*prompt.Request, *failure) {
	alias := x.proxy.Rules.Alias(parsed.Model)
	if alias == nil {
		return parsed, nil
	}
	model := x.choose(alias, parsed)
	if model == parsed.Model {
		return parsed, nil
	}
	old := x.body.buffer
	defer old.free()
	x.body.buffer = newBuffer(len(old.data) + len(model))
	renamed, data, err := parsed.Renamed(x.body.buffer.data, model)
	x.body.buffer.data = data
	if err != nil {
		return nil, fail(http.StatusBadRequest, "invalid_json", "%v", err)
	}
	return renamed, nil
}

// choose returns the model behind an alias. A pin or a stored response narrows the choice to what its worker serves.
func (x *exchange) choose(alias *rules.Alias, parsed *prompt.Request) string {
	p, ctx := x.proxy, x.r.Context()
	x.call.Origin.Alias = alias.Name
	q := rules.Query{Request: parsed, Header: x.r.Header}
	if !alias.Weighted() {
		return p.Rules.Choose(ctx, alias, q)
	}
	if x.salts() {
		q.Salt = x.caller.salt(parsed.Salt)
	}
	worker := q.Header.Get(workerHeader)
	if worker == "" && parsed.PreviousResponseID != "" {
		if at, ok := p.holders.find(ctx, parsed.PreviousResponseID, x.searchHeader); ok {
			worker, q.Began = at.worker, at.model
		}
	}
	if w := p.Fleet.Worker(worker); w != nil {
		q.Bound = w.Status().Models
	}
	return p.Rules.Choose(ctx, alias, q)
}
