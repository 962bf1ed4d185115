package misses

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// Live is the history for a router, about 2 MB a model when full. Exact takes
	// at least 4 million blocks of prompts before it starts to sample.
	Live, Exact = 1 << 16, 1 << 24

	// OtherModels is the name under which those beyond maxModels are counted together.
	OtherModels, maxModels = "(other)", 256
	// assumedCapacity stands for a model's caches until their size is set.
	assumedCapacity = 1 << 20
)

// NewRequest describes the request of a reservation, as the worker that computes
// its prompt had it. The caller adds the times and that engine's counts.
func NewRequest(model string, res *route.Reservation) Request {
	res = res.Computes()
	prompt := res.Prompt()
	r := Request{
		Model: prompt.Space.Model, Worker: res.Worker.ID(),
		Tokens: prompt.Tokens, BlockSize: prompt.Space.BlockSize, Hashes: prompt.Hashes,
		Held: res.HeldTokens, Elsewhere: res.ElsewhereTokens, Stateless: res.StatelessTokens, PromptTokens: -1, CachedTokens: -1,
	}
	if r.Model == "" { // The worker runs several models.
		r.Model = model
	}
	if res.FetchedTokens > 0 {
		r.FetchStart, r.FetchEnd = res.ExpectedTokens()-res.FetchedTokens, res.ExpectedTokens()
	}
	if res.Blind || prompt.Exact < len(prompt.Hashes) && res.HeldTokens >= prompt.Exact*r.BlockSize {
		r.Assumed = res.PredictedTokens
	}
	return r
}

// A Ledger keeps the accounts of a fleet. It is safe for concurrent use.
type Ledger struct {
	historyBlocks int

	mu       sync.Mutex
	models   map[string]*model
	workers  map[string]*worker
	departed Account // Of the models that have been forgotten.
}

type model struct {
	Account
	capacity    int
	history     history
	all, recent curve
}

type worker struct {
	Account
	// owed is evicted tokens that the sample showed and its request had no room for.
	owed float64
}

// New returns an empty ledger that remembers historyBlocks blocks of each model.
func New(historyBlocks int) *Ledger {
	return &Ledger{historyBlocks: historyBlocks, models: map[string]*model{}, workers: map[string]*worker{}}
}

// model returns a model's record, which it adds if need be. The caller holds the lock.
func (l *Ledger) model(name string) *model {
	if l.models[name] == nil && len(l.models) >= maxModels {
		name = OtherModels
	}
	if l.models[name] == nil {
		l.models[name] = &model{capacity: assumedCapacity, history: history{maxBlocks: l.historyBlocks}}
	}
	return l.models[name]
}

// SetCapacity says how many tokens all of a model's caches hold together.
func (l *Ledger) SetCapacity(model string, tokens int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if tokens > 0 {
		l.model(model).capacity = tokens
	}
}

// Add enters a request, and returns its own account.
func (l *Ledger) Add(r *Request) Account {
	a, reusable, blockTokens := r.settle()
	var room [128]sample
	m, samples := l.sample(room[:0], r.Model, r.Hashes)

	l.mu.Lock()
	defer l.mu.Unlock()
	w := l.workers[r.Worker]
	if w == nil {
		w = &worker{}
		l.workers[r.Worker] = w
	}
	unexplained := max(a.PromptTokens-a.FirstSeen, int64(float64(r.Stateless/max(r.BlockSize, 1))*blockTokens))
	if len(samples) > 0 && r.BlockSize > 0 {
		w.owed += m.remember(r, samples, float64(unexplained)/blockTokens, float64(reusable)/blockTokens) * blockTokens
	}
	a.Evicted = min(int64(w.owed), max(reusable-unexplained, 0))
	a.FirstSeen -= a.Evicted
	w.owed -= float64(a.Evicted)
	w.add(a)
	m.add(a)
	m.all.add(a)
	m.recent.add(a)
	return a
}

// remember enters a prompt's sampled blocks. It estimates how many of its blocks
// between two places had been seen before.
func (m *model) remember(r *Request, samples []sample, from, to float64) (seenBlocks float64) {
	v := m.begin(r.BlockSize, r.Placed, r.Ended)
	lastDistance, at := 0.0, -1
	for _, s := range samples {
		distance, seen := v.touch(s.key)
		if !seen {
			continue
		}
		if distance != lastDistance {
			lastDistance, at = distance, bin(distance/float64(m.capacity))
		}
		if at >= 0 {
			m.all.reuses[at] += v.weight
			m.recent.reuses[at] += v.weight
		}
		if middle := float64(s.block) + 0.5; middle > from && middle < to {
			seenBlocks++
		}
	}
	return seenBlocks * float64(int(1)<<v.level)
}

// Overhear adds a prompt that another router has had served to the history, and to no account.
func (l *Ledger) Overhear(now time.Time, prompt route.Prompt) {
	if len(prompt.Hashes) == 0 || prompt.Space.BlockSize <= 0 || prompt.Space.Model == "" {
		return
	}
	m, samples := l.sample(nil, prompt.Space.Model, prompt.Hashes)
	l.mu.Lock()
	defer l.mu.Unlock()
	v := m.begin(prompt.Space.BlockSize, now, now)
	for _, s := range samples {
		v.touch(s.key)
	}
}

// sample returns a model's record, and appends a prompt's sampled blocks with no lock held.
func (l *Ledger) sample(dst []sample, name string, hashes []kv.LocalHash) (*model, []sample) {
	l.mu.Lock()
	m := l.model(name)
	level := m.history.level
	l.mu.Unlock()
	return m, appendSamples(dst, hashes, level)
}

func (m *model) begin(blockSize int, placed, now time.Time) visit {
	return m.history.begin(m.capacity, blockSize, uint32(placed.UnixMilli()), uint32(now.UnixMilli()))
}

// KeepWorkers forgets the accounts of all other workers. Their tokens stay in their models'.
func (l *Ledger) KeepWorkers(keep func(id string) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.workers, func(id string, _ *worker) bool { return !keep(id) })
}

// KeepModels forgets the accounts and histories of all other models. Their tokens stay in the total.
func (l *Ledger) KeepModels(keep func(name string) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, m := range l.models {
		if name != OtherModels && !keep(name) {
			l.departed.add(m.Account)
			delete(l.models, name)
		}
	}
}

// Recent returns the hit rate of a model's recent requests, and the estimates for them.
func (l *Ledger) Recent(model string) (hitRate float64, larger []Estimate) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := &l.model(model).recent
	return c.hit / max(c.prompt, 1), estimates(c)
}

// Fade multiplies the weight in Recent of a model's requests so far.
func (l *Ledger) Fade(model string, by float64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.model(model).recent.scale(by)
}

// A Summary is a ledger's accounts, in order of name.
type Summary struct {
	Account
	LargerCache []Estimate      `json:"larger_cache"`
	Models      []ModelAccount  `json:"models"`
	Workers     []WorkerAccount `json:"workers"`
}

// A ModelAccount covers a base model and its adapters.
type ModelAccount struct {
	Model string `json:"model"`
	Account
	LargerCache []Estimate `json:"larger_cache"`
}

// A WorkerAccount covers the finished requests whose prompts one worker computed.
type WorkerAccount struct {
	ID string `json:"id"`
	Account
}

// Total returns the account of all requests so far.
func (l *Ledger) Total() (total Account) {
	l.mu.Lock()
	defer l.mu.Unlock()
	total = l.departed
	for _, m := range l.models {
		total.add(m.Account)
	}
	return total
}

// Summary returns every account so far.
func (l *Ledger) Summary() Summary {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := Summary{Account: l.departed, Models: []ModelAccount{}, Workers: make([]WorkerAccount, 0, len(l.workers))}
	var curves []*curve
	for _, name := range slices.Sorted(maps.Keys(l.models)) {
		m := l.models[name]
		s.add(m.Account)
		s.Models, curves = append(s.Models, ModelAccount{name, m.Account, estimates(&m.all)}), append(curves, &m.all)
	}
	s.LargerCache = estimates(curves...)
	for _, id := range slices.Sorted(maps.Keys(l.workers)) {
		s.Workers = append(s.Workers, WorkerAccount{id, l.workers[id].Account})
	}
	return s
}
