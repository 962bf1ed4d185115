package server_test

import (
	"math/rand/v2"
	"net/http"
	"slices"
	"testing"

	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// Prompts continue, fork, repeat and cut short each other, while blocks and states are evicted.
func TestAHybridModelIsCreditedWithTheHitsThatItGives(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]mock.Config{"window": {Window: 40, States: 50}, "linear": {Linear: true, States: 25}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config.CacheTokens = 2048
			_, urls := startMocks(t, 1, config)
			direct, worker := start(t, urls), id(urls[0])
			remote := startCold(t, nil, func(c *server.Config) { c.Bus.Listen = "127.0.0.1:0" })
			startAgent(t, remote.Bus.URL(), urls[0])
			remote.awaitState(worker, health.Ready)

			random, routers := rand.New(rand.NewPCG(14, 0)), []*rig{direct, remote}
			tokens := func(prefix []int, n int) []int {
				for prefix = slices.Clip(prefix); n > 0; n-- {
					prefix = append(prefix, random.IntN(200))
				}
				return prefix
			}
			completion := func(prompt []int) object { return object{"prompt": prompt, "max_tokens": 1 + random.IntN(20)} }
			prompts, hits, lost := [][]int{tokens(nil, 200)}, 0, 0
			for step := range 60 {
				if step == 30 { // It learns the states from a snapshot.
					routers = append(routers, startCold(t, nil, joining(remote.Bus.URL())))
					routers[2].awaitState(worker, health.Ready)
				}
				// Events come in order, so a router that has these has all the earlier ones.
				marker := completion(tokens(nil, 17))
				direct.do(http.MethodPost, urls[0]+"/v1/completions", marker)
				for _, r := range routers {
					r.await("the events", func() bool { return r.cached(marker, worker).Device == 16 })
				}

				earlier := prompts[max(len(prompts)-1-random.IntN(5), 0)]
				shared := min(random.IntN(1+len(earlier)*4/3), len(earlier), 400)
				prompt := tokens(earlier[:shared], 1+random.IntN(2)*random.IntN(300))
				prompts = append(prompts, prompt)
				body := completion(prompt)
				var predicted []int
				for _, r := range routers {
					predicted = append(predicted, r.cached(body, worker).Device)
				}
				got := routers[step%2].ok("/v1/completions", body)
				cached := int(got.get("usage.prompt_tokens_details.cached_tokens").Int())
				if predicted = append(predicted, got.predicted()); slices.Min(predicted) != cached || slices.Max(predicted) != cached {
					t.Fatalf("step %d: the engine had %d tokens, and the routers and the header say %v", step, cached, predicted)
				}
				hits, lost = hits+min(cached, 1), lost+min((shared-cached)/16, 1)
			}
			if hits < 15 || lost < 10 {
				t.Errorf("%d prompts hit, and %d lost a part of what they shared", hits, lost)
			}
		})
	}
}

func TestAForkWithNoStateIsNoEviction(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{Window: 40})
	r := start(t, urls)
	r.store(chat(words(1, 640)), id(urls[0]))
	r.await("the request to be counted", func() bool { return r.misses().PromptTokens > 0 })
	if got := r.account(chat(words(1, 320) + words(2, 64))); got.FirstSeen != got.PromptTokens {
		t.Errorf("got %+v", got)
	}
}

// SGLang's events name no state, so they are inferred from its stores and from the router's own forks.
func TestSGLangsWindowsAreInferred(t *testing.T) {
	bothWays(t, func(t *testing.T, agents bool) {
		_, urls := startMocks(t, 1, mock.Config{Engine: mock.SGLang, Window: 64})
		c := startDiagnosed(t, agents, urls)
		for i, step := range []struct{ shared, want int }{{600, 0}, {640, 592}, {300, 0}, {300, 288}, {450, 288}, {60, 0}, {40, 32}} {
			prompt := slices.Concat(slices.Repeat([]int{1}, step.shared), slices.Repeat([]int{2 + i}, min(i, 1)*90))
			body := object{"prompt": prompt, "max_tokens": 2}
			got := c.ok("/v1/completions", body)
			if cached := int(got.get("usage.prompt_tokens_details.cached_tokens").Int()); cached != step.want || got.predicted() != cached {
				t.Errorf("step %d: %d tokens were predicted, and %d cached", i, got.predicted(), cached)
			}
			c.await("the events", func() bool { return c.cached(body, id(urls[0])).Device == (len(prompt)-1)/16*16 })
		}
	})
}
