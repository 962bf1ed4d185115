package proxy

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// secondOpinion is how long an error from one half waits for news of the other, whose death may be its cause.
const secondOpinion = 50 * time.Millisecond

var errPrefillFailed = errors.New("the prefiller has failed")

// atOnce is SGLang's flow. Both halves are sent together, and meet in a room at the prefiller's bootstrap
// port. Either waits minutes for the other, so when one fails both are closed.
type atOnce struct {
	*relay
	// done is closed when the prefill half has ended, and is nil if that never began.
	// Until then, answer and failure belong to its goroutine.
	done    chan struct{}
	answer  *hold // Kept only for echo.
	failure *attemptError
	// stopWatch ends the wait for the halves to meet.
	stopWatch func()
	// echoes says that the reply lacks the log probabilities of its prompt, which echo then holds.
	echoes bool
	echo   *dialect.Echo
}

func (a *atOnce) begin(request *prompt.Request, prefill *leg) ([]prompt.Field, *attemptError) {
	host, port := prefill.worker.Bootstrap()
	// A list of prompts takes the rooms that follow, which must fit in 63 bits too.
	both := []prompt.Field{{Name: "bootstrap_host", Value: prompt.Quote(host)}, {Name: "bootstrap_room", Value: strconv.FormatUint(rand.Uint64N(1<<63-1<<32), 10)}}
	if port != 0 {
		both = append(both, prompt.Field{Name: "bootstrap_port", Value: strconv.Itoa(port)})
	}
	both = append(both, rankField("disagg_prefill_dp_rank", prefill)...)
	body := a.proxy.edited(request, slices.Concat(request.Disarming(), unstreamed, both, rankField("routed_dp_rank", prefill))...)
	a.id = a.trace.engineID()
	prefill.id, prefill.span = a.id, a.trace.beginAttempt(a.r, prefill.worker, prefill.reservation, prefillHalf)
	a.echoes, a.done = request.EchoesLogprobs(), make(chan struct{})
	a.stopWatch = a.pair.watch(dispatch.HandoverTimeout(0), a.attempt.Unmet())
	go a.drain(prefill, body, a.endpoint.api, a.echoes)
	return append(both, rankField("routed_dp_rank", &a.leg)...), nil
}

// rankField names a half's rank, if its worker has several.
func rankField(name string, l *leg) []prompt.Field {
	if rank := l.worker.HeaderRank(l.reservation.Rank); rank >= 0 {
		return []prompt.Field{{Name: name, Value: strconv.Itoa(rank)}}
	}
	return nil
}

// drain carries the prefill half, and closes the decoder's if that fails while it matters.
func (a *atOnce) drain(prefill *leg, body *counted, api prompt.API, keep bool) {
	h, e := a.prefill(prefill, body, cmp.Or(a.proxy.StreamIdleTimeout, dispatch.DefaultIdleTimeout))
	a.stopWatch()
	a.failure = e
	if e == nil {
		a.attempt.Prefill.Done(time.Now(), usageOf(api, h).Cached)
		if keep {
			a.answer = h
		} else {
			h.drop()
		}
		close(a.done)
		return
	}
	answered := e.answered()
	close(a.done)
	if answered {
		pause.For(a.pair.ctx, secondOpinion)
	}
	if !a.pair.arrived.Load() {
		a.pair.cancel(errPrefillFailed)
	}
}

// mend puts the log probabilities of the prompt, which only the prefiller has, before those of the output.
func (a *atOnce) mend(data string) (string, *attemptError) {
	if !a.echoes || dialect.IsError(data) {
		return data, nil
	}
	if a.echo == nil {
		switch <-a.done; {
		case a.failure != nil:
			a.pair.cancel(errPrefillFailed)
			return "", &attemptError{cause: errPrefillFailed}
		case !a.answer.whole:
			return "", &attemptError{cause: errNoRoom}
		}
		a.echo = dialect.NewEcho(view(a.answer.data))
	}
	if data == "" && !a.request.Stream { // It is too large to hold.
		return "", &attemptError{cause: errNoRoom}
	}
	return a.echo.Mend(data), nil
}

func (a *atOnce) end(e *attemptError) *attemptError {
	if a.done == nil {
		return e
	}
	ctx, unproven := a.pair.ctx, e != nil && !a.pair.arrived.Load()
	if unproven && e.errored() {
		pause.OrWake(ctx, secondOpinion, a.done)
	}
	closedDecoder, prefilling, failed := errors.Is(context.Cause(ctx), errPrefillFailed), true, false
	select {
	case <-a.done:
		prefilling, failed = false, a.failure != nil
	default:
	}
	a.pair.cancel(nil)
	<-a.done
	if a.answer != nil {
		a.answer.drop()
	}
	other := a.failure
	switch {
	case e == nil, !unproven && !closedDecoder:
	case a.r.Context().Err() != nil:
		e.prefiller = prefilling || failed
	case errors.Is(context.Cause(ctx), errStuck):
		e.cause, e.unpaired = errStuck, true
	case failed && (closedDecoder && !e.answered() || e.errored() && !other.errored()):
		e, other = other, e
		// A prefiller errs when a transfer fails, too. With no other to take its place, it gets another try.
		if e.errored() && a.attempt.Prefill.Reservation.Alone {
			e.prefiller, e.unpaired = false, true
		}
	default:
		e.unpaired = e.errored()
	}
	other.drop()
	return e
}

// unmask corrects the status of SGLang's Responses route, which gives 400 for a failed transfer and the true status in its message.
func unmask(h *hold) {
	if h.Status == http.StatusBadRequest && strings.HasPrefix(gjson.Get(view(h.data), "error.message").Str, "500: ") {
		h.Status = http.StatusInternalServerError
	}
}

// passRefusal gives the client a prefiller's word that the request is wrong, which no other pair would do better than.
func (r *relay) passRefusal(e *attemptError) {
	defer e.drop()
	r.attempt.Prefill.Rejected(time.Now())
	r.finished = true
	if r.out.sent == nothing && e.refusal != nil {
		r.writeDocument(e.refusal)
		return
	}
	message := "the prefiller refused the request"
	if e.refusal != nil {
		text := view(e.refusal.data)
		message = cmp.Or(gjson.Get(text, "error.message").Str, gjson.Get(text, "message").Str, message)
	}
	r.out.refuse(fail(e.status, "invalid_request", "%s", message), r.body.sequence())
}
