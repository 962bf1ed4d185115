package engine

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"time"

	"github.com/stoker-llm/stoker/internal/zmtp"
)

// endOfReplay is the sequence number of a replay's last reply, which has no batch.
const endOfReplay = math.MaxUint64

// errHole means that a replay skipped batches. An engine's replay socket drops
// what does not fit in its queue of 1,000 replies, and even its end mark.
var errHole = errors.New("the replay skipped batches")

// catchUp applies the batches that the replay socket holds beyond the cursor.
// With verify it first checks that they are from the process whose batches were
// applied, and reports whether that was settled, one way or the other.
func (s *Stream) catchUp(ctx context.Context, verify bool) (settled bool) {
	r := replay{Stream: s, unverified: verify && s.next > 0}
	for {
		before := r.progress
		err := r.request(ctx)
		if ctx.Err() != nil {
			break
		}
		if err != nil && r.progress > before {
			continue // Ask again from where it broke off.
		}
		if err != nil {
			s.warn("the replay socket does not answer, so lost cache events cannot be recovered",
				"replay", s.config.Source.Replay.String(), "error", err)
		}
		break
	}
	if r.recovered {
		s.count(func(n *StreamStats) { n.Replays++ })
	}
	return !r.unverified
}

// A replay is one attempt to catch up, which may take several requests.
type replay struct {
	*Stream
	unverified bool // The batch before the cursor has yet to be compared with the publisher's.
	recovered  bool // A batch was applied.
	progress   int  // Grows with each step that makes another request worth its while.
}

// errRestarted ends a request that has found a new process.
var errRestarted = errors.New("the engine has restarted")

// request asks for the batches from the cursor on, and applies them.
func (r *replay) request(ctx context.Context) error {
	conn, err := zmtp.Dial(ctx, r.config.Source.Replay, zmtp.Dealer, r.timing.socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	from := r.next
	if r.unverified {
		from--
	}
	if err := conn.Send(nil, binary.BigEndian.AppendUint64(nil, from)); err != nil {
		return err
	}
	deadline := time.Now().Add(r.timing.replayWait)
	for first := true; ; first = false {
		sequence, payload, err := nextReply(conn, from, deadline)
		if err != nil {
			return err
		}
		if r.unverified {
			// The same process still has the last batch applied, or has only later ones.
			r.unverified = false
			r.progress++
			if sequence == endOfReplay || sequence == from && !r.remembers(sequence, payload) {
				r.restart()
				return errRestarted
			}
			if sequence == from {
				from++
				continue
			}
		}
		switch {
		case sequence == endOfReplay:
			return nil
		case sequence > from && !first:
			return errHole
		case sequence > from:
			r.lose("the engine's replay buffer does not reach back far enough: raise its buffer_steps")
		}
		r.apply(sequence, payload)
		from, deadline = r.next, time.Now().Add(r.timing.replayWait)
		r.recovered = true
		r.progress++
	}
}

// nextReply returns the next reply whose sequence number is at least from. A
// reply is an empty frame, a topic (not before vLLM 0.26), the number and a payload.
func nextReply(conn *zmtp.Conn, from uint64, deadline time.Time) (sequence uint64, payload []byte, err error) {
	for {
		frames, err := conn.Recv(deadline)
		if err != nil {
			return 0, nil, err
		}
		n := len(frames)
		if n < 3 || n > 4 || len(frames[n-2]) != 8 {
			return 0, nil, errors.New("a reply is not a sequence number and a payload")
		}
		if sequence = binary.BigEndian.Uint64(frames[n-2]); sequence >= from {
			return sequence, frames[n-1], nil
		}
	}
}
