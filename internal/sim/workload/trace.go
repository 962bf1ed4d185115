// Package workload reads, generates and records workloads: when each request
// arrives, how long it is, and which prefixes it shares with the others.
package workload

import (
	"math/bits"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

// A Request is one line of a trace.
type Request struct {
	// Arrival counts from the trace's first request.
	Arrival time.Duration
	// InputTokens and OutputTokens are at least 1.
	InputTokens, OutputTokens int
	// IDs has one id for each TokensPerID tokens of the prompt, the last of
	// which may be a partial run. Prompts share a prefix as far as their ids do.
	IDs         []uint64
	TokensPerID int
	// Reply, unless nil, has the ids of the prompt and of its reply together, as far as a later prompt repeats them. Each is of a whole run.
	Reply []uint64
	// Conversation, unless 0, is the same for the requests that the trace itself says are one's turns.
	Conversation int32
	// Think is the least time from the end of the reply before to this turn, in a closed loop.
	Think time.Duration
}

// A Trace is a list of requests in order of arrival.
type Trace []Request

// AppendHashes appends the contents of each whole block of the prompt to dst.
func (r *Request) AppendHashes(dst []kv.LocalHash, blockSize int) []kv.LocalHash {
	blocks := r.InputTokens / blockSize
	dst = slices.Grow(dst, blocks)
	id, end := 0, r.TokensPerID // the run that the next block starts in, and its end
	for stop := blockSize; stop <= r.InputTokens; stop += blockSize {
		hash := combine(uint64(stop), r.IDs[id])
		for ; end < stop; end += r.TokensPerID {
			id++
			hash = combine(hash, r.IDs[id])
		}
		if end == stop {
			id, end = id+1, end+r.TokensPerID
		}
		dst = append(dst, kv.LocalHash(hash))
	}
	return dst
}

// AppendAllHashes is AppendHashes, but goes on into the reply as far as a later prompt repeats that.
func (r *Request) AppendAllHashes(dst []kv.LocalHash, blockSize int) []kv.LocalHash {
	if r.Reply == nil {
		return r.AppendHashes(dst, blockSize)
	}
	all := Request{InputTokens: len(r.Reply) * r.TokensPerID, IDs: r.Reply, TokensPerID: r.TokensPerID}
	return all.AppendHashes(dst, blockSize)
}

// combine hashes two words.
func combine(a, b uint64) uint64 {
	hi, lo := bits.Mul64(a^0x9e3779b97f4a7c15, 0xd6e8feb86659fd93)
	hi, lo = bits.Mul64(hi^lo^b, 0xa0761d6478bd642f)
	return hi ^ lo
}

func idsFor(tokens, tokensPerID int) int { return (tokens + tokensPerID - 1) / tokensPerID }

// Duration returns the last request's arrival.
func (t Trace) Duration() time.Duration {
	if len(t) == 0 {
		return 0
	}
	return t[len(t)-1].Arrival
}

// Rate returns the mean number of arrivals a second, or 0 if all come at once.
func (t Trace) Rate() float64 {
	if t.Duration() == 0 {
		return 0
	}
	return float64(len(t)-1) / t.Duration().Seconds()
}

// Faster returns the trace with its arrival times divided by speedup, which
// must be positive. The two share their IDs.
func (t Trace) Faster(speedup float64) Trace {
	t = slices.Clone(t)
	for i := range t {
		t[i].Arrival = time.Duration(min(float64(t[i].Arrival)/speedup, float64(maxSpan)))
		t[i].Think = time.Duration(min(float64(t[i].Think)/speedup, float64(maxSpan)))
	}
	return t
}

// PooledHitRate returns the share of prompt tokens that one LRU cache of
// cacheTokens would hold if it served the requests one at a time. It keeps whole
// prompt blocks only, and evicts a prompt's tail first.
func (t Trace) PooledHitRate(cacheTokens, blockSize int) float64 {
	type node struct {
		key        uint64
		prev, next int32
	}
	var (
		nodes     = make([]node, 1) // a ring in order of use; nodes[0].next is the oldest
		places    = map[uint64]int32{}
		capacity  = cacheTokens / blockSize
		keys      []kv.LocalHash
		hit, seen int
	)
	for _, r := range t {
		seen += r.InputTokens
		keys = r.AppendHashes(keys[:0], blockSize)
		keys = keys[:min(len(keys), capacity)]
		for i := 1; i < len(keys); i++ {
			keys[i] = kv.LocalHash(combine(uint64(keys[i-1]), uint64(keys[i])))
		}
		for _, key := range keys {
			if places[uint64(key)] == 0 {
				break
			}
			hit += blockSize
		}
		for _, key := range slices.Backward(keys) {
			at := places[uint64(key)]
			if at == 0 && len(places) < capacity {
				at, nodes = int32(len(nodes)), append(nodes, node{})
			} else {
				if at == 0 {
					at = nodes[0].next
					delete(places, nodes[at].key)
				}
				n := nodes[at]
				nodes[n.prev].next, nodes[n.next].prev = n.next, n.prev
			}
			newest := nodes[0].prev
			nodes[at], places[uint64(key)] = node{key: uint64(key), prev: newest}, at
			nodes[newest].next, nodes[0].prev = at, at
		}
	}
	return float64(hit) / float64(max(seen, 1))
}
