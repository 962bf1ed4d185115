package gauge

// A Verdict is what became of a canary: a request of the router's own, for one token.
type Verdict uint8

// The verdicts.
const (
	// Passed means that the engine served it.
	Passed Verdict = iota + 1
	// Failed means an error, with any status.
	Failed
	// Busy means status 429.
	Busy
	// Unanswered means that nothing came in time.
	Unanswered
	// Unfit means that no canary suits the engine, so that nothing is learned.
	Unfit
)

// A Canary is the result of one. Problem is empty if it passed, and never quotes the engine.
type Canary struct {
	Verdict Verdict
	Problem string
}
