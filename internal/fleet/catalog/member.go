package catalog

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// firstWait bounds how long a model's first requests wait for its tokenizer, which
// is most often there sooner than an engine would have tokenized a long prompt.
const firstWait = 3 * time.Second

type memberKey struct{ worker, base string }

// A member is a worker as a server of one base model. Its fields are guarded by the catalog's lock.
type member struct {
	// dialect is a guess until the member has been examined.
	dialect  *dialect
	examined bool
	setup    setup // As last published.
	answers  bool
	loaded   int // The base model's count, when its exam began.
	stop     context.CancelFunc
	// first is set while the member's dialect is no more than a placeholder.
	first *wait
}

// A wait ends when a member has been examined, or at a deadline.
type wait struct {
	over     chan struct{}
	deadline time.Time
}

func (w *wait) await(ctx context.Context) {
	if left := time.Until(w.deadline); left > 0 {
		select {
		case <-w.over:
		case <-time.After(left):
		case <-ctx.Done():
		}
	}
}

// A setup is what a worker's description and the operator say of its tokens. When it changes, the worker is examined again.
type setup struct {
	base, source, template string
	kind                   engine.Kind
	rules                  prompt.Rules
	given                  *prompt.Codec // By the operator, or nil.
	started                int64
}

func (c *Catalog) setupOf(w *Worker, base string) setup {
	s := setup{base: base, source: w.Info.Tokenizer, template: w.Info.Template, kind: w.Info.Kind, rules: w.Info.Rules, started: w.Info.Started.UnixNano()}
	names := w.Config.Models
	if w.servesSeveral() {
		names, s.source, s.template = []string{base}, "", ""
	}
	s.given, s.rules.Defaults = chosen(c.config.Codecs, names), cmp.Or(chosen(c.config.TemplateDefaults, names), s.rules.Defaults)
	return s
}

// chosen returns what the operator chose under the first of a model's names, or else for every model.
func chosen[T comparable](choices map[string]T, names []string) T {
	choice := choices[""]
	for _, name := range slices.Backward(names) {
		choice = cmp.Or(choices[name], choice)
	}
	return choice
}

// readings returns the ways in which the worker may be using a codec, likeliest first.
func (s *setup) readings(source *prompt.Codec, files prompt.Digest) (all []reading) {
	for i, codec := range source.Variants(s.rules, s.template) {
		all = append(all, reading{key: dialectKey{base: s.base, kind: s.kind, rules: s.rules, files: files, template: s.template, variant: i}, source: source, codec: codec})
	}
	return all
}

func (s *setup) withoutCodec(lack error) reading {
	return reading{key: dialectKey{base: s.base, kind: s.kind, rules: s.rules, variant: -1}, lack: lack}
}

// update takes a worker as it has been published, and has it examined if it may
// have changed. It returns the member. The caller holds the lock.
func (c *Catalog) update(w *Worker, base string) *member {
	key, now := memberKey{w.Config.ID, base}, c.setupOf(w, base)
	m, b := c.members[key], c.base(base)
	if m == nil {
		m = &member{stop: func() {}}
		c.members[key] = m
	}
	// An engine that was away may have come back with other files under the same name.
	due := w.Answers && (!m.answers || now != m.setup || m.examined && m.dialect.codec == nil && m.loaded != b.loaded)
	switch {
	case w.servesSeveral(): // A probe would have it load each model in turn.
		if due = false; now != m.setup {
			m.dialect, m.examined = c.dialectFor(now.assumed()), true
		}
	case m.dialect == nil:
		c.guess(m, &now)
	}
	m.setup, m.answers = now, w.Answers
	if due {
		m.stop()
		var ctx context.Context
		ctx, m.stop = context.WithCancel(c.ctx)
		m.loaded, m.examined = b.loaded, false
		c.tasks.Go(func() { c.examine(ctx, m, w, now) })
	}
	return m
}

// assumed returns the reading that needs nothing of the worker or its files.
func (s *setup) assumed() reading {
	if s.given == nil {
		return s.withoutCodec(errUnnamed)
	}
	return s.readings(s.given, prompt.Digest{})[0]
}

// guess gives a new member a dialect until its exam is over. Most often it is one more of the model's last.
func (c *Catalog) guess(m *member, s *setup) {
	m.dialect = c.base(s.base).latest
	if m.dialect != nil && s.given == nil {
		return
	}
	m.dialect = c.dialectFor(s.assumed())
	if s.given == nil {
		m.first = &wait{make(chan struct{}), time.Now().Add(firstWait)}
	}
}

// settle puts a member in the dialect that its exam has found, unless that exam has been called off.
func (c *Catalog) settle(ctx context.Context, m *member, found reading, exam prompt.Exam) {
	c.mu.Lock()
	if ctx.Err() != nil {
		c.mu.Unlock()
		return
	}
	d, b, first := c.dialectFor(found), c.base(found.key.base), m.first
	if !d.examined {
		d.examined, d.lack = true, found.lack
		d.hasher.Take(exam)
		if found.codec != nil {
			b.loaded++
		} else {
			c.config.Log.Info("no local tokenizer", "model", found.key.base, "cause", found.lack) // If that costs anything, a finding says so.
		}
	}
	m.dialect, m.examined, m.first, b.latest = d, true, nil, d
	c.mu.Unlock()
	c.config.Changed()
	if first != nil {
		close(first.over)
	}
}
