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
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const (
	model         = "HuggingFaceTB/SmolLM2-135M-Instruct"
	vllmBlockSize = 32
	// startTimeout allows for vLLM's first start, which compiles its Python.
	startTimeout = 15 * time.Minute
)

// A process runs in its own group, and is killed with its children when the test ends.
type process struct {
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

func spawn(t *testing.T, env []string, path string, args ...string) *process {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), filepath.Base(path)+".log"))
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	p := &process{cmd: exec.Command(path, args...), log: log.Name(), exited: make(chan struct{})}
	p.cmd.Env = append(os.Environ(), env...)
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
			t.Logf("end of the output of %s:\n%s", filepath.Base(path), text[max(len(text)-4000, 0):])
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

// kvEvents returns the flag that makes vLLM publish on loopback, where it
// connects to a subscriber that binds.
func kvEvents(t *testing.T, replay bool) string {
	config := map[string]any{"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "tcp://127.0.0.1:" + testenv.Port(t)}
	if replay {
		config["replay_endpoint"] = "tcp://127.0.0.1:" + testenv.Port(t)
	}
	text, _ := json.Marshal(config)
	return "--kv-events-config=" + string(text)
}

// startVLLM starts an engine and does not wait for it. Later arguments override earlier ones.
func startVLLM(t *testing.T, env []string, args ...string) server {
	port := testenv.Port(t)
	env = append([]string{
		"PYTHONDONTWRITEBYTECODE=", "VLLM_NO_USAGE_STATS=1", "DO_NOT_TRACK=1", "VLLM_HOST_IP=127.0.0.1", "GLOO_SOCKET_IFNAME=lo",
		"VLLM_SERVER_DEV_MODE=1", "VLLM_CPU_OMP_THREADS_BIND=nobind", "OMP_NUM_THREADS=1", "VLLM_ENABLE_V1_MULTIPROCESSING=0",
		"VLLM_ENABLE_RESPONSES_API_STORE=1",
	}, env...)
	args = append([]string{
		"serve", model, "--host=127.0.0.1", "--port=" + port, "--dtype=float32", "--max-model-len=4096", "--enforce-eager",
		"--block-size=" + strconv.Itoa(vllmBlockSize), "--kv-cache-memory-bytes=600000000", "--gpu-memory-utilization=0.1",
		"--enable-prefix-caching", "--enable-prompt-tokens-details",
	}, args...)
	return server{spawn(t, env, testenv.Installed(t, "vllm", "bin", "vllm"), args...), "http://127.0.0.1:" + port}
}

func startLlamaCpp(t *testing.T) server {
	port := testenv.Port(t)
	return server{spawn(t, nil, testenv.Installed(t, "llama", "bin", "llama-server"),
		"--model", testenv.Installed(t, "smollm2.gguf"), "--alias", model, "--host", "127.0.0.1", "--port", port,
		"--ctx-size", "16384", "--parallel", "4", "--threads", "1", "--metrics", "--cache-ram", "512"), "http://127.0.0.1:" + port}
}

func stoker(t *testing.T, args ...string) *process {
	return spawn(t, nil, filepath.Join(testenv.Root(t), "bin", "stoker"), args...)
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
