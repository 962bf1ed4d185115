package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

const (
	// An exam that met a passing fault is repeated after pauses that double between these.
	firstExamPause, lastExamPause = 2 * time.Second, time.Hour
	// maxProbed bounds the workers that are being asked about the probes.
	maxProbed = 64
)

var errUnnamed = errors.New("the engine names none")

// examine finds a member's dialect: it asks the engine for the tokens of some
// probes, and takes the first tokenizer that gives the same, or else the closest.
func (c *Catalog) examine(ctx context.Context, m *member, w *Worker, s setup) {
	for wait := firstExamPause; ; wait *= 2 {
		select {
		case c.probing <- struct{}{}:
		case <-ctx.Done():
			return
		}
		answers, err := prompt.Examine(ctx, s.base, s.kind.Remote(w.Post, s.rules))
		<-c.probing
		e := exam{setup: s, answers: answers, again: err != nil}
		c.findReading(ctx, &e, w)
		c.settle(ctx, m, e.best, answers)
		if !e.again || wait > lastExamPause || !pause.For(ctx, wait) {
			return
		}
	}
}

// An exam is one search for the tokenizer that a worker runs.
type exam struct {
	setup
	answers prompt.Exam
	best    reading
	again   bool // Something failed that may pass.
}

func (c *Catalog) findReading(ctx context.Context, e *exam, w *Worker) {
	if e.given != nil && e.try(e.given, prompt.Digest{}, true) {
		return
	}
	var lack error
	for _, load := range c.loaders(ctx, w, e.source) {
		found, err := load()
		if err == nil && e.try(found.codec, found.digest, true) {
			e.again = e.again && !e.answers.Complete()
			return
		}
		if _, passes := errors.AsType[passingError](err); passes {
			e.again = true
		}
		lack = cmp.Or(lack, err)
	}
	for _, other := range c.loadedFor(e.base) {
		if e.try(other.source, other.key.files, false) {
			return
		}
	}
	if e.best.codec == nil {
		e.best = e.withoutCodec(cmp.Or(lack, errUnnamed))
		e.best.key.signature = e.answers.Signature(nil)
	}
}

// try reports whether the engine agrees with a codec on every probe that it answered.
// Short of that, only a codec that is meant for this worker can be the best.
func (e *exam) try(source *prompt.Codec, files prompt.Digest, meant bool) bool {
	for _, r := range e.readings(source, files) {
		r.key.signature = e.answers.Signature(r.codec)
		misses := r.key.signature.Misses()
		if misses == 0 || meant && (e.best.codec == nil || misses < e.best.key.signature.Misses()) {
			e.best = r
		}
		if misses == 0 {
			return true
		}
	}
	return false
}

// loaders lists the ways to get the tokenizer that an engine names. A folder is
// on the engine's machine, so its agent comes first; a hub is as near to the router.
func (c *Catalog) loaders(ctx context.Context, w *Worker, source string) (all []func() (volume, error)) {
	if source != "" {
		all = append(all, func() (volume, error) { return c.library.read(c.ctx, source) })
	}
	if w.Agent != nil {
		all = append(all, func() (volume, error) {
			found, err := c.library.fetch(ctx, w.Agent)
			if err != nil {
				err = fmt.Errorf("from the agent: %w", err)
			}
			return found, err
		})
	}
	if prompt.IsPath(source) {
		slices.Reverse(all)
	}
	return all
}

// loadedFor returns the readings of a base model's dialects that have a codec, in an order that every router shares.
func (c *Catalog) loadedFor(base string) (all []reading) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, d := range c.dialects {
		if key.base == base && d.source != nil {
			all = append(all, d.reading)
		}
	}
	slices.SortFunc(all, func(a, b reading) int { return slices.Compare(a.key.files[:], b.key.files[:]) })
	return all
}
