package mock

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/prompt"
)

const (
	transferField = "kv_transfer_params"
	// renewalsInALease is how many times a decoder renews a lease within its length.
	renewalsInALease = 6
	// kvTokenBytes is the size of a token's KV, for the metrics.
	kvTokenBytes = 128 << 10
)

var (
	errInternal   = &refusal{http.StatusInternalServerError, "InternalServerError", "", "Internal server error"}
	errEngineDead = &refusal{http.StatusInternalServerError, "InternalServerError", "", "EngineCore encountered an issue. See stack trace (above) for the root cause."}
)

// since36 reports whether the release is vLLM 0.36 or later.
func (c *Config) since36() bool {
	var major, minor int
	_, _ = fmt.Sscanf(c.Version, "%d.%d", &major, &minor) // What cannot be read counts as old.
	return major > 0 || minor >= 36
}

// transferParams is a request's kv_transfer_params.
type transferParams struct{ gjson.Result }

func (c *call) transferParams() transferParams { return transferParams{c.fields[transferField]} }

func (p transferParams) hasBlocks() bool { return p.Get("remote_block_ids.0").Exists() }

// namePeer reports whether they say where the blocks are.
func (p transferParams) namePeer() bool {
	return !slices.ContainsFunc([]string{"remote_engine_id", "remote_request_id", "remote_host", "remote_port"},
		func(name string) bool { return !p.Get(name).Exists() })
}

// tellPrefiller sends a claim to the engine that a call's parameters name.
func (s *Server) tellPrefiller(ctx context.Context, c *call, verb, lease string, lacks int) (delivery, error) {
	p := c.transferParams()
	peer, err := peerAddress(p.Get("remote_host").Str, p.Get("remote_port").String(), c.ownAddress().Addr())
	if err != nil {
		return delivery{}, err
	}
	return s.tell(ctx, peer, verb, claim{EngineID: p.Get("remote_engine_id").Str, Lease: lease, Lacks: lacks})
}

// notifyPrefiller has a lease renewed or freed, and does not wait to hear of it.
func (s *Server) notifyPrefiller(c *call, verb, lease string) {
	go func() {
		ctx, cancel := context.WithTimeout(s.alive, s.config.Lease)
		defer cancel()
		_, _ = s.tellPrefiller(ctx, c, verb, lease, 0) // The lease ends by itself otherwise.
	}()
}

// withNIXL adds what vLLM's connector does round a route that generates. It frees the blocks of a request
// that fits the schema and is refused, and it dies of parameters that lack a field on which it counts.
func (s *Server) withNIXL(handle func(*call) error) func(*call) error {
	if s.config.Role == gauge.NoRole || s.config.Engine == SGLang {
		return handle
	}
	return func(c *call) error {
		err := handle(c)
		r, refused := errors.AsType[*refusal](err)
		p := c.transferParams()
		switch {
		case !refused || r.kind == schemaError || r == errInternal || !p.Get("do_remote_prefill").Bool():
			return err
		case r == errEngineDead || !p.namePeer() || !s.config.Push && !p.Get("remote_block_ids").Exists():
			s.crashed.Store(true)
			c.refuse(err)
			c.flush(nil)
			s.Close()
			return nil
		case !s.config.Push:
			s.notifyPrefiller(c, "free", p.Get("remote_request_id").Str)
		}
		return err
	}
}

// pushKey returns what pairs the halves of a sequence in push mode, or "" if nothing can.
func (s *Server) pushKey(j *job, sequence int) string {
	id := j.id
	if s.config.since36() {
		if id = j.transferParams().Get("transfer_id").Str; id == "" {
			return ""
		}
	}
	return id + "-" + strconv.Itoa(sequence)
}

func (s *Server) newNIXLHalf(j *job) (half, error) {
	p, push := j.transferParams(), s.config.Push
	switch {
	case push && s.pushKey(j, 0) == "":
	case !p.Get("do_remote_prefill").Bool():
		if p.Get("do_remote_decode").Bool() {
			return &nixlPrefill{s: s, j: j}, nil
		}
	case push && (!p.namePeer() || !p.Get("tp_size").Exists()), !push && !p.hasBlocks():
		return nil, errEngineDead
	default:
		return &nixlDecode{s: s, j: j}, nil
	}
	return nil, nil
}

// A nixlPrefill pins the blocks of every sequence, though its reply names those of the first alone.
type nixlPrefill struct {
	s *Server
	j *job
}

func (h *nixlPrefill) before(r *rank) error {
	config, j := &h.s.config, h.j
	for i, q := range j.sequences {
		q.Pinned, q.leaseKey = true, j.id+"-"+newID()[:8]
		if config.Push {
			q.leaseKey = h.s.pushKey(j, i)
		}
	}
	if !j.request.Stream || config.since36() && j.request.API == prompt.Chat {
		j.parameters = func() object { return h.parameters(r) }
	}
	return nil
}

func (h *nixlPrefill) parameters(r *rank) object {
	config, q, own := &h.s.config, h.j.sequences[0], h.j.ownAddress()
	tokens := q.PromptTokens + q.OutputTokens - 1
	blocks := make([]int, (tokens+config.BlockSize-1)/config.BlockSize)
	for i := range blocks {
		blocks[i] = i + 1
	}
	p := object{
		"do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [][]int{blocks},
		"remote_engine_id": r.engineID, "remote_request_id": q.leaseKey, "remote_host": own.Addr().String(), "remote_port": own.Port(),
		"tp_size": 1, "dcp_size": 1, "pp_size": 1, "remote_num_tokens": tokens, "remote_prefill_cached_tokens": q.CachedTokens,
		"transfer_mode": "push",
	}
	if !config.Push {
		p["transfer_mode"], p["remote_blocks_expiry_time"] = "pull", nil
		if config.since36() {
			p["remote_blocks_expiry_time"] = float64(time.Now().Add(config.Lease).UnixMicro()) / 1e6
		}
	}
	return p
}

func (*nixlPrefill) after(*rank) error { return nil }
func (*nixlPrefill) end(*rank)         {}

// A nixlDecode reads the blocks that its parameters name, once for each sequence, and never checks whose they are.
type nixlDecode struct {
	s *Server
	j *job
	// settled says that the prefiller's blocks have been read, or could not be.
	settled bool
}

func (h *nixlDecode) lease(sequence int) string {
	if h.s.config.Push {
		return h.s.pushKey(h.j, sequence)
	}
	return h.j.transferParams().Get("remote_request_id").Str
}

func (h *nixlDecode) before(r *rank) error {
	return r.await(h.j, func() error {
		if !h.j.transferParams().namePeer() {
			return wait(h.j.Context(), nil) // vLLM warns, and waits for a read that it never starts.
		}
		if err := h.queue(r); err != nil {
			return err
		}
		for i, q := range h.j.sequences {
			if err := h.read(r, i, q); err != nil {
				return err
			}
		}
		return nil
	})
}

// queue renews the lease for as long as the rank's clock stands still.
func (h *nixlDecode) queue(r *rank) error {
	renewals := time.NewTicker(max(h.s.config.Lease/renewalsInALease, time.Millisecond))
	defer renewals.Stop()
	for awake := r.awake(); ; {
		select {
		case <-awake:
			return nil
		case <-h.j.Context().Done():
			return h.j.Context().Err()
		case <-renewals.C:
			if !h.s.config.NoRenewals {
				h.s.notifyPrefiller(h.j.call, "renew", h.lease(0))
			}
		}
	}
}

func (h *nixlDecode) read(r *rank, i int, q *sequence) error {
	p, lacks, started := h.j.transferParams(), q.PromptTokens, time.Now()
	r.do(func() { lacks -= r.engine.Cached(&q.Request) })
	d, err := h.s.tellPrefiller(h.j.Context(), h.j.call, "read", h.lease(i), lacks)
	if gone := h.j.Context().Err(); gone != nil {
		return gone
	}
	if _, refused := errors.AsType[peerRefusal](err); err != nil && !refused && h.s.config.Push {
		return wait(h.j.Context(), nil) // Nothing tells a decoder that its prefiller has died before it pushed.
	}
	h.settled = true
	deadline := p.Get("remote_blocks_expiry_time")
	expired := h.s.config.since36() && len(d.Tokens) == 0 && deadline.Type == gjson.Number && float64(time.Now().UnixMicro())/1e6 > deadline.Num
	cached := p.Get("remote_prefill_cached_tokens")
	if err != nil || expired {
		r.count(&r.counts.Failed, 1)
		if !h.s.config.Recompute {
			return errInternal
		}
	} else {
		r.metrics.transferred(time.Since(started), lacks*kvTokenBytes)
		h.s.receive(r, q, d.Tokens)
		q.toldCached = &q.PromptTokens
	}
	if cached.Type == gjson.Number {
		q.toldCached = new(int(cached.Int()))
	}
	return nil
}

func (*nixlDecode) after(*rank) error { return nil }

// end frees blocks that were not read. Push mode has no message for that.
func (h *nixlDecode) end(*rank) {
	if !h.settled && !h.s.config.Push {
		h.s.notifyPrefiller(h.j.call, "free", h.lease(0))
	}
}
