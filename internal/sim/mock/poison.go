package mock

import (
	"slices"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

// receive gives a sequence blocks that another engine computed from these tokens. With none, the blocks hold rubbish.
func (s *Server) receive(r *rank, q *sequence, tokens []uint32) {
	prompt := q.tokens[:q.PromptTokens]
	if len(tokens) == 0 {
		for i, id := range prompt {
			tokens = append(tokens, s.author.ids[(int(id)+i*i)%len(s.author.ids)])
		}
		tokens = append(tokens, s.author.ids[0]) // So that they cannot be the prompt by chance.
	}
	q.Received, q.held = true, tokens
	r.count(&r.counts.Received, 1)
	if !slices.Equal(tokens, prompt) {
		r.count(&r.counts.WrongReads, 1)
	}
}

// recall makes each output follow from what the sequence's blocks really hold, which may not be its prompt.
func (s *Server) recall(j *job, r *rank) {
	if s.config.Role == gauge.NoRole {
		return
	}
	for _, q := range j.sequences {
		r.do(func() { q.held = r.contents(q) })
		if !slices.Equal(q.held, q.tokens[:q.PromptTokens]) {
			s.rewrite(j, q, q.held)
		}
	}
}

// contents returns the tokens that a sequence's blocks stand for: first the cached ones, and then those received or computed.
// It notes which of the latter will be cached under the names of other tokens. The caller holds the lock.
func (r *rank) contents(q *sequence) (held []uint32) {
	prompt, size := q.tokens[:q.PromptTokens], r.config.BlockSize
	rest := prompt
	if q.Received {
		rest = q.held
	}
	if r.config.NoPrefixCache || len(r.poison) == 0 && slices.Equal(rest, prompt) {
		return rest
	}
	if len(r.poison) > 2*r.config.CacheTokens/size { // Most of those have been evicted.
		clear(r.poison)
	}
	cached := r.engine.Cached(&q.Request)
	var name kv.SequenceHash
	for i, local := range q.Hashes[:len(prompt)/size] {
		if name = name.Next(local); i == 0 {
			name = kv.SequenceHash(local)
		}
		start, end := i*size, (i+1)*size
		switch wrong, poisoned := r.poison[name]; {
		case start < cached && poisoned:
			held = append(held, wrong...)
		case start < cached:
			held = append(held, prompt[start:end]...)
		case end <= len(rest) && slices.Equal(rest[start:end], prompt[start:end]):
			delete(r.poison, name)
		default:
			r.poison[name] = slices.Clone(rest[min(start, len(rest)):min(end, len(rest))])
		}
	}
	return append(held, rest[min(cached, len(rest)):]...)
}

// rewrite replaces a sequence's output by the one that another prompt would get.
func (s *Server) rewrite(j *job, q *sequence, prompt []uint32) {
	other := &sequence{tokens: slices.Clone(prompt), choice: q.choice, limit: q.limit}
	other.PromptTokens = len(prompt)
	s.write(j, other)
	q.tokens = slices.Concat(q.tokens[:q.PromptTokens], other.tokens[len(prompt):])
	q.words, q.parsed, q.cut, q.stopToken = other.words, other.parsed, other.cut, other.stopToken
	s.seal(q)
}
