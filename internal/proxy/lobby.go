package proxy

import (
	"net/http"
	"runtime"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// A lobby keeps the requests that yield from filling the front door, where any other would then be refused.
// They may have half of its connections. Their bodies may take an eighth of the memory for bodies, which leaves others
// room to hold replies and to migrate. A further one stays unread in its socket until it fits.
type lobby struct {
	open     atomic.Int64
	mostOpen int64
	memory   *semaphore.Weighted
	size     int64
	// hashing lets them have half of the CPUs, so that another request never finds a flood ahead of it there.
	hashing *semaphore.Weighted
}

func newLobby(cfg *Config) *lobby {
	size, cpus := cfg.MaxBodyMemory/8, int64(runtime.GOMAXPROCS(0)+1)/2
	return &lobby{mostOpen: int64(cfg.MaxConnections+1) / 2, memory: semaphore.NewWeighted(size), size: size, hashing: semaphore.NewWeighted(cpus)}
}

// yields reports whether a request of this class takes only what others leave.
func (x *exchange) yields(class string, priority int) bool {
	if x.gateway != nil || !x.proxy.Rules.Waits(class) { // A gateway has sent the body already, on a connection that others share.
		return false
	}
	if api := x.endpoint.api; api == prompt.Other || api == prompt.Embeddings || x.r.PathValue("response") != "" { // These never queue.
		return false
	}
	if asked, err := strconv.Atoi(x.r.Header.Get(priorityHeader)); err == nil && x.caller.mayPrioritize() {
		priority = asked
	}
	return priority < 0
}

// readYielding reads the body of a request that yields, once the lobby has room for it.
func (x *exchange) readYielding(priority int) *failure {
	p, l := x.proxy, x.proxy.lobby
	x.inLobby = true
	if l.open.Add(1) > l.mostOpen && l.mostOpen > 0 {
		f := fail(http.StatusTooManyRequests, "queue_full", "classes that wait are at their limit of %d requests, which is half of --max-connections", l.mostOpen)
		f.retryAfter = 5 * time.Second
		return f
	}
	length := x.r.ContentLength
	if length > p.MaxBody {
		return p.tooLarge()
	} else if length < 0 {
		length = p.MaxBody
	}
	room := min(length, l.size)
	if !l.memory.TryAcquire(room) {
		if l.memory.Acquire(x.r.Context(), room) != nil {
			return interrupted(x.r.Context())
		}
		// The wait was not the client's doing. If the connection has closed, the read says so.
		_ = http.NewResponseController(x.out.w).SetReadDeadline(time.Now().Add(access.RequestTimeout))
	}
	f := x.body.read(p, x.r, priority)
	x.body.meter.lobbied = min(room, x.body.meter.bytes)
	l.memory.Release(room - x.body.meter.lobbied)
	return f
}
