package replica

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/kv"
)

// The layout is in doc.go. Its version is the bus's.

const (
	// A request is cut short to maxPrompts prompts of maxBlocks hashes in all, and
	// a name to maxText. A message takes no further note once it has batchBytes,
	// so it stays under 1 MiB.
	maxPrompts = 16
	maxBlocks  = 1 << 16
	maxText    = 1 << 12
	batchBytes = 256 << 10
	maxCount   = math.MaxInt32
)

type kind byte

const (
	arrived kind = 1 + iota // A request is on its way to the queue.
	sent                    // A request that arrived has gone to a worker.
	started                 // Both at once.
	firstToken
	ended
	state
	left
)

// A phase is how far a request has come.
type phase byte

const (
	waiting phase = 1 + iota
	prefilling
	decoding
)

// The flags of a request.
const (
	flagStream = 1 << iota
	flagLight
	flagPinned
	flagDialects // The last prompt is none: its hashes are the dialects of the others.
	flagWhole
)

// The mark of a request's class rides above its flags.
const classShift = 8

// The half of a split request rides above its rank. A router that knows no halves finds no such rank, and goes by the engine's load.
const halfShift = 24

// A note is one piece of news.
type note struct {
	kind    kind
	id      uint64        // The request's, in its router.
	request route.Request // If arrived or started.
	worker  string        // If sent or started.
	rank    uint32
	half    route.Half
	outcome route.Outcome // If ended.
	live    []progress    // If state: all of the router's requests, by rising id.
}

func (n *note) blocks() (sum int) {
	for i := range n.request.Prompts {
		sum += len(n.request.Prompts[i].Hashes)
	}
	return sum
}

type progress struct {
	id    uint64
	phase phase
}

type message struct {
	sender, sequence uint64
	notes            []note
}

func appendHeader(dst []byte, sender, sequence uint64) []byte {
	return binary.AppendUvarint(binary.LittleEndian.AppendUint64(dst, sender), sequence)
}

func (n *note) append(dst []byte) []byte {
	dst = binary.AppendUvarint(append(dst, byte(n.kind)), n.id)
	if n.kind == sent || n.kind == started {
		dst = appendCounts(appendText(dst, n.worker), int(n.rank)|int(n.half)<<halfShift)
	}
	switch n.kind {
	case arrived, started:
		dst = appendRequest(dst, &n.request)
	case ended:
		cached := max(bit(n.outcome.Shed, shedMark), bit(n.outcome.Failed, failedMark))
		if n.outcome.HasCached {
			cached = max(cached, n.outcome.CachedTokens+1)
		}
		dst = appendCounts(dst, bit(n.outcome.Served, 1), n.outcome.OutputTokens, cached)
	case state:
		dst = appendCounts(dst, len(n.live))
		var last uint64
		for _, p := range n.live {
			dst, last = binary.AppendUvarint(dst, (p.id-last)<<2|uint64(p.phase)), p.id
		}
	case sent, firstToken, left:
	}
	return dst
}

func appendRequest(dst []byte, req *route.Request) []byte {
	prompts := req.Prompts[:min(len(req.Prompts), maxPrompts)]
	flags := bit(req.Stream, flagStream) | bit(req.Light, flagLight) | bit(req.Pin != "", flagPinned) | bit(req.Whole, flagWhole)
	flags |= int(cmp.Or(req.ClassMark, route.ClassMark(req.Class))) << classShift
	if shareSpace(prompts) {
		prompts, flags = withDialects(prompts[:min(len(prompts), maxPrompts-1)]), flags|flagDialects
	}
	dst = appendCounts(appendText(appendText(dst, req.Model), req.Tenant), flags, req.Priority+priorityBias, req.MaxTokens, len(prompts))
	for _, p := range prompts {
		blocks := min(len(p.Hashes), maxBlocks/len(prompts))
		dst = appendCounts(appendText(dst, p.Space.Model), p.Space.BlockSize, bit(p.Space.Eagle, 1), p.Tokens, bit(p.Counted, 1), min(p.Exact, blocks), blocks)
		for _, hash := range p.Hashes[:blocks] {
			dst = binary.LittleEndian.AppendUint64(dst, uint64(hash))
		}
	}
	return dst
}

// shareSpace reports whether two prompts differ only by dialect. Otherwise a space's one prompt serves all its workers.
func shareSpace(prompts []route.Prompt) bool {
	for i, p := range prompts {
		if slices.ContainsFunc(prompts[:i], func(other route.Prompt) bool { return other.Space == p.Space }) {
			return true
		}
	}
	return false
}

// withDialects lists the dialects in a further prompt, which is of no space, so that a router that knows no dialects passes over it.
func withDialects(prompts []route.Prompt) []route.Prompt {
	var list route.Prompt
	for _, p := range prompts {
		list.Hashes = append(list.Hashes, kv.LocalHash(p.Dialect))
	}
	return append(slices.Clip(prompts), list)
}

// These stand for the cached tokens of a request that was not served, and say why. Older routers ignore them.
const shedMark, failedMark = maxCount, maxCount - 1

// priorityBias makes a priority a count.
const priorityBias = 100

func appendText(dst []byte, text string) []byte {
	text = text[:min(len(text), maxText)]
	return append(appendCounts(dst, len(text)), text...)
}

// appendCounts clamps each count to what a reader accepts.
func appendCounts(dst []byte, counts ...int) []byte {
	for _, n := range counts {
		dst = binary.AppendUvarint(dst, uint64(min(max(n, 0), maxCount)))
	}
	return dst
}

func bit(set bool, value int) int {
	if set {
		return value
	}
	return 0
}

// A reader takes a message apart. After a fault it has nothing left, and yields zeros.
type reader struct {
	rest []byte
	err  error
}

var errCutShort = errors.New("it is cut short")

func (r *reader) fail(err error) {
	r.rest = nil
	if r.err == nil {
		r.err = err
	}
}

func (r *reader) number() uint64 {
	n, size := binary.Uvarint(r.rest)
	if size <= 0 {
		r.fail(errCutShort)
		return 0
	}
	r.rest = r.rest[size:]
	return n
}

func (r *reader) count(limit int) int {
	n := r.number()
	if n > uint64(limit) {
		r.fail(fmt.Errorf("it has %d where the most is %d", n, limit))
		return 0
	}
	return int(n)
}

func (r *reader) bytes(n int) []byte {
	if n > len(r.rest) {
		r.fail(errCutShort)
		return nil
	}
	taken := r.rest[:n]
	r.rest = r.rest[n:]
	return taken
}

func (r *reader) flag() bool { return r.count(1) == 1 }

func (r *reader) text() string { return string(r.bytes(r.count(maxText))) }

// decode reads a whole message, and keeps no reference to data.
func decode(data []byte) (message, error) {
	if len(data) < 8 {
		return message{}, errCutShort
	}
	r := reader{rest: data[8:]}
	m := message{sender: binary.LittleEndian.Uint64(data), sequence: r.number()}
	for len(r.rest) > 0 {
		m.notes = append(m.notes, r.note())
		if len(m.notes) > maxNotes {
			r.fail(fmt.Errorf("it has more than %d notes", maxNotes))
		}
	}
	return m, r.err
}

func (r *reader) note() note {
	n := note{kind: kind(r.count(math.MaxUint8)), id: r.number()}
	if n.kind == sent || n.kind == started {
		n.worker, n.rank = r.text(), uint32(r.count(maxCount))
		if half := n.rank >> halfShift; half <= uint32(route.DecodeHalf) {
			n.half, n.rank = route.Half(half), n.rank-half<<halfShift
		}
	}
	switch n.kind {
	case arrived, started:
		n.request = r.request(n.worker)
	case ended:
		n.outcome = route.Outcome{Served: r.flag(), OutputTokens: r.count(maxCount)}
		if cached := r.count(maxCount); cached >= failedMark && !n.outcome.Served {
			n.outcome.Shed, n.outcome.Failed = cached == shedMark, cached == failedMark
		} else if cached > 0 {
			n.outcome.CachedTokens, n.outcome.HasCached = cached-1, true
		}
	case state:
		var last uint64
		for rest := r.count(maxRequests); rest > 0 && r.err == nil; rest-- {
			step := r.number()
			if last+step>>2 <= last {
				r.fail(errors.New("its ids do not rise"))
			}
			last += step >> 2
			n.live = append(n.live, progress{last, phase(step & 3)})
		}
	case sent, firstToken, left:
	default:
		r.fail(fmt.Errorf("it has a note of unknown kind %d", n.kind))
	}
	return n
}

func (r *reader) request(worker string) route.Request {
	req := route.Request{Model: r.text(), Tenant: r.text()}
	flags := r.count(maxCount)
	req.Stream, req.Light, req.Whole = flags&flagStream != 0, flags&flagLight != 0, flags&flagWhole != 0
	req.ClassMark = uint32(flags >> classShift)
	if flags&flagPinned != 0 {
		req.Pin = worker
	}
	req.Priority, req.MaxTokens = r.count(maxCount)-priorityBias, r.count(maxCount)
	req.Prompts = make([]route.Prompt, r.count(maxPrompts))
	for i := range req.Prompts {
		space := route.Space{Model: r.text(), BlockSize: r.count(maxCount), Eagle: r.flag()}
		p := route.Prompt{Space: space, Tokens: r.count(maxCount), Counted: r.flag(), Exact: r.count(maxBlocks)}
		data := r.bytes(8 * r.count(maxBlocks/len(req.Prompts)))
		p.Hashes = make([]kv.LocalHash, len(data)/8)
		for j := range p.Hashes {
			p.Hashes[j] = kv.LocalHash(binary.LittleEndian.Uint64(data[8*j:]))
		}
		req.Prompts[i] = p
	}
	if last := len(req.Prompts) - 1; flags&flagDialects != 0 && last >= 0 && len(req.Prompts[last].Hashes) == last {
		for i, dialect := range req.Prompts[last].Hashes {
			req.Prompts[i].Dialect = route.Dialect(dialect)
		}
		req.Prompts = req.Prompts[:last]
	}
	return req
}
