package main

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"runtime/debug"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// apiFlag is for a command that takes a body with no route.
type apiFlag struct {
	API string `name:"api" placeholder:"NAME" help:"The API that a body is for: chat, completions, responses, messages or embeddings. The default is a guess from its fields."`
}

// loadTokenizers returns the codecs of --tokenizer by model, with "" for every other model.
func loadTokenizers(ctx context.Context, values []string) (map[string]*prompt.Codec, error) {
	if len(values) == 0 {
		return nil, nil
	}
	codecs := map[string]*prompt.Codec{}
	for _, text := range pairs(values) {
		model, source, ok := strings.Cut(text, "=")
		if !ok {
			model, source = "", text
		}
		if codecs[model] != nil {
			return nil, fmt.Errorf("--tokenizer %q is the second for its model; write each as MODEL=NAME_OR_DIR", text)
		}
		codec, err := prompt.Load(ctx, source)
		if err != nil {
			return nil, fmt.Errorf("--tokenizer: %w", err)
		}
		codecs[model] = codec
		debug.FreeOSMemory() // Loading needs several times what the tokenizer keeps.
	}
	return codecs, nil
}

// templateDefaults returns the objects of --chat-template-kwargs by model, with "" for every other
// model. A value may hold several with spaces between them, as an environment variable must.
func templateDefaults(values []string) (map[string]string, error) {
	if len(values) == 0 {
		return nil, nil
	}
	defaults := map[string]string{}
	for _, value := range values {
		for rest := strings.TrimSpace(value); ; {
			var model string
			if before, after, found := strings.Cut(rest, "="); found && !strings.Contains(before, "{") {
				model, rest = strings.TrimSpace(before), after
			}
			decoder := jsontext.NewDecoder(strings.NewReader(rest))
			object, err := decoder.ReadValue()
			if err != nil || object.Kind() != '{' {
				return nil, fmt.Errorf(`--chat-template-kwargs %.200q is not a JSON object; put double quotes inside it and single quotes around it, as in '{"enable_thinking":false}'`, value)
			}
			if defaults[model] != "" {
				return nil, fmt.Errorf("--chat-template-kwargs %.200q is the second for its model; write each as MODEL=JSON", value)
			}
			defaults[model] = string(object)
			if rest = strings.TrimSpace(rest[decoder.InputOffset():]); rest == "" {
				break
			}
		}
	}
	return defaults, nil
}
