package proxy

import (
	"errors"
	"time"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/migrate"
	"github.com/stoker-llm/stoker/internal/route"
)

var errModelGone = errors.New("no worker serves the model now")

// resume returns the request that goes on with the stream. If the client already
// has all its text, resume closes the stream and returns migrate.ErrEnded.
func (x *exchange) resume() (*route.Request, []byte, error) {
	ctx := x.r.Context()
	parsed, err := prompt.Parse(x.api, x.body.data) // Its index is not kept while a stream runs.
	if err != nil {
		return nil, nil, err
	}
	origin := migrate.Origin{
		Request: parsed, Engine: x.worker.Kind(), PromptTokens: x.reservation.PromptTokens - x.carried,
		Tokens: func(r *prompt.Request) ([]uint32, error) { return x.Fleet.Tokens(ctx, x.request.Model, r, x.avoid) },
	}
	sequel, err := x.transcript.Continue(origin)
	if err != nil {
		return nil, nil, err
	}
	if x.carried = sequel.Carried; sequel.Body == nil {
		x.reader = newReplyReader(x.api) // Its chunks are among the carried tokens.
		x.extendWriteDeadline(time.Now())
		_, _ = x.w.Write(sequel.Ending)
		return nil, nil, migrate.ErrEnded
	}
	if parsed, err = prompt.Parse(x.api, sequel.Body); err != nil {
		return nil, nil, err
	}
	req, err := x.Fleet.Describe(ctx, parsed)
	if err != nil {
		return nil, nil, errModelGone
	}
	req.Priority, req.Tenant = x.request.Priority, x.request.Tenant
	return req, sequel.Body, nil
}
