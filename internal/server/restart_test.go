package server_test

import (
	"cmp"
	"testing"

	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// startStoppable is startMocks for engines that the test stops or restarts. Nothing else can take their ports.
func startStoppable(t *testing.T, n int, config mock.Config) (engines []*mock.Server, urls []string) {
	t.Helper()
	ranks := cmp.Or(config.Ranks, 1)
	for range n {
		config.Listen = "127.0.0.1:" + testenv.Port(t)
		config.Events, config.Replay = testenv.Endpoints(t, ranks), testenv.Endpoints(t, ranks)
		started, _ := startMocks(t, 1, config)
		engines, urls = append(engines, started[0]), append(urls, started[0].URL())
	}
	return engines, urls
}

// restartWith starts an engine again on its addresses, with other settings.
func restartWith(t *testing.T, old *mock.Server, edit func(*mock.Config)) *mock.Server {
	t.Helper()
	config := old.Config()
	edit(&config)
	old.Close()
	started, err := mock.Start(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(started.Close)
	return started
}
