package proxy

import (
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// An endpoint is a route that is forwarded to a worker. Engines' control
// routes are absent from the list, and so cannot be reached.
type endpoint struct {
	pattern string
	api     prompt.API
	family  family
}

var endpoints = []endpoint{
	{"POST /v1/chat/completions", prompt.Chat, openAI},
	{"POST /v1/completions", prompt.Completion, openAI},
	{"POST /v1/responses", prompt.Responses, openAI},
	{"POST /v1/messages", prompt.Messages, anthropic},
	{"POST /v1/embeddings", prompt.Embeddings, openAI},
	{"POST /v1/messages/count_tokens", prompt.Other, anthropic},
	{"POST /v1/responses/input_tokens", prompt.Other, openAI},
	{"POST /tokenize", prompt.Other, openAI},
	{"POST /v1/tokenize", prompt.Other, openAI},
	{"POST /detokenize", prompt.Other, openAI},
	{"POST /v1/detokenize", prompt.Other, openAI},
	{"POST /rerank", prompt.Other, openAI},
	{"POST /v1/rerank", prompt.Other, openAI},
	{"POST /v2/rerank", prompt.Other, openAI},
	{"POST /score", prompt.Other, openAI},
	{"POST /v1/score", prompt.Other, openAI},
	{"GET /v1/responses/{response}", prompt.Other, openAI},
	{"DELETE /v1/responses/{response}", prompt.Other, openAI},
	{"POST /v1/responses/{response}/cancel", prompt.Other, openAI},
	{"GET /v1/responses/{response}/input_items", prompt.Other, openAI},
}

// otherRoute stands for every other path that a gateway sends. The gateway's own routes decide which those are.
var otherRoute = endpoint{"other", prompt.Other, openAI}

// chunked reports whether the route's streams are made of OpenAI's completion chunks.
func (e *endpoint) chunked() bool { return e.api == prompt.Chat || e.api == prompt.Completion }

// generates reports whether the route's replies are made of generated text.
func (e *endpoint) generates() bool { return e.api != prompt.Embeddings && e.api != prompt.Other }

// usesCache is false for the routes that only count or convert tokens, or are not known.
func (e *endpoint) usesCache() bool { return !strings.Contains(e.pattern, "token") && e != &otherRoute }

// pathOf returns the route of an API that generates text.
func pathOf(api prompt.API) string {
	return endpoints[slices.IndexFunc(endpoints, func(e endpoint) bool { return e.api == api })].path()
}

// path returns the pattern less its method.
func (e *endpoint) path() string {
	_, path, _ := strings.Cut(e.pattern, " ")
	return path
}
