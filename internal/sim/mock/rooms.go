package mock

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/prompt"
)

const (
	// fakeHost is the bootstrap host with which SGLang skips the transfer, as for its health checks. It is never called.
	fakeHost      = "2.2.2.2"
	healthTimeout = 20 * time.Second
)

// A room is where SGLang's two halves of a sequence meet, on the prefiller. It lasts while either's connection does.
type room struct {
	present [2]bool // The prefill and the decoder. Guarded by the rank's lock.
	// Each channel is closed once. The prefill sets blocks before filled, and the decoder sets sent before left.
	joined, filled, left chan struct{}
	blocks               delivery
	sent                 bool
	used                 [2]bool
}

const prefillSide, decodeSide = 0, 1

// enter returns a room, and what leaves it. Each side of a room can be taken once.
func (r *rank) enter(number int64, side int) (m *room, leave func(), err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if m = r.rooms[number]; m == nil {
		m = &room{joined: make(chan struct{}), filled: make(chan struct{}), left: make(chan struct{})}
		r.rooms[number] = m
	}
	if m.used[side] {
		return nil, nil, fmt.Errorf("room %d is taken", number)
	}
	m.used[side], m.present[side] = true, true
	return m, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		m.present[side] = false
		if m.present == [2]bool{} {
			delete(r.rooms, number)
		}
	}, nil
}

// serveJoin keeps a decoder in a room until it has been sent the blocks. Nothing tells it if the prefill fails or never comes.
func (s *Server) serveJoin(ctx context.Context, c *claim) (d delivery, err error) {
	rank := c.Rank
	if rank < 0 {
		rank = int(uint64(c.Room) % uint64(len(s.ranks)))
	}
	if s.config.Role != gauge.Prefill || rank >= len(s.ranks) {
		return d, fmt.Errorf("there is no prefill rank %d here", rank)
	}
	r := s.ranks[rank]
	m, leave, err := r.enter(c.Room, decodeSide)
	if err != nil {
		return d, err
	}
	defer leave()
	close(m.joined)
	defer close(m.left)
	if err := wait(ctx, m.filled); err != nil {
		return d, err
	}
	if err := s.send(ctx, c.Lacks); err != nil {
		return d, err
	}
	m.sent = true
	r.count(&r.counts.Sent, 1)
	return m.blocks, nil
}

// routing returns one of SGLang's fields for a router, or its item for a prompt of a batch. A header may override it.
func (s *Server) routing(j *job, name string, item int) gjson.Result {
	header := j.Header.Get("X-Override-" + strings.ReplaceAll(name, "_", "-"))
	if api := j.request.API; header != "" && s.config.HeaderOverrides && (api == prompt.Chat || api == prompt.Messages) {
		if name == "bootstrap_host" {
			return gjson.Result{Type: gjson.String, Str: header}
		}
		return gjson.Parse(header)
	}
	field := j.fields[name]
	if field.IsArray() {
		return field.Get(strconv.Itoa(item))
	}
	return field
}

// A booking says where one sequence's halves meet.
type booking struct {
	host, port string
	room       int64
}

func (s *Server) newRoomHalf(j *job) (half, error) {
	if j.choices > 1 {
		return nil, badRequest("", "Parallel sampling (n > 1) is not supported under PD disaggregation; send n separate requests instead.")
	}
	prefills := s.config.Role == gauge.Prefill
	if prefills && s.routing(j, "bootstrap_host", 0).Type == gjson.Null {
		if j.limit == 1 {
			return nil, nil
		}
		return nil, badRequest("", "A prefill request without a bootstrap host has no decode to continue it, so max_new_tokens must be 0 or 1; got max_new_tokens=%d.", j.sequences[0].limit)
	}
	h := roomHalf{s: s, j: j, prefillRank: -1}
	if rank := s.routing(j, "disagg_prefill_dp_rank", 0); rank.Type == gjson.Number {
		h.prefillRank = int(rank.Int())
	}
	for i := range j.sequences {
		field := s.routing(j, "bootstrap_room", i)
		number, err := strconv.ParseInt(field.Raw, 10, 64)
		if err != nil {
			return nil, badRequest("", "Invalid request: Disaggregated request received without bootstrap room id.")
		}
		if !j.fields["bootstrap_room"].IsArray() {
			number += int64(i)
		}
		h.bookings = append(h.bookings, booking{s.routing(j, "bootstrap_host", i).Str, s.routing(j, "bootstrap_port", i).String(), number})
	}
	if !prefills {
		return &roomDecode{h}, nil
	}
	for _, q := range j.sequences {
		q.limit = 1
		s.rewrite(j, q, q.tokens[:q.PromptTokens])
	}
	if h.bookings[0].host == fakeHost {
		return nil, nil
	}
	return &roomPrefill{roomHalf: h}, nil
}

// routedRank returns the rank that a request's fields choose on SGLang. A prefiller otherwise follows the room.
func (s *Server) routedRank(j *job, ranks int) (rank int, chosen bool) {
	if field := s.routing(j, "routed_dp_rank", 0); s.config.Engine == SGLang && field.Type == gjson.Number {
		return int(field.Int()), true
	}
	if h, ok := j.half.(*roomPrefill); ok {
		return int(uint64(h.bookings[0].room) % uint64(ranks)), true
	}
	return 0, false
}

type roomHalf struct {
	s           *Server
	j           *job
	bookings    []booking
	prefillRank int // -1 if the request does not say
}

// meet waits for the other half, for no longer than the room's timeout. Each API words a failure in its own way.
func (h *roomHalf) meet(r *rank, stage string, meet func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(h.j.Context(), h.s.config.Lease)
	defer cancel()
	err := r.await(h.j, func() error { return meet(ctx) })
	if err == nil {
		return nil
	}
	message := fmt.Sprintf("%s failed for room %d with exception KVTransferError: %v", stage, h.bookings[0].room, err)
	switch request := h.j.request; {
	case request.API == prompt.Messages:
		return errInternal
	case request.API == prompt.Responses && !request.Stream:
		return &refusal{http.StatusBadRequest, "invalid_request_error", "", "500: " + message}
	}
	return &refusal{http.StatusInternalServerError, "InternalServerError", "", message}
}

// A roomPrefill starts when its decoder has joined, and answers when that has the blocks.
type roomPrefill struct {
	roomHalf
	rooms  []*room
	leaves []func()
}

func (h *roomPrefill) before(r *rank) error {
	return h.meet(r, "Prefill bootstrap", func(ctx context.Context) error {
		for i, b := range h.bookings {
			if implied := int(uint64(b.room) % uint64(len(h.s.ranks))); h.prefillRank < 0 && implied != r.index {
				return fmt.Errorf("follow_bootstrap_room conflict: dispatched to dp_rank %d but the room implies dp_rank %d", r.index, implied)
			}
			m, leave, err := r.enter(b.room, prefillSide)
			if err != nil {
				return err
			}
			h.rooms, h.leaves, h.j.sequences[i].Pinned = append(h.rooms, m), append(h.leaves, leave), true
		}
		for _, m := range h.rooms {
			if err := wait(ctx, m.joined); err != nil {
				return err
			}
		}
		return nil
	})
}

func (h *roomPrefill) after(r *rank) error {
	for i, q := range h.j.sequences {
		h.rooms[i].blocks = delivery{Tokens: q.held, Cached: q.CachedTokens}
		close(h.rooms[i].filled)
	}
	return h.meet(r, "Prefill transfer", func(ctx context.Context) error {
		for _, m := range h.rooms {
			if err := wait(ctx, m.left); err != nil {
				return err
			}
			if !m.sent {
				return errors.New("the decoder has left")
			}
		}
		return nil
	})
}

func (h *roomPrefill) end(r *rank) {
	for i, leave := range h.leaves {
		r.do(func() { r.engine.Unpin(r.now, &h.j.sequences[i].Request) })
		leave()
	}
}

// A roomDecode joins its rooms once the rank's clock runs.
type roomDecode struct{ roomHalf }

func (h *roomDecode) before(r *rank) error {
	return h.meet(r, "Decode transfer", func(ctx context.Context) error {
		if err := wait(ctx, r.awake()); err != nil {
			return err
		}
		errs := make([]error, len(h.bookings))
		var joins sync.WaitGroup
		for i, q := range h.j.sequences {
			joins.Go(func() { errs[i] = h.join(ctx, r, q, h.bookings[i]) })
		}
		joins.Wait()
		return errors.Join(errs...)
	})
}

func (h *roomDecode) join(ctx context.Context, r *rank, q *sequence, b booking) error {
	if b.host == fakeHost {
		q.Received, q.held = true, h.s.author.ids[:1]
		return nil
	}
	var d delivery
	peer, err := peerAddress(b.host, b.port, h.j.ownAddress().Addr())
	if err == nil {
		d, err = h.s.tell(ctx, peer, "join", claim{Rank: h.prefillRank, Room: b.room, Lacks: q.PromptTokens})
	}
	if err == nil {
		h.s.receive(r, q, d.Tokens)
		q.toldCached = &d.Cached
	} else if h.j.Context().Err() == nil {
		r.count(&r.counts.Failed, 1)
	}
	return err
}

func (*roomDecode) after(*rank) error { return nil }
func (*roomDecode) end(*rank)         {}

// healthByGenerating stands for SGLang's check, which needs no other half, but needs a rank whose clock runs.
func (s *Server) healthByGenerating(c *call) error {
	ctx, cancel := context.WithTimeout(c.Context(), healthTimeout)
	defer cancel()
	for _, r := range s.ranks {
		go func() {
			_ = wait(ctx, r.awake()) // Either way, the check is over.
			cancel()
		}()
	}
	if <-ctx.Done(); errors.Is(ctx.Err(), context.DeadlineExceeded) {
		c.w.WriteHeader(http.StatusServiceUnavailable)
	}
	return nil
}
