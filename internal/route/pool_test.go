package route

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestPoolsFollowTheWorkersOfEachName(t *testing.T) {
	const workers, names = 5, 6
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		f := newFleet(t, "", workers, noEvents, func(c *WorkerConfig) { c.Slots, c.Models = 1, nil })
		var all []*submission
		for step := range 100 {
			w := f.w[random.IntN(workers)]
			config := w.config
			config.Models = nil
			for name := range names {
				if random.IntN(3) > 0 == w.serves(fmt.Sprint(name)) || random.IntN(9) == 0 {
					config.Models = append(config.Models, fmt.Sprint(name))
				}
			}
			w.Update(config)
			req := ask(text(step, 160))
			req.Model = fmt.Sprint(random.IntN(names))
			all = append(all, f.submit(req))

			byWorkers := map[string]*pool{}
			for name := range names {
				model := fmt.Sprint(name)
				want, p := slices.DeleteFunc(slices.Clone(f.w), func(w *Worker) bool { return !w.serves(model) }), f.pools[model]
				if p == nil && len(want) == 0 {
					continue
				}
				if p == nil || len(p.workers) != len(want) || slices.ContainsFunc(want, func(w *Worker) bool { return !slices.Contains(p.workers, w) || w.gate != p.gates[0] }) {
					t.Fatalf("seed %d, step %d: the pool of %s is wrong", seed, step, model)
				}
				byWorkers[fmt.Sprint(want)] = p
			}
			equal(t, "pools", len(f.poolList), len(byWorkers))
		}
		// Whatever its name's workers have become, each waiter gets one of them or an error.
		for len(f.sent) > 0 || slices.ContainsFunc(all, func(s *submission) bool { return s.res != nil && !s.res.released }) {
			f.sent = nil
			for _, s := range all {
				s.res.Release(f.clock, served)
			}
			f.pass(time.Second)
			if i := slices.IndexFunc(f.sent, func(s *submission) bool { return !s.res.Worker.serves(s.req.Model) }); i >= 0 {
				t.Fatalf("seed %d: %s went to a worker that lacks it", seed, f.sent[i].req.Model)
			}
		}
		for _, s := range all {
			if s.res == nil && !errors.Is(s.err, ErrNoWorker) && !errors.Is(s.err, ErrUnknownModel) {
				t.Fatalf("seed %d: a request ended with %v", seed, s.err)
			}
		}
		f.checkIdle()
	}
}

func TestAWorkerIsACandidateOnlyIfTheReplyFitsToo(t *testing.T) {
	f := newFleet(t, "round-robin", 0)
	for _, context := range []int{4096, 8192, 32768} {
		f.add(func(c *WorkerConfig) { c.MaxContext = context })
	}
	for _, c := range []struct {
		maxTokens int
		counted   bool
		want      string
	}{
		{0, true, "[w1 w2]"},
		{8192 - 6003, true, "[w1 w2]"},
		{8192 - 6003 + 1, true, "[w2]"},
		{4000, false, "[w2]"},
		{1 << 62, true, "[w1 w2]"}, // It fits none, so an engine decides.
		{1 << 62, false, "[w0 w1 w2]"},
	} {
		req := ask(text(1, 6000))
		req.MaxTokens, req.Prompts[0].Counted = c.maxTokens, c.counted
		var got []string
		for range 6 {
			got = append(got, f.mustReserve(req).Worker.ID())
		}
		slices.Sort(got)
		equal(t, fmt.Sprint(c), fmt.Sprint(slices.Compact(got)), c.want)
	}
}
