package engine

import (
	"context"
	"errors"
	"net/http"
	"sync"
)

// sleepMetric has a sample for each state of sleep, of which the present one is 1.
const sleepMetric = "vllm:engine_sleep_state"

// A sleepPage tells whether an engine has been put to sleep or paused.
type sleepPage struct {
	path string
	// field is the boolean in its JSON. With none, status 503 says yes.
	field string
	why   string
}

var (
	// vLLM has these only with VLLM_SERVER_DEV_MODE, as it has the routes that put it to sleep. A paused one says yes on both.
	vllmSleepPages = []sleepPage{
		{"/is_paused", "is_paused", "the engine is paused or asleep (/is_paused), and serves nothing until it is resumed"},
		{"/is_sleeping", "is_sleeping", "the engine is asleep (/is_sleeping), and serves nothing until it is woken"},
	}
	sglangSleepPages = []sleepPage{{"/ready", "", "the engine is paused or is stopping (/ready answers 503)"}}
)

// sleepSigns is what a client has learned of its engine's sleep.
type sleepSigns struct {
	mu     sync.Mutex
	absent map[string]bool // Pages that the engine lacks, until the next probe.
	metric bool            // The latest reading of the load says that it sleeps.
}

func (s *sleepSigns) edit(edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.absent == nil {
		s.absent = map[string]bool{}
	}
	edit()
}

func readSleepMetric(page []byte) (asleep bool) {
	for s := range samples(page, sleepMetric) {
		if string(s.label("sleep_state")) == "awake" {
			if s.value != 0 {
				return false
			}
			asleep = true
		}
	}
	return asleep
}

// Suspended returns why an engine will serve nothing until someone wakes it, or "" if it gives no such sign.
// It reports false if a page did not answer: vLLM's wait for a step of its core. An engine that naps wakes by itself, and so is never suspended.
func (c *Client) Suspended(ctx context.Context, kind Kind) (why string, known bool) {
	signs, denied := &c.sleep, false
	known = true
	for _, page := range kind.Traits().sleepPages {
		var absent bool
		if signs.edit(func() { absent = signs.absent[page.path] }); absent {
			continue
		}
		yes, err := c.readSleepPage(ctx, page)
		switch {
		case yes:
			return page.why, true
		case isAbsent(err):
			signs.edit(func() { signs.absent[page.path] = true })
		case err != nil:
			known = false
		case page.field == "is_sleeping": // The metric stays as it was when a sleep is ended by /resume.
			denied = true
		}
	}
	signs.edit(func() {
		if signs.metric && !denied {
			why, known = "the engine is asleep ("+sleepMetric+"), and serves nothing until it is woken", true
		}
	})
	return why, known
}

func (c *Client) readSleepPage(ctx context.Context, page sleepPage) (yes bool, err error) {
	if page.field != "" {
		reply, err := c.getJSON(ctx, page.path)
		return reply.Get(page.field).Bool(), err
	}
	err = c.get(ctx, page.path, nil)
	status, _ := errors.AsType[*statusError](err)
	return status != nil && status.status == http.StatusServiceUnavailable, err
}
