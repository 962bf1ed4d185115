//go:build e2e

package prompt

import (
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestRequestsEqualVLLM(t *testing.T) {
	models := []testModel{
		{"smollm2", ""}, {"qwen3", ""}, {"llama3", "llama3_1"}, {"llama2", "mistral_v3"}, {"gemma3", ""}, {"smollm2", "deepseekv3_v6"},
		{"smollm2", "qwen3_5_think"}, {"smollm2", "qwen3_coder"}, {"smollm2", "glm4_7"}, {"smollm2", "gemma4"}, {"smollm2", "cohere2"},
	}
	lines, requests := sampleRequests()
	compared := compareWithPython(t, testenv.Installed(t, "vllm", "bin", "python"), "vllm_reference.py", models, lines, requests)
	t.Logf("of %d requests, compared %v", len(requests), compared)
	for i, n := range compared {
		if n < len(requests)/2 {
			t.Errorf("%v: only %d requests were compared", models[i], n)
		}
	}
}
