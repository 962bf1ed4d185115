package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/routers"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// mostOverQwen is how many times Qwen3's CPU time another model may take.
const mostOverQwen = 1.5

// Qwen3 has a chat template. The prompts of the others are written by encoders.
var models = []struct{ name, tokenizer, config string }{
	{"Qwen3", "qwen3", `{"model_type":"qwen3","architectures":["Qwen3ForCausalLM"]}`},
	{"gpt-oss", "gptoss", `{"model_type":"gpt_oss","architectures":["GptOssForCausalLM"]}`},
	{"DeepSeek V4", "deepseek4", `{"model_type":"deepseek_v4","architectures":["DeepseekV4ForCausalLM"]}`},
}

// byModel gives the same requests to a Stoker for each model.
func (b bench) byModel() (rows []measure.Row, err error) {
	dir, err := os.MkdirTemp("", "models")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	b.config.CacheTokens = allConversations
	var all []*routers.Router
	for _, m := range models {
		b.config.Tokenizer = filepath.Join(dir, m.tokenizer)
		err := errors.Join(os.CopyFS(b.config.Tokenizer, os.DirFS(filepath.Join(".cache", "tokenizers", m.tokenizer))),
			os.WriteFile(filepath.Join(b.config.Tokenizer, "config.json"), []byte(m.config), 0o644))
		if err != nil {
			return nil, err
		}
		b.config.Codec, err = prompt.Load(context.Background(), b.config.Tokenizer)
		if err != nil {
			return nil, err
		}
		r, err := routers.Start(routers.Stoker, engines, b.config)
		if err != nil {
			return nil, err
		}
		defer r.Close()
		r.Name = m.name
		all = append(all, r)
	}
	for _, c := range []struct {
		name string
		work func() [][]byte
	}{{newPromptWork, b.newPrompts}, {nextTurnWork, b.nextTurns()}} {
		result, err := chatAPI.alternate(all, 8, c.work)
		if err != nil {
			return nil, err
		}
		for _, m := range models[1:] {
			rows = append(rows, measure.Cost(c.name+" on "+m.name+", against Qwen3", "CPU µs", result[m.name], result[models[0].name], 1/mostOverQwen))
		}
	}
	for _, r := range all {
		err = errors.Join(err, checkLocal(r))
	}
	return rows, err
}

// A router may hash the first few prompts otherwise, while it loads the tokenizer.
var manyNotLocal = regexp.MustCompile(`(?m)^stoker_prompts_total\{.*method="(engine|bytes)".*\} \d\d.*`)

// checkLocal fails if the router has spared itself the tokenizing that was to be measured.
func checkLocal(r *routers.Router) error {
	resp, err := client.Get(r.Admin + "/metrics")
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	page, err := io.ReadAll(resp.Body)
	if line := manyNotLocal.Find(page); line != nil {
		return fmt.Errorf("the router of %s did not make the tokens itself: %s", r.Name, line)
	}
	return err
}
