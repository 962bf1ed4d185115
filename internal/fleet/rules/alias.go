package rules

import (
	"cmp"
	"context"
	"math"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/prompt"
)

const (
	// settling is how long after a change the conversations that it would move are looked for in the caches.
	settling = time.Hour
	// maxChanges bounds the earlier weights that an alias remembers.
	maxChanges = 8
)

// sessionHeaders name a request's conversation, in place of what its body shows: vLLM's, Claude Code's, Codex's and OpenCode's.
var sessionHeaders = [...]string{"X-Session-Id", "X-Claude-Code-Session-Id", "Session-Id", "X-Session-Affinity"}

// An Alias is a name for one model, or for several that share its conversations.
type Alias struct {
	Name    string
	split   split
	earlier []change
}

// A split lists an alias's models, the largest share first. The shares add up to 1.
type split []*target

type target struct {
	model string
	share float64
	// missed is when another model last took a request because this one had no worker, in Unix seconds.
	missed *atomic.Int64
}

func newTarget(model string, share float64) *target { return &target{model, share, new(atomic.Int64)} }

// A change holds the weights from before it.
type change struct {
	at    time.Time
	split split
}

// Weighted reports whether the alias has several models.
func (a *Alias) Weighted() bool { return len(a.split) > 1 }

func (s split) find(model string) *target {
	if i := slices.IndexFunc(s, func(t *target) bool { return t.model == model }); i >= 0 {
		return s[i]
	}
	return nil
}

// ranked orders the targets for a conversation by weighted rendezvous hashing, so a change of one
// weight moves conversations only to or from that model. Those with no share come last.
func (s split) ranked(conversation uint64) split {
	score := func(t *target) float64 {
		uniform := (float64(xxh3.HashStringSeed(t.model, conversation)>>12) + 0.5) / (1 << 52)
		return t.share / -math.Log(uniform)
	}
	return slices.SortedStableFunc(slices.Values(s), func(x, y *target) int { return cmp.Compare(score(y), score(x)) })
}

// succeed has a new alias remember how the name was served until now. With no old alias, that was by the model of the name.
func (a *Alias) succeed(now time.Time, old *Alias) {
	if old == nil {
		old = &Alias{split: split{newTarget(a.Name, 1)}}
	}
	for _, t := range a.split {
		if same := old.split.find(t.model); same != nil {
			t.missed = same.missed
		}
	}
	a.earlier = old.earlier
	if !slices.EqualFunc(a.split, old.split, func(x, y *target) bool { return x.model == y.model && x.share == y.share }) {
		a.earlier = append([]change{{now, old.split}}, old.earlier[:min(len(old.earlier), maxChanges-1)]...)
	}
}

// A Query is a request for an alias.
type Query struct {
	Request *prompt.Request
	Header  http.Header
	// Salt, unless empty, is the cache salt that the engine will get in place of the request's.
	Salt string
	// Began is the model of the stored response that it continues, or empty.
	Began string
	// Bound, unless empty, are the models of the worker that must serve it.
	Bound []string
}

// Choose returns the model that is to serve a request.
func (b *Book) Choose(ctx context.Context, a *Alias, q Query) string {
	if !a.Weighted() {
		return a.split[0].model
	}
	if a.split.find(q.Began) != nil {
		return q.Began
	}
	opening := q.Request.Opening()
	for _, name := range sessionHeaders {
		if session := q.Header.Get(name); session != "" {
			opening = prompt.Opening{Hash: xxh3.HashString(session), Answered: opening.Answered || opening.Grows}
			break
		}
	}
	now, ranked := time.Now(), a.split.ranked(opening.Hash)
	for _, t := range ranked {
		if slices.Contains(q.Bound, t.model) {
			return t.model
		}
	}
	first := slices.IndexFunc(ranked, func(t *target) bool { return t.share > 0 && b.available(t.model) })
	if first < 0 {
		return ranked[0].model
	}
	if !q.Request.Trial {
		for _, t := range ranked[:first] {
			t.missed.Store(now.Unix())
		}
	}
	chosen := ranked[first]
	var others []string // Where the conversation may have begun.
	suspect := func(model string) {
		if model != chosen.model && a.split.find(model) != nil && !slices.Contains(others, model) {
			others = append(others, model)
		}
	}
	if opening.Grows || opening.Answered && now.Sub(time.Unix(chosen.missed.Load(), 0)) < settling {
		for _, t := range ranked {
			suspect(t.model)
		}
	}
	for _, c := range a.earlier {
		if opening.Answered && now.Sub(c.at) < settling {
			suspect(c.split.ranked(opening.Hash)[0].model)
		}
	}
	return b.holder(ctx, q, opening.Hash, chosen.model, others)
}

// available reports whether a request for the model would find a worker, or wake one.
func (b *Book) available(model string) bool {
	routable, standby := b.router.Usable(model)
	return len(routable)+len(standby) > 0 || b.catalog.Wakes(model)
}
