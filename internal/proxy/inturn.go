package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

const (
	transferField = "kv_transfer_params"
	// lease is how long vLLM keeps blocks that no decoder has asked for. A read after that gets other
	// blocks, and no error. A decoder renews the lease while it has the request.
	lease = 30 * time.Second
	// linger is how long the halves go on after their client has left. A prefiller that is hung up on just as it
	// finishes keeps blocks that nobody knows of, and so does one whose decoder has yet to ask for them to be pushed.
	linger = 250 * time.Millisecond
	// unheardLimit leaves a decoder time to notice that it has been hung up on before the lease ends.
	unheardLimit = lease * 2 / 3
)

var (
	errNoBlocks = errors.New("the prefiller did not say where its blocks are; does it run the NIXL connector?")
	errStale    = errors.New("half of the lease on the prefiller's blocks had passed")
)

// inTurn is vLLM's flow. The prefiller writes one token, keeps the prompt's blocks, and says where they
// are. The decoder is then given that. It pulls the blocks or has them pushed, and cannot tell whose they are.
type inTurn struct {
	*relay
	// blocks is the decoder's transfer field, or empty until the prefiller has answered, at answeredAt.
	blocks     string
	answeredAt time.Time
	// pushes says that the prefiller writes the blocks, where others let the decoder read them. Asked says that the decoder's turn has come.
	pushes, asked bool
	// responseID is that of a Responses reply, as JSON.
	responseID string
	// cached and written are the prefiller's counts, or -1.
	cached, written int
	// hidden says that the reply may show nothing for long after its first token.
	hidden bool
	// stopWatch ends the wait for a sign of the blocks. It is nil while there is none.
	stopWatch context.CancelFunc
}

func (t *inTurn) begin(request *prompt.Request, prefill *leg) ([]prompt.Field, *attemptError) {
	// To push blocks, vLLM pairs the halves by their ids. Releases differ in which id that is.
	t.id = t.trace.engineID()
	prefill.id, t.hidden = t.id, request.HidesReasoning()
	var both []prompt.Field
	if request.API == prompt.Responses { // This route ignores the header.
		t.responseID = `"resp_` + string(appendRandom(appendRandom(nil))) + `"`
		both = append(both, prompt.Field{Name: "request_id", Value: t.responseID})
	}
	ask := prompt.Field{Name: transferField, Value: fmt.Sprintf(`{"do_remote_decode":true,"do_remote_prefill":false,"transfer_id":%q}`, t.id)}
	body := t.proxy.edited(request, slices.Concat(request.Disarming(), unstreamed, oneToken(request), both, []prompt.Field{ask})...)
	prefill.span = t.trace.beginAttempt(t.r, prefill.worker, prefill.reservation, prefillHalf)
	h, e := t.prefill(prefill, body, lease/2)
	if e != nil {
		if clientsMistake(e.status) { // It may be about the router's own fields.
			e.prefiller, e.unpaired = false, true
		}
		return nil, e
	}
	defer h.drop()
	t.answeredAt, t.blocks = prefill.answeredAt, blocksOf(view(h.data), t.id)
	t.pushes = gjson.Get(t.blocks, "transfer_mode").Str == "push"
	switch {
	case t.r.Context().Err() != nil:
		return nil, &attemptError{cause: context.Canceled, prefiller: true}
	case t.blocks == "":
		return nil, &attemptError{cause: errNoBlocks, unpaired: true}
	}
	usage := usageOf(request.API, h)
	t.cached, t.written, t.movedAt = usage.Cached, usage.Written, time.Now()
	expected := t.attempt.Prefill.Done(t.movedAt, usage.Cached)
	if t.movedAt.Sub(t.answeredAt) > lease/2 {
		return nil, &attemptError{cause: errStale, unpaired: true}
	}
	t.asked = true
	t.watch(dispatch.HandoverTimeout(expected), !request.Stream || t.hidden && request.API == prompt.Responses)
	return append(both, prompt.Field{Name: transferField, Value: t.blocks}), nil
}

// oneToken returns the fields that make a prefiller stop after the prompt.
func oneToken(request *prompt.Request) []prompt.Field {
	if request.API == prompt.Responses {
		return []prompt.Field{{Name: "max_output_tokens", Value: "1"}, {Name: "store", Value: "false"}}
	}
	return []prompt.Field{{Name: "max_tokens", Value: "1"}, {Name: "max_completion_tokens"}, {Name: "min_tokens"}}
}

// blocksOf returns the transfer field of a prefiller's reply, with the attempt's id added. It
// returns "" if that lacks something without which a decoder would die or wait for ever.
func blocksOf(reply, id string) string {
	params := gjson.Get(reply, transferField)
	if !params.IsObject() || !gjson.Valid(params.Raw) || params.Get("do_remote_prefill").Type != gjson.True || !params.Get("remote_block_ids.0").Exists() {
		return ""
	}
	for _, name := range []string{"remote_engine_id", "remote_request_id", "remote_host", "remote_port"} {
		if params.Get(name).Type == gjson.Null {
			return ""
		}
	}
	blocks, _ := sjson.Set(params.Raw, "transfer_id", id) // It cannot fail for a valid object.
	return blocks
}

// watch gives the decoder up if it is stuck after the timeout, or if the lease is running out and it may not have the request.
// Unseen says that the reply would not show the end of its wait for the blocks.
func (t *inTurn) watch(timeout time.Duration, unseen bool) {
	reservation, since := t.attempt.Reservation, t.answeredAt
	t.stopWatch = t.pair.watch(min(timeout, unheardLimit), func(now time.Time) bool {
		return now.Sub(since) >= unheardLimit && reservation.Unheard() || now.Sub(since) >= timeout && reservation.Stuck(now, unseen)
	})
}

// waiting reports whether the decoder is watched. It is false for a relay that is not in turn.
func (t *inTurn) waiting() bool { return t != nil && t.stopWatch != nil }

// endWatch is called when the transfer is over, though it may have failed.
func (t *inTurn) endWatch() {
	if t.waiting() {
		t.stopWatch()
		t.stopWatch = nil
	}
}

// unproven reports whether any error of the decoder's may still be the split's doing. It is false for a relay that is not in turn.
func (t *inTurn) unproven() bool { return t != nil && !t.reader.generating && !t.pair.arrived.Load() }

// mend puts in the prefiller's counts of its cache. The decoder's own take every block that it was sent for a hit.
func (t *inTurn) mend(data string) (string, *attemptError) {
	return dialect.Recount(t.reader.API, data, t.cached, t.written), nil
}

// reachedCore reports whether the decoder may have asked for the blocks.
func (t *inTurn) reachedCore(e *attemptError) bool {
	refused := e != nil && (e.answered() && !e.errored() || errors.Is(e.cause, upstream.ErrUnreachable) || errors.Is(e.cause, upstream.ErrExhausted))
	return t.asked && !refused
}

func (t *inTurn) end(e *attemptError) *attemptError {
	t.endWatch()
	unproven := t.unproven() && (!t.reader.ended || t.reader.failure != 0)
	if reached := t.reachedCore(e); unproven && t.blocks != "" && time.Since(t.answeredAt) < lease && (!t.pushes || !reached) {
		t.proxy.freeing.start(t.freeOrder(reached))
	}
	if left := t.pair.leftAt.Load(); left != nil { // The client did not wait through that silence.
		t.movedAt = t.movedAt.Add(time.Since(*left))
	}
	switch {
	case e == nil || e.prefiller || e.unpaired || t.r.Context().Err() != nil:
	case errors.Is(context.Cause(t.pair.ctx), errStuck):
		e.cause, e.unpaired = errStuck, true
	case !unproven:
	case e.answered():
		e.unpaired = e.errored() || clientsMistake(e.status)
	case t.reader.heard: // After a failed transfer, vLLM breaks off a Responses stream.
		_, cut := errors.AsType[*upstream.CutError](e.cause)
		e.unpaired = !cut && !errors.Is(e.cause, net.ErrClosed)
	}
	return e
}
