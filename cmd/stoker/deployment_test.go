package main_test

import (
	"bytes"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A deployment is a router, an agent and a store, as real processes with every option on that
// adds a metric or a logged field. The router has served plain, retried and migrated requests.
type deployment struct {
	program              binary
	router, agent, store *process
	// engineURL is that of a mock engine which the router does not use.
	engineURL string
	traceFile string
}

// deploymentKey is both the router's API key and the admin token.
const deploymentKey = "key-of-the-deployment"

func deploy(t *testing.T) *deployment {
	dir, err := os.MkdirTemp("", "stoker") // The path of t.TempDir can be too long for a socket.
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	file := func(name, text string) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, []byte(text+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	collector := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(collector.Close)
	faulted := new(sync.Map)
	direct, reported := tappedEngine(t, faulted), tappedEngine(t, faulted)
	admin := []string{"--admin=127.0.0.1:0", "--admin-token-file=" + file("token", deploymentKey)}

	d := &deployment{program: buildProgram(t), engineURL: startEngine(t), traceFile: filepath.Join(dir, "trace")}
	d.router = d.program.serve(t, 1024, append(admin,
		"--workers-file="+file("workers", direct+",id=direct"), "--api-key-file="+file("keys", deploymentKey+",pin,priority"),
		"--bus-listen=127.0.0.1:0", "--record="+d.traceFile, "--access-log", "--otlp-endpoint="+collector.URL)...)
	bus := "--bus=" + gjson.Get(d.router.log(), `..#(msg="bus listening").url`).Str
	d.agent = d.program.start(t, 1024, "agent", bus, "--listen=127.0.0.1:0", "--worker="+reported+",id=reported,events=off")
	d.agent.adminURL = gjson.Get(d.agent.log(), `..#(msg="agent started").listen`).Str
	d.store = d.program.start(t, 1024, slices.Concat([]string{"store"}, admin, []string{
		bus, "--socket=" + filepath.Join(dir, "socket"), "--host-size=16MiB", "--disk-dir=" + filepath.Join(dir, "disk"), "--disk-size=64MiB",
		"--peer-listen=127.0.0.1:0",
		"--s3=http://127.0.0.1:" + testenv.Port(t) + "/absent",
	})...)

	d.awaitReady(t, "direct")
	d.awaitReady(t, "reported")
	faults := []string{"", "", "refuse", "cut"}
	for _, fault := range faults {
		d.router.want(d.generate("X-Fault", fault), http.StatusOK, "[DONE]")
	}
	testenv.Await(t, "the requests to be logged and recorded", func() bool {
		trace, _ := os.ReadFile(d.traceFile) // An error is one more reason to wait.
		return len(d.accessLog()) == len(faults) && bytes.Count(trace, []byte("\n")) == len(faults)
	})
	return d
}

// buildProgram builds the program, unless STOKER_TEST_BINARY has the absolute path of one.
func buildProgram(t *testing.T) binary {
	if path := os.Getenv("STOKER_TEST_BINARY"); path != "" {
		return binary(path)
	}
	path := filepath.Join(t.TempDir(), "stoker")
	build := exec.Command("go", "build", "-buildvcs=false", "-o", path, ".")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return binary(path)
}

func startEngine(t *testing.T) string { return startMock(t, mock.Config{}).URL() }

// tappedEngine starts a mock engine behind a relay, which names a request's headers in the reply's X-Engine-Got.
// A request with "X-Fault: refuse" gets 500, and one with "X-Fault: cut" half of its reply, unless faulted has that fault already.
func tappedEngine(t *testing.T, faulted *sync.Map) string {
	target, err := url.Parse(startEngine(t))
	if err != nil {
		t.Fatal(err)
	}
	relay := httputil.NewSingleHostReverseProxy(target)
	relay.ErrorLog, relay.FlushInterval = log.New(io.Discard, "", 0), -1
	relay.ModifyResponse = func(r *http.Response) error {
		r.Header["X-Engine-Got"] = slices.Collect(maps.Keys(r.Request.Header))
		fault := r.Request.Header.Get("X-Fault")
		if _, again := faulted.LoadOrStore(fault, true); again || fault == "" {
			return nil
		}
		defer r.Body.Close()
		body, err := io.ReadAll(r.Body)
		if fault == "refuse" {
			r.StatusCode, r.Body = http.StatusInternalServerError, http.NoBody
			r.Header.Del("Content-Length")
			return err
		}
		r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(body[:len(body)/2]), iotest.ErrReader(io.ErrUnexpectedEOF)))
		return err
	}
	server := httptest.NewServer(relay)
	t.Cleanup(server.Close)
	return server.URL
}

// processes returns the three processes by name.
func (d *deployment) processes() map[string]*process {
	return map[string]*process{"router": d.router, "agent": d.agent, "store": d.store}
}

func (d *deployment) awaitReady(t *testing.T, worker string) {
	testenv.Await(t, "the worker "+worker+" to be ready", func() bool {
		return gjson.Get(d.get(d.router, "/workers"), `workers.#(id="`+worker+`").state`).Str == "ready"
	})
}

// request sends a request with the key. Headers come as name, value pairs.
func (d *deployment) request(method, url, body string, headers ...string) reply {
	return d.router.send(method, url, strings.NewReader(body), bearer(deploymentKey, headers...)...)
}

// get returns the body of a route of the process's admin port.
func (d *deployment) get(p *process, path string) string {
	return d.request(http.MethodGet, p.adminURL+path, "").body
}

// generate streams a chat of several blocks through the router.
func (d *deployment) generate(headers ...string) reply {
	body := `{"stream":true,"stream_options":{"include_usage":true},"max_tokens":40,"messages":[{"role":"user","content":"` + strings.Repeat("the cat ", 200) + `"}]}`
	return d.request(http.MethodPost, d.router.url+chatPath, body, headers...)
}

func (d *deployment) accessLog() []gjson.Result {
	return gjson.Get(d.router.log(), `..#(msg="request")#`).Array()
}

// output runs a command to its end, and returns its standard output.
func (d *deployment) output(t *testing.T, input string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	command := exec.CommandContext(t.Context(), string(d.program), args...)
	command.Stdin, command.Stderr = strings.NewReader(input), &stderr
	out, err := command.Output()
	if err != nil {
		t.Errorf("stoker %s: %v\n%s", strings.Join(args, " "), err, &stderr)
	}
	return string(out)
}
