package workload

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

const (
	generatedTokensPerID = 64
	maxGenerated         = 1_000_000
)

// Params sizes a generated workload. Zero values are defaults.
type Params struct {
	// Requests is the length of the trace: 2,000 by default.
	Requests int
	// Rate is the mean of the Poisson arrivals, a second. Each workload's default
	// keeps eight reference engines busy without swamping them.
	Rate float64
	// Scale multiplies the length of every prompt and reply: 1 by default.
	Scale float64
	Seed  uint64
}

var workloads = []struct {
	name string
	rate float64
	// start returns the function that makes each request.
	start func(*generator) func() Request
}{
	{"chat", 24, chat},
	{"agents", 4, agents},
	{"rag", 10, rag},
	{"hot-prefix", 40, hotPrefix},
	{"no-reuse", 16, noReuse},
}

// Workloads lists the steady workloads. Generate also knows daily, which is an hour of agents in that shape.
func Workloads() []string {
	var names []string
	for _, w := range workloads {
		names = append(names, w.name)
	}
	return names
}

// Generate makes a built-in workload. The same arguments give the same trace.
func Generate(name string, p Params) (Trace, error) {
	if name == "daily" {
		p.Rate = cmp.Or(p.Rate, 2)
		p.Requests = cmp.Or(p.Requests, max(int(min(3600*p.Rate, maxGenerated)), 1))
		t, err := Generate("agents", p)
		return t.Bent(Shapes[name]), err
	}
	i := slices.Index(Workloads(), name)
	if i < 0 {
		return nil, fmt.Errorf("unknown workload %q: use one of %s, daily", name, strings.Join(Workloads(), ", "))
	}
	p.Requests, p.Rate, p.Scale = cmp.Or(p.Requests, 2000), cmp.Or(p.Rate, workloads[i].rate), cmp.Or(p.Scale, 1)
	switch {
	case p.Requests < 0 || p.Requests > maxGenerated:
		return nil, fmt.Errorf("a workload has 1 to %d requests, not %d", maxGenerated, p.Requests)
	case !(p.Rate >= 1e-3 && p.Rate <= 1e6):
		return nil, fmt.Errorf("a workload's rate is from 0.001 to 1000000 requests a second, not %v", p.Rate)
	case !(p.Scale > 0 && p.Scale <= 16):
		return nil, fmt.Errorf("a workload's scale is above 0 and at most 16, not %v", p.Scale)
	}
	g := &generator{Params: p, Rand: rand.New(rand.NewPCG(p.Seed, uint64(i)))}
	next := workloads[i].start(g)
	t := make(Trace, p.Requests)
	var now time.Duration
	for i := range t {
		t[i] = next()
		t[i].Arrival = now
		now += time.Duration(g.ExpFloat64() / p.Rate * float64(time.Second)).Round(time.Microsecond)
	}
	return t, nil
}

// chat is conversations of about six turns under one of eight system prompts.
func chat(g *generator) func() Request {
	return g.sessions(sessionShape{
		systems: 8, system: 800, opening: 1200, turn: 300, reply: 220, turns: 6, pause: 20 * time.Second, context: 32_000,
	})
}

// agents is long runs of tool calls: large shared instructions, and a history
// that grows by a tool's output every few seconds.
func agents(g *generator) func() Request {
	return g.sessions(sessionShape{
		systems: 3, system: 12_000, opening: 6000, turn: 1500, reply: 200, turns: 30, pause: 15 * time.Second, context: 120_000,
	})
}

// rag puts four of 2,000 documents, some far more popular than others, between
// shared instructions and a question. Related documents tend to come together.
func rag(g *generator) func() Request {
	const documents = 2000
	system, popular := g.extend(text{}, g.scaled(600)), rand.NewZipf(g.Rand, 1.1, 4, documents-1)
	lengths := make([]int, documents)
	for i := range lengths {
		lengths[i] = g.length(1800, 0.4)
	}
	return func() Request {
		prompt, document := system, popular.Uint64()
		for range 4 {
			prompt = prompt.extend(combine(document, g.Seed), lengths[document])
			if document = (document + 1) % documents; g.Float64() < 0.4 {
				document = popular.Uint64()
			}
		}
		return g.extend(prompt, g.length(60, 0.6)).request(g.length(180, 0.6))
	}
}

// hotPrefix starts nine requests in ten with the same 16,000 tokens.
func hotPrefix(g *generator) func() Request {
	hot := g.extend(text{}, g.scaled(16_000))
	return func() Request {
		if g.IntN(10) == 0 {
			return g.extend(text{}, g.length(2000, 0.8)).request(g.length(120, 0.6))
		}
		return g.extend(hot, g.length(400, 0.8)).request(g.length(120, 0.6))
	}
}

// noReuse shares nothing, and its lengths vary widely.
func noReuse(g *generator) func() Request {
	return func() Request { return g.extend(text{}, g.length(3000, 1)).request(g.length(200, 0.7)) }
}

type generator struct {
	Params
	*rand.Rand
}

func (g *generator) scaled(tokens float64) int { return max(int(tokens*g.Scale), 1) }

// length draws from a log-normal distribution that is cut off at 2.5 sigma.
func (g *generator) length(median, sigma float64) int {
	return g.scaled(median * math.Exp(sigma*min(g.NormFloat64(), 2.5)))
}

// extend adds tokens that have not been seen before.
func (g *generator) extend(t text, tokens int) text { return t.extend(g.Uint64(), tokens) }

// Lengths in a sessionShape are medians, in tokens.
type sessionShape struct {
	systems                      int // different system prompts
	system, opening, turn, reply float64
	turns                        float64       // mean
	pause                        time.Duration // mean time between a session's turns
	context                      float64       // a session ends at this length
}

// sessions keeps a pool of live sessions and gives each arrival to one of those
// that have waited longest. A session that ends makes way for a new one.
func (g *generator) sessions(shape sessionShape) func() Request {
	systems := make([]text, shape.systems)
	for i := range systems {
		systems[i] = g.extend(text{}, g.length(shape.system, 0.3))
	}
	// A short trace has fewer sessions, or it would hold only first turns.
	pool := make([]text, max(1, int(min(g.Rate*shape.pause.Seconds(), float64(g.Requests)/shape.turns))))
	return func() Request {
		i := g.IntN((len(pool) + 1) / 2)
		history := pool[i]
		pool[i] = pool[0]
		if history.tokens == 0 {
			history = g.extend(systems[g.IntN(len(systems))], g.length(shape.opening, 1))
		} else {
			history = g.extend(history, g.length(shape.turn, 0.9))
		}
		r := history.request(g.length(shape.reply, 0.7))
		history = g.extend(history, r.OutputTokens)
		if g.Float64() < 1/shape.turns || history.tokens > g.scaled(shape.context) {
			history = text{}
		}
		pool = append(pool[1:], history)
		return r
	}
}

// A text is a prompt being built. It is never changed.
type text struct {
	ids    []uint64
	tokens int
}

// extend appends tokens, which contents names. A partial last run gets a new id.
func (t text) extend(contents uint64, tokens int) text {
	if len(t.ids) > 0 {
		contents = combine(t.ids[len(t.ids)-1], contents)
	}
	ids := make([]uint64, idsFor(t.tokens+tokens, generatedTokensPerID))
	for i := copy(ids, t.ids[:t.tokens/generatedTokensPerID]); i < len(ids); i++ {
		ids[i] = combine(contents, uint64(i))
	}
	return text{ids, t.tokens + tokens}
}

func (t text) request(outputTokens int) Request {
	return Request{InputTokens: t.tokens, OutputTokens: outputTokens, IDs: t.ids, TokensPerID: generatedTokensPerID}
}
