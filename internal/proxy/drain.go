package proxy

import (
	"net/http"

	"github.com/stoker-llm/stoker/internal/route"
)

// draining is the state of a shutdown.
type draining struct{}

// enter runs first for every request. Unless it fails, leave runs last.
func (x *exchange) enter() *failure { return nil }

func (x *exchange) leave() {}

// interrupted says why the request's context has ended.
func (x *exchange) interrupted() *failure { return errHungUp }

func (p *Proxy) health(w http.ResponseWriter, _ *http.Request) {
	if !p.Fleet.Ready() {
		routingFailure(route.ErrNoWorker, nil).write(w, openAI)
	}
}
