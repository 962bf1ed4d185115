// Package activity remembers recent traffic for the dashboard: a day of counts
// and times, and what became of the latest requests. Its memory is bounded, and it keeps
// nothing of a prompt but its length.
package activity

import (
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/route"
)

// The queue is looked at several times in a step, to catch short bursts.
const (
	step         = 2 * time.Second
	looksPerStep = 4
)

// Config says what a Log follows.
type Config struct {
	// Policy is the router's, or empty for the default.
	Policy string
	// Stats and Tokens return the router's counts and its miss account, both since the start.
	Stats  func() route.Stats
	Tokens func() misses.Account
	// Expects reports whether a model has a worker, or had one lately.
	Expects func(now time.Time, model string) bool
}

// A Log is safe for concurrent use.
type Log struct {
	config     Config
	started    time.Time
	stop, done chan struct{}

	all, troubled journal

	mu      sync.Mutex
	current period

	historyMu sync.Mutex
	histories []*history
}

// Watch follows a router until Close.
func Watch(config Config) *Log {
	if config.Policy == "" {
		config.Policy = route.Policies()[0]
	}
	l := &Log{
		config: config, started: time.Now(), stop: make(chan struct{}), done: make(chan struct{}),
		all: journal{keep: Kept}, troubled: journal{keep: mostShown}, histories: newHistories(),
	}
	go l.run()
	return l
}

// Close stops the background work. It may be called more than once.
func (l *Log) Close() {
	select {
	case l.stop <- struct{}{}:
	case <-l.done:
	}
}

// Observe takes a finished request. It allocates only for each page of them.
func (l *Log) Observe(r *dispatch.Report) {
	var d decision
	d.take(r)
	buffer := buffers.Get().(*[maxRecord]byte)
	defer buffers.Put(buffer)
	hash, record := hashID(d.id), d.encode(buffer[:0])
	l.all.add(hash, record)
	if d.troubled() {
		l.troubled.add(hash, record)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.current.outcomes[d.outcome()]++
	if d.ttft > 0 {
		l.current.ttft.add(r.FirstToken.Sub(r.Arrived))
	}
}

var buffers = sync.Pool{New: func() any { return new([maxRecord]byte) }}

// run ends a period at every step, and adds it to the histories.
func (l *Log) run() {
	defer close(l.done)
	ticker := time.NewTicker(step / looksPerStep)
	defer ticker.Stop()
	var (
		began  = l.started
		before misses.Account
		waited uint64
		peak   int
	)
	for looks := 1; ; looks++ {
		select {
		case <-l.stop:
			return
		case <-ticker.C:
		}
		stats := l.config.Stats()
		if peak = max(peak, stats.Queued); looks%looksPerStep != 0 {
			continue
		}
		l.mu.Lock()
		p := l.current
		l.current = period{}
		l.mu.Unlock()

		now, tokens := time.Now(), l.config.Tokens()
		p.ended, p.length, p.queuePeak, p.waited, p.tokens = now, now.Sub(began), peak, stats.Waited-waited, tokens
		addTokens(&p.tokens, before, -1)
		began, before, waited, peak = now, tokens, stats.Waited, 0

		l.historyMu.Lock()
		for _, h := range l.histories {
			h.add(&p)
		}
		l.historyMu.Unlock()
	}
}
