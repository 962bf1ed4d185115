package wire

import (
	"encoding/binary"
	"errors"

	"github.com/stoker-llm/stoker/kv"
)

const (
	// MaxEventBlocks bounds the blocks of one event, and MaxBatchBlocks those of
	// one message. A message that holds so many is under 1 MiB, however they are
	// cut into events.
	MaxEventBlocks = 1 << 12
	MaxBatchBlocks = 1 << 15
	// MaxRankBlocks bounds the blocks that an agent tracks for one rank.
	MaxRankBlocks = 1 << 22

	// stateNumbers is added to a block's number to name its kv.State, which a Copy stores and a Remove
	// removes. A router that knows no states takes it for a block that it lacks, and passes over it.
	stateNumbers = 1 << 55
)

// An Op says what an event does. It only ever does so to blocks that it changes:
// the agent counts copies, and sends the first store and the last removal.
type Op uint8

// The operations.
const (
	Store  Op = iota // Puts a chain of blocks, which were on no tier, on one.
	Remove           // Takes blocks off a tier.
	Clear            // Empties a tier.
	Copy             // Puts blocks that are on another tier on this one too.
)

// An Event changes blocks with consecutive numbers. An agent numbers a rank's
// blocks from 1, which costs far fewer bytes than the engine's hashes would.
type Event struct {
	Op   Op
	Tier kv.Tier
	// The blocks run from First to Last, both included. Only in a Store must they rise.
	First, Last uint64
	// Parent is the block before a Store's first, or 0 at the start of a prompt.
	Parent uint64
	Hashes []kv.LocalHash
}

// Blocks returns how many blocks the event names. A Clear counts as one.
func (e *Event) Blocks() int { return int(max(e.First, e.Last)-min(e.First, e.Last)) + 1 }

// Append appends the event's encoding.
func (e *Event) Append(dst []byte) []byte {
	tier, first := e.Tier, e.First
	if tier == kv.State {
		tier, first = kv.Device, first+stateNumbers
	}
	dst = append(dst, byte(e.Op)<<2|byte(tier))
	if e.Op == Clear {
		return dst
	}
	dst = binary.AppendVarint(binary.AppendUvarint(dst, first), int64(e.Last-e.First))
	if e.Op == Store {
		dst = binary.AppendUvarint(dst, e.Parent)
		for _, hash := range e.Hashes {
			dst = binary.LittleEndian.AppendUint64(dst, uint64(hash))
		}
	}
	return dst
}

// A Decoder turns encoded events into an index's. The zero value is ready.
type Decoder struct {
	// Events holds all that has been decoded since Reset.
	Events []kv.Event
	// Blocks counts their blocks as Event.Blocks does.
	Blocks int
	ids    []kv.EngineHash
	hashes []kv.LocalHash
}

// Reset reuses the memory of the events so far.
func (d *Decoder) Reset() { *d = Decoder{Events: d.Events[:0], ids: d.ids[:0], hashes: d.hashes[:0]} }

var errBadEvent = errors.New("an event is malformed")

// Decode adds the events of one message, with no Source or ID. After an error
// the decoder must be reset.
func (d *Decoder) Decode(data []byte) error {
	r, limit := reader{data: data}, d.Blocks+MaxBatchBlocks
	for len(r.data) > 0 {
		head := r.byte()
		op, event := Op(head>>2), kv.Event{Tier: kv.Tier(head & 3)}
		var first uint64
		var span int64
		if op != Clear {
			first, span = r.uvarint(), r.varint()
		}
		if op > Copy || event.Tier > kv.Disk || span >= MaxEventBlocks || span <= -MaxEventBlocks || op == Store && span < 0 {
			return errBadEvent
		}
		if first > stateNumbers && event.Tier == kv.Device && (op == Copy || op == Remove) {
			event.Tier, first = kv.State, first-stateNumbers
		}
		n := int(max(span, -span)) + 1
		d.Blocks += n
		if d.Blocks > limit {
			return errors.New("a message has too many blocks")
		}
		switch op {
		case Clear:
			event.Kind = kv.Cleared
		case Remove:
			event.Kind, event.Blocks = kv.Removed, d.number(first, span, n)
		case Copy:
			event.Blocks = d.number(first, span, n)
		case Store:
			event.Parent = kv.EngineHash(r.uvarint())
			event.HasParent, event.Blocks, event.Hashes = event.Parent != 0, d.number(first, span, n), take(&d.hashes, n)
			for i, raw := 0, r.bytes(8*n); len(raw) >= 8; i, raw = i+1, raw[8:] {
				event.Hashes[i] = kv.LocalHash(binary.LittleEndian.Uint64(raw))
			}
		}
		if r.failed {
			return errBadEvent
		}
		d.Events = append(d.Events, event)
	}
	return nil
}

func (d *Decoder) number(first uint64, span int64, n int) []kv.EngineHash {
	ids, step := take(&d.ids, n), uint64(span>>63|1)
	for i := range ids {
		ids[i], first = kv.EngineHash(first), first+step
	}
	return ids
}

// take returns the next n elements of an arena. When it is full it is replaced,
// not copied, as earlier events still refer to it.
func take[T any](arena *[]T, n int) []T {
	if len(*arena)+n > cap(*arena) {
		*arena = make([]T, 0, max(n, min(2*cap(*arena), MaxBatchBlocks)))
	}
	start := len(*arena)
	*arena = (*arena)[:start+n]
	return (*arena)[start : start+n : start+n]
}
