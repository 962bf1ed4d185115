package proxy

import (
	"errors"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
)

var errModelGone = errors.New("no worker serves the model now")

// resume returns the body that goes on with a stream whose relay has failed, and whether the call
// allows that. If the client already has all the text, resume closes the stream and returns migrate.ErrEnded.
func (x *exchange) resume(failed *relay) (body []byte, allowed bool, err error) {
	ctx, api, catalog := x.r.Context(), x.endpoint.api, x.proxy.Fleet.Catalog
	parsed, err := prompt.Parse(api, x.body.buffer.data) // Its index is not kept while a stream runs.
	if err != nil {
		return nil, false, err
	}
	kind := failed.worker.Kind()
	sequel, err := x.body.transcript.Continue(migrate.Origin{
		Request: parsed, Engine: kind, PromptTokens: failed.attempt.Reservation.PromptTokens - failed.attempt.Carried,
		Tokens: func(r *prompt.Request) ([]uint32, error) {
			return catalog.Tokens(ctx, x.call.Request().Model, r, x.call.Avoided())
		},
	})
	if err != nil {
		return nil, false, err
	}
	if sequel.Body == nil {
		x.call.Complete(sequel.Carried)
		x.out.writeLast(sequel.Ending)
		return nil, false, migrate.ErrEnded
	}
	if parsed, err = prompt.Parse(api, sequel.Body); err != nil {
		return nil, false, err
	}
	req, err := catalog.Describe(ctx, parsed)
	if err != nil {
		return nil, false, errModelGone
	}
	suits := func(w dispatch.Worker) bool { // Any other might begin the reply afresh.
		next := w.(*fleet.Worker).Kind()
		return sequel.Carried == 0 || next == kind || next.Traits().Continues
	}
	return sequel.Body, x.call.Continue(dispatch.Sequel{Request: req, Carried: sequel.Carried, Suits: suits}), nil
}
