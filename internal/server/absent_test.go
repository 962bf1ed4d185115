package server_test

import (
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestAModelStillExistsWhileItsOnlyEngineRestarts(t *testing.T) {
	_, others := startMocks(t, 1, mock.Config{})
	engines, urls := startStoppable(t, 1, mock.Config{Model: "rare"})
	b := bustest.Start(t)
	startAgent(t, b.URL, urls[0])
	r := start(t, others, joining(b.URL))
	r.awaitState(id(urls[0]), health.Ready)
	engines[0].Close()
	r.awaitState(id(urls[0]), "")
	for model, want := range map[string]int{"rare": 503, "never": 404} {
		if got := r.post(chatPath, with(chat("hello"), "model", model)); got.status != want {
			t.Errorf("%s: got %d %s, want %d", model, got.status, got.body, want)
		}
	}
}

func TestAnEngineThatIsListedAndHasAnAgentIsUsedOnce(t *testing.T) {
	_, urls := startMocks(t, 1, mock.Config{})
	b := bustest.Start(t)
	r := start(t, urls, joining(b.URL))
	startAgent(t, b.URL, urls[0])
	r.await("the advice", func() bool { return strings.Contains(r.log.String(), "to use the agent, remove that worker") })
	<-r.Fleet.Worker(id(urls[0])).Drain()
	r.await("the agent's worker", func() bool { return r.Roster.Stats().Workers == 1 })
	r.awaitState(id(urls[0]), health.Ready)
}
