//go:build e2e

package e2e

import (
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// tokenizerCalls counts the requests for tokens in vLLM's access log.
func tokenizerCalls(t *testing.T, e server) int {
	// The log is in order, so it is complete once it has a later request.
	const marker = `"GET /version?marker `
	markers := func() int { return strings.Count(e.output(), marker) }
	before := markers()
	page(t, e.url+"/version?marker")
	testenv.Await(t, "the access log", func() bool { return markers() > before })
	return len(regexp.MustCompile(`"POST \S*/(tokenize|render|count_tokens) `).FindAllString(e.output(), -1))
}

// The engine's weights have a path that means nothing to the router, and its template has a default
// that it tells nobody. The router gets no flag for either.
func TestVLLMHandsOverItsTokenizer(t *testing.T) {
	volume := testenv.Installed(t, "models")
	e := vllm{install: "vllm", dir: volume}.start(t, "./qwen3", kvEvents(t, true), "--served-model-name=private",
		`--default-chat-template-kwargs={"enable_thinking":false}`, "--dtype=bfloat16", "--max-model-len=131072",
		// One head of one layer keeps a long prefill short.
		"--load-format=dummy", `--hf-overrides={"num_hidden_layers":1,"layer_types":["full_attention"],"num_attention_heads":1}`)
	_, bus := startCluster(t)
	spawnIn(t, volume, nil, stokerPath(t), "agent", "--worker", e.url, "--bus", bus[0])
	p := startProbe(t, e, true, "--bus", bus[1])
	p.unseen = 4 // An empty thought.

	t.Run("a default of the template", func(t *testing.T) {
		for _, a := range []api{chat, responses, messages} {
			(&cell{probe: p, api: a, random: rand.New(rand.NewPCG(uint64(len(a.name)), 0))}).checkExact(t)
		}
	})

	t.Run("a long conversation", func(t *testing.T) {
		before := tokenizerCalls(t, e)
		if before == 0 {
			t.Fatal("the access log does not show the self-check")
		}
		random := rand.New(rand.NewPCG(0, 0))
		c := conversation{system: []string{"Be brief."}, users: []string{prose(random, 100_000)}}
		for turn := range 3 {
			r := p.send(t, chat, nil, chat.body(c))
			t.Logf("%+v", r)
			if !p.exact(r) || r.prompt < 100_000 || turn > 0 && r.cached < 100_000 {
				t.Errorf("turn %d: %+v", turn, r)
			}
			c.users = append(c.users, prose(random, 200))
		}
		if calls, elsewhere := tokenizerCalls(t, e)-before, p.hashedElsewhere(t); calls > 0 || elsewhere > 0 {
			t.Errorf("the engine's tokenizer got %d calls, and %v prompts were not hashed locally", calls, elsewhere)
		}
	})
}
