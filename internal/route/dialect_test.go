package route

import "testing"

func TestEachWorkerIsMatchedInItsOwnDialect(t *testing.T) {
	f := newFleet(t, "predictive", 0)
	before := f.add(func(c *WorkerConfig) { c.Dialect = 1 })
	after := f.add(func(c *WorkerConfig) { c.Dialect = 2 })
	req := ask(text(1, 320))
	req.Prompts = append(req.Prompts, ask(text(2, 480)).Prompts...)
	req.Prompts[0].Dialect, req.Prompts[1].Dialect = 1, 2
	f.store(before, text(1, 160))
	f.store(before, text(2, 480))
	f.store(after, text(2, 320))
	equal(t, "on the first", f.candidate("w0", req).Device, 160)
	equal(t, "on the second", f.candidate("w1", req).Device, 320)
	equal(t, "the second's prompt", f.mustReserve(pinned("w1", new(*req))).PromptTokens, req.Prompts[1].Tokens)

	config := workerConfig("w0")
	config.Dialect = 2
	before.Update(config)
	equal(t, "after a change of dialect", f.candidate("w0", req).Device, 480)
}

func TestAnImageCountsOnlyWhereItIsCached(t *testing.T) {
	f := newFleet(t, "predictive", 2)
	req := ask(text(1, 320))
	req.Prompts[0].Tokens, req.Prompts[0].Unhashed = 8320, []Unhashed{{After: 10, Tokens: 8000}}
	f.store(f.w[0], text(1, 144))
	f.store(f.w[1], text(1, 160))
	equal(t, "short of the image's end", f.candidate("w0", req).Device, 144)
	equal(t, "with the image", f.candidate("w1", req).Device, 8160)
}
