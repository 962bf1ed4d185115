package prompt

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"testing"
	"weak"

	"github.com/stoker-llm/stoker/kv"
)

var sixteens = kv.Hasher{BlockSize: 16}

// awkwardText has what could fool a cut or a key: special tokens and halves of
// them, thinking that templates drop, escapes, and space at either end.
func awkwardText(random *rand.Rand) string {
	bits := []string{"<|im_end|>", "<|im_", "end|>", "<think>\n", "</think>\n\n", "</s>", "<end_of_turn>", "<|eot_id|>", "\n\n", "  ", `\`, `"`, "你好", "🙂", "e\u0301", "123"}
	var text strings.Builder
	for range 1 + random.IntN(5) {
		text.WriteString(bits[random.IntN(len(bits))])
		text.WriteString(words(random, []int{0, 3, 60, 60, 60, 1200}[random.IntN(6)]))
	}
	return text.String() + bits[random.IntN(len(bits))]
}

// converse grows, forks and edits conversations, and holds the cached path to the plain one.
func converse(t *testing.T, codec *Codec, cache *Cache, seed uint64, steps int) {
	random := rand.New(rand.NewPCG(seed, 0))
	cached, plain := localHasher(codec, cache), localHasher(codec, nil)
	layouts := []kv.Hasher{sixteens, sixteens, sixteens, {BlockSize: 16, Eagle: true}, {BlockSize: 1}, {BlockSize: 528}, {BlockSize: 16, Adapter: "x"}}
	histories, script := make([][]string, 3), ""
	for step := range steps {
		i := random.IntN(len(histories))
		if other := histories[random.IntN(len(histories))]; random.IntN(8) == 0 {
			histories[i] = append([]string(nil), other[:random.IntN(len(other)/2+1)*2]...)
		}
		question := say("user", awkwardText(random))
		if random.IntN(25) == 0 {
			question = imageMessage(awkwardText(random), fmt.Sprint(step))
		}
		histories[i] = append(histories[i], question)
		salt := []string{"", "", "", "a"}[random.IntN(4)]
		r := must(parse(Chat, `{"cache_salt":"`+salt+`","messages":[`+strings.Join(histories[i], ",")+`]}`))
		histories[i] = append(histories[i], say("assistant", awkwardText(random)))
		if step%6 == 0 {
			script += awkwardText(random)
			r = must(parse(Completion, fmt.Sprintf(`{"add_special_tokens":%v,"prompt":%s}`, step%18 > 0, quote(script))))
		}
		layout := layouts[random.IntN(len(layouts))]
		got, want := cached.Blocks(t.Context(), r, layout), plain.Blocks(t.Context(), r, layout)
		if len(got.Hashes) == 0 {
			got.Hashes = nil
		}
		got.Receipt.hasher, got.Receipt.audit = want.Receipt.hasher, want.Receipt.audit
		if got.Method != Local || !reflect.DeepEqual(got, want) {
			t.Errorf("seed %d, step %d, %+v: got %d tokens, %d exact by %v; want %d, %d; or the hashes differ", seed, step, layout, got.Tokens, got.Exact, got.Method, want.Tokens, want.Exact)
			return
		}
	}
}

func TestCachedEqualsPlain(t *testing.T) {
	t.Parallel()
	for _, m := range []testModel{{"qwen3", ""}, {"llama2", "mistral"}, {"smollm2", "qwen3_5_think"}, {"deepseek", ""}} {
		t.Run(m.family, func(t *testing.T) {
			cache := NewCache(0)
			converse(t, must(Load(t.Context(), m.folder(t))), cache, 1, 70)
			if stats := cache.Stats(); stats.Hits < 15 {
				t.Errorf("the cache was hardly used: %+v", stats)
			}
		})
	}
}

func TestSmallCacheUnderConcurrentUse(t *testing.T) {
	t.Parallel()
	const limit = 96 << 10
	cache := NewCache(limit)
	var group sync.WaitGroup
	for i := range 4 {
		group.Go(func() { converse(t, builtInCodec(), cache, uint64(i/2), 40) })
	}
	group.Wait()
	bytes, marks := 0, 0
	for e := cache.runs.Front(); e != nil; e = e.Next() {
		r := e.Value.(*run)
		if bytes, marks = bytes+r.bytes, marks+len(r.marks); r.parent != nil && r.parent.entry == nil {
			t.Error("a run keeps an evicted one in memory")
		}
	}
	if stats := cache.Stats(); stats.Bytes != bytes || bytes > limit || len(cache.places) > marks || stats.Hits == 0 {
		t.Errorf("%+v, with %d bytes in runs, %d marks and %d places", stats, bytes, marks, len(cache.places))
	}
}

// skipped returns the tokens of r that the cache spares, and all of them.
func skipped(t *testing.T, h *Hasher, r *Request) (spared, all int) {
	before := h.config.Cache.Stats().SkippedTokens
	all = h.Blocks(t.Context(), r, sixteens).Tokens
	return int(h.config.Cache.Stats().SkippedTokens - before), all
}

func TestATurnCostsOnlyItsNewText(t *testing.T) {
	random, h := rand.New(rand.NewPCG(1, 1)), localHasher(builtInCodec(), NewCache(0))
	history := []string{say("user", words(random, 100))}
	for turn := range 3 * maxChain {
		r := chatOf(history...)
		if spared, all := skipped(t, h, r); turn > 0 && all-spared > 260 {
			t.Fatalf("turn %d made %d of %d tokens again", turn, all-spared, all)
		}
		if want := sixteens.Append(nil, must(builtInCodec().Tokens(nil, r))); !reflect.DeepEqual(h.Blocks(t.Context(), r, sixteens).Hashes, want) {
			t.Fatalf("turn %d has wrong hashes", turn)
		}
		history = append(history, say("assistant", words(random, 100)), say("user", words(random, 100)))
	}
}

func TestEverySystemPromptIsCachedThroughChurn(t *testing.T) {
	random, h := rand.New(rand.NewPCG(1, 1)), localHasher(builtInCodec(), NewCache(64<<10))
	systems := []string{say("system", words(random, 2000)), say("system", words(random, 2000))}
	for i := range 400 {
		if spared, _ := skipped(t, h, chatOf(systems[i%2], say("user", words(random, 1000)))); i >= 2 && spared < 2000 {
			t.Fatalf("request %d was spared %d tokens", i, spared)
		}
	}
}

func TestNothingKeepsTheBody(t *testing.T) {
	h := localHasher(builtInCodec(), NewCache(0))
	requests := sampleRequests()
	for _, r := range requests {
		body := []byte(r.body.Raw() + strings.Repeat(" ", 1000))
		pointer := weak.Make(&body[0])
		h.Blocks(t.Context(), must(Parse(r.API, body)), sixteens)
		NewHasher(HasherConfig{}).Blocks(t.Context(), must(Parse(r.API, body)), sixteens)
		runtime.GC() // One collection does not empty a sync.Pool.
		if pointer.Value() != nil {
			t.Errorf("something still refers to %s", r.body.Raw())
		}
	}
	runtime.KeepAlive(h)
}
