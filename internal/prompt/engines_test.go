package prompt

import "testing"

func TestTemplatesEqualEngines(t *testing.T) {
	compareWithEngine(t, deployment{name: "qwen3", oracle: oldVLLM, folder: testModel{"smollm2", "qwen3"}.folder(t)})
}

func TestSGEngine(t *testing.T) {
	compareWithEngine(t, deployment{name: "qwen3", oracle: sglang, folder: testModel{"smollm2", "qwen3"}.folder(t), flags: []string{"--reasoning-parser", "qwen3"}})
}
