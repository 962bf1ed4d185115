package engine

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/zmtp"
)

// endOfReplay is the sequence number of a replay's last reply, which has no batch.
const endOfReplay = math.MaxUint64

var (
	// errHole means that a replay skipped batches. An engine's replay socket drops
	// what does not fit in its queue of 1,000 replies, and even its end mark.
	errHole = errors.New("the replay skipped batches")
	// errRestarted ends a request, or a connection, that began with a process that is gone.
	errRestarted = errors.New("the engine has restarted")
)

// catchUp applies the batches that the replay socket holds beyond the cursor.
// It first checks that they are from the process whose batches were applied, and
// reports whether that was settled, one way or the other.
func (s *Stream) catchUp(ctx context.Context) (settled bool) {
	r := replay{Stream: s, unverified: s.next > 0, witness: endOfReplay}
	r.run(ctx)
	return !r.unverified
}

// fillGap replays the batches before a live one, and any after it. It fails if
// the live batch turns out to be from a process that has since been replaced.
func (s *Stream) fillGap(ctx context.Context, sequence uint64, payload []byte) error {
	r := replay{Stream: s, witness: sequence, witnessDigest: digest(sequence, payload)}
	if r.run(ctx); r.contradicted {
		s.restart()
		return errRestarted
	}
	return nil
}

// A replay is one attempt to catch up, which may take several requests.
type replay struct {
	*Stream
	unverified bool // The batch before the cursor has yet to be compared with the publisher's.
	// witness is the number of a batch that came live, which the replay must agree with.
	witness, witnessDigest uint64
	contradicted           bool
	recovered              bool // A batch was applied.
	advanced               bool // The last request got somewhere, so another is worth its while.
}

func (r *replay) run(ctx context.Context) {
	err := r.request(ctx)
	for err != nil && r.advanced && ctx.Err() == nil {
		err = r.request(ctx)
	}
	if err != nil && ctx.Err() == nil {
		r.warn("the replay socket does not answer, so lost cache events cannot be recovered",
			"replay", r.replaySocket().String(), "error", err)
	}
	if r.recovered {
		r.count(func(n *StreamStats) { n.Replays++ })
	}
}

// request asks for the batches from the cursor on, and applies them.
func (r *replay) request(ctx context.Context) error {
	r.advanced = false
	conn, err := zmtp.Dial(ctx, r.replaySocket(), zmtp.Dealer, r.timing.socket)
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
	for first := true; ; first = false {
		sequence, payload, err := nextReply(conn, from, time.Now().Add(r.timing.replayWait))
		if err != nil {
			return err
		}
		if r.unverified {
			r.unverified, r.advanced = false, true
			// The same process still has the last batch applied, or has only later ones.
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
		case sequence == r.witness && digest(sequence, payload) != r.witnessDigest:
			r.contradicted = true
			return nil
		case sequence > from && !first:
			return errHole
		case sequence > from:
			r.lose("the engine's replay buffer does not reach back far enough: raise its buffer_steps")
		}
		r.apply(sequence, payload)
		from, r.recovered, r.advanced = r.next, true, true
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
