package proxy

import (
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// An endpoint is a route that is forwarded to a worker. Engines' control
// routes are absent from the list, and so cannot be reached unless Config.Forward names them.
type endpoint struct {
	pattern string
	api     prompt.API
	family  family
	traits  traits
}

// Traits are what an endpoint's API does not say of it.
type traits uint8

const (
	// metered marks an Other route whose replies' tokens are read, and charged to the key.
	metered traits = 1 << iota
	// audio marks one that takes a form, and writes text.
	audio
	// mayBeUnnamed marks one whose body may have no place for a model.
	mayBeUnnamed
	// unknown marks one of Config.Forward. It may change something in the engine, so no two workers are to run it.
	unknown
)

func (e *endpoint) is(t traits) bool { return e.traits&t != 0 }

var endpoints = []endpoint{
	{"POST /v1/chat/completions", prompt.Chat, openAI, 0},
	{"POST /v1/completions", prompt.Completion, openAI, 0},
	{"POST /v1/responses", prompt.Responses, openAI, 0},
	{"POST /v1/messages", prompt.Messages, anthropic, 0},
	{"POST /v1/embeddings", prompt.Embeddings, openAI, 0},
	{"POST /v1/chat/completions/batch", prompt.ChatBatch, openAI, 0},
	{"POST /generate", prompt.Generate, openAI, mayBeUnnamed},
	{"POST /inference/v1/generate", prompt.TokenGenerate, openAI, mayBeUnnamed},
	{"POST /v1/audio/transcriptions", prompt.Other, openAI, audio | metered},
	{"POST /v1/audio/translations", prompt.Other, openAI, audio | metered},
	{"POST /pooling", prompt.Other, openAI, metered},
	{"POST /classify", prompt.Other, openAI, metered | mayBeUnnamed},
	{"POST /v2/embed", prompt.Other, openAI, metered},
	{"POST /v1/messages/count_tokens", prompt.Other, anthropic, 0},
	{"POST /v1/responses/input_tokens", prompt.Other, openAI, 0},
	{"POST /tokenize", prompt.Other, openAI, 0},
	{"POST /v1/tokenize", prompt.Other, openAI, 0},
	{"POST /detokenize", prompt.Other, openAI, 0},
	{"POST /v1/detokenize", prompt.Other, openAI, 0},
	{"POST /rerank", prompt.Other, openAI, 0},
	{"POST /v1/rerank", prompt.Other, openAI, 0},
	{"POST /v2/rerank", prompt.Other, openAI, 0},
	{"POST /score", prompt.Other, openAI, 0},
	{"POST /v1/score", prompt.Other, openAI, 0},
	{"GET /v1/responses/{response}", prompt.Other, openAI, 0},
	{"DELETE /v1/responses/{response}", prompt.Other, openAI, 0},
	{"POST /v1/responses/{response}/cancel", prompt.Other, openAI, 0},
	{"GET /v1/responses/{response}/input_items", prompt.Other, openAI, 0},
}

// otherRoute stands for every other path that a gateway sends. The gateway's own routes decide which those are.
var otherRoute = endpoint{"other", prompt.Other, openAI, 0}

// chunked reports whether the route's replies are OpenAI's completions, whole or in chunks.
func (e *endpoint) chunked() bool {
	return e.api == prompt.Chat || e.api == prompt.Completion || e.api == prompt.ChatBatch
}

// generates reports whether the route's replies are made of generated text.
func (e *endpoint) generates() bool { return e.api != prompt.Embeddings && e.api != prompt.Other }

// migrates reports whether the route's streams can be continued on another worker.
func (e *endpoint) migrates() bool { return e.api < prompt.Embeddings }

// counts reports whether the tokens of the route's replies are read.
func (e *endpoint) counts() bool { return e.api != prompt.Other || e.is(metered) }

// usesCache is false for the routes that only count or convert tokens, and for otherRoute.
func (e *endpoint) usesCache() bool {
	return e.is(unknown) || !strings.Contains(e.pattern, "token") && e != &otherRoute
}

// pathOf returns the route of an API that generates text.
func pathOf(api prompt.API) string {
	return endpoints[slices.IndexFunc(endpoints, func(e endpoint) bool { return e.api == api })].path()
}

// path returns the pattern less its method.
func (e *endpoint) path() string {
	_, path, _ := strings.Cut(e.pattern, " ")
	return path
}
