package main

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

var built string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "faults")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	built = filepath.Join(dir, "stoker")
	build := exec.Command("go", "build", "-o", built, "../../cmd/stoker")
	build.Env = append(os.Environ(), "CGO_ENABLED=0") // As make build has it, so that its work is reused.
	if output, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, output))
	}
	m.Run()
}

// testSite shows the end of each router's log if the test fails.
func testSite(t *testing.T) site {
	s := site{binary: built, logs: t.TempDir()}
	t.Cleanup(func() {
		logs, _ := filepath.Glob(filepath.Join(s.logs, "*router*"))
		for _, path := range logs {
			if text, _ := os.ReadFile(path); t.Failed() {
				t.Logf("%s:\n%s", filepath.Base(path), text[max(len(text)-8000, 0):])
			}
		}
	})
	return s
}

func TestChaos(t *testing.T) {
	t.Parallel()
	for name, viaAgents := range map[string]bool{"directly": false, "behind agents": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := &chaos{site: testSite(t), seed: *seed, requests: 500, clients: 12, faults: faults, longestFault: 4 * time.Second, viaAgents: viaAgents}
			if _, err := c.run(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
}

// To save time, only one fleet and two faults are tried.
func TestChaosWithRoles(t *testing.T) {
	t.Parallel()
	few := slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return f.name != "killed" && f.name != "drained" })
	c := &chaos{site: testSite(t), seed: *seed, requests: 200, clients: 24, faults: few, split: splits["chaos-split"]}
	if _, err := c.run(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestRollout(t *testing.T) {
	t.Parallel()
	for name, viaAgents := range map[string]bool{"directly": false, "behind agents": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := &rollout{site: testSite(t), seed: *seed, streams: 300, clients: 48, viaAgents: viaAgents}
			if _, err := r.run(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestFaultShutdown(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	r, err := testSite(t).start(ctx, layout{name: "shutdown", engines: 1, routers: 1, routerFlags: "--shutdown-grace 1m --shutdown-delay 100ms"})
	if err != nil {
		t.Fatal(err)
	}
	defer r.close()
	engine, router, client := r.engines[0], r.routers[0], newClient()
	defer client.CloseIdleConnections()
	var calls sync.WaitGroup
	defer calls.Wait()
	send := func(n, promptTokens, tokens int) {
		for i := range n {
			calls.Go(func() {
				q := question{prompt: words(uint64(promptTokens+i), promptTokens), tokens: tokens, chat: true, stream: true}
				if a, err := q.ask(ctx, client, router.address); err != nil || len(strings.Fields(a.text)) != tokens {
					t.Errorf("got %d of %d tokens: %v", len(strings.Fields(a.text)), tokens, err)
				}
			})
		}
	}
	awaitMetric := func(name string, least float64) {
		if err := await(ctx, name, func() bool { metrics, _ := router.metrics(ctx); return metrics[name] >= least }); err != nil {
			t.Error(err)
		}
	}
	send(10, 20, 500)
	awaitMetric("stoker_time_to_first_token_seconds_count", 10)
	// The engine stands still, so that the rest queue behind a long prompt however slow this machine is.
	engine.signal(syscall.SIGSTOP)
	blocking, hangUp := context.WithCancel(ctx)
	defer hangUp()
	calls.Go(func() {
		_, _ = question{prompt: words(0, 200_000), tokens: 1, stream: true}.ask(blocking, client, router.address)
	})
	awaitMetric("stoker_worker_in_flight_requests", 11)
	send(5, 2000, 10)
	awaitMetric("stoker_queue_requests", 5)

	router.signal(syscall.SIGTERM)
	if err := await(ctx, "/health to fail", func() bool {
		return status(ctx, http.MethodGet, router.address+"/health", "") == http.StatusServiceUnavailable
	}); err != nil {
		t.Error(err)
	}
	hangUp()
	engine.signal(syscall.SIGCONT)
	if <-router.exited; !router.cmd.ProcessState.Success() {
		t.Errorf("the router ended with %v", router.cmd.ProcessState)
	}
}
