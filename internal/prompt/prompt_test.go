package prompt

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func builtInCodec() *Codec { return must(Load(context.Background(), builtin.Model)) }

// withTemplate returns the built-in tokenizer with another template.
func withTemplate(source string) *Codec {
	t := newChatTemplate(source, nil)
	return (&model{tokenizer: builtInCodec().tokenizer, plain: t, forTools: t}).codec(Rules{})
}

func localHasher(codec *Codec, cache *Cache) *Hasher {
	return NewHasher(HasherConfig{Codec: codec, Cache: cache})
}

// words returns n words, and so about n tokens, in lines.
func words(random *rand.Rand, n int) string {
	var text strings.Builder
	for i := range n {
		text.WriteString(" " + builtin.Words[random.IntN(len(builtin.Words))])
		if i%16 == 15 {
			text.WriteString("\n")
		}
	}
	return text.String()
}

func quote(s string) string { return string(must(json.Marshal(s))) }

func say(role, text string) string { return `{"role":"` + role + `","content":` + quote(text) + `}` }

func chatOf(messages ...string) *Request {
	return must(parse(Chat, `{"messages":[`+strings.Join(messages, ",")+`]}`))
}
