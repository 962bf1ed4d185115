package roster

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/kv"
)

// maxHeldBytes bounds the live batches that one rank holds during a recovery.
// Beyond it the oldest go, and are asked for afterwards.
const maxHeldBytes = 1 << 20

// A reply can overtake a beat. But when maxAhead beats in a row are behind the
// cursor, it was moved by events that were not the agent's.
const maxAhead = 3

// A mirror follows one rank. While its task is wanted it is recovering: it
// leaves the index as it is, and holds live batches.
type mirror struct {
	task
	rank uint32
	// based is false until a snapshot is applied, and when only another will do.
	based  bool
	tried  bool   // A query has succeeded, or enough have failed.
	cursor uint64 // The id of the last event applied.
	// reported is the highest id that a beat has given.
	reported  uint64
	ahead     int // Beats in a row that were behind the cursor.
	held      []heldBatch
	heldBytes int
	reading   uint64 // Of the last load.

	// heir says that the first snapshot joins what the index holds from an earlier agent, which this one cannot know.
	heir bool
	// salt is not 0 while the index holds such blocks. It keeps this agent's numbers apart from theirs.
	salt kv.EngineHash
}

type heldBatch struct {
	first   uint64
	encoded []byte
}

func (b heldBatch) size() int { return 64 + len(b.encoded) }

// live handles a published batch.
func (l *Lane) live(k *mirror, first uint64, encoded []byte) error {
	l.decoder.Reset()
	if err := l.decoder.Decode(encoded); err != nil {
		return err
	}
	if first == 0 || len(encoded) == 0 {
		return errors.New("a batch has no events, or no id")
	}
	if !k.wanted && first > k.cursor+1 {
		l.stats.gaps++
		l.want(&k.task)
	}
	switch {
	case k.wanted:
		k.hold(heldBatch{first, slices.Clone(encoded)})
	case l.advance(k, first, l.decoder.Events):
		l.stats.blocks += uint64(l.decoder.Blocks)
	default:
		l.stats.repeated++
	}
	return nil
}

func (k *mirror) hold(batch heldBatch) {
	k.held = append(k.held, batch)
	k.heldBytes += batch.size()
	for k.heldBytes > maxHeldBytes {
		k.heldBytes -= k.held[0].size()
		k.held[0] = heldBatch{}
		k.held = k.held[1:]
	}
}

// advance applies those of the events that are beyond the cursor, and reports
// whether there were any. The first must not be beyond the next.
func (l *Lane) advance(k *mirror, first uint64, events []kv.Event) bool {
	known := k.cursor + 1 - first
	if known >= uint64(len(events)) {
		return false
	}
	k.member.worker.Route().Apply(l.now, k.label(events[known:]))
	k.cursor += uint64(len(events)) - known
	return true
}

func (k *mirror) label(events []kv.Event) []kv.Event {
	source := kv.Source{Worker: k.member.worker.Route().IndexID(), Rank: k.rank}
	for i := range events {
		e := &events[i]
		e.Source = source
		if k.salt != 0 {
			e.Parent ^= k.salt
			for j := range e.Blocks {
				e.Blocks[j] ^= k.salt
			}
		}
	}
	return events
}

// compare checks the rank against a position that its agent reported.
func (l *Lane) compare(k *mirror, at wire.Position) {
	k.reported = max(k.reported, at.Last)
	k.ahead++
	if at.Last >= k.cursor || k.wanted {
		k.ahead = 0
	}
	switch {
	case k.wanted:
	case k.ahead == maxAhead:
		l.stats.divergences++
		k.invalidate()
		l.want(&k.task)
	case at.Last > k.cursor:
		l.stats.gaps++
		l.want(&k.task)
	case at.Last == k.cursor && l.diverged(k, at):
		l.want(&k.task)
	}
}

// diverged reports whether the index differs from the agent's, which was at the cursor.
func (l *Lane) diverged(k *mirror, at wire.Position) bool {
	if k.salt != 0 { // The agent's digest covers only a part of it.
		return false
	}
	digest, complete := k.member.worker.Route().Digest(k.rank)
	if !complete || digest == at.Digest {
		return false
	}
	k.based = false
	l.stats.divergences++
	return true
}

// recovered takes in the whole of a reply. An error means that another is needed.
func (r *Roster) recovered(k *mirror, q *query, reply *wire.Reply) error {
	events := q.decoder.Events
	switch {
	case reply.Answer == wire.SnapshotAnswer:
		k.install(r.now, events)
		k.based, k.cursor = true, reply.Position.Last
		r.stats.Snapshots++
	case !k.based || q.first == 0 || q.first > k.cursor+1 || len(events) == 0 || q.first+uint64(len(events)) != reply.Position.Last+1:
		return fmt.Errorf("the reply has %d events up to %d, for a query from %d", len(events), reply.Position.Last, q.first)
	default:
		r.own.advance(k, q.first, events)
		r.stats.Replays++
	}
	if k.cursor == reply.Position.Last && r.own.diverged(k, reply.Position) {
		return errors.New("the index differs from the agent's digest")
	}
	r.cancel(&k.task)

	slices.SortStableFunc(k.held, func(a, b heldBatch) int { return cmp.Compare(a.first, b.first) })
	for ; len(k.held) > 0 && k.held[0].first <= k.cursor+1; k.held = k.held[1:] {
		k.heldBytes -= k.held[0].size()
		r.own.decoder.Reset()
		_ = r.own.decoder.Decode(k.held[0].encoded) // It was checked when it came.
		if !r.own.advance(k, k.held[0].first, r.own.decoder.Events) {
			r.own.stats.repeated++
		}
	}
	if len(k.held) == 0 {
		k.held = nil
	}
	if len(k.held) > 0 || k.reported > k.cursor {
		r.own.stats.gaps++
		r.own.want(&k.task)
	}
	return nil
}

// install puts a snapshot in the index.
func (k *mirror) install(now time.Time, events []kv.Event) {
	worker := k.member.worker.Route()
	if held, _ := worker.Digest(k.rank); k.heir && held != 0 {
		k.salt = kv.EngineHash(uint64(k.member.instance)+uint64(now.UnixNano()))*0x9e3779b97f4a7c15 | 1<<63
		worker.Apply(now, k.label(events))
	} else {
		k.salt = 0
		worker.ReplaceRank(k.rank, k.label(events))
	}
	k.heir = false
}

// disinherit has the index hold only what the agent knows.
func (r *Roster) disinherit(k *mirror) {
	k.heir = false
	if k.salt != 0 {
		r.stats.Cancelled += r.cancel(&k.task)
		k.based = false
		r.own.want(&k.task)
	}
}

// invalidate forgets ids that the agent does not know of, and asks for a snapshot next.
func (k *mirror) invalidate() {
	k.based, k.reported, k.held, k.heldBytes = false, 0, nil, 0
}
