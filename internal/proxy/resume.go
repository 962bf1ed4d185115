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
	avoid := x.call.Avoided()
	origin, err := failed.origin(avoid[max(len(avoid)-1, 0):]) // Those that failed it earlier may be back.
	if err != nil {
		return nil, false, err
	}
	sequel, err := x.body.transcript.Continue(origin)
	if err != nil {
		return nil, false, err
	}
	if sequel.Prompt == nil {
		x.call.Complete(sequel.Carried)
		x.out.writeLast(sequel.Ending)
		return nil, false, migrate.ErrEnded
	}
	req, err := x.proxy.Fleet.Catalog.Describe(x.r.Context(), sequel.Prompt)
	if err != nil {
		return nil, false, errModelGone
	}
	req.Responses = sequel.API == prompt.Responses
	suits := func(w dispatch.Worker) bool { return sequel.Suits(w.(*fleet.Worker).Kind()) }
	return &sequel, x.call.Continue(dispatch.Sequel{Request: req, Carried: sequel.Carried, Suits: suits}), nil
}

// origin describes the request to its transcript. The workers in avoid are not asked for tokens.
func (r *relay) origin(avoid []string) (migrate.Origin, error) {
	parsed, err := prompt.Parse(r.endpoint.api, r.body.buffer.data) // Its index is not kept while a stream runs.
	return migrate.Origin{
		Request: parsed, Engine: r.worker.Kind(), Rules: r.worker.Rules(), MaxContext: r.worker.MaxContext(),
		PromptTokens: r.attempt.Reservation.PromptTokens - r.attempt.Carried,
		Tokens: func(request *prompt.Request) ([]uint32, error) {
			return r.proxy.Fleet.Catalog.Tokens(r.r.Context(), r.request.Model, request, avoid)
		},
	}, err
}

// shouldHandOver reports whether the worker is leaving, and another is sure to be able to take the stream over.
func (r *relay) shouldHandOver() bool {
	if !r.attempt.Movable() || !r.worker.Leaving() {
		return false
	}
	origin, err := r.origin([]string{r.worker.ID})
	return err == nil && r.body.transcript.CanContinue(origin)
}
