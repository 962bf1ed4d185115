package store

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store/follow"
	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

func TestLoadSpeedsReachAFollower(t *testing.T) {
	dir := must(os.MkdirTemp("", "speeds")) // A socket's path must be short.
	defer os.RemoveAll(dir)
	s, socket, described := open(t, pagesConfig(8, 0, nil)), filepath.Join(dir, "s"), engineOf("m", pageSize)
	described.BlockTokens = 16
	session, listener := must(s.Hello(described)), must(Listen(socket))

	reports := make(chan [2]float64, 8)
	follower := follow.New(engine.Spec{ID: "m", Store: socket}, 1, func([]kv.Event) {}, nil)
	follower.OnReport(func(s gauge.Store) {
		if s.Host > 0 {
			reports <- [2]float64{s.Host, s.Disk}
		}
	})
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() { s.Serve(ctx, listener) })
	running.Go(func() { follower.Run(ctx) })
	testenv.Await(t, "a watcher", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return len(s.watchers) == 1
	})

	s.mu.Lock()
	s.diskSpeed.add(10*pageSize, time.Second)
	s.mu.Unlock()
	session.Copied(100*pageSize, time.Second)
	testenv.Await(t, "a report", func() bool { return len(reports) == 1 })
	equal(t, "tokens a second from host and from disk", <-reports, [2]float64{1600, 160})
}
