//go:build e2e

package e2e

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// releasedCommit has version 0.1 of the connector, whose blocks must still hit.
const releasedCommit = "46a6932"

// A vllmRelease names its folders of .cache. The second one can cache MLA.
type vllmRelease struct{ name, install, mlaInstall string }

var vllmReleases = []vllmRelease{{"0.32", "vllm", "vllm-mla"}, {"0.36", "vllm-new", "vllm-new"}}

func eachRelease(t *testing.T, test func(*testing.T, vllmRelease)) {
	for _, release := range vllmReleases {
		t.Run(release.name, func(t *testing.T) { test(t, release) })
	}
}

// A connectorSetup is a model on vLLM with the connector.
type connectorSetup struct {
	install   string
	model     string // A folder of .cache/models, or empty for the dense model.
	folder    string // Of the model, if it is not in .cache.
	checkout  string // Of the connector, if not this one.
	transfer  fields // The --kv-transfer-config, if not the connector alone.
	env, args []string
}

func (s *blockStore) connector() fields {
	return fields{
		"kv_connector": "StokerConnector", "kv_connector_module_path": "stoker_vllm.connector", "kv_role": "kv_both",
		// The engine's own speed is so high that it might skip a load.
		"kv_connector_extra_config": fields{"socket": s.socket, "prefill_tokens_per_second": 1},
	}
}

// launch does not wait for the engine.
func (c connectorSetup) launch(t *testing.T, s *blockStore) storeEngine {
	if c.transfer == nil {
		c.transfer = s.connector()
	}
	if c.checkout == "" {
		c.checkout = testenv.Root(t)
	}
	c.transfer["kv_load_failure_policy"] = "recompute"
	config, _ := json.Marshal(c.transfer)
	path := "PYTHONPATH=" + filepath.Join(c.checkout, "python") + ":" + testenv.Installed(t, "nixl")
	weights := model
	if c.model != "" {
		weights = testenv.Installed(t, "models", c.model)
	}
	weights = cmp.Or(c.folder, weights)
	return storeEngine{vllm{install: c.install, env: append([]string{path}, c.env...)}.start(t, weights, append([]string{
		"--kv-transfer-config=" + string(config), "--max-model-len=2080", "--max-num-batched-tokens=500", "--max-num-seqs=8",
		"--kv-cache-memory-bytes=150000000", "--skip-tokenizer-init", "--return-tokens-as-token-ids",
	}, c.args...)...)}
}

func (c connectorSetup) start(t *testing.T, s *blockStore) storeEngine {
	e := c.launch(t, s)
	e.awaitHealth(t)
	e.awaitStore(t, s)
	return e
}

// awaitStore waits until the engine's ranks have joined the store, and empties the host tier.
func (e storeEngine) awaitStore(t *testing.T, s *blockStore) {
	s.emptyHost(t)
	e.awaitSaved(t, randomPrompt(98, vllmBlockSize+1), 1, fields{"cache_salt": rand.Text()})
	s.emptyHost(t)
}

// awaitSaved repeats a prompt until the store gives back so many of its tokens.
func (e storeEngine) awaitSaved(t *testing.T, prompt []int, tokens int, extra fields) {
	e.await(t, "a prompt to be saved", func() bool {
		e.emptyDevice(t)
		return e.complete(t, prompt, extra).cached >= tokens
	})
}

// mla has two tensor ranks, which hold the same bytes.
func mla(release vllmRelease) connectorSetup {
	return connectorSetup{
		install: release.mlaInstall, model: "deepseek", env: []string{"VLLM_ENABLE_V1_MULTIPROCESSING=1"},
		args: []string{"--dtype=bfloat16", "--block-size=16", "--tensor-parallel-size=2", "--num-gpu-blocks-override=132"},
	}
}

// mlaBlockBytes is for one rank: two layers, 16 tokens, and 576 numbers of two bytes.
const mlaBlockBytes = 2 * 16 * 576 * 2

// warm returns the answer that the engine gives from its own cache. A load must give the same, in any dtype.
func (e storeEngine) warm(t *testing.T, prompt []int) completion {
	t.Helper()
	if cold := e.complete(t, prompt, nil); cold.cached != 0 {
		t.Fatalf("%d tokens of a new prompt were cached", cold.cached)
	}
	return e.complete(t, prompt, nil)
}

// overwriteDevice leaves no right byte in the engine's cache. A reset alone would.
func (e storeEngine) overwriteDevice(t *testing.T) {
	e.emptyDevice(t)
	e.complete(t, randomPrompt(99, 2070), fields{"cache_salt": rand.Text()})
	e.emptyDevice(t)
}

// reload checks that so many tokens of a prompt come from a tier, and give the right answer.
func (e storeEngine) reload(t *testing.T, prompt []int, tier string, tokens int, want completion) {
	t.Helper()
	from := func() int { return e.counter(t, "prompt_tokens_cached_by_source_total", `source="`+tier+`"`) }
	before := from()
	e.complete(t, prompt, nil).check(t, "from "+tier, want, tokens)
	if n := from() - before; n != tokens {
		t.Errorf("%d tokens came from %s, want %d", n, tier, tokens)
	}
}

// flush waits until the disk has every block.
func (s *blockStore) flush(t *testing.T, blocks int) {
	s.settle(t, "host", blocks)
	s.await(t, "the disk's queue to empty", func() bool {
		return strings.Contains(page(t, s.url+"/metrics"), "\nstoker_store_offload_queue_blocks 0\n")
	})
	s.settle(t, "disk", blocks)
}

type hostTier struct {
	BlockBytes int `json:"block_bytes"`
	Inactive   int `json:"inactive_blocks"`
}

func (s *blockStore) host(t *testing.T) (pool hostTier) {
	if err := call(http.MethodGet, s.url+"/pools/host", &pool); err != nil {
		t.Fatal(err)
	}
	return pool
}

// The engine's cache barely holds one long prompt, so it reuses a window's blocks as soon as it can.
func TestConnectorReloadsSlidingWindows(t *testing.T) {
	test := func(t *testing.T, setup connectorSetup) {
		const blocks, hit = 62, 62 * vllmBlockSize
		s := newStore(t)
		e := setup.start(t, s)
		if !strings.Contains(e.output(), "kv cache group sizes") {
			t.Fatal("the hybrid cache manager is off")
		}
		prompt := randomPrompt(1, 2000)
		fork := slices.Concat(prompt[:20*vllmBlockSize], randomPrompt(2, 9))
		forked := e.complete(t, fork, fields{"cache_salt": "apart"})
		cold := e.complete(t, prompt, nil)
		if cold.cached != 0 {
			t.Fatalf("%d tokens of a new prompt were cached", cold.cached)
		}
		s.flush(t, 20+blocks)

		e.overwriteDevice(t)
		e.reload(t, prompt, "host", hit, cold)
		// vLLM's own cache keeps no window in the middle of a prompt.
		e.reload(t, fork, "host", 20*vllmBlockSize, forked)
		e.overwriteDevice(t)
		s.emptyHost(t)
		e.reload(t, prompt, "disk", hit, cold)

		t.Run("a crowd", func(t *testing.T) { testCrowd(t, e) })
	}
	eachRelease(t, func(t *testing.T, release vllmRelease) {
		test(t, connectorSetup{install: release.install, model: "gemma3", args: []string{"--num-gpu-blocks-override=88"}})
	})
	t.Run("with steps in flight", func(t *testing.T) {
		test(t, connectorSetup{install: "vllm-async", model: "gemma3", args: []string{"--num-gpu-blocks-override=104", "--async-scheduling"}})
	})
}

// testCrowd sends prompts that share prefixes and do not fit together. Then it reloads each.
func testCrowd(t *testing.T, e storeEngine) {
	var prompts [][]int
	var alone []completion
	for i := range uint64(6) {
		prompts = append(prompts, slices.Concat(randomPrompt(10+i%2, 100+130*int(i)), randomPrompt(20+i, 400)))
		alone = append(alone, e.complete(t, prompts[i], fields{"max_tokens": 70, "cache_salt": rand.Text()}))
	}
	for range 2 {
		e.overwriteDevice(t)
		var all sync.WaitGroup
		for i, prompt := range prompts {
			all.Go(func() {
				if got, err := e.stream(t.Context(), prompt, fields{"max_tokens": 70}); err != nil || !got.equals(alone[i]) {
					t.Errorf("prompt %d: got %+v (%v), want the answer of %+v", i, got, err, alone[i])
				}
			})
		}
		all.Wait()
	}
	for i, prompt := range prompts {
		e.emptyDevice(t) // It would never succeed if a block were still held.
		e.complete(t, prompt, fields{"max_tokens": 70}).check(t, "alone again", alone[i], (len(prompt)-1)/vllmBlockSize*vllmBlockSize)
	}
}

func TestConnectorRefusesLinearLayers(t *testing.T) {
	eachRelease(t, func(t *testing.T, release vllmRelease) {
		e := connectorSetup{install: release.install, model: "qwen35", args: []string{"--dtype=bfloat16"}}.launch(t, newStore(t))
		e.await(t, "the refusal", func() bool {
			return strings.Contains(e.output(), "Stoker: the connector cannot store linear-attention (Mamba) layers (layer model.layers.0.")
		})
	})
}

func TestConnectorKeepsOneCopyOfMLA(t *testing.T) {
	eachRelease(t, func(t *testing.T, release vllmRelease) {
		s := newStore(t)
		e, prompt := mla(release).start(t, s), randomPrompt(1, 401)
		want := e.warm(t, prompt)
		s.settle(t, "host", 25)
		if got := s.host(t).BlockBytes; got != mlaBlockBytes {
			t.Errorf("a block has %d bytes, want %d", got, mlaBlockBytes)
		}
		e.overwriteDevice(t)
		e.reload(t, prompt, "host", 400, want)
	})
}

// Each set-up is upgraded while its blocks are on disk, and each connector also meets the other's store.
func TestConnectorLoadsReleasedBlocks(t *testing.T) {
	released := t.TempDir()
	unpack := exec.Command("sh", "-c", `git archive "$1" | tar -x -C "$2" && go build -C "$2" -o stoker ./cmd/stoker`, "sh", releasedCommit, released)
	unpack.Dir = testenv.Root(t)
	if out, err := unpack.CombinedOutput(); err != nil {
		t.Fatalf("building commit %s: %v\n%s", releasedCommit, err, out)
	}
	downgrade := func(t *testing.T, s *blockStore) {
		s.kill()
		s.process = spawn(t, nil, filepath.Join(released, "stoker"), s.cmd.Args[1:]...)
	}
	// stow returns a new prompt's answer once it is on disk.
	stow := func(t *testing.T, e storeEngine, s *blockStore, prompt []int) completion {
		want := e.warm(t, prompt)
		e.awaitSaved(t, prompt, len(prompt)-1, nil)
		s.flush(t, 1)
		return want
	}
	rejoin := func(t *testing.T, e storeEngine, s *blockStore) {
		e.awaitStore(t, s)
		e.overwriteDevice(t)
	}

	for name, setup := range map[string]connectorSetup{
		"dense":   {install: "vllm", model: "qwen3", args: withAdapter(t, 1)},
		"windows": {install: "vllm", model: "gemma3", args: []string{"--num-gpu-blocks-override=88"}},
		"MLA":     mla(vllmReleases[0]),
	} {
		t.Run(name, func(t *testing.T) {
			const tokens = 640
			first, second := randomPrompt(1, tokens+1), randomPrompt(2, tokens+1)
			s, old := newStore(t), setup
			downgrade(t, s)
			old.checkout = released
			e := old.start(t, s)
			adapted, wantAdapted := fields{"model": "X"}, completion{}
			if name == "dense" {
				e.awaitSaved(t, first, tokens, adapted)
				wantAdapted = e.complete(t, first, adapted)
			}
			want := stow(t, e, s, first)
			s.kill()
			s.start(t)
			rejoin(t, e, s)
			e.reload(t, first, "disk", tokens, want)
			e.kill()

			e = setup.start(t, s)
			e.reload(t, first, "disk", tokens, want)
			if name == "dense" {
				e.complete(t, first, adapted).check(t, "with an adapter", wantAdapted, tokens)
			}
			want = stow(t, e, s, second)
			downgrade(t, s)
			rejoin(t, e, s)
			e.reload(t, second, "disk", tokens, want)
		})
	}
}

// withAdapter returns the flags that give the qwen3 model an adapter X, in a new folder.
func withAdapter(t *testing.T, seed uint64) []string {
	folder := t.TempDir()
	writeAdapterOfShape(t, folder, seed, 128, 64)
	return []string{"--enable-lora", "--max-lora-rank=8", "--lora-modules=X=" + folder, "--num-gpu-blocks-override=66"}
}

// Each engine has its own copies of the model and the adapter, and its own cache of digests.
func TestConnectorKnowsWeightsByTheirContents(t *testing.T) {
	eachRelease(t, func(t *testing.T, release vllmRelease) {
		const tokens = 640
		s, prompt, adapted := newStore(t), randomPrompt(1, tokens+1), fields{"model": "X"}
		start := func(change func(folder string) error) storeEngine {
			folder := filepath.Join(t.TempDir(), "model")
			if err := cmp.Or(os.CopyFS(folder, os.DirFS(testenv.Installed(t, "models", "qwen3"))), change(folder)); err != nil {
				t.Fatal(err)
			}
			env := []string{"VLLM_CACHE_ROOT=" + t.TempDir(), "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"}
			return connectorSetup{install: release.install, folder: folder, env: env, args: withAdapter(t, 1)}.start(t, s)
		}
		// addAdapter loads one whose files are newer than the engine.
		addAdapter := func(e storeEngine, name string, seed uint64) fields {
			folder := t.TempDir()
			writeAdapterOfShape(t, folder, seed, 128, 64)
			resp, err := e.post(t.Context(), "/v1/load_lora_adapter", fields{"lora_name": name, "lora_path": folder})
			if err != nil {
				t.Fatal(err)
			}
			resp.Body.Close()
			return fields{"model": name}
		}

		e := start(func(string) error { return nil })
		var want []completion
		for _, extra := range []fields{nil, adapted, addAdapter(e, "Y", 2), addAdapter(e, "Z", 3)} {
			e.awaitSaved(t, prompt, tokens, extra)
			want = append(want, e.complete(t, prompt, extra))
		}
		s.flush(t, 4*tokens/vllmBlockSize)
		e.kill()

		e = start(func(folder string) error {
			return os.WriteFile(filepath.Join(folder, "README.md"), []byte("A copy"), 0o600)
		})
		e.reload(t, prompt, "disk", tokens, want[0])
		e.complete(t, prompt, adapted).check(t, "a copy of an adapter", want[1], tokens)
		e.complete(t, prompt, addAdapter(e, "Y", 2)).check(t, "a copy of a new adapter", want[2], tokens)
		for _, extra := range []fields{addAdapter(e, "Z", 4), {"cache_salt": "apart"}} {
			if got := e.complete(t, prompt, extra); got.cached != 0 {
				t.Errorf("%v hit %d tokens of another's", extra, got.cached)
			}
		}
		e.kill()

		e = start(func(folder string) error {
			file := filepath.Join(folder, "model.safetensors")
			weights, err := os.ReadFile(file)
			if err != nil {
				return err
			}
			weights[len(weights)/4*2] ^= 1
			return os.WriteFile(file, weights, 0o600)
		})
		if got := e.complete(t, prompt, nil); got.cached != 0 {
			t.Errorf("weights that differ in one bit hit %d tokens", got.cached)
		}
	})
}

func TestConnectorRunsBesideNIXL(t *testing.T) {
	eachRelease(t, func(t *testing.T, release vllmRelease) {
		for _, order := range []string{"first", "last"} {
			t.Run("NIXL "+order, func(t *testing.T) {
				s := newStore(t)
				children := []fields{{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}, s.connector()}
				if order == "last" {
					slices.Reverse(children)
				}
				e := connectorSetup{
					install: release.install, model: "gemma3", args: []string{"--num-gpu-blocks-override=110"},
					transfer: fields{"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": fields{"connectors": children}},
					env: []string{
						"UCX_TLS=tcp,self", "UCX_NET_DEVICES=lo", "VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT=" + testenv.Port(t),
					},
				}.start(t, s)
				prompt := randomPrompt(1, 641)
				want := e.warm(t, prompt)
				s.settle(t, "host", 20)
				e.overwriteDevice(t)
				e.reload(t, prompt, "host", 640, want)

				// As the prefill half of a pair, it loads from the store and offers the blocks to NIXL.
				e.emptyDevice(t)
				resp, err := e.post(t.Context(), "/v1/completions", fields{
					"prompt": prompt, "max_tokens": 1, "kv_transfer_params": fields{"do_remote_decode": true},
				})
				if err != nil {
					t.Fatal(err)
				}
				defer resp.Body.Close()
				body, _ := io.ReadAll(resp.Body)
				reply := gjson.ParseBytes(body)
				if !reply.Get("kv_transfer_params.do_remote_prefill").Bool() || reply.Get("usage.prompt_tokens_details.cached_tokens").Int() != 640 {
					t.Errorf("a prefill for another engine gave %s", reply)
				}
			})
		}
	})
}

// The drafter has no weights, so this shows only how much is loaded. vLLM 0.36 cannot draft on this CPU.
func TestConnectorLeavesOutADraftersLastBlock(t *testing.T) {
	s := newStore(t)
	e := connectorSetup{install: "vllm-mla", model: "deepseek", args: []string{
		"--dtype=bfloat16", "--block-size=16", "--load-format=dummy", `--hf-overrides={"num_nextn_predict_layers":1}`,
		`--speculative-config={"method":"mtp","num_speculative_tokens":1}`,
	}}.start(t, s)
	prompt := randomPrompt(1, 405)
	cold := e.complete(t, prompt, nil)
	s.settle(t, "host", 25)
	e.emptyDevice(t)
	e.reload(t, prompt, "host", 400-16, cold)
}

// No request names the new files, so only the ranks can tell that the running one has changed weights.
func TestConnectorStopsSavingWhenAnAdapterIsReloadedInPlace(t *testing.T) {
	eachRelease(t, func(t *testing.T, release vllmRelease) {
		const generated = 8 * vllmBlockSize
		before, after := t.TempDir(), t.TempDir()
		writeAdapter(t, before, 1)
		writeAdapter(t, after, 2)
		s := newStore(t)
		e := connectorSetup{
			install: release.install, env: []string{"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"},
			args: []string{"--enable-lora", "--max-lora-rank=8", "--lora-modules=X=" + before},
		}.start(t, s)

		var running sync.WaitGroup
		running.Go(func() {
			if _, err := e.stream(t.Context(), randomPrompt(1, vllmBlockSize+1), fields{"model": "X", "max_tokens": generated}); err != nil {
				t.Error(err)
			}
		})
		s.settle(t, "host", 1)
		resp, err := e.post(t.Context(), "/v1/load_lora_adapter", fields{"lora_name": "X", "lora_path": after, "load_inplace": true})
		if err == nil {
			resp.Body.Close()
		}
		// The count may trail the engine by a step.
		sound := 2 + e.counter(t, "generation_tokens_total", "")/vllmBlockSize
		running.Wait()
		if err != nil || sound >= generated/vllmBlockSize {
			t.Fatalf("the reload failed or came too late, after %d blocks: %v", sound, err)
		}
		e.emptyDevice(t)
		s.settle(t, "host", 1)
		if stored := s.host(t).Inactive; stored > sound {
			t.Errorf("%d blocks were stored, and at most %d were computed before the reload", stored, sound)
		}
	})
}

// TestConnectorTensors runs the connector's tests that need torch and vLLM, but no engine.
func TestConnectorTensors(t *testing.T) {
	eachRelease(t, func(t *testing.T, release vllmRelease) {
		cmd := exec.Command(testenv.Installed(t, release.install, "bin", "python"), "-m", "pytest", "--quiet", "tests/test_tensors.py", "tests/test_cuda.py")
		cmd.Dir = filepath.Join(testenv.Root(t), "python")
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%v\n%s", err, out)
		}
	})
}
