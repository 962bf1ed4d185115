package route

import "maps"

// Once maxLetdowns fetches in a row have saved a model's requests nothing, it gets none from peers for distrustSeconds.
// Hashes cannot show every cause: its keys may be private to each engine, or those of an earlier connector.
const maxLetdowns, distrustSeconds = 3, 60

// A fetching is a reservation's part in judging whether fetches deliver.
type fetching struct {
	model string
	// A first token after unfetchedAt shows that the fetched tokens were computed. It is 0 if no time would.
	unfetchedAt float64
}

// A trust is the record of one model name's latest fetches.
type trust struct {
	letdowns      int
	distrustUntil float64
}

// expectFetch is called for the surveyed request, if it has FetchedTokens.
func (res *Reservation) expectFetch(c *choice) {
	t := res.target
	res.model = c.req.Model
	// Where the fetch is most of the time at stake, the first token shows whether it came.
	wait, _ := c.wait(t)
	expected, end := wait+t.delay+t.prefillSeconds()+t.latency(), float64(res.ExpectedTokens())
	if worth := t.speed.Prefill(end-float64(res.FetchedTokens), end) * t.prefillPace.Factor; worth > 2*expected {
		res.unfetchedAt = c.router.now + expected + worth/2
	}
}

// judgeFetch notes whether the fetch for a request that was served saved its prefill, if that can be told.
func (res *Reservation) judgeFetch(outcome Outcome) {
	r := res.Worker.router
	if res.FetchedTokens == 0 || r.pools[res.model] == nil || !outcome.HasCached && (res.unfetchedAt == 0 || !res.decoding) {
		return
	}
	record := r.trust[res.model]
	record.letdowns++
	switch {
	case outcome.HasCached && outcome.CachedTokens > res.ExpectedTokens()-res.FetchedTokens, !outcome.HasCached && res.decodeFrom < res.unfetchedAt:
		record.letdowns = 0
	case record.letdowns >= maxLetdowns:
		record.distrustUntil = r.now + distrustSeconds
	}
	r.trust[res.model] = record
	maps.DeleteFunc(r.trust, func(model string, t trust) bool {
		return r.pools[model] == nil || t.letdowns == 0 && t.distrustUntil < r.now
	})
}
