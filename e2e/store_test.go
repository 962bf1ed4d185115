//go:build e2e

package e2e

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/util/testenv"
	"github.com/stoker-llm/stoker/kv"
)

// A blockStore is `stoker store`, on files and a port that outlast its restarts.
type blockStore struct {
	server
	socket, disk string
}

func newStore(t *testing.T) *blockStore {
	dir := t.TempDir()
	s := &blockStore{server{url: "http://127.0.0.1:" + testenv.Port(t)}, filepath.Join(dir, "socket"), filepath.Join(dir, "disk")}
	s.start(t)
	return s
}

func (s *blockStore) start(t *testing.T) {
	s.process = stoker(t, "store", "--socket", s.socket, "--admin", strings.TrimPrefix(s.url, "http://"),
		"--host-size", "512MiB", "--disk-dir", s.disk, "--disk-size", "1GiB")
	s.await(t, "the store", func() bool { return call(http.MethodGet, s.url+"/pools/host", nil) == nil })
}

// settle waits until a tier holds at least so many blocks, and no lease holds any.
func (s *blockStore) settle(t *testing.T, tier string, blocks int) {
	t.Helper()
	s.await(t, fmt.Sprintf("%d idle blocks on %s", blocks, tier), func() bool {
		var pool struct {
			Active   int `json:"active_blocks"`
			Inactive int `json:"inactive_blocks"`
		}
		return call(http.MethodGet, s.url+"/pools/"+tier, &pool) == nil && pool.Active == 0 && pool.Inactive >= blocks
	})
}

func (s *blockStore) emptyHost(t *testing.T) {
	s.await(t, "a reset of the host tier", func() bool { return call(http.MethodPost, s.url+"/pools/host/reset", nil) == nil })
}

// checkHashes resets a prompt's blocks in the host tier by the hashes that the router gives them.
func (s *blockStore) checkHashes(t *testing.T, prompt []int, hasher kv.Hasher) {
	var tokens []uint32
	for _, token := range prompt {
		tokens = append(tokens, uint32(token))
	}
	hashes := kv.AppendSequence(nil, hasher.AppendSaltedOnce(nil, tokens))
	resp, err := s.post(t.Context(), "/pools/host/reset", fields{"sequence_hashes": hashes})
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	var reply map[string][]string
	if err := json.NewDecoder(resp.Body).Decode(&reply); err != nil || len(reply["reset_blocks"])+len(reply["not_reset"]) != len(hashes) {
		t.Errorf("%+v: the store answered %v (%v) for %v", hasher, reply, err, hashes)
	}
}

// damage flips a bit in each megabyte of the disk tier after the first 16, and so in every block there.
func (s *blockStore) damage(t *testing.T) {
	paths, _ := filepath.Glob(filepath.Join(s.disk, "*"))
	for _, path := range paths {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			t.Fatal(err)
		}
		for at, b := int64(16<<20), []byte{0}; ; at += 1 << 20 {
			if _, err := file.ReadAt(b, at); err != nil {
				break
			}
			if _, err := file.WriteAt([]byte{b[0] ^ 0x40}, at); err != nil {
				t.Fatal(err)
			}
		}
		file.Close()
	}
}

// A storeEngine is vLLM with the connector. Its cache holds 2,080 tokens, and it prefills 500 a step.
type storeEngine struct{ server }

// connectorTo returns the variable and the flag that make vLLM use the store at a socket.
func connectorTo(t *testing.T, socket string) (variable, flag string) {
	config, _ := json.Marshal(map[string]any{
		"kv_connector": "StokerConnector", "kv_connector_module_path": "stoker_vllm.connector", "kv_role": "kv_both",
		"kv_load_failure_policy": "recompute", "kv_connector_extra_config": map[string]any{"socket": socket},
	})
	return "PYTHONPATH=" + filepath.Join(testenv.Root(t), "python"), "--kv-transfer-config=" + string(config)
}

func (s *blockStore) startEngine(t *testing.T, env []string, args ...string) storeEngine {
	path, connector := connectorTo(t, s.socket)
	env = append(env, path, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
	return storeEngine{startVLLM(t, env, append([]string{
		connector, "--max-model-len=2080", "--num-gpu-blocks-override=66",
		"--max-num-batched-tokens=500", "--max-num-seqs=8",
	}, args...)...)}
}

// ready waits for the engine and gets its slow first request over with.
func (e storeEngine) ready(t *testing.T) {
	e.awaitHealth(t)
	e.complete(t, []int{100, 101}, nil)
}

// counter sums the series of a metric that have a label.
func (e storeEngine) counter(t *testing.T, name, label string) int {
	return e.sum(t, `vllm:`+name+`\{.*`+label+`.*\}`)
}

// sum adds up the series whose names and labels match a pattern.
func (s server) sum(t *testing.T, pattern string) (sum int) {
	series := regexp.MustCompile(`(?m)^` + pattern + ` (\S+)$`)
	for _, match := range series.FindAllStringSubmatch(page(t, s.url+"/metrics"), -1) {
		value, _ := strconv.ParseFloat(match[1], 64)
		sum += int(value)
	}
	return sum
}

func (e storeEngine) emptyDevice(t *testing.T) {
	e.await(t, "a reset of the engine's cache", func() bool {
		var reply struct{ Success bool }
		return call(http.MethodPost, e.url+"/reset_prefix_cache", &reply) == nil && reply.Success
	})
}

type fields = map[string]any

// post takes each further header as "Name: value".
func (s server) post(ctx context.Context, path string, body fields, headers ...string) (*http.Response, error) {
	text, _ := json.Marshal(body)
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, s.url+path, bytes.NewReader(text))
	req.Header.Set("Content-Type", "application/json")
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		req.Header.Set(name, value)
	}
	resp, err := http.DefaultClient.Do(req)
	if err == nil && resp.StatusCode != http.StatusOK {
		resp.Body.Close()
		return nil, fmt.Errorf("%s: %s", path, resp.Status)
	}
	return resp, err
}

// A completion is a greedy answer.
type completion struct {
	tokens   []int
	logprobs []float64
	cached   int
	ttft     time.Duration
	worker   string // If a router chose it.
}

func (s server) stream(ctx context.Context, prompt []int, extra fields, headers ...string) (c completion, err error) {
	body := fields{
		"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": true, "logprobs": 0,
		"return_token_ids": true, "stream": true, "stream_options": fields{"include_usage": true},
	}
	maps.Copy(body, extra)
	start := time.Now()
	resp, err := s.post(ctx, "/v1/completions", body, headers...)
	if err != nil {
		return c, err
	}
	defer resp.Body.Close()
	c.worker = resp.Header.Get("X-Stoker-Worker")
	lines := bufio.NewScanner(resp.Body)
	for lines.Scan() {
		var chunk struct {
			Choices []struct {
				Tokens   []int `json:"token_ids"`
				Logprobs struct {
					Values []float64 `json:"token_logprobs"`
				}
			}
			Usage struct {
				Details struct {
					Cached int `json:"cached_tokens"`
				} `json:"prompt_tokens_details"`
			}
		}
		if json.Unmarshal(bytes.TrimPrefix(lines.Bytes(), []byte("data: ")), &chunk) != nil {
			continue
		}
		if c.ttft == 0 {
			c.ttft = time.Since(start)
		}
		for _, choice := range chunk.Choices {
			c.tokens, c.logprobs = append(c.tokens, choice.Tokens...), append(c.logprobs, choice.Logprobs.Values...)
		}
		c.cached = chunk.Usage.Details.Cached
	}
	if len(c.tokens) != body["max_tokens"] || len(c.logprobs) != len(c.tokens) {
		return c, fmt.Errorf("an answer of %d tokens and %d logprobs", len(c.tokens), len(c.logprobs))
	}
	return c, lines.Err()
}

func (s server) complete(t *testing.T, prompt []int, extra fields, headers ...string) completion {
	t.Helper()
	c, err := s.stream(t.Context(), prompt, extra, headers...)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// equals allows for rounding, which depends on how the engine cut up the prompt.
func (c completion) equals(other completion) bool {
	near := func(a, b float64) bool { return math.Abs(a-b) < 1e-3 }
	return slices.Equal(c.tokens, other.tokens) && slices.EqualFunc(c.logprobs, other.logprobs, near)
}

func (c completion) check(t *testing.T, what string, want completion, cached int) {
	t.Helper()
	if !c.equals(want) || c.cached != cached {
		t.Errorf("%s: got %+v, want %d tokens cached and the answer of %+v", what, c, cached, want)
	}
}

func randomPrompt(seed uint64, tokens int) []int {
	rng, prompt := rand.New(rand.NewPCG(seed, 0)), make([]int, tokens)
	for i := range prompt {
		prompt[i] = 300 + rng.IntN(5000)
	}
	return prompt
}

// writeAdapter writes a LoRA adapter of random weights for the values of the model's second layer.
func writeAdapter(t *testing.T, dir string, seed uint64) { writeAdapterOfShape(t, dir, seed, 576, 192) }

func writeAdapterOfShape(t *testing.T, dir string, seed uint64, in, out int) {
	const rank, name = 8, "base_model.model.model.layers.1.self_attn.v_proj.lora_"
	header, _ := json.Marshal(fields{
		name + "A.weight": fields{"dtype": "F32", "shape": []int{rank, in}, "data_offsets": []int{0, 4 * rank * in}},
		name + "B.weight": fields{"dtype": "F32", "shape": []int{out, rank}, "data_offsets": []int{4 * rank * in, 4 * rank * (in + out)}},
	})
	weights := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)
	rng := rand.New(rand.NewPCG(seed, 0))
	for range rank * (in + out) {
		weights = binary.LittleEndian.AppendUint32(weights, math.Float32bits(float32(rng.NormFloat64()/10)))
	}
	config, _ := json.Marshal(fields{"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": []string{"v_proj"}})
	for file, data := range map[string][]byte{"adapter_model.safetensors": weights, "adapter_config.json": config} {
		if err := os.WriteFile(filepath.Join(dir, file), data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

// TestStore follows one 2,000-token prompt through the tiers. Its steps build on each other.
func TestStore(t *testing.T) {
	const blocks, hit = 62, 62 * vllmBlockSize
	prompt, evictor := randomPrompt(1, 2000), randomPrompt(2, 2070)
	short := prompt[:4*vllmBlockSize+1]
	adapter := t.TempDir()
	writeAdapter(t, adapter, 1)
	s := newStore(t)
	lora := []string{"--enable-lora", "--max-lora-rank=8", "--lora-modules=X=" + adapter}
	a, b := s.startEngine(t, nil, lora...), s.startEngine(t, nil, lora...)
	a.ready(t)
	b.ready(t)

	cold := a.complete(t, prompt, nil)
	t.Logf("cold: TTFT %v", cold.ttft)
	if cold.cached != 0 {
		t.Fatalf("%d tokens of a new prompt were cached", cold.cached)
	}
	returns := func(what string, e storeEngine, tier string) {
		t.Helper()
		from := func() int { return e.counter(t, "prompt_tokens_cached_by_source_total", `source="`+tier+`"`) }
		before := from()
		got := e.complete(t, prompt, nil)
		t.Logf("%s: TTFT %v, 1/%.1f of cold", what, got.ttft, float64(cold.ttft)/float64(got.ttft))
		got.check(t, what, cold, hit)
		if n := from() - before; n != hit {
			t.Errorf("%s: %d tokens came from %s, want %d", what, n, tier, hit)
		}
		if got.ttft > cold.ttft/5 {
			t.Errorf("%s: TTFT is more than a fifth of the cold run's", what)
		}
	}

	a.complete(t, evictor, nil)
	s.settle(t, "host", 2*blocks)
	returns("from host", a, "host")
	returns("a second engine", b, "host")
	b.kill()

	a.complete(t, evictor, nil)
	s.settle(t, "disk", 2*blocks)
	s.emptyHost(t)
	returns("from disk", a, "disk")

	t.Run("preemption", func(t *testing.T) { testPreemption(t, a, prompt, evictor) })
	t.Run("aborts", func(t *testing.T) {
		for delay := 10 * time.Millisecond; delay < time.Second; delay = delay * 3 / 2 {
			a.emptyDevice(t)
			s.emptyHost(t)
			ctx, cancel := context.WithTimeout(t.Context(), delay)
			_, _ = a.stream(ctx, prompt, nil) // Most are cut short.
			cancel()
		}
		a.emptyDevice(t) // Neither would succeed if a block were still held.
		s.emptyHost(t)
		a.complete(t, prompt, nil).check(t, "after aborts", cold, hit)
	})

	// own checks that a kind of request misses the blocks of all others, and then hits its own.
	own := func(t *testing.T, e storeEngine, extra fields) completion {
		t.Helper()
		e.emptyDevice(t)
		first := e.complete(t, short, extra)
		if first.cached != 0 {
			t.Errorf("%v hit %d tokens of another's", extra, first.cached)
		}
		s.settle(t, "host", 4)
		e.emptyDevice(t)
		e.complete(t, short, extra).check(t, fmt.Sprint(extra), first, len(short)-1)
		return first
	}
	base := own(t, a, fields{"cache_salt": "X"})
	own(t, a, fields{"cache_salt": "Y"})
	adapted := own(t, a, fields{"model": "X"})
	if adapted.equals(base) {
		t.Error("the adapter changes nothing")
	}

	t.Run("the router's hashes", func(t *testing.T) {
		s.checkHashes(t, short, kv.Hasher{BlockSize: vllmBlockSize, Salt: "Y"})
		own(t, a, fields{"model": "X", "cache_salt": "Y"})
		s.checkHashes(t, short, kv.Hasher{BlockSize: vllmBlockSize, Salt: "Y", Adapter: "X"})
	})

	// A block goes from the queue to being active, and is inactive once it and its record are written.
	s.await(t, "the disk's queue to empty", func() bool {
		return strings.Contains(page(t, s.url+"/metrics"), "\nstoker_store_offload_queue_blocks 0\n")
	})
	s.settle(t, "disk", 2*blocks)
	a.kill()
	s.kill()
	s.start(t)
	a, b = s.startEngine(t, nil, lora...), s.startEngine(t, nil, append(lora, "--dtype=bfloat16")...)
	a.ready(t)
	b.ready(t)
	returns("after both were killed", a, "disk")
	t.Run("another dtype", func(t *testing.T) {
		if got := b.complete(t, short, nil); got.cached != 0 {
			t.Errorf("hit %d tokens", got.cached)
		}
	})
	b.kill()

	t.Run("an adapter reloaded with new weights", func(t *testing.T) {
		a.complete(t, short, fields{"model": "X"}).check(t, "before the reload", adapted, len(short)-1)
		writeAdapter(t, adapter, 2)
		resp, err := a.post(t.Context(), "/v1/load_lora_adapter", fields{"lora_name": "X", "lora_path": adapter, "load_inplace": true})
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		if own(t, a, fields{"model": "X"}).equals(adapted) {
			t.Error("the new weights change nothing")
		}
	})

	a.emptyDevice(t)
	s.emptyHost(t)
	s.damage(t)
	if got := a.complete(t, prompt, nil); !got.equals(cold) || got.cached >= hit {
		t.Errorf("with damaged blocks: got %+v, want a miss and the answer of %+v", got, cold)
	}

	for _, fault := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		a.emptyDevice(t)
		if err := s.cmd.Process.Signal(fault); err != nil {
			t.Fatal(err)
		}
		a.complete(t, short, nil).check(t, "with the store "+fault.String(), base, 0)
	}
}

// testPreemption runs two requests that start in the engine's cache together and outgrow it.
func testPreemption(t *testing.T, e storeEngine, prompts ...[]int) {
	const tokens = 31*vllmBlockSize + 28
	long := fields{"max_tokens": 24}
	var alone []completion
	for _, prompt := range prompts {
		alone = append(alone, e.complete(t, prompt[:tokens], long))
	}
	e.emptyDevice(t)
	var both sync.WaitGroup
	for i, prompt := range prompts {
		both.Go(func() {
			got, err := e.stream(t.Context(), prompt[:tokens], long)
			if err != nil || !got.equals(alone[i]) {
				t.Errorf("got %+v (%v), want the answer of %+v", got, err, alone[i])
			}
		})
	}
	both.Wait()
	if e.counter(t, "num_preemptions_total", "") == 0 {
		t.Error("no request was preempted")
	}
}

// TestStoreTensorParallel has three ranks, since the model has three KV heads.
func TestStoreTensorParallel(t *testing.T) {
	s := newStore(t)
	e := s.startEngine(t, []string{"VLLM_ENABLE_V1_MULTIPROCESSING=1"}, "--tensor-parallel-size=3")
	e.ready(t)
	prompt := randomPrompt(1, 4*vllmBlockSize+1)
	cold := e.complete(t, prompt, nil)
	s.settle(t, "host", 4)
	e.emptyDevice(t)
	e.complete(t, randomPrompt(2, len(prompt)), nil)
	e.complete(t, prompt, nil).check(t, "from host", cold, len(prompt)-1)
}
