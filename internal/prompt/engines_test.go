package prompt

import "testing"

func TestTemplatesEqualEngines(t *testing.T) {
	compareWithEngine(t, deployment{name: "qwen3", oracle: oldVLLM, folder: testModel{"smollm2", "qwen3"}.folder(t)})
	compareWithEngine(t, deployment{name: "qwen3", oracle: sglang, folder: testModel{"qwen3", ""}.folder(t), rules: Rules{ReasoningParser: "qwen3"}})
}
