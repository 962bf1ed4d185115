//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A pairing is one row of the manual's table: an engine, a model, and what is claimed of each API.
type pairing struct {
	engine string // The part of `make e2e`.
	model  tinyModel
	claims []string // In the order of apis.
}

// Any other claim is the name of a finding, in backquotes.
const exact = "exact"

// A tinyModel says how engines serve a folder of .cache/models.
type tinyModel struct {
	name, folder string
	ranks        int
	// These are the engines' tool parsers. A model with none is sent no tools.
	vllmTools, sglangTools string
}

var engineNames = map[string]string{
	"vLLM 0.32": "vllm-0.32", "vLLM 0.36": "vllm-0.36", "vLLM 0.36, Rust front end": "vllm-rust",
	"SGLang 1.0.1": "sglang", "llama.cpp": "llama.cpp",
}

var tinyModels = map[string]tinyModel{
	"SmolLM2":          {name: "smollm2"},
	"Qwen3":            {name: "qwen3", folder: "qwen3", vllmTools: "hermes", sglangTools: "qwen"},
	"Qwen3, two ranks": {name: "ranks", folder: "qwen3", ranks: 2, vllmTools: "hermes"},
	"Gemma 3":          {name: "gemma3", folder: "gemma3"},
	"gpt-oss":          {name: "gptoss", folder: "gptoss", vllmTools: "openai"},
	"Qwen3.5":          {name: "qwen35", folder: "qwen35", vllmTools: "qwen3_coder"},
	"DeepSeek V3":      {name: "deepseek", folder: "deepseek"},
}

// pairings reads the table from the manual, so that the manual claims nothing that does not run.
func pairings(t *testing.T) (all []pairing) {
	manual, err := os.ReadFile(filepath.Join(testenv.Root(t), "docs", "engines.md"))
	if err != nil {
		t.Fatal(err)
	}
	const head = "| Engine | Model | Completions | Chat | Responses | Messages |\n|---|---|---|---|---|---|\n"
	_, table, found := strings.Cut(string(manual), head)
	if !found {
		t.Fatalf("docs/engines.md has no table that starts with:\n%s", head)
	}
	table, _, _ = strings.Cut(table, "\n\n")
	for line := range strings.Lines(table) {
		cells := strings.Split(strings.Trim(line, "| \n"), " | ")
		if len(cells) != 2+len(apis) || engineNames[cells[0]] == "" || tinyModels[cells[1]].name == "" {
			t.Fatalf("the test cannot run this row of docs/engines.md: %s", line)
		}
		all = append(all, pairing{engineNames[cells[0]], tinyModels[cells[1]], cells[2:]})
	}
	return all
}

func (p pairing) hasEvents() bool { return p.engine != "llama.cpp" }

// start does not wait for the engine.
func (p pairing) start(t *testing.T) server {
	if p.engine == "llama.cpp" {
		return startLlamaCpp(t)
	}
	weights := testenv.Installed(t, "models", p.model.folder)
	// A second rank takes the port after the first one's, which a replay socket might hold.
	args := []string{"--dtype=bfloat16", kvEvents(t, p.model.ranks == 0)}
	if p.engine == "sglang" {
		if p.model.sglangTools != "" {
			args = append(args, "--tool-call-parser="+p.model.sglangTools)
		}
		// On a CPU it crashes when the cache of its sliding windows overflows.
		return startSGLang(t, weights, append(args, "--swa-full-tokens-ratio=1.0", "--max-total-tokens=65536")...)
	}

	v := vllm{install: "vllm-new"}
	switch {
	case p.engine == "vllm-rust":
		v.env = []string{"VLLM_USE_RUST_FRONTEND=1"}
	case p.engine == "vllm-0.32" && p.model.name == "deepseek":
		v.install = "vllm-mla"
	case p.engine == "vllm-0.32":
		v.install = "vllm"
	}
	if p.model.vllmTools != "" {
		args = append(args, "--enable-auto-tool-choice", "--tool-call-parser="+p.model.vllmTools)
	}
	switch p.model.name {
	case "gptoss":
		args = append(args, "--reasoning-parser=openai_gptoss")
	case "deepseek":
		args = append(args, "--block-size=16")
	}
	if p.model.ranks > 0 {
		v.env = append(v.env, "VLLM_CPU_SIM_MULTI_NUMA=1") // Or each rank wants a NUMA node of its own.
		args = append(args, "--data-parallel-size="+strconv.Itoa(p.model.ranks), "--api-server-count=1", "--distributed-executor-backend=uni")
	}
	return v.start(t, weights, append(args, "--kv-cache-memory-bytes=200000000")...)
}
