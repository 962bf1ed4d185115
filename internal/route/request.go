package route

import (
	"errors"
	"fmt"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// A Space is a way of cutting prompts into blocks. Workers in one Space share
// an index.
type Space struct {
	Model     string
	BlockSize int
	Eagle     bool
}

// A Dialect names a way of making tokens of requests: a tokenizer, a template and an
// engine's rules. The workers of one Space may differ in it, as during an upgrade.
type Dialect uint64

// A Prompt is a request's prompt as the workers of one Space and Dialect see it.
type Prompt struct {
	Space Space
	// Dialect is 0 if the prompt serves for every worker of the Space.
	Dialect Dialect
	Tokens  int
	// Counted says that Tokens is no overestimate, so it may rule out a worker
	// whose context is too short.
	Counted bool
	// Hashes names the whole blocks. The router retains it and never changes it.
	Hashes []kv.LocalHash
	// Exact is the number of leading hashes that engine events can confirm.
	Exact int
	// Unhashed lists the tokens that count in Tokens but have no hashes.
	Unhashed []Unhashed
	// Media says that it has an image, a sound or a video, which may take far longer than its Tokens.
	Media bool
	// Owner is the caller's own value.
	Owner any
}

// Unhashed is the part of an image's tokens that its stand-ins in Hashes do not cover.
// A cache that holds the first After blocks holds them too.
type Unhashed struct{ After, Tokens int }

// upTo returns the tokens that the first blocks of the prompt stand for.
func (p *Prompt) upTo(blocks int) int {
	tokens := blocks * p.Space.BlockSize
	for _, u := range p.Unhashed {
		if blocks >= u.After {
			tokens += u.Tokens
		}
	}
	return min(tokens, p.Tokens)
}

// A Request is what the router knows of a request before it is sent. It must
// not change while it waits in the queue.
type Request struct {
	Model string
	// Prompts has one entry for each Space and Dialect that serves Model. A worker
	// that has none is judged by its load alone.
	Prompts []Prompt
	// MaxTokens is the client's limit on the output of each choice, or 0.
	MaxTokens int
	// Choices is the number of replies that the engine decodes side by side,
	// which the API calls n. Zero means 1.
	Choices int
	// Stream promises a call to FirstToken.
	Stream bool
	// Light marks a request that generates nothing. It counts as load, but it
	// never waits, predicts nothing and teaches nothing.
	Light bool
	// Clerical marks a Light request for which the model computes nothing, so its answer does not show that the engine serves.
	Clerical bool
	// Pin names the worker that must serve the request, and PinRank its rank.
	// A pinned request never waits.
	Pin     string
	PinRank *uint32
	// Whole marks a request that cannot be split. Like one that is pinned or resumed, it still is for engines that serve none alone.
	Whole bool
	// Responses marks a request of that API. See WorkerConfig.ResponsesAnyRank.
	Responses bool
	// Priority orders the queue, higher first. Within one priority, tenants get
	// equal shares of prefill time.
	Priority int
	Tenant   string
	// Class is a name in Rules.Classes, or empty.
	Class string
	// ClassMark stands for Class in another router's request.
	ClassMark uint32
	// Avoid names workers that have failed the request. One is chosen only if no other is routable.
	Avoid []string
	// Only, unless nil, names the only workers that may serve the request, even
	// if it is pinned. When none is routable or on standby, the error is ErrNoWorker.
	// Overload is still judged over the whole pool, and other routers hear of such a request only once it is placed.
	Only []string
	// Resumed marks a request that was placed before: it goes ahead of the queue, and is never refused for load.
	Resumed bool
	// ID, unless 0, settles ties in place of chance, so that several routers choose alike.
	ID uint64

	mirror *Mirror // Nil unless it is another router's.
}

// An Outcome says how a request ended. The zero value is a failure of which nothing more is known.
type Outcome struct {
	// Served is false when the request failed, was refused or was cancelled.
	Served bool
	// OutputTokens counts the tokens of all choices, or is 0 to go by Progress.
	OutputTokens int
	// CachedTokens is the engine's count of prompt tokens that it did not
	// compute. HasCached says that the reply gave one.
	CachedTokens int
	HasCached    bool
	// Failed says that it ended in an error that was not for load, and not because its client left.
	Failed bool
	// Shed says that another router refused the request because of overload.
	Shed bool
}

// The reasons why a request has no worker.
var (
	ErrUnknownModel   = errors.New("no worker serves this model")
	ErrUnknownPin     = errors.New("the pinned worker or rank is not known for this model")
	ErrPinNotRoutable = errors.New("the pinned worker is not routable now")
	ErrNoWorker       = errors.New("no worker of this model is routable now")
	ErrTooLong        = errors.New("the prompt is longer than any worker's context")
)

// A QueueFullError refuses a request because too many are waiting.
type QueueFullError struct {
	// RetryAfter is about how long the queue will take to drain: at least a
	// second and at most a minute.
	RetryAfter time.Duration
	// Overloaded says that the queue was cut short of MaxQueue to keep to the Objective.
	Overloaded bool
}

func (e *QueueFullError) Error() string {
	return fmt.Sprintf("the queue is full; retry after %v", e.RetryAfter)
}
