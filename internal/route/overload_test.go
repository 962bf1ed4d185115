package route

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"
)

const counterStep = 10 * time.Millisecond

// A counter is workers that each serve one request at a time, in a fixed time.
type counter struct {
	*fleet
	service       time.Duration
	meanMaxTokens int
	waiting       []*visit
	visits        []*visit
}

type visit struct {
	*submission
	came, left time.Time // When it entered and left the queue.
}

func newCounter(t *testing.T, workers int, edits ...func(*WorkerConfig)) *counter {
	config := Config{Objective: Objective{TTFT: 2 * time.Second, ITL: 100 * time.Millisecond, StrictTTFT: true}}
	return &counter{fleet: newFleetWith(t, config, workers, append(edits, noEvents, func(c *WorkerConfig) { c.Slots = 1 })...), service: 100 * time.Millisecond}
}

func (c *counter) ask(edits ...func(*Request)) {
	c.meanMaxTokens++
	req := ask(text(c.meanMaxTokens, 1600))
	req.MaxTokens = 1
	for _, edit := range edits {
		edit(req)
	}
	v := &visit{submission: c.submit(req), came: c.clock}
	c.waiting, c.visits = append(c.waiting, v), append(c.visits, v)
}

// play lets d pass, and calls arrive at each step with its number.
func (c *counter) play(d time.Duration, arrive func(step int)) {
	for step := range int(d / counterStep) {
		arrive(step)
		c.waiting = slices.DeleteFunc(c.waiting, func(v *visit) bool {
			if v.left.IsZero() && (v.res != nil || v.err != nil) {
				v.left = c.clock
			}
			over := v.res != nil && c.clock.Sub(v.left) >= c.service
			if over {
				v.res.FirstToken(c.clock)
				v.res.Release(c.clock, served)
			}
			return over || v.err != nil
		})
		c.pass(counterStep)
	}
}

// refusals counts those among the requests that match, and returns the longest that any other waited.
func (c *counter) refusals(match func(*visit) bool) (n int, longest time.Duration) {
	for _, v := range c.visits {
		if !match(v) {
			continue
		}
		if full, ok := errors.AsType[*QueueFullError](v.err); ok && full.RetryAfter >= time.Second {
			n++
		} else if v.res == nil {
			c.Fatalf("a request ended with %v", v.err)
		} else {
			longest = max(longest, v.left.Sub(v.came))
		}
	}
	return n, longest
}

func anyone(*visit) bool { return true }
func nobody(int)         {}

// every has a request arrive at every so many steps.
func (c *counter) every(steps int, edits ...func(*Request)) func(int) {
	return func(step int) {
		if step%steps == 0 {
			c.ask(edits...)
		}
	}
}

func TestWhatIsNoOverloadIsNotRefused(t *testing.T) {
	// Two workers at 100 ms serve a request every 5 steps.
	for name, play := range map[string]func(c *counter){
		"a burst of 20 seconds' work, in a steady stream": func(c *counter) {
			c.play(5*time.Second, c.every(10))
			c.play(time.Second, func(int) { c.ask(); c.ask(); c.ask(); c.ask() })
			c.play(time.Minute, c.every(10))
		},
		"500 clients that each wait for their answers": func(c *counter) {
			c.play(time.Minute, func(int) {
				for len(c.waiting) < 500 {
					c.ask()
				}
			})
		},
		"an engine that takes 10 seconds, at 1.2 times capacity for a while": func(c *counter) {
			c.service = 10 * time.Second
			c.play(3*time.Minute, c.every(420))
		},
		"a prefill of a minute, with a few behind it": func(c *counter) {
			c.play(5*time.Second, c.every(10))
			c.service = time.Minute
			c.play(time.Minute, c.every(1000))
			c.service = 100 * time.Millisecond
		},
	} {
		c := newCounter(t, 2)
		play(c)
		c.play(time.Minute, nobody)
		if n, longest := c.refusals(anyone); n > 0 || longest < 10*time.Second {
			t.Errorf("%s: %d were refused, and the longest wait was %v", name, n, longest)
		}
		c.checkIdle()
	}
}

func TestOverloadIsRefusedQuicklyAndThenForgotten(t *testing.T) {
	for name, arrive := range map[string]func(*counter, int){
		"steady": func(c *counter, step int) { c.every(2)(step) },
		"in waves": func(c *counter, step int) {
			for i := 0; step%300 == 0 && i < 150; i++ {
				c.ask()
			}
		},
	} {
		c := newCounter(t, 2)
		c.play(12*time.Second+10*counterStep, func(step int) { arrive(c, step) })
		settled := c.clock
		c.play(30*time.Second, func(step int) { arrive(c, step+10) })
		c.play(15*time.Second, c.every(10))
		ended := c.clock
		c.play(time.Second, func(int) { c.ask() }) // A burst is welcome again.
		c.play(10*time.Second, nobody)

		refused, longest := c.refusals(func(v *visit) bool { return !v.came.Before(settled) && v.came.Before(ended) })
		slow, _ := c.refusals(func(v *visit) bool { return !v.came.Before(settled) && v.left.Sub(v.came) > 500*time.Millisecond })
		later, _ := c.refusals(func(v *visit) bool { return !v.came.Before(ended) })
		// Of 1,500 requests the workers can serve 600, though only 400 of the waves' in time.
		if refused < 850 || refused > 1250 || longest > 1900*time.Millisecond || slow > refused/20 || later > 0 {
			t.Errorf("%s: %d were refused, %d slowly and %d afterwards; the longest wait was %v", name, refused, slow, later, longest)
		}
		c.checkIdle()
	}
}

func TestOverloadFallsOnTheLowestPriorityAndTheBusiestTenant(t *testing.T) {
	for name, favour := range map[string]func(*Request){
		"priority": func(r *Request) { r.Priority = 1 },
		"tenant":   func(r *Request) { r.Tenant = "modest" },
		"resumed":  func(r *Request) { r.Resumed = true },
	} {
		c := newCounter(t, 2)
		c.play(time.Minute, func(step int) {
			c.every(2)(step)
			c.every(15, favour, func(r *Request) { r.MaxTokens = 2 })(step)
		})
		c.play(10*time.Second, nobody)
		favoured, longest := c.refusals(func(v *visit) bool { return v.req.MaxTokens == 2 })
		if all, _ := c.refusals(anyone); favoured > 0 || longest > time.Second || all < 2000 {
			t.Errorf("%s: %d of %d refusals fell on it, and it waited up to %v", name, favoured, all, longest)
		}
	}
}

func TestOverloadIsJudgedOverTheWorkersThatNamesShare(t *testing.T) {
	const workers = 8 // Together they serve 4 requests in every 5 steps.
	named := func(name string) func(*Request) { return func(r *Request) { r.Model = name } }
	start := func(models func(worker int) []string) *counter {
		n := 0
		return newCounter(t, workers, func(c *WorkerConfig) { c.Models, n = models(n), n+1 })
	}
	// check returns the share of a name's requests that were refused, once the overload was known.
	check := func(c *counter, match func(string) bool) float64 {
		c.play(20*time.Second, nobody)
		from, all := c.visits[0].came.Add(6*time.Second), 0
		refused, longest := c.refusals(func(v *visit) bool {
			counts := v.came.After(from) && match(v.req.Model)
			if counts {
				all++
			}
			return counts
		})
		if longest > 2*time.Second || len(c.Overloads(c.clock)) > 0 {
			t.Errorf("one waited for %v, and the overloads left are %v", longest, c.Overloads(c.clock))
		}
		c.checkIdle()
		return float64(refused) / float64(all)
	}

	t.Run("200 adapters, each on its own few workers", func(*testing.T) {
		c := start(func(worker int) (models []string) {
			for adapter := 1; adapter <= 200; adapter++ {
				if adapter>>worker&1 == 1 {
					models = append(models, fmt.Sprint(adapter))
				}
			}
			return models
		})
		c.play(15*time.Second, func(step int) {
			c.ask(named(fmt.Sprint(1 + step*7%200)))
			c.ask(named(fmt.Sprint(1 + step*13%200)))
		})
		if overloads := c.Overloads(c.clock); len(overloads) != 1 || len(overloads[0].Workers) != workers {
			t.Errorf("the overloads are %v", overloads)
		}
		if share := check(c, func(string) bool { return true }); share < 0.5 || share > 0.7 {
			t.Errorf("%.2f were refused at 2.5 times capacity", share)
		}
	})
	for name, models := range map[string][]string{"a busy adapter on one worker": {testModel, "busy"}, "a busy name of the same weights": {"busy"}} {
		t.Run(name, func(*testing.T) {
			c := start(func(worker int) []string {
				if worker == 0 {
					return models
				}
				return []string{testModel}
			})
			c.play(20*time.Second, func(step int) {
				c.every(3, named("busy"))(step)
				c.every(2)(step)
			})
			is := func(name string) func(string) bool { return func(model string) bool { return model == name } }
			if busy, quiet := check(c, is("busy")), check(c, is(testModel)); busy < 0.6 || quiet > 0 {
				t.Errorf("%s: %.2f of its requests were refused, and %.2f of the others", name, busy, quiet)
			}
		})
	}
}

func TestADefaultKeepsItsBacklogAndLetsOthersPassIt(t *testing.T) {
	c := newCounter(t, 2)
	c.config.Objective.StrictTTFT = false
	began := c.clock
	c.play(40*time.Second, func(step int) {
		c.every(2)(step)
		c.every(50, func(r *Request) { r.Tenant = "modest" })(step)
	})
	c.play(time.Minute, nobody)
	early, _ := c.refusals(func(v *visit) bool { return v.came.Before(began.Add(SureBacklog)) })
	modest, longest := c.refusals(func(v *visit) bool { return v.req.Tenant == "modest" })
	if all, _ := c.refusals(anyone); early > 0 || modest > 0 || longest > time.Second || all < 800 {
		t.Errorf("of %d refusals, %d were of the backlog and %d of the modest tenant, who waited up to %v", all, early, modest, longest)
	}
}
