package mock

import (
	"maps"
	"strings"
)

// An Engine is a server that the mock can pass for, by its name in /v1/models. Every one
// schedules and replies as vLLM does. What differs is how it describes itself, and its events.
type Engine string

// The engines.
const (
	VLLM     Engine = "vllm"
	VLLMRust Engine = "vllm-frontend-rs"
	SGLang   Engine = "sglang"
	LlamaCpp Engine = "llamacpp"
)

var versions = map[Engine]string{VLLM: "0.32.0", VLLMRust: "0.36.0", SGLang: "1.0.1", LlamaCpp: "b9222"}

// disguise turns vLLM's routes into those of the configured engine.
func (s *Server) disguise(routes map[string]func(*call) error) {
	if s.config.Engine == VLLM || s.config.Engine == VLLMRust {
		return
	}
	maps.DeleteFunc(routes, func(pattern string, _ func(*call) error) bool {
		return strings.HasSuffix(pattern, "/render") || strings.HasPrefix(pattern, "GET ") && !strings.HasPrefix(pattern, "GET /v1/") && pattern != "GET /health"
	})
	for _, path := range []string{"/v1/chat/completions/batch", "/inference/v1/generate", "/v1/audio/translations", "/pooling", "/classify", "/v2/embed"} {
		delete(routes, "POST "+path)
	}
	if s.config.Engine == SGLang {
		s.addSGLangRoutes(routes)
	} else {
		s.addLlamaCppRoutes(routes)
	}
}
