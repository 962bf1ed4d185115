package mock

import (
	"errors"
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

const (
	hashBase = 0x9e3779b97f4a7c15
	// With no limit on its length, a reply ends after each word with this chance.
	stopOneIn = 40
)

// An author writes replies. Each word is chosen by a hash of all the text before
// it, less white space, so a reply that is cut short and continued comes out the
// same, even if the template trims it or it is split into other tokens.
type author struct {
	words  []string // with a leading space; each is one token
	ids    []uint32
	tokens []hashStep // by id

	tokenizer *tokenizer.Tokenizer
	markers   markers
}

// A hashStep is what one token's bytes do to a polynomial hash.
type hashStep struct{ times, plus uint64 }

// lastAuthor saves the engines of a fleet from each reading the vocabulary. An author never changes.
var lastAuthor atomic.Pointer[author]

func newAuthor(t *tokenizer.Tokenizer) (*author, error) {
	if a := lastAuthor.Load(); a != nil && a.tokenizer == t {
		return a, nil
	}
	a := &author{tokens: make([]hashStep, t.VocabSize()), tokenizer: t}
	a.markers = markers{
		thinking: a.encode("<|im_start|>system\nThink before you answer." + turnEnd + "\n"),
		tools:    a.encode("<|im_start|>system\nYou may call these tools:\n"),
		turn:     a.encode("<|im_start|>assistant\n"), end: a.encode(turnEnd),
	}
	var text []byte
	for id := range a.tokens {
		step := hashStep{times: 1}
		text = t.AppendText(text[:0], []uint32{uint32(id)})
		for _, c := range text {
			if c > ' ' {
				step = hashStep{step.times * hashBase, step.plus*hashBase + uint64(c)}
			}
		}
		a.tokens[id] = step
	}
	// A tokenizer may treat the start of a text specially, so a word goes second.
	first := len(t.Append(nil, []byte("a")))
	for _, word := range builtin.Words {
		if ids := t.Append(nil, []byte("a "+word)); len(ids) == first+1 {
			a.words, a.ids = append(a.words, " "+word), append(a.ids, ids[first])
		}
	}
	if len(a.words) == 0 {
		return nil, errors.New("the tokenizer has no token for any common English word")
	}
	lastAuthor.Store(a)
	return a, nil
}

// digest continues a hash of text over more tokens.
func (a *author) digest(hash uint64, tokens ...uint32) uint64 {
	for _, id := range tokens {
		step := a.tokens[id]
		hash = hash*step.times + step.plus
	}
	return hash
}

// write adds an output of limit tokens to q, or of fewer if it may stop by itself.
// Each choice gets other words.
func (a *author) write(q *sequence, choice, limit int, mayStop bool) {
	hash := a.digest(0, q.tokens...)
	for len(q.words) < limit {
		hi, lo := bits.Mul64(hash+uint64(choice), 0xd6e8feb86659fd93)
		if mayStop && (hi^lo)>>32%stopOneIn == 0 {
			if len(q.words) > 0 {
				return
			}
			if slices.Contains(a.ids, q.tokens[len(q.tokens)-1]) { // The prompt ends with a whole reply.
				q.words, q.tokens = []string{""}, append(q.tokens, a.markers.end[0])
				return
			}
		}
		i := (hi ^ lo) % uint64(len(a.words))
		q.words, q.tokens = append(q.words, a.words[i]), append(q.tokens, a.ids[i])
		hash = a.digest(hash, a.ids[i])
	}
}
