package main_test

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/store/object/s3test"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// TestTheBinary uses Stoker as an operator does: real processes, each under a cap on memory and CPU time.
// It builds the program, unless STOKER_TEST_BINARY has the absolute path of one.
func TestTheBinary(t *testing.T) {
	program := binary(os.Getenv("STOKER_TEST_BINARY"))
	if program == "" {
		program = binary(filepath.Join(t.TempDir(), "stoker"))
		build := exec.Command("go", "build", "-o", string(program), ".")
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
		if out, err := build.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
	}
	for name, test := range map[string]func(*testing.T){
		"access/keys":             program.keys,
		"access/key file":         program.keyFile,
		"access/rate limits":      program.rateLimits,
		"access/salts":            program.salts,
		"access/stored responses": program.storedResponses,
		"access/admin ports":      program.adminPorts,
		"access/TLS":              program.tlsOnEverySide,
		"access/bad flags":        program.badFlags,
		"access/secrets":          program.secretsNeverShow,
		"limits/body size":        program.bodySize,
		"limits/bodies held":      program.bodiesHeld,
		"limits/promised bodies":  program.promisedBodies,
		"limits/costly bodies":    program.costlyBodies,
		"limits/costly at once":   program.costlyBodiesAtOnce,
		"limits/JSON depth":       program.jsonDepth,
		"limits/header size":      program.headerSize,
		"limits/slow clients":     program.slowClients,
		"limits/connections":      program.connections,
		"limits/event size":       program.eventSize,
		"limits/template work":    program.templateWork,
		"limits/label values":     program.labelValues,
		"limits/admin bodies":     program.adminBodies,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t)
		})
	}
}

type binary string

// A process is a running command, with a client for it.
type process struct {
	t             *testing.T
	url, adminURL string
	client        *http.Client

	mu     sync.Mutex
	output bytes.Buffer
}

func (p *process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(b)
}

func (p *process) log() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// start runs a command, with a log at the debug level, and waits until it listens.
// The test fails if the process does not last, within this many MiB of heap and a minute of CPU.
func (b binary) start(t *testing.T, mebibytes int, args ...string) *process {
	t.Helper()
	p := &process{t: t}
	p.trust(nil)
	caps := fmt.Sprintf(`ulimit -d %d; ulimit -t 60; exec "$0" "$@"`, mebibytes<<10)
	command := exec.Command("sh", append([]string{"-c", caps, string(b), "--log-level=debug", "--log-format=json"}, args...)...)
	command.Env = append(os.Environ(), "GOMAXPROCS=2", "HF_HUB_OFFLINE=1") // Each thread's stack counts against the cap.
	command.Env = append(command.Env, s3test.Env...)
	command.Stdout, command.Stderr = p, p
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = command.Process.Kill() // It may have died already, which the status shows.
		_ = command.Wait()
		if command.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
			t.Errorf("stoker %s ended by itself: %v", args[0], command.ProcessState)
		}
		if t.Failed() {
			t.Logf("%.3000s", p.log())
		}
	})
	p.await("the process to listen", func() bool {
		started := gjson.Get(p.log(), `..#(msg%"s*ing")#|#(admin)`)
		p.url, p.adminURL = started.Get("url").Str, started.Get("admin").Str
		return started.Exists() || gjson.Get(p.log(), `..#(msg="agent started")`).Exists()
	})
	return p
}

// serve starts a router, and waits until a worker is ready.
func (b binary) serve(t *testing.T, mebibytes int, flags ...string) *process {
	t.Helper()
	p := b.start(t, mebibytes, append([]string{"serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"}, flags...)...)
	p.awaitLog("worker ready")
	return p
}

func (p *process) trust(secure *tls.Config) {
	p.client = &http.Client{Timeout: 3 * time.Minute, Transport: &http.Transport{TLSClientConfig: secure}}
	p.t.Cleanup(p.client.CloseIdleConnections)
}

// await waits for a condition, and fails at once if the process has ended with an error.
func (p *process) await(what string, done func() bool) {
	p.t.Helper()
	testenv.Await(p.t, what, func() bool {
		ok := done()
		if !ok && strings.Contains("\n"+p.log(), "\nstoker: ") {
			p.t.Fatalf("the process failed while the test waited for %s", what)
		}
		return ok
	})
}

func (p *process) awaitLog(text string) {
	p.t.Helper()
	p.await("the log to say "+text, func() bool { return strings.Contains(p.log(), text) })
}

// A reply with the status 0 has an error for its body.
type reply struct {
	status int
	header http.Header
	body   string
}

// send makes a request. Headers come as name, value pairs.
func (p *process) send(method, url string, body io.Reader, headers ...string) reply {
	request, err := http.NewRequestWithContext(p.t.Context(), method, url, body)
	if err != nil {
		return reply{body: err.Error()}
	}
	request.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		if request.Header.Set(headers[i], headers[i+1]); headers[i] == "Host" {
			request.Host = headers[i+1]
		}
	}
	response, err := p.client.Do(request)
	if err != nil {
		return reply{body: err.Error()}
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body) // A cut reply is shown as far as it came.
	return reply{response.StatusCode, response.Header, string(text)}
}

func (p *process) chat(body string, headers ...string) reply {
	return p.send(http.MethodPost, p.url+chatPath, strings.NewReader(body), headers...)
}

func (p *process) admin(path string, headers ...string) reply {
	return p.send(http.MethodGet, p.adminURL+path, nil, headers...)
}

// want checks a reply's status, and that its body holds a text.
func (p *process) want(got reply, status int, text string) {
	p.t.Helper()
	if got.status != status || !strings.Contains(got.body, text) {
		p.t.Errorf("got %d %.300s, want %d with %q", got.status, got.body, status, text)
	}
}

// metric returns the value of one series, or -1.
func (p *process) metric(series string) float64 {
	_, rest, _ := strings.Cut(p.admin("/metrics").body, "\n"+series+" ")
	text, _, _ := strings.Cut(rest, "\n")
	if value, err := strconv.ParseFloat(text, 64); err == nil {
		return value
	}
	return -1
}

const chatPath = "/v1/chat/completions"

func chat(text string) string {
	return `{"max_tokens":2,"messages":[{"role":"user","content":"` + text + `"}]}`
}

// newEngine returns a plain OpenAI server, not yet started, which hands every generation to generate.
func newEngine(t *testing.T, generate http.HandlerFunc) *httptest.Server {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"object":"list","data":[{"id":%q,"object":"model"}]}`, builtin.Model)
	})
	mux.HandleFunc("POST /v1/", generate)
	mux.HandleFunc("/", http.NotFound)
	engine := httptest.NewUnstartedServer(mux)
	t.Cleanup(func() { engine.CloseClientConnections(); engine.Close() })
	return engine
}

// countBytes answers with the size of the request.
func countBytes(w http.ResponseWriter, r *http.Request) {
	n, _ := io.Copy(io.Discard, r.Body)
	fmt.Fprintf(w, `{"bytes":%d}`, n)
}

// counter starts an engine that counts bytes, and returns the flag that names it.
func counter(t *testing.T) string {
	engine := newEngine(t, countBytes)
	engine.Start()
	return "--worker=" + engine.URL
}
