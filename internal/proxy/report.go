package proxy

import (
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// A Report describes a request that has ended. It holds no key and no prompt text.
type Report struct {
	ID    string
	Route string // Such as "POST /v1/completions".
	// Status is 499 when the client left, and 502 or 504 when a stream broke.
	Status int
	Served bool
	// Placed, when it first got a worker, and FirstToken are zero if it never came so far.
	// A reply that is not streamed has no FirstToken.
	Arrived, Placed, FirstToken, Ended time.Time

	// Request is nil if the request was refused before it was understood.
	Request *route.Request
	// Reservation and Worker belong to the last attempt, and are empty if there was none.
	Reservation *route.Reservation
	Worker      string

	// PromptTokens and CachedTokens are the engine's counts, or -1 if it gave none.
	PromptTokens, CachedTokens int
	OutputTokens               int
	// Retries counts the times that it was sent again, and Migrations those that its stream was continued.
	Retries, Migrations int
}

func (x *exchange) report() *Report {
	r := &Report{
		ID: x.id, Route: x.pattern, Status: x.status, Served: x.served(),
		Arrived: x.arrived, Placed: x.placed, FirstToken: x.firstToken, Ended: time.Now(),
		Request: x.request, Reservation: x.reservation,
		PromptTokens: x.reader.prompt, CachedTokens: x.reader.cached, OutputTokens: x.reader.outputTokens() + x.carried,
		Retries: x.retries, Migrations: x.migrations,
	}
	if r.PromptTokens >= 0 {
		r.PromptTokens = max(r.PromptTokens-x.carried, 0)
		r.CachedTokens = min(r.CachedTokens, r.PromptTokens)
	}
	if x.worker != nil {
		r.Worker = x.worker.ID
	}
	return r
}
