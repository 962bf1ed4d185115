package agent

import (
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/kv"
)

// A merger gathers changes to single blocks into as few events as it can.
type merger struct {
	emit func(*wire.Event)
	open wire.Event
	busy bool
}

func (m *merger) add(op wire.Op, tier kv.Tier, b *block) {
	e := &m.open
	rises, falls := b.number == e.Last+1 && e.Last >= e.First, b.number == e.Last-1 && e.Last <= e.First
	follows := rises || falls
	if op == wire.Store {
		follows = rises && b.parent.number == e.Last
	}
	if !m.busy || op == wire.Clear || op != e.Op || tier != e.Tier || !follows || e.Blocks() == wire.MaxEventBlocks {
		m.flush()
		m.open, m.busy = wire.Event{Op: op, Tier: tier, First: b.number, Hashes: e.Hashes[:0]}, true
		if op == wire.Store {
			e.Parent = b.parent.number
		}
	}
	e.Last = b.number
	if op == wire.Store {
		e.Hashes = append(e.Hashes, b.contents)
	}
}

func (m *merger) flush() {
	if m.busy {
		m.busy = false
		m.emit(&m.open)
	}
}

// An eventLog holds a rank's latest events. It is also the queue of those that
// are not yet published, so a publisher that falls behind loses the oldest.
type eventLog struct {
	entries   []entry
	last      uint64 // The id of the newest event. Ids count from 1.
	blocks    int
	maxBlocks int
}

type entry struct {
	encoded []byte
	blocks  int
}

// first returns the id of the oldest event, or of the next if there is none.
func (l *eventLog) first() uint64 { return l.last + 1 - uint64(len(l.entries)) }

func (l *eventLog) add(e *wire.Event) {
	const header = 16 // Enough for most.
	l.entries = append(l.entries, entry{e.Append(make([]byte, 0, header+8*len(e.Hashes))), e.Blocks()})
	l.last++
	for l.blocks += e.Blocks(); l.blocks > l.maxBlocks && len(l.entries) > 1; l.entries = l.entries[1:] {
		l.blocks -= l.entries[0].blocks
		l.entries[0] = entry{}
	}
}

// read returns the events from first to last, which must be in the log.
func (l *eventLog) read(first, last uint64) (b batches) {
	for _, e := range l.entries[first-l.first() : last+1-l.first()] {
		to := b.room(e.blocks)
		to.encoded = append(to.encoded, e.encoded...)
	}
	return b
}

// batches holds events, cut into what fits a message.
type batches []batch

type batch struct {
	encoded        []byte
	events, blocks int
}

// room counts one more event, and returns the batch that it must be appended to.
func (b *batches) room(blocks int) *batch {
	if n := len(*b); n == 0 || (*b)[n-1].blocks+blocks > wire.MaxBatchBlocks {
		*b = append(*b, batch{})
	}
	to := &(*b)[len(*b)-1]
	to.events++
	to.blocks += blocks
	return to
}
