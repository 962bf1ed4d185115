//go:build e2e

package e2e

import (
	"bufio"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// The roles of a pair's engines, as a worker's spec and SGLang's flags name them.
const prefill, decode = "prefill", "decode"

// A half is an engine with a role.
type half struct {
	server
	role string
	// atOnce is set for SGLang, which gets both requests at once and states its own role.
	atOnce bool
}

// nixl returns the transfer configuration of an engine with a role.
func nixl(connector, role string) fields {
	return fields{"kv_connector": connector, "kv_role": map[string]string{prefill: "kv_producer", decode: "kv_consumer"}[role]}
}

// startHalf starts vLLM with NIXL's side channel on a port. It does not wait.
func (v vllm) startHalf(t *testing.T, role, port string, transfer fields, args ...string) half {
	host, device := "127.0.0.1", "lo"
	if v.on != nil {
		host, device = v.on.ip, "eth0"
	}
	v.env = []string{
		"PYTHONPATH=" + filepath.Join(testenv.Root(t), "python") + ":" + testenv.Installed(t, "nixl"),
		"UCX_TLS=tcp,self", "UCX_NET_DEVICES=" + device, "VLLM_NIXL_SIDE_CHANNEL_HOST=" + host, "VLLM_NIXL_SIDE_CHANNEL_PORT=" + port,
	}
	config, _ := json.Marshal(transfer)
	args = append(args, "--served-model-name=smol", "--kv-transfer-config="+string(config))
	return half{server: v.start(t, testenv.Installed(t, "smollm2"), args...), role: role}
}

// startSGLangHalf does not wait. With no role, it starts an engine that serves alone.
// Mooncake listens on every interface, so the test must be on its own network.
func startSGLangHalf(t *testing.T, role string) half {
	env := []string{
		"PYTHONPATH=" + testenv.Installed(t, "mooncake"), "LD_LIBRARY_PATH=" + testenv.Installed(t, "verbs", "lib"),
		"MC_FORCE_TCP=1", "MC_TCP_BIND_ADDRESS=127.0.0.1",
	}
	args := append([]string{"--served-model-name=smol", "--max-total-tokens=4096"}, map[string][]string{
		prefill: {"--disaggregation-mode=prefill", "--disaggregation-bootstrap-port=" + testenv.Port(t)},
		// Without the last two, it wants 10 GiB of free memory.
		decode: {"--disaggregation-mode=decode", "--disaggregation-decode-retraction-backup=cpu_tensor", "--hicache-ratio=1.1"},
	}[role]...)
	return half{startSGLangWith(t, env, testenv.Installed(t, "smollm2"), args...), role, true}
}

// introduce waits for a pair, and has vLLM's engines shake hands. On a busy machine that takes longer than a router waits.
func introduce(t *testing.T, p, d half) {
	p.awaitHealth(t)
	d.awaitHealth(t)
	if p.atOnce {
		return
	}
	id := rand.Text()
	params := fields{"do_remote_decode": true}
	for _, h := range []half{p, d} {
		params["transfer_id"] = id
		reply, _ := post(t, h.url+"/v1/completions", http.Header{"X-Request-Id": {id}}, fields{"prompt": "Hello there", "max_tokens": 1, "kv_transfer_params": params})
		params, _ = reply.Get("kv_transfer_params").Value().(fields)
	}
}

func (h half) load(t *testing.T, field string) int {
	return int(gjson.Get(page(t, h.url+"/v1/loads"), "loads.0."+field).Int())
}

// idle reports whether the engine has no request, and holds no block for one.
func (h half) idle(t *testing.T) bool {
	if h.atOnce {
		return h.load(t, "num_running_reqs")+h.load(t, "num_waiting_reqs")+h.load(t, "num_used_tokens") == 0
	}
	return metric(t, h.url, `vllm:(?:kv_cache_usage_perc|num_requests_running|num_requests_waiting)\{`) == 0
}

// awaitsBlocks reports whether a decoder has a request whose blocks are yet to come.
func (h half) awaitsBlocks(t *testing.T) bool {
	if h.atOnce {
		return h.load(t, "disaggregation.decode_transfer_queue_reqs") > 0
	}
	return metric(t, h.url, `vllm:num_requests_kv_fetch_by_stage\{.*stage="in_progress"`) > 0
}

// A question is one call of an official client. Its prompt is fixed, and testdata/split.py has it.
type question struct {
	API    string `json:"api"`
	Stream bool   `json:"stream"`
}

var clientAPIs = []string{"chat", "completions", "responses", "messages"}

func (q question) String() string { return fmt.Sprintf("%s, stream=%t", q.API, q.Stream) }

// An outcome is what a client made of a reply.
type outcome struct {
	said
	Cached, Written   int
	Worker, Prefiller string

	// Error is what the client raised, and JSON whether that came with a body that it could read.
	Error  string
	Status int
	JSON   bool
}

// said is the part of an outcome that depends on the question alone.
type said struct {
	Text, Finish  string
	Input, Output int
}

// clients are the official ones, in a process that lasts for the test. They ask one question at a time.
type clients struct {
	questions *json.Encoder
	answers   *bufio.Scanner
}

func startClients(t *testing.T) clients {
	cmd := exec.CommandContext(t.Context(), testenv.Python(t), filepath.Join("testdata", "split.py"))
	cmd.Stderr = os.Stderr
	in, _ := cmd.StdinPipe()
	out, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	return clients{json.NewEncoder(in), bufio.NewScanner(out)}
}

// fresh returns the fields of a request whose prompt is in no cache.
func fresh() fields { return fields{"cache_salt": rand.Text()} }

// begin sends a question with further fields and headers, and returns a function that waits for the answer.
func (c clients) begin(url string, q question, body, headers fields) func() outcome {
	err := c.questions.Encode(fields{"url": url, "api": q.API, "stream": q.Stream, "body": body, "headers": headers})
	return sync.OnceValue(func() (a outcome) {
		if err != nil || !c.answers.Scan() || json.Unmarshal(c.answers.Bytes(), &a) != nil {
			a.Error = "the clients' process has ended"
		}
		return a
	})
}

func (c clients) ask(url string, q question, body fields) outcome {
	return c.begin(url, q, body, nil)()
}
