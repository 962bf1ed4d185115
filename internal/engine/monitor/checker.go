package monitor

import (
	"context"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// A checker sends an engine its health checks, and reports what Checks makes of them.
type checker struct {
	client   *engine.Client
	interval time.Duration
	report   func(gauge.Health)
	recheck  chan struct{}

	mu       *sync.Mutex
	checks   Checks
	reported *gauge.Health // Nil before the first report.
}

// WatchHealth is the part of a Monitor that checks health, and no more. It goes on
// from what another has found, and reports every change until ctx ends.
func WatchHealth(ctx context.Context, client *engine.Client, interval time.Duration, from gauge.Health, report func(gauge.Health)) {
	c := checker{client: client, interval: interval, report: report, mu: new(sync.Mutex), checks: Checks{Health: from}, reported: &from}
	for pause.For(ctx, interval) {
		if err := c.wait(ctx); ctx.Err() == nil {
			c.end(err)
		}
	}
}

// due waits for the time of the next check. It reports false if ctx ends or a probe is asked for first.
func (c *checker) due(ctx context.Context) bool {
	select {
	case <-time.After(CheckIntervals * c.interval):
		return true
	case <-c.recheck:
	case <-ctx.Done():
	}
	return false
}

func (c *checker) ask(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, CheckTimeout)
	defer cancel()
	return c.client.Health(ctx)
}

// wait is ask, and counts the silence while it lasts.
func (c *checker) wait(ctx context.Context) error {
	c.note((*Checks).Begin)
	done := make(chan error, 1)
	go func() { done <- c.ask(ctx) }()
	for {
		select {
		case err := <-done:
			return err
		case <-time.After(MaxSilence):
			c.update((*Checks).Waited)
		}
	}
}

// end takes the result of a check.
func (c *checker) end(err error) {
	c.update(func(checks *Checks) { checks.End(Classify(err)) })
}

// fail takes the error of a probe. One timeout is enough there, as the engine has not been found sound.
func (c *checker) fail(err error) {
	c.update(func(checks *Checks) { checks.Fault, checks.Problem = Classify(err) })
}

func (c *checker) fault() (fault gauge.Fault) {
	c.note(func(checks *Checks) { fault = checks.Fault })
	return fault
}

// note is update for what cannot change the health.
func (c *checker) note(edit func(*Checks)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	edit(&c.checks)
}

func (c *checker) update(edit func(*Checks)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	edit(&c.checks)
	if found := c.checks.Found(); c.reported == nil || *c.reported != found {
		c.reported = &found
		c.report(found)
	}
}
