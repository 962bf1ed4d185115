package activity

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/observe/misses"
)

// A period counts the requests that ended in a stretch of time.
type period struct {
	ended     time.Time
	length    time.Duration
	outcomes  [len(outcomeNames)]uint64
	ttft      latencies
	tokens    misses.Account
	queuePeak int
	waited    uint64
}

// extend adds the period that came next.
func (p *period) extend(next *period) {
	p.ended, p.length = next.ended, p.length+next.length
	p.queuePeak, p.waited = max(p.queuePeak, next.queuePeak), p.waited+next.waited
	for i, n := range next.outcomes {
		p.outcomes[i] += n
	}
	for i, n := range next.ttft {
		p.ttft[i] += n
	}
	addTokens(&p.tokens, next.tokens, 1)
}

func addTokens(sum *misses.Account, a misses.Account, times int64) {
	sum.PromptTokens += times * a.PromptTokens
	sum.Hit += times * a.Hit
	sum.FirstSeen += times * a.FirstSeen
	sum.Evicted += times * a.Evicted
	sum.Elsewhere += times * a.Elsewhere
	sum.Mispredicted += times * a.Mispredicted
	sum.Fetched += times * a.Fetched
	sum.Unfetched += times * a.Unfetched
}

// A history covers a window of time with periods that are each a grain long.
type history struct {
	name          string
	window, grain time.Duration
	closed        ring[period]
	open          period
}

// newHistories returns about 300 KB in all.
func newHistories() []*history {
	histories := []*history{
		{name: "5m", window: 5 * time.Minute, grain: 6 * time.Second},
		{name: "1h", window: time.Hour, grain: time.Minute},
		{name: "24h", window: 24 * time.Hour, grain: 20 * time.Minute},
	}
	for _, h := range histories {
		h.closed = newRing[period](int(h.window / h.grain))
	}
	return histories
}

func (h *history) add(p *period) {
	// Half a step allows for a ticker that runs a little early or late.
	if h.open.extend(p); h.open.length >= h.grain-step/2 {
		h.closed.push(h.open)
		h.open = period{}
	}
}

// periods returns a copy of those that ended in the window, oldest first.
func (h *history) periods(now time.Time) []period {
	return slices.DeleteFunc(append(h.closed.list(), h.open), func(p period) bool {
		return p.length == 0 || now.Sub(p.ended) >= h.window
	})
}

// A Summary is the reply of GET /activity.
type Summary struct {
	Policy        string  `json:"policy"`
	UptimeSeconds float64 `json:"uptime_seconds"`
	WindowSeconds float64 `json:"window_seconds"`
	// Queued is the number of requests that wait now.
	Queued int `json:"queued"`
	// Total covers all of Points, which are oldest first.
	Total  Point   `json:"total"`
	Points []Point `json:"points"`
}

// A Point counts the requests that ended in the Seconds up to AtMS, a Unix time.
type Point struct {
	AtMS    int64   `json:"at_ms"`
	Seconds float64 `json:"seconds"`
	// Requests is the sum of the next four.
	Requests     uint64 `json:"requests"`
	Served       uint64 `json:"served"`
	Refused      uint64 `json:"refused"`
	Failed       uint64 `json:"failed"`
	ClientErrors uint64 `json:"client_errors"`
	// TTFT is nil if no streamed reply began.
	TTFT      *Percentiles   `json:"ttft_ms,omitempty"`
	Tokens    misses.Account `json:"tokens"`
	QueuePeak int            `json:"queue_peak"`
	// Waited counts the requests that entered the queue.
	Waited uint64 `json:"waited"`
}

func (p *period) point() Point {
	n := p.outcomes
	return Point{
		AtMS: p.ended.UnixMilli(), Seconds: float64(p.length.Milliseconds()) / 1000,
		Requests: n[served] + n[refused] + n[failed] + n[clientError],
		Served:   n[served], Refused: n[refused], Failed: n[failed], ClientErrors: n[clientError],
		TTFT: p.ttft.percentiles(), Tokens: p.tokens, QueuePeak: p.queuePeak, Waited: p.waited,
	}
}

// Summary returns the history of a window: "5m", which is also the default, "1h" or "24h".
func (l *Log) Summary(window string) (Summary, error) {
	window = cmp.Or(window, l.histories[0].name)
	i := slices.IndexFunc(l.histories, func(h *history) bool { return h.name == window })
	if i < 0 {
		return Summary{}, fmt.Errorf("the window must be 5m, 1h or 24h, not %.40q", window)
	}
	h, now := l.histories[i], time.Now()
	for i > 0 && now.Sub(l.started) < l.histories[i-1].window { // A finer history still has everything.
		i--
	}
	l.historyMu.Lock()
	periods := l.histories[i].periods(now)
	l.historyMu.Unlock()

	s := Summary{
		Policy: l.config.Policy, UptimeSeconds: now.Sub(l.started).Truncate(time.Second).Seconds(), WindowSeconds: h.window.Seconds(),
		Queued: l.config.Stats().Queued, Points: make([]Point, len(periods)),
	}
	total := period{ended: now}
	for i := range periods {
		s.Points[i] = periods[i].point()
		total.extend(&periods[i])
	}
	s.Total = total.point()
	return s, nil
}
