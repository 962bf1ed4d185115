package dispatch

import (
	"cmp"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// An Origin says whose a request is, as far as that is known. Any of its names may be empty.
type Origin struct {
	// Key is the name of its API key, as metrics give it.
	Key string
	// Tenant may be the client's own text, cut short, and so must not become a label.
	Tenant string
	// Class and Alias are names in the rules. Alias is what the client called the model.
	Class, Alias string
}

// A Report describes a request that has ended. It holds no key and no prompt text.
type Report struct {
	ID    string
	Route string // Such as "POST /v1/completions".
	Origin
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
	// PrefillWorker computed the prompt, if that attempt was split. CachedTokens is then its count.
	PrefillWorker string

	// PromptTokens and CachedTokens are the engine's counts, or -1 if it gave none.
	PromptTokens, CachedTokens int
	OutputTokens               int
	// Retries counts the times that it was sent again, and Migrations those that its stream was continued.
	Retries, Migrations int
	Pace                Pace
}

// Amend gives the Report counts that came after Finish, at the end of a reply too large to hold.
func (a *Attempt) Amend(usage Usage) { a.usage = usage }

func (c *Call) report(now time.Time, status int) *Report {
	r := &Report{
		ID: c.ID, Route: c.route, Origin: c.Origin, Status: status, Served: c.served,
		Arrived: c.Arrived, Placed: c.placed, FirstToken: c.firstToken, Ended: now,
		Request: c.request, PromptTokens: -1, CachedTokens: -1, Retries: c.retries, Migrations: c.migrations, Pace: c.pace,
	}
	a := c.attempt
	if a == nil {
		return r
	}
	r.Reservation, r.Worker = a.Reservation, a.WorkerID()
	r.PromptTokens, r.CachedTokens, r.OutputTokens = a.usage.Prompt, a.usage.Cached, cmp.Or(c.completedWith, a.usage.Output+a.Carried)
	if p := a.Prefill; p != nil {
		r.PrefillWorker = p.WorkerID()
		if cached := p.Cached(); cached >= 0 {
			r.CachedTokens = cached
		}
	}
	if r.PromptTokens >= 0 {
		r.PromptTokens = max(r.PromptTokens-a.Carried, 0)
		r.CachedTokens = min(r.CachedTokens, r.PromptTokens)
	}
	return r
}
