//go:build e2e

package e2e

import (
	"encoding/json"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const (
	model         = "HuggingFaceTB/SmolLM2-135M-Instruct"
	vllmBlockSize = 32
)

// torchEnv keeps an engine to one thread and to loopback, and spares it a compiler.
var torchEnv = []string{"OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", "TORCHDYNAMO_DISABLE=1", "DO_NOT_TRACK=1", "HF_HUB_DISABLE_TELEMETRY=1"}

// engineEnv adds where Harmony's library finds its vocabulary, which it would otherwise download.
func engineEnv(t *testing.T) []string {
	return append(slices.Clone(torchEnv), "TIKTOKEN_ENCODINGS_BASE="+filepath.Join(testenv.Root(t), ".cache", "models", "gptoss", "harmony"))
}

// kvEvents returns the flag that makes an engine publish on loopback, where it
// connects to a subscriber that binds.
func kvEvents(t *testing.T, replay bool) string {
	config := map[string]any{"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "tcp://127.0.0.1:" + testenv.Port(t)}
	if replay {
		config["replay_endpoint"] = "tcp://127.0.0.1:" + testenv.Port(t)
	}
	text, _ := json.Marshal(config)
	return "--kv-events-config=" + string(text)
}

// A vllm says how to start that engine.
type vllm struct {
	install string // A folder of .cache.
	dir     string // The working directory.
	env     []string
	on      *machine // Where it runs, if not on loopback.
}

// start does not wait for the engine. Later arguments override earlier ones.
func (v vllm) start(t *testing.T, weights string, args ...string) server {
	host, port := "127.0.0.1", testenv.Port(t)
	command := []string{testenv.Installed(t, v.install, "bin", "vllm")}
	if v.on != nil {
		host, command = v.on.ip, v.on.enter(command...)
	}
	env := slices.Concat(engineEnv(t), []string{
		"VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1", "VLLM_SERVER_DEV_MODE=1", "VLLM_CPU_OMP_THREADS_BIND=nobind",
		"VLLM_ENABLE_V1_MULTIPROCESSING=0",
	}, v.env)
	args = slices.Concat(command[1:], []string{
		"serve", weights, "--host=" + host, "--port=" + port, "--dtype=float32", "--max-model-len=4096", "--enforce-eager",
		"--block-size=" + strconv.Itoa(vllmBlockSize), "--kv-cache-memory-bytes=600000000", "--gpu-memory-utilization=0.1",
		"--enable-prefix-caching", "--enable-prompt-tokens-details",
	}, args)
	return server{spawnIn(t, v.dir, env, command[0], args...), "http://" + host + ":" + port}
}

// startVLLM starts the oldest supported release with the dense model.
func startVLLM(t *testing.T, env []string, args ...string) server {
	return vllm{install: "vllm", env: append(env, "VLLM_ENABLE_RESPONSES_API_STORE=1")}.start(t, model, args...)
}

// startSGLang does not wait for the engine. Later arguments override earlier ones.
func startSGLang(t *testing.T, weights string, args ...string) server {
	return startSGLangWith(t, nil, weights, args...)
}

func startSGLangWith(t *testing.T, env []string, weights string, args ...string) server {
	port := testenv.Port(t)
	env = slices.Concat([]string{
		"SGLANG_USE_CPU_ENGINE=1", "SGLANG_HOST_IP=127.0.0.1",
		// Otherwise torch listens on every interface.
		"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://" + filepath.Join(t.TempDir(), "rendezvous"),
	}, engineEnv(t), env)
	args = append([]string{
		"-m", "sglang.launch_server", "--model-path=" + weights, "--host=127.0.0.1", "--port=" + port, "--dtype=float32",
		"--device=cpu", "--attention-backend=torch_native", "--sampling-backend=pytorch", "--grammar-backend=none",
		"--disable-overlap-schedule", "--sleep-on-idle", "--skip-server-warmup", "--watchdog-timeout=3000",
		"--page-size=16", "--max-total-tokens=16384", "--context-length=4096", "--max-running-requests=8",
		"--enable-cache-report", "--enable-metrics",
	}, args...)
	return server{spawn(t, env, testenv.Installed(t, "sglang", "bin", "python"), args...), "http://127.0.0.1:" + port}
}

func startLlamaCpp(t *testing.T) server {
	port := testenv.Port(t)
	return server{spawn(t, nil, testenv.Installed(t, "llama", "bin", "llama-server"),
		"--model", testenv.Installed(t, "smollm2-f32.gguf"), "--alias", model, "--host", "127.0.0.1", "--port", port,
		"--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", // So that a resumed reply breaks a near tie alike.
		"--ctx-size", "16384", "--parallel", "4", "--threads", "1", "--metrics", "--cache-ram", "512"), "http://127.0.0.1:" + port}
}
