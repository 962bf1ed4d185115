package prompt

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

var gptOSS = testModel{"gptoss", "gptoss"}

func harmonyDeployment(t *testing.T) deployment {
	return deployment{
		name: "gptoss", folder: gptOSS.folder(t), samples: harmonySamples(), accepted: 0.3, declined: 3,
		config: `{"model_type":"gpt_oss","architectures":["GptOssForCausalLM"],"head_dim":64,"num_hidden_layers":2}`,
		flags:  []string{"--tool-call-parser", "openai", "--reasoning-parser", "openai_gptoss"},
		env:    map[string]string{"TIKTOKEN_ENCODINGS_BASE": filepath.Join(testenv.Root(t), ".cache", "models", "gptoss", "harmony")},
	}
}

func TestHarmonyEqualsEngines(t *testing.T) {
	t.Parallel()
	d := harmonyDeployment(t)
	for _, d.oracle = range []oracle{oldVLLM, newVLLM, rust} {
		compareWithEngine(t, d)
	}
	d.oracle, d.flags, d.rules = sglang, []string{"--attention-backend", "triton"}, Rules{ToolParser: "gpt-oss", ReasoningParser: "gpt-oss"}
	compareWithEngine(t, d)
}

func TestHarmonyFollowsEngineSettings(t *testing.T) {
	d := harmonyDeployment(t)
	d.name, d.samples, d.declined, d.rules.Defaults = "gptoss-set", agentSamples(3, 15), 0, `{"reasoning_effort":"high"}`
	const variable, date = "VLLM_SYSTEM_START_DATE", "2025-08-05"
	d.env[variable] = date
	t.Setenv(variable, date)
	for _, d.oracle = range []oracle{newVLLM, rust} {
		compareWithEngine(t, d)
	}
}

func TestHarmonyRefusesToolsThatGrowWithoutBound(t *testing.T) {
	t.Parallel()
	const depth = 100
	wide := strings.Repeat(`"x",`, 50_000)
	parameters := strings.Repeat(`{"type":"object","properties":{"a":`, depth) + `{"examples":[` + wide + `"x"]}` + strings.Repeat("}}", depth)
	r := must(parse(Responses, `{"input":"Hi","tools":[{"type":"function","name":"f","parameters":`+parameters+`}]}`))
	if _, err := loaded(t, gptOSS.folder(t)).Tokens(nil, r); !errors.Is(err, errDeepSchema) {
		t.Errorf("got %v", err)
	}
}

// FuzzHarmony checks that a cache changes nothing, and that no request's text opens or closes a message.
func FuzzHarmony(f *testing.F) {
	const start, message, end, call = 200006, 200008, 200007, 200012
	samples := harmonySamples()
	fuzzReaders(f, []*Codec{loaded(f, gptOSS.folder(f))}, slices.Concat(samples[:9], samples[len(samples)-30:]), func(t *testing.T, codec *Codec, r *Request) {
		tokens, err := codec.Tokens(nil, r)
		if err != nil || !r.isChat() || r.API == Embeddings || r.tokenLimit() > 0 || codec.rules.Server == SGLang && r.API != Responses {
			return
		}
		marks := slices.DeleteFunc(tokens, func(id uint32) bool { return id != start && id != message && id != end && id != call })
		for i, id := range marks {
			if id != [...]uint32{start, message, end}[i%3] && (id != call || i%3 != 2) {
				t.Fatalf("%+v: the messages are marked by %v", codec.rules, marks)
			}
		}
	})
}
