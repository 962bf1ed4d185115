package route

// Weights are all that is tuned in the predictive policy. Each is a ratio or a count, so it holds on
// an engine of any speed, and 0 switches its term off. `go run ./bench/policy -only ablation`
// does that to each in turn, and a term stays only while it earns 2% in some case there.
type Weights struct {
	// Blocking is what a second of prefill costs later requests, when all of them find every worker prefilling.
	Blocking float64
	// Eviction is what it costs in the blocks that it pushes out, now or later, on a worker whose cache fills as fast as the fleet's.
	Eviction float64
	// Returns is the share of the requests that come back for a worker's cache meanwhile, that wait for it there.
	Returns float64
	// Stall is the price of a second for which a long prompt stalls one reply.
	Stall float64
	// Context prices the time that a worker's running prompts add to each step of this reply. Batch is
	// the share of a step that each running request costs besides, however short it is. Only the first Steps of a reply count, or all if that is 0.
	Context, Batch, Steps float64

	// A prefix is hot once more than HotUses recent requests have forked from it, since fewer may be
	// one burst. Each further one promises Sharers more to share the cost of a copy. Once
	// EagerCopies workers hold it, another copy is shared by Sharers at most, and so waits until load asks for it.
	HotUses, Sharers, EagerCopies float64
	// ForkRebate is the share that later requests pay back, when a hybrid model's engine
	// computes a prefix again for want of its state, and then keeps that state.
	ForkRebate float64

	// Lead is how much earlier a worker is sent its next prompt for each request that it runs, and
	// Backlog how early that is at least when very many wait. Both are in latencies, which are about a step.
	Lead, Backlog float64
	// A prefill counts as long only past Short typical leads. Beside large batches, passing
	// a shorter one or keeping it away from replies gains little, and lengthens the tail.
	Short float64
	// ShortFirst is how many times its long part a request lets shorter ones pass it in the queue for.
	ShortFirst float64
}

// DefaultWeights are every router's.
var DefaultWeights = Weights{
	Blocking: 10, Eviction: 0.5, Returns: 0.5, Stall: 0.1, Context: 0.12, Batch: 0.006, Steps: 256,
	HotUses: 7, Sharers: 14, EagerCopies: 4, ForkRebate: 0.5,
	Lead: 1.0 / 16, Backlog: 8, Short: 1.5, ShortFirst: 5,
}
