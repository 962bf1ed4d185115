package proxy

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

const (
	// maxFreeing bounds the orders that are under way. The blocks of any more stay until their lease ends.
	maxFreeing = 1024
	// An order may take freeTimeout, and ask maxFreeCalls decoders.
	freeTimeout, maxFreeCalls = 10 * time.Second, 3
	// abortTime is how long an order waits for a decoder to notice that it has been hung up on.
	// If the order came first, the decoder could read the freed blocks, and would cache whatever it found there.
	abortTime = time.Second
	// freeFarewell is how long orders may go on once the router closes.
	freeFarewell = abortTime + time.Second
)

// freeing carries out orders to free blocks, in the background.
type freeing struct {
	ctx  context.Context
	stop context.CancelFunc

	mu      sync.Mutex
	running int
}

// A freeOrder is for blocks that no decoder will read. vLLM has no call that frees them, so it is a
// request to a decoder that has that effect. It holds nothing of the client's memory.
type freeOrder struct {
	proxy              *Proxy
	prefiller, decoder *fleet.Worker
	rank               uint32 // The decoder's.
	model, id          string
	api                prompt.API
	body               []byte
	delay              time.Duration
	// taken is the status of an order that has worked.
	taken int
	// header has the client's credentials, for engines that check those themselves.
	header http.Header
}

// freeOrder is told whether the decoder may still have the request.
func (t *inTurn) freeOrder(reached bool) *freeOrder {
	o := &freeOrder{
		proxy: t.proxy, prefiller: t.pair.prefiller, decoder: t.worker, rank: t.reservation.Rank, model: t.request.Model, id: t.id,
		header: http.Header{"Content-Type": {"application/json"}, "Authorization": t.r.Header["Authorization"], "X-Api-Key": t.r.Header["X-Api-Key"]},
	}
	if reached {
		o.delay = abortTime
	}
	if !t.pushes { // A decoder that refuses a request tells the prefiller to free the blocks that it names.
		o.api, o.taken = prompt.Completion, http.StatusNotFound
		o.body = fmt.Appendf(nil, `{"model":"stoker-frees-blocks","prompt":"x","max_tokens":1,%q:%s}`, transferField, t.blocks)
		return o
	}
	// Blocks that are to be pushed must be taken, by a request that the engine names as it did the first. Its prompt is
	// too short to need more blocks than there are, and its salt keeps them from serving any other.
	// That cannot be done twice: a decoder keeps for good the room that it makes for blocks which never come.
	blocks := strings.TrimSuffix(t.blocks, "}") + `,"prompt_token_ids":[0,0]}`
	o.api, o.taken = prompt.Chat, http.StatusOK
	fields := `"messages":[{"role":"user","content":"x"}],"max_tokens":1`
	switch t.reader.API {
	case prompt.Completion:
		o.api, blocks, fields = prompt.Completion, t.blocks, `"prompt":[0,0],"max_tokens":1`
	case prompt.Responses:
		o.api, fields = prompt.Responses, `"input":"x","max_output_tokens":1,"store":false,"request_id":`+t.responseID
	}
	o.body = fmt.Appendf(nil, `{"model":%s,%s,"cache_salt":%q,%q:%s}`, prompt.Quote(o.model), fields, rand.Text(), transferField, blocks)
	return o
}

func (f *freeing) start(order *freeOrder) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.running == maxFreeing || f.ctx.Err() != nil {
		return
	}
	f.running++
	go func() {
		ctx, cancel := context.WithTimeout(f.ctx, freeTimeout)
		defer cancel()
		order.run(ctx)
		f.mu.Lock()
		defer f.mu.Unlock()
		f.running--
	}()
}

func (f *freeing) busy() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.running > 0
}

// Close gives the background work a moment to finish, and then ends it.
func (p *Proxy) Close() {
	defer p.freeing.stop()
	for began := time.Now(); p.freeing.busy() && time.Since(began) < freeFarewell; {
		pause.For(p.freeing.ctx, 10*time.Millisecond)
	}
}

// run asks the request's own decoder first, and others only if that one is dead. A frozen one uses up
// the time, as it must: it may yet read the blocks when it thaws.
func (o *freeOrder) run(ctx context.Context) {
	if !pause.For(ctx, o.delay) || o.prefiller.Conns.Reach(ctx) != nil || o.ask(ctx, o.decoder, o.rank) { // A dead prefiller has nothing to free.
		return
	}
	calls, build := 1, o.prefiller.Pairing().Build
	for _, w := range o.proxy.Fleet.Workers() {
		pairing := w.Pairing()
		if w == o.prefiller || w == o.decoder || !pairing.Role.Decodes() || build.Conflict(&pairing.Build) != "" {
			continue
		}
		if status := w.Status(); status.State != health.Ready || !slices.Contains(status.Models, o.model) {
			continue
		}
		if calls++; calls > maxFreeCalls || ctx.Err() != nil || o.ask(ctx, w, 0) {
			return
		}
	}
}

// ask reports whether a decoder has taken the order.
func (o *freeOrder) ask(ctx context.Context, w *fleet.Worker, rank uint32) bool {
	reply, err := w.Send(ctx, func(authorization string) upstream.Request {
		header := o.proxy.appendRequestHeader(nil, o.header, new(requestTrace), authorization, w.HeaderRank(rank), true)
		return upstream.Request{
			Method: http.MethodPost, Target: pathOf(o.api), Rank: rank, Once: o.taken == http.StatusOK,
			Header: appendLine(header, requestIDHeader, o.id), Body: o.body,
		}
	})
	if err != nil {
		return false
	}
	defer reply.Close()
	return reply.Status == o.taken
}
