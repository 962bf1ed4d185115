package prompt

import (
	"cmp"
	"context"
	"slices"
	"strings"
)

// An Exam holds one engine's tokens for a request of each shape. The zero Exam has no answers.
type Exam struct {
	probes  []*Request
	answers []Answer // A zero one where the engine gave none.
}

// Examine asks an engine, which may be nil, about the probes. An error means that
// the engine failed, and may answer later. The Exam then has the answers so far.
func Examine(ctx context.Context, model string, engine Remote) (Exam, error) {
	exam := Exam{probes: probes(model)}
	for _, r := range exam.probes {
		answer, err := engine.within(ctx, r, checkTimeout)
		if isOutage(err) {
			return exam, err
		}
		exam.answers = append(exam.answers, answer)
	}
	return exam, nil
}

// A Signature says where an engine parts from a codec: for each probe, the number of the
// engine's tokens if the codec does not give them, and else 0. It holds counts, and
// not the tokens, so that the date in a prompt does not set two engines apart.
type Signature [len(probeBodies)]int

// Misses counts the probes on which the two part.
func (s Signature) Misses() int {
	return len(slices.DeleteFunc(s[:], func(tokens int) bool { return tokens == 0 }))
}

// Signature compares the engine with a codec, which may be nil.
func (e Exam) Signature(codec *Codec) (s Signature) {
	for i, answer := range e.answers {
		if codec == nil || codec.misses(e.probes[i], answer) {
			s[i] = len(answer.Tokens)
		}
	}
	return s
}

func (c *Codec) misses(r *Request, answer Answer) bool {
	_, err := c.Tokens(nil, r)
	return err != nil || c.compare(r, answer).verdict == differs
}

// Take has the Hasher stop using its codec for the shapes on which an engine
// parted from it. Until then, and without answers, the codec is used on trust.
func (h *Hasher) Take(exam Exam) {
	if h.config.Codec == nil {
		return
	}
	var fallen []string
	var first comparison
	for i, answer := range exam.answers {
		s, found := shapeOf(exam.probes[i]), h.config.Codec.compare(exam.probes[i], answer)
		if h.record(s, found) {
			h.shapes[s|withOptions].verdict.Store(uint32(differs))
			fallen, first = append(fallen, s.String()), cmp.Or(first, found)
		}
	}
	if fallen != nil {
		h.tellDifference(strings.Join(fallen, ", "), first)
	}
}

// Variants returns the codecs that an engine with c's files may be running under these
// rules, likeliest first. Template is the chat template that the engine shows, if any.
func (c *Codec) Variants(rules Rules, template string) (all []*Codec) {
	models := []*model{c.model}
	if strings.Contains(template, "{{") && len(template) <= maxTemplateBytes { // And not a mere name.
		shown := *c.model
		shown.plain = newChatTemplate(template, shown.specials)
		shown.forTools = shown.plain
		models = []*model{&shown, c.model}
	}
	for _, m := range models {
		usual := m.codec(rules).Under(rules)
		if all = append(all, usual); usual.encoder != nil && m.plain.err == nil { // The engine may have been told to use the template.
			all = append(all, m.codec(rules))
		}
	}
	return all
}

// Complete reports whether the engine was there for every probe.
func (e Exam) Complete() bool { return len(e.answers) == len(e.probes) }
