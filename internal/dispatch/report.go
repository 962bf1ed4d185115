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

// A Report describes a request that has ended, or from Glance one that runs. It holds no key and no prompt text.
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

	Stage Stage
	// Model is Request's, or else the name that the client gave, which may be any text of any length.
	Model string
	// Refusal is the code of the error that the router itself gave the client, if it gave one.
	Refusal string
	// Tries lists the attempts, up to MaxTries, and Attempts counts them all.
	Tries    []Try
	Attempts int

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

// Refusals that observers tell apart. The first stands for the code of a full queue where the cause was overload.
const (
	RefusedOverloaded = "overloaded"
	RefusedQueueFull  = "queue_full"
	RefusedRateLimit  = "rate_limit_exceeded"
	RefusedRouterFull = "router_full"
	RefusedNoWorker   = "no_worker"
)

// describe brings all of a Report up to date but its Tries, its counts of tokens and its end.
func (c *Call) describe(r *Report, stage Stage) {
	r.ID, r.Route, r.Origin, r.Stage, r.Model = c.ID, c.route, c.Origin, stage, c.Model
	r.Arrived, r.Placed, r.FirstToken = c.Arrived, c.placed, c.firstToken
	r.PromptTokens, r.CachedTokens, r.Retries, r.Migrations = -1, -1, c.retries, c.migrations
	r.Request, r.Reservation, r.Worker, r.PrefillWorker = c.request, nil, "", ""
	if c.request != nil {
		r.Model = c.request.Model
	}
	if a := c.attempt; a != nil {
		r.Reservation, r.Worker = a.Reservation, a.WorkerID()
		if a.Prefill != nil {
			r.PrefillWorker = a.Prefill.WorkerID()
		}
	}
}

func (c *Call) report(now time.Time, status int) *Report {
	c.trail.mu.Lock()
	defer c.trail.mu.Unlock()
	r := &c.trail.shown
	c.describe(r, Ended)
	r.Status, r.Served, r.Refusal, r.Ended, r.Pace = status, c.served, c.Refusal, now, c.pace
	a := c.attempt
	if a == nil {
		return r
	}
	r.PromptTokens, r.CachedTokens, r.OutputTokens = a.usage.Prompt, a.usage.Cached, cmp.Or(c.completedWith, a.usage.Output+a.Carried)
	if p := a.Prefill; p != nil {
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
