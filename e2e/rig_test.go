//go:build e2e

// Package e2e tests bin/stoker as a process, in front of real engines. Run it with `make e2e`.
package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// startTimeout allows for an engine's first start, which compiles its Python.
const startTimeout = 15 * time.Minute

// A process runs in its own group, and is killed with its children when the test ends.
type process struct {
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

func spawn(t *testing.T, env []string, path string, args ...string) *process {
	t.Helper()
	return spawnIn(t, "", env, path, args...)
}

// spawnIn gives the process a working directory.
func spawnIn(t *testing.T, dir string, env []string, path string, args ...string) *process {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), filepath.Base(path)+".log"))
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	p := &process{cmd: exec.Command(path, args...), log: log.Name(), exited: make(chan struct{})}
	p.cmd.Dir, p.cmd.Env = dir, append(os.Environ(), env...)
	p.cmd.Stdout, p.cmd.Stderr = log, log
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() { _ = p.cmd.Wait(); close(p.exited) }()
	t.Cleanup(func() {
		p.kill()
		if t.Failed() {
			text := p.output()
			t.Logf("end of the output of %s:\n%s", filepath.Base(path), text[max(len(text)-16000, 0):])
		}
	})
	return p
}

func (p *process) kill() {
	select {
	case <-p.exited:
	default:
		_ = syscall.Kill(-p.cmd.Process.Pid, syscall.SIGKILL)
		<-p.exited
	}
}

func (p *process) signal(t *testing.T, signal syscall.Signal) {
	t.Helper()
	if err := p.cmd.Process.Signal(signal); err != nil {
		t.Fatal(err)
	}
}

func (p *process) output() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}

// await waits for a condition, and fails at once if the process ends.
func (p *process) await(t *testing.T, what string, done func() bool) {
	t.Helper()
	testenv.AwaitWithin(t, startTimeout, what, func() bool {
		if done() {
			return true
		}
		select {
		case <-p.exited:
			t.Fatalf("%s ended while the test waited for %s", p.cmd.Path, what)
		default:
		}
		return false
	})
}

// call makes a request with no body, and decodes a JSON reply into a non-nil result.
func call(method, url string, result any) error {
	req, err := http.NewRequest(method, url, nil)
	if err != nil {
		return err
	}
	resp, err := (&http.Client{Timeout: time.Minute}).Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s %s: %s", method, url, resp.Status)
	}
	if result == nil {
		return nil
	}
	return json.NewDecoder(resp.Body).Decode(result)
}

// A server is a process with an HTTP port.
type server struct {
	*process
	url string
}

func (s server) awaitHealth(t *testing.T) {
	t.Helper()
	s.await(t, s.url+"/health", func() bool { return call(http.MethodGet, s.url+"/health", nil) == nil })
}

func stokerPath(t *testing.T) string { return filepath.Join(testenv.Root(t), "bin", "stoker") }

func stoker(t *testing.T, args ...string) *process {
	return spawn(t, nil, stokerPath(t), args...)
}

type router struct {
	server
	admin string
}

// startRouter runs `stoker serve` and waits until the given number of workers are ready.
func startRouter(t *testing.T, workers int, args ...string) router {
	t.Helper()
	listen, control := "127.0.0.1:"+testenv.Port(t), "127.0.0.1:"+testenv.Port(t)
	r := router{server{stoker(t, append([]string{"serve", "--listen", listen, "--admin", control}, args...)...), "http://" + listen}, "http://" + control}
	r.await(t, "the workers", func() bool {
		return len(slices.DeleteFunc(r.workers(), func(w admin.Worker) bool { return w.State != "ready" })) == workers
	})
	return r
}

// workers returns nothing while the admin port does not answer.
func (r router) workers() []admin.Worker {
	var list struct{ Workers []admin.Worker }
	_ = call(http.MethodGet, r.admin+"/workers", &list)
	return list.Workers
}

// python runs a script of testdata and decodes the JSON that it prints.
func python(t *testing.T, result any, script string, args ...string) {
	t.Helper()
	cmd := exec.Command(testenv.Python(t), append([]string{filepath.Join("testdata", script)}, args...)...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err == nil {
		err = json.Unmarshal(out, result)
	}
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, &stderr)
	}
}
