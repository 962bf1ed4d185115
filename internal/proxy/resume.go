package proxy

import (
	"errors"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
)

var errModelGone = errors.New("no worker serves the model now")

// resume returns what goes on with a stream whose relay has failed, and whether the call allows
// that. If the client already has all the output, resume closes the stream and returns migrate.ErrEnded.
func (x *exchange) resume(failed *relay) (next *migrate.Sequel, allowed bool, err error) {
	ctx, catalog := x.r.Context(), x.proxy.Fleet.Catalog
	parsed, err := prompt.Parse(x.endpoint.api, x.body.buffer.data) // Its index is not kept while a stream runs.
	if err != nil {
		return nil, false, err
	}
	sequel, err := x.body.transcript.Continue(migrate.Origin{
		Request: parsed, Engine: failed.worker.Kind(), Rules: failed.worker.Rules(), PromptTokens: failed.attempt.Reservation.PromptTokens - failed.attempt.Carried,
		Tokens: func(r *prompt.Request) ([]uint32, error) {
			return catalog.Tokens(ctx, x.call.Request().Model, r, x.call.Avoided())
		},
	})
	if err != nil {
		return nil, false, err
	}
	if sequel.Prompt == nil {
		x.call.Complete(sequel.Carried)
		x.out.writeLast(sequel.Ending)
		return nil, false, migrate.ErrEnded
	}
	req, err := catalog.Describe(ctx, sequel.Prompt)
	if err != nil {
		return nil, false, errModelGone
	}
	req.Responses = sequel.API == prompt.Responses
	suits := func(w dispatch.Worker) bool { return sequel.Suits(w.(*fleet.Worker).Kind()) }
	return &sequel, x.call.Continue(dispatch.Sequel{Request: req, Carried: sequel.Carried, Suits: suits}), nil
}
