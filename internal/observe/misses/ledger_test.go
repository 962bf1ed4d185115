package misses

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

const size = 16

// text returns the blocks of a text that a seed names.
func text(seed uint64, blocks int) (hashes []kv.LocalHash) {
	random := rand.New(rand.NewPCG(seed, 1))
	for range blocks {
		hashes = append(hashes, kv.LocalHash(random.Uint64()))
	}
	return hashes
}

// request returns one of these blocks and one token more, which took a second.
func request(second int, hashes []kv.LocalHash) *Request {
	placed := time.Unix(int64(second), 0)
	return &Request{
		Model: "m", Worker: "w", Placed: placed, Ended: placed.Add(time.Second),
		Tokens: len(hashes)*size + 1, BlockSize: size, Hashes: hashes, PromptTokens: -1, CachedTokens: -1,
	}
}

func TestMissesGoToTheFirstCauseThatFits(t *testing.T) {
	fetching := func(cached int) func(*Request) {
		return func(r *Request) { r.CachedTokens, r.Held, r.FetchStart, r.FetchEnd = cached, 32, 32, 128 }
	}
	for name, c := range map[string]struct {
		edit func(*Request)
		want Account
	}{
		"nothing is held":   {func(*Request) {}, Account{161, 0, 33, 128, 0, 0, 0, 0}},
		"every cause":       {func(r *Request) { r.CachedTokens, r.Held, r.Elsewhere = 16, 48, 96 }, Account{161, 16, 33, 32, 48, 32, 0, 0}},
		"no count":          {func(r *Request) { r.Held, r.Elsewhere = 48, 32 }, Account{161, 48, 33, 80, 0, 0, 0, 0}},
		"more than events":  {func(r *Request) { r.CachedTokens, r.Held, r.Elsewhere = 144, 48, 96 }, Account{161, 144, 17, 0, 0, 0, 0, 0}},
		"no events":         {func(r *Request) { r.Assumed = 64 }, Account{161, 64, 33, 64, 0, 0, 0, 0}},
		"a wrong guess":     {func(r *Request) { r.CachedTokens, r.Assumed = 0, 64 }, Account{161, 0, 33, 64, 0, 64, 0, 0}},
		"no state":          {func(r *Request) { r.Held, r.Stateless = 32, 96 }, Account{161, 32, 97, 32, 0, 0, 0, 0}},
		"a fetch":           {fetching(128), Account{161, 128, 33, 0, 0, 0, 96, 0}},
		"half a fetch":      {fetching(80), Account{161, 80, 33, 0, 48, 0, 48, 48}},
		"a failed fetch":    {fetching(16), Account{161, 16, 33, 0, 96, 16, 0, 96}},
		"more than a fetch": {fetching(144), Account{161, 144, 17, 0, 0, 0, 96, 0}},
		"a fetch, no count": {fetching(-1), Account{161, 128, 33, 0, 0, 0, 96, 0}},
		"the last block":    {func(r *Request) { r.Tokens, r.CachedTokens, r.Held = 160, 144, 160 }, Account{160, 144, 16, 0, 0, 0, 0, 0}},
		"an absurd count":   {func(r *Request) { r.CachedTokens = 1 << 30 }, Account{161, 161, 0, 0, 0, 0, 0, 0}},
		"our count is low":  {func(r *Request) { r.PromptTokens, r.CachedTokens = 322, 64 }, Account{322, 64, 66, 192, 0, 0, 0, 0}},
		"another model":     {func(r *Request) { r.Model = "n" }, Account{161, 0, 161, 0, 0, 0, 0, 0}},
		"another start":     {func(r *Request) { r.Hashes[0]++ }, Account{161, 0, 161, 0, 0, 0, 0, 0}},
		"at the same time":  {func(r *Request) { r.Placed = time.Unix(0, 0) }, Account{161, 0, 161, 0, 0, 0, 0, 0}},
		"no blocks":         {func(r *Request) { r.Hashes, r.BlockSize = nil, 0 }, Account{161, 0, 161, 0, 0, 0, 0, 0}},
	} {
		l, r := New(Live), request(2, text(1, 10))
		l.Add(request(0, text(1, 8)))
		if c.edit(r); l.Add(r) != c.want {
			t.Errorf("%s: want %+v, and with the first request the total is %+v", name, c.want, l.Total())
		}
	}
}

func TestTheFiveAlwaysAddUp(t *testing.T) {
	random, l := rand.New(rand.NewPCG(1, 2)), New(256)
	check := func(a Account) {
		var sum int64
		for _, part := range a.Parts() {
			if sum += part.Tokens; part.Tokens < 0 {
				t.Fatalf("%s is negative: %+v", part.Name, a)
			}
		}
		if a.Fetched < 0 || a.Fetched > a.Hit || a.Unfetched < 0 || a.Unfetched > a.Elsewhere {
			t.Fatalf("the fetches are not within their parts: %+v", a)
		}
		if sum != a.PromptTokens {
			t.Fatalf("the parts add up to %d: %+v", sum, a)
		}
	}
	for i := range 5000 {
		r := request(i, text(random.Uint64N(200), random.IntN(50)))
		r.Model, r.Worker = fmt.Sprint(random.IntN(2)*random.IntN(4*maxModels)), fmt.Sprint(random.IntN(4))
		for _, n := range []*int{&r.Tokens, &r.Held, &r.Elsewhere, &r.Assumed, &r.Stateless, &r.FetchStart, &r.FetchEnd, &r.PromptTokens, &r.CachedTokens} {
			if random.IntN(4) == 0 {
				*n = random.IntN(1000) - 1
			}
		}
		check(l.Add(r))
	}
	s := l.Summary()
	var byWorker Account
	for _, w := range s.Workers {
		check(w.Account)
		byWorker.add(w.Account)
	}
	if check(s.Account); byWorker != s.Account || s.Account != l.Total() || len(s.Models) != maxModels+1 {
		t.Errorf("%d models have %+v, and the workers %+v", len(s.Models), s.Account, byWorker)
	}
	for _, m := range s.Models {
		rates := []float64{m.Share(m.Hit), m.LargerCache[0].HitRate, m.LargerCache[1].HitRate, m.LargerCache[2].HitRate, 1}
		if !slices.IsSorted(rates) {
			t.Errorf("the hit rates of %s are %v", m.Model, rates)
		}
	}
}

// An lru is a cache of whole texts that share nothing.
type lru struct {
	capacity int
	texts    []uint64
	hits     int
}

func (c *lru) use(seed uint64) bool {
	i := slices.Index(c.texts, seed)
	if i >= 0 {
		c.texts, c.hits = slices.Delete(c.texts, i, i+1), c.hits+1
	}
	c.texts = slices.Insert(c.texts[:min(len(c.texts), c.capacity-1)], 0, seed)
	return i >= 0
}

func TestASampleAgreesWithRealCaches(t *testing.T) {
	const blocks, capacity, requests, history = 40, 100, 10_000, 1 << 13
	random := rand.New(rand.NewPCG(1, 2))
	zipf := rand.NewZipf(random, 1.1, 1, 2000)
	for name, next := range map[string]func(i int) uint64{
		"a few hot texts": func(int) uint64 { return zipf.Uint64() },
		"even use":        func(int) uint64 { return random.Uint64N(6 * capacity) },
		"a cycle":         func(i int) uint64 { return uint64(i % (3 * capacity)) },
		"no reuse":        func(i int) uint64 { return uint64(i) },
	} {
		l, seen := New(history), map[uint64]bool{}
		l.SetCapacity("m", capacity*blocks*size)
		caches := []*lru{{capacity: capacity}, {capacity: 2 * capacity}, {capacity: 4 * capacity}, {capacity: 8 * capacity}}
		for i := range requests {
			seed := next(i)
			r := request(i, text(seed, blocks))
			for j, c := range caches {
				if c.use(seed) && j == 0 {
					r.Held = blocks * size
				}
			}
			seen[seed] = true
			l.Add(r)
		}
		s, h := l.Summary(), &l.models["m"].history
		if h.level == 0 || len(h.blocks) > history+blocks || len(h.epochs) > maxEpochs {
			t.Errorf("%s: the history has %d blocks and %d epochs at level %d", name, len(h.blocks), len(h.epochs), h.level)
		}
		near := func(what string, got float64, want int) {
			if math.Abs(got-float64(want)/requests) > 0.02 {
				t.Errorf("%s: %s is %.3f, want %.3f", name, what, got, float64(want)/requests)
			}
		}
		near("first seen", s.Share(s.FirstSeen), len(seen))
		for i, e := range s.LargerCache {
			near(fmt.Sprint("the hit rate at ", e.Factor), e.HitRate, caches[i+1].hits)
		}
	}
}

func TestAWorkerThatLeftStaysInTheTotals(t *testing.T) {
	l := New(Live)
	l.Add(request(0, text(1, 4)))
	l.KeepWorkers(func(string) bool { return false })
	if s := l.Summary(); len(s.Workers) != 0 || s.PromptTokens != 65 {
		t.Errorf("got %+v", s)
	}
}

func BenchmarkAdd(b *testing.B) {
	for _, tokens := range []int{200, 100_000} {
		b.Run(fmt.Sprint(tokens, " tokens"), func(b *testing.B) {
			l := New(Live)
			l.SetCapacity("m", 8<<20)
			r := request(0, text(1, tokens/size))
			for i := 0; b.Loop(); i++ {
				r.Hashes[0] = kv.LocalHash(i / 10) // Ten turns, and then another conversation.
				l.Add(r)
			}
		})
	}
}

func TestForgottenModelsMakeRoomAndStayInTheTotal(t *testing.T) {
	l := New(Live)
	for i := range 2 * maxModels {
		name := strconv.Itoa(i)
		l.Add(&Request{Model: name, Tokens: 10, CachedTokens: -1})
		l.KeepModels(func(model string) bool { return model == name })
		if s := l.Summary(); len(s.Models) != 1 || s.Models[0].Model != name || s.PromptTokens != int64(10*(i+1)) || s.Account != l.Total() {
			t.Fatalf("got %+v", s)
		}
	}
}
