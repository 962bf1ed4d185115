package routers

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// Model is the name under which every benchmark's model is served.
const Model = "m"

// The routers.
const (
	Stoker       = "stoker"
	Dynamo       = "dynamo"
	SMG          = "smg"
	VLLMRouter   = "vllm-router"
	VLLMRouterKV = "vllm-router-kv_aware"
	SGLangRouter = "sglang-router"
	// BareRelay copies bytes between TCP connections, and knows nothing of HTTP.
	BareRelay = "a bare TCP relay"
	// Direct is no router at all: the client takes the engines in turn.
	Direct = "direct"
	// OtherBuild is the Stoker at OtherBinary.
	OtherBuild = "other-build"
)

// OtherBinary is the path of another build of Stoker, to compare with.
var OtherBinary string

// A Router is a running router with engines of its own. Direct has no Process.
type Router struct {
	*Process
	Name, URL string
	Admin     string // the URL of Stoker's admin port
	closers   []func()
	direct    []string
	turn      atomic.Uint32
}

// NextURL returns where to send a request.
func (r *Router) NextURL() string {
	if r.direct == nil {
		return r.URL
	}
	return r.direct[int(r.turn.Add(1))%len(r.direct)]
}

// Start runs a router before n mock engines, and waits until it serves. Dynamo
// takes only its own workers, so it gets its mocker, with no delays.
func Start(name string, n int, config mock.Config) (*Router, error) {
	return start(name, func(r *Router, port string) error {
		if name == Dynamo {
			return r.startDynamo(port, n, config)
		}
		return r.startBeforeMocks(port, n, config)
	})
}

// StartBefore runs a router other than Dynamo before engines of the caller's.
func StartBefore(name string, urls []string) (*Router, error) {
	return start(name, func(r *Router, port string) error { return r.startBefore(port, urls, nil) })
}

// StartStoker runs Stoker before an engine of the caller's.
func StartStoker(worker string, flags ...string) (*Router, error) {
	return start(Stoker, func(r *Router, port string) error {
		return r.run(nil, append(r.stokerCommand(port, []string{worker}), flags...)...)
	})
}

func start(name string, run func(r *Router, port string) error) (*Router, error) {
	port := FreePort()
	r := &Router{Name: name, URL: "http://127.0.0.1:" + port, Admin: "http://127.0.0.1:" + FreePort()}
	err := run(r, port)
	if err == nil && name != Direct {
		err = r.awaitReply()
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

// Close ends the router and its engines.
func (r *Router) Close() {
	for _, end := range r.closers {
		end()
	}
	r.closers = nil
}

func (r *Router) run(env []string, command ...string) (err error) {
	r.Process, err = Spawn(strings.ReplaceAll(r.Name, " ", "-"), env, command...)
	if err == nil {
		r.closers = append([]func(){r.Kill}, r.closers...)
	}
	return err
}

func (r *Router) stokerCommand(port string, workers []string) []string {
	command := []string{"bin/stoker", "serve", "--listen", "127.0.0.1:" + port, "--admin", strings.TrimPrefix(r.Admin, "http://")}
	for _, url := range workers {
		command = append(command, "--worker", url)
	}
	return command
}

func python(peer, module string, args ...string) []string {
	return append([]string{filepath.Join(".cache", "peer-"+peer, "bin", "python"), "-m", module}, args...)
}

func (r *Router) startBeforeMocks(port string, n int, config mock.Config) error {
	config.Model = Model
	var urls, sources []string
	for range n {
		engine, err := mock.Start(config)
		if err != nil {
			return err
		}
		r.closers = append(r.closers, engine.Close)
		urls = append(urls, engine.URL())
		started := engine.Config()
		source := func(endpoint string) string {
			return engine.URL() + "=" + strings.Replace(endpoint, "*", "127.0.0.1", 1)
		}
		sources = append(sources, "--kv-event-source", source(started.Events[0]), "--kv-event-replay-source", source(started.Replay[0]),
			"--kv-event-block-size", strconv.Itoa(started.BlockSize))
	}
	return r.startBefore(port, urls, sources)
}

// startBefore takes the engines' URLs, and the flags that name their events to vllm-router.
func (r *Router) startBefore(port string, urls, sources []string) error {
	switch r.Name {
	case Direct:
		r.direct = urls
		return nil
	case BareRelay:
		return r.run([]string{bareVariable + "=127.0.0.1:" + port + " " + strings.Join(urls, " ")}, "/proc/self/exe")
	}
	peer := func(name, policy string, extra ...string) []string {
		args := []string{"--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", FreePort(), "--policy", policy, "--worker-urls"}
		return python(name, strings.ReplaceAll(name, "-", "_")+".launch_router", append(append(args, urls...), extra...)...)
	}
	return r.run(nil, map[string][]string{
		Stoker:       r.stokerCommand(port, urls),
		OtherBuild:   append([]string{OtherBinary}, r.stokerCommand(port, urls)[1:]...),
		SMG:          peer(SMG, "cache_aware", "--log-level", "warn", "--disable-tokenizer-autoload"),
		VLLMRouter:   peer(VLLMRouter, "cache_aware", "--log-level", "warning"),
		VLLMRouterKV: peer(VLLMRouter, "kv_aware", append(sources, "--log-level", "warning", "--kv-event-model", Model)...),
		SGLangRouter: peer(SGLangRouter, "cache_aware", "--log-level", "warn"),
	}[r.Name]...)
}

func (r *Router) startDynamo(port string, n int, config mock.Config) error {
	dir, err := os.MkdirTemp("", "dynamo")
	if err != nil {
		return err
	}
	r.closers = append(r.closers, func() { os.RemoveAll(dir) })
	model := filepath.Join(dir, "model")
	if err := os.CopyFS(model, os.DirFS(config.Tokenizer)); err != nil {
		return err
	}
	const modelConfig = `{"architectures":["Qwen3ForCausalLM"],"model_type":"qwen3","max_position_embeddings":262144,"vocab_size":151936,"bos_token_id":151643,"eos_token_id":151645}`
	if err := os.WriteFile(filepath.Join(model, "config.json"), []byte(modelConfig), 0o644); err != nil {
		return err
	}
	env := []string{
		"DYN_FILE_KV=" + filepath.Join(dir, "kv"), "DYN_LOG=warn",
		"DYN_TCP_RPC_HOST=127.0.0.1", "DYN_TCP_RESPONSE_STREAM_HOST=127.0.0.1", "DYN_EVENT_PLANE_HOST=127.0.0.1", "DYN_SYSTEM_HOST=127.0.0.1",
		"DYN_TOKENIZER_CACHE_BYTES=4294967296", // Room for every live conversation.
	}
	planes := []string{"--discovery-backend", "file", "--request-plane", "tcp", "--event-plane", "zmq"}
	mocker, err := Spawn("dynamo-mocker", env, python(Dynamo, "dynamo.mocker", append(planes,
		"--model-path", model, "--model-name", Model, "--num-workers", strconv.Itoa(n), "--speedup-ratio", "0",
		"--block-size", strconv.Itoa(config.BlockSize), "--num-gpu-blocks-override", strconv.Itoa(config.CacheTokens/config.BlockSize))...)...)
	if err != nil {
		return err
	}
	r.closers = append([]func(){mocker.Kill}, r.closers...)
	return r.run(env, python(Dynamo, "dynamo.frontend", append(planes,
		"--http-host", "127.0.0.1", "--http-port", port, "--router-mode", "kv", "--tokenizer", "fastokens")...)...)
}

// awaitReply waits for a chat to succeed, and then for the rest of the workers to register.
func (r *Router) awaitReply() error {
	const body = `{"model":"` + Model + `","max_tokens":1,"messages":[{"role":"user","content":"Hello"}]}`
	for deadline := time.After(3 * time.Minute); ; {
		if resp, err := http.Post(r.URL+"/v1/chat/completions", "application/json", strings.NewReader(body)); err == nil {
			_, _ = io.Copy(io.Discard, resp.Body)
			resp.Body.Close()
			if resp.StatusCode == http.StatusOK {
				time.Sleep(2 * time.Second)
				return nil
			}
		}
		select {
		case <-r.exited:
			return fmt.Errorf("%s ended; see %s", r.Name, r.log)
		case <-deadline:
			return fmt.Errorf("%s did not start to serve; see %s", r.Name, r.log)
		case <-time.After(200 * time.Millisecond):
		}
	}
}
