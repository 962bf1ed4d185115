//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/admin"
)

// engineCore returns the id of the process in which a vLLM computes.
func engineCore(t *testing.T, engine server) int {
	out, err := exec.Command("pgrep", "-g", strconv.Itoa(engine.cmd.Process.Pid), "-f", "VLLM::EngineCore").Output()
	pid, _ := strconv.Atoi(strings.TrimSpace(string(out)))
	if pid <= 0 {
		t.Fatalf("the engine's core was not found: %q, %v", out, err)
	}
	return pid
}

func TestAVLLMThatPassesItsChecksAndServesNobody(t *testing.T) {
	victim, spare := startVLLM(t, nil), startVLLM(t, nil)
	victim.awaitHealth(t)
	spare.awaitHealth(t)
	r := startRouter(t, 2, "--worker", victim.url, "--worker", spare.url, "--policy", "round-robin")
	id, core := strings.TrimPrefix(victim.url, "http://"), engineCore(t, victim)
	state := func() admin.Worker {
		workers := r.workers()
		return workers[slices.IndexFunc(workers, func(w admin.Worker) bool { return w.ID == id })]
	}
	asked := 0
	ask := func(t *testing.T) (worker string) {
		asked++
		_, header := post(t, r.url+"/v1/completions", nil, object{"model": model, "prompt": fmt.Sprint(asked, " and then"), "max_tokens": 4})
		return header.Get("X-Stoker-Worker")
	}
	for range 12 {
		ask(t)
	}
	signal := func(s syscall.Signal) func() error { return func() error { return syscall.Kill(core, s) } }
	control := func(path string) func() error {
		return func() error { return call(http.MethodPost, victim.url+path, nil) }
	}
	for _, c := range []struct {
		name, state, problem string
		cause, mend          func() error
	}{
		{"its core is stopped", "ejected", "delivered no token", signal(syscall.SIGSTOP), signal(syscall.SIGCONT)},
		{"paused", "down", "paused", control("/pause"), control("/resume")},
		{"asleep", "down", "asleep", control("/sleep?level=0"), control("/wake_up")},
	} {
		t.Run(c.name, func(t *testing.T) {
			if err := c.cause(); err != nil {
				t.Fatal(err)
			}
			mend := sync.OnceValue(c.mend)
			defer mend() //nolint:errcheck // It is checked below, unless the test has failed.
			began := time.Now()
			for range 4 {
				if ask(t) == id {
					t.Error("it served a request")
				}
			}
			t.Logf("four requests were served in %v", time.Since(began))
			if w := state(); string(w.State) != c.state || !strings.Contains(w.Problem, c.problem) {
				t.Errorf("it is %s: %s", w.State, w.Problem)
			}
			if err := call(http.MethodGet, victim.url+"/health", nil); err != nil {
				t.Errorf("its health check shows the fault: %v", err)
			}
			if err := mend(); err != nil {
				t.Fatal(err)
			}
			began = time.Now()
			r.await(t, "its return", func() bool { return ask(t) == id })
			t.Logf("it served again after %v", time.Since(began))
			r.await(t, "its full share", func() bool { return !state().Recovering })
		})
	}
}
