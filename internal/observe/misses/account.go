// Package misses accounts for every prompt token: it was a hit, or it missed for
// one of four reasons. It also estimates the hit rate of larger caches.
//
// It does no I/O and reads no clock, so the router and the simulator share it.
package misses

import (
	"strings"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// An Account divides prompt tokens by their fate. The five after the first add up to it.
type Account struct {
	PromptTokens int64 `json:"prompt_tokens"`
	Hit          int64 `json:"hit"`
	FirstSeen    int64 `json:"first_seen"`
	Evicted      int64 `json:"evicted"`
	Elsewhere    int64 `json:"elsewhere"`
	Mispredicted int64 `json:"mispredicted"`

	// Of the tokens that a store was asked to fetch from another, Fetched is those in Hit, and Unfetched those in Elsewhere.
	Fetched   int64 `json:"fetched,omitempty"`
	Unfetched int64 `json:"unfetched,omitempty"`
}

// A Part is one fate's tokens, under its name in JSON.
type Part struct {
	Name   string
	Tokens int64
}

// Label returns the name as words.
func (p Part) Label() string { return strings.ReplaceAll(p.Name, "_", " ") }

// Parts returns the five fates, hits first.
func (a Account) Parts() [5]Part {
	return [...]Part{{"hit", a.Hit}, {"first_seen", a.FirstSeen}, {"evicted", a.Evicted}, {"elsewhere", a.Elsewhere}, {"mispredicted", a.Mispredicted}}
}

// Fetches returns what became of the tokens that stores were asked to fetch. They are within Parts.
func (a Account) Fetches() [2]Part {
	return [...]Part{{"fetched", a.Fetched}, {"unfetched", a.Unfetched}}
}

// HasFetches reports whether any store was asked to fetch from another.
func (a Account) HasFetches() bool { return a.Fetched+a.Unfetched > 0 }

// Columns returns what a table shows of the account: Parts, and then Fetches if they are wanted.
func (a Account) Columns(withFetches bool) []Part {
	parts, fetches := a.Parts(), a.Fetches()
	if withFetches {
		return append(parts[:], fetches[:]...)
	}
	return parts[:]
}

// Share returns tokens as a share of all prompt tokens, or 0 if there are none.
func (a Account) Share(tokens int64) float64 {
	return float64(tokens) / float64(max(a.PromptTokens, 1))
}

func (a *Account) add(b Account) {
	a.PromptTokens += b.PromptTokens
	a.Hit += b.Hit
	a.FirstSeen += b.FirstSeen
	a.Evicted += b.Evicted
	a.Elsewhere += b.Elsewhere
	a.Mispredicted += b.Mispredicted
	a.Fetched += b.Fetched
	a.Unfetched += b.Unfetched
}

// A Request is one that a worker has served. Lengths are in tokens.
type Request struct {
	// Model names the caches that could have held the prompt: an adapter goes by its base model.
	Model, Worker string
	// Placed is when the worker was chosen, and Ended when the reply was complete.
	Placed, Ended time.Time

	// Tokens is the router's count of the prompt, and Hashes names its whole blocks.
	Tokens, BlockSize int
	Hashes            []kv.LocalHash
	// Held is the prefix that events placed on the worker, and Elsewhere the longest on another.
	Held, Elsewhere int
	// FetchStart and FetchEnd bound the part that the worker's store was asked to fetch from another.
	FetchStart, FetchEnd int
	// Assumed is the prefix that a worker without events is taken to hold.
	Assumed int
	// Stateless is the longest prefix that a hybrid model's worker had blocks for, with a state or without.
	// A larger cache would not have kept the state, so what it adds counts as first seen.
	Stateless int
	// PromptTokens and CachedTokens are the engine's counts, or -1 if it gave none.
	PromptTokens, CachedTokens int
}

// settle returns all that is known for sure of the request. What only the
// history can tell apart is left in FirstSeen. The other results are the longest
// prefix that can hit, and how many of the engine's tokens a block stands for.
func (r *Request) settle() (a Account, reusable int64, blockTokens float64) {
	tokens, scale := max(r.Tokens, 0), 1.0
	if r.PromptTokens > 0 && tokens > 0 {
		// The router's count is an estimate for a prompt with images, or with no tokenizer.
		scale = float64(r.PromptTokens) / float64(tokens)
	}
	// An engine always computes the last token, and with it the last block.
	whole := max(tokens-1, 0) / max(r.BlockSize, 1) * r.BlockSize
	if r.PromptTokens > 0 {
		tokens = r.PromptTokens
	}
	prefix := func(n int) int64 { return int64(min(float64(min(n, whole))*scale, float64(tokens))) }
	held := prefix(max(r.Held, r.Assumed))
	fetchStart, fetchEnd := prefix(max(r.FetchStart, 0)), prefix(r.FetchEnd)
	a.PromptTokens, a.Hit = int64(tokens), max(held, fetchEnd)
	if r.CachedTokens >= 0 {
		a.Hit = int64(min(r.CachedTokens, tokens))
	}
	a.Mispredicted = max(held-a.Hit, 0)
	a.Elsewhere = max(max(prefix(r.Elsewhere), fetchEnd)-a.Hit-a.Mispredicted, 0)
	a.Fetched, a.Unfetched = max(min(a.Hit, fetchEnd)-fetchStart, 0), max(fetchEnd-max(fetchStart, a.Hit+a.Mispredicted), 0)
	a.FirstSeen = a.PromptTokens - a.Hit - a.Mispredicted - a.Elsewhere
	return a, prefix(whole), float64(r.BlockSize) * scale
}
