package server_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func (r *rig) wantAdmin(method, path string, status int, text string) {
	r.t.Helper()
	if got := r.do(method, r.AdminURL+path, nil); got.status != status || !strings.Contains(got.body, text) {
		r.t.Fatalf("%s %s: %d %s", method, path, got.status, got.body)
	}
}

// drainAndUndrain undoes one drain while it waits for a stream, and another after the worker has left.
func (r *rig) drainAndUndrain(engine *mock.Server) {
	r.t.Helper()
	worker := id(engine.URL())
	r.awaitState(worker, "ready")
	r.wantAdmin(http.MethodPost, "/undrain/"+worker, 200, `"ready"`)
	finish := r.pausedStream(engine)
	r.wantAdmin(http.MethodDelete, "/workers/"+worker, 202, `"draining"`)
	r.wantAdmin(http.MethodPost, "/undrain/"+worker, 200, worker)
	finish()
	r.awaitState(worker, "ready")
	r.await("the stream's end", func() bool { return r.inFlight() == 0 })
	r.wantAdmin(http.MethodDelete, "/workers/"+worker, 200, `"removed"`)
	r.wantAdmin(http.MethodPost, "/undrain/"+worker, 200, worker)
	r.awaitState(worker, "ready")
	r.ok(chatPath, chat("hello"))
}

func TestUndrainingAWorkerFromAFlag(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 1, mock.Config{})
	r := start(t, urls)
	r.drainAndUndrain(engines[0])
	r.wantAdmin(http.MethodPost, "/undrain/other", 404, "no worker with this id")
}

func TestAnUndrainedWorkerStillFollowsItsFile(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 2, mock.Config{})
	r, list := startListed(t, urls[0])
	r.drainAndUndrain(engines[0])
	list(urls[1])
	r.awaitState(id(urls[0]), "")
	r.wantAdmin(http.MethodPost, "/undrain/"+id(urls[0]), 409, "no longer lists it")
}

func TestAnUndrainedWorkerStillFollowsItsAgent(t *testing.T) {
	t.Parallel()
	engines, urls := startMocks(t, 1, mock.Config{})
	r := startCold(t, nil, func(c *server.Config) { c.Bus.Listen = "127.0.0.1:0" })
	agent := startAgent(t, r.Bus.URL(), urls[0])
	r.awaitState(id(urls[0]), "ready")
	held := chat(words(1, 200))
	r.store(held, id(urls[0]))
	r.drainAndUndrain(engines[0])
	r.await("the agent's index", func() bool { return r.cached(held, id(urls[0])).Device >= 192 })
	agent.Drain(t.Context())
	r.awaitState(id(urls[0]), "")
	r.wantAdmin(http.MethodPost, "/undrain/"+id(urls[0]), 409, "has withdrawn it")
}
