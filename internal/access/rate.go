package access

import (
	"fmt"
	"sync"
	"time"
)

// maxDebt bounds how long the tokens that a key has used can hold it back.
const maxDebt = time.Hour

// An allowance is what a key has left of its rate limits.
type allowance struct {
	mu               sync.Mutex
	requests, tokens bucket
}

// A bucket holds a minute's worth and refills evenly. It is kept as the time at which it will be full.
type bucket struct{ full time.Time }

// wait returns how long it is until the bucket holds one unit, or no more than 0 if it does.
func (b *bucket) wait(now time.Time, perMinute int64) time.Duration {
	if perMinute == 0 || !b.full.After(now) {
		return 0
	}
	return b.full.Sub(now) + cost(1, perMinute) - time.Minute
}

func (b *bucket) take(now time.Time, n int, perMinute int64) {
	if perMinute > 0 {
		b.full = now.Add(min(max(b.full.Sub(now), 0)+cost(n, perMinute), time.Minute+maxDebt))
	}
}

func cost(n int, perMinute int64) time.Duration {
	return time.Duration(min(float64(n)*float64(time.Minute)/float64(perMinute), float64(time.Minute+maxDebt)))
}

// A Limited is the refusal of a key that is over a rate limit.
type Limited struct {
	// Limit is such as "60 requests a minute (rpm=)".
	Limit      string
	RetryAfter time.Duration
}

// Admit counts a request against the key's limits, or refuses it and counts
// nothing. Tokens are known only afterwards, so a request needs just one to be left.
func (c *Client) Admit(now time.Time) *Limited {
	if c.requestsPerMinute == 0 && c.tokensPerMinute == 0 {
		return nil
	}
	a := c.allowance
	a.mu.Lock()
	defer a.mu.Unlock()
	switch requests, tokens := a.requests.wait(now, c.requestsPerMinute), a.tokens.wait(now, c.tokensPerMinute); {
	case tokens > max(requests, 0):
		return &Limited{fmt.Sprintf("%d tokens a minute (tpm=)", c.tokensPerMinute), tokens}
	case requests > 0:
		return &Limited{fmt.Sprintf("%d requests a minute (rpm=)", c.requestsPerMinute), requests}
	}
	a.requests.take(now, 1, c.requestsPerMinute)
	return nil
}

func (c *Client) spend(now time.Time, tokens int) {
	if c.tokensPerMinute > 0 {
		c.allowance.mu.Lock()
		defer c.allowance.mu.Unlock()
		c.allowance.tokens.take(now, tokens, c.tokensPerMinute)
	}
}
