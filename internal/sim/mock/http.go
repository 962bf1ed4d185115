package mock

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

const maxBodyBytes = 256 << 20

// An object is a JSON object in a reply.
type object = map[string]any

// A call is one HTTP request.
type call struct {
	*http.Request
	w      http.ResponseWriter
	body   []byte
	fields map[string]gjson.Result // the body's top level, after parse
}

func (s *Server) routes() http.Handler {
	mux, metrics := http.NewServeMux(), s.metricsHandler()
	routes := map[string]func(*call) error{
		"POST /v1/chat/completions":        s.withNIXL(s.chat),
		"POST /v1/completions":             s.withNIXL(s.completions),
		"POST /v1/responses":               s.withNIXL(s.createResponse),
		"GET /v1/responses/{id}":           s.getResponse,
		"POST /v1/responses/{id}/cancel":   s.cancelResponse,
		"POST /v1/messages":                s.withNIXL(s.messages),
		"POST /v1/messages/count_tokens":   s.countTokens,
		"POST /v1/embeddings":              s.embeddings,
		"POST /v1/chat/completions/batch":  s.chatBatch,
		"POST /inference/v1/generate":      s.generateTokens,
		"POST /v1/audio/transcriptions":    s.transcribe,
		"POST /v1/audio/translations":      s.transcribe,
		"POST /pooling":                    s.embeddings,
		"POST /classify":                   s.classify,
		"POST /v2/embed":                   s.cohereEmbed,
		"POST /rerank":                     s.rerank,
		"POST /v1/rerank":                  s.rerank,
		"POST /v2/rerank":                  s.rerank,
		"POST /score":                      s.score,
		"POST /v1/score":                   s.score,
		"POST /tokenize":                   s.tokenize,
		"POST /detokenize":                 s.detokenize,
		"POST /v1/chat/completions/render": s.renderChat,
		"POST /v1/completions/render":      s.renderCompletions,
		"GET /v1/models":                   s.models,
		"POST /v1/load_lora_adapter":       s.load,
		"POST /v1/unload_lora_adapter":     s.unload,
		"POST /reset_prefix_cache":         s.resetCache,
		"GET /pools/device":                s.deviceStatus,
		"POST /pools/device/reset":         s.resetDevice,
		"GET /kv_event_sources":            s.eventSources,
		"GET /load":                        s.serverLoad,
		"GET /version":                     func(c *call) error { return c.reply(object{"version": s.config.Version}) },
		"GET /health":                      func(*call) error { return nil },
		"GET /metrics":                     func(c *call) error { metrics.ServeHTTP(c.w, c.Request); return nil },
		"/":                                notFound,
	}
	s.disguise(routes)
	s.addTroubleRoutes(routes)
	s.addSideRoutes(mux)
	for pattern, handle := range routes {
		if s.config.NoRender && strings.HasSuffix(pattern, "/render") {
			continue
		}
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			c := &call{Request: r, w: w}
			if err := s.serve(c, handle); err != nil {
				c.refuse(err)
			}
		})
	}
	return mux
}

func (s *Server) serve(c *call, handle func(*call) error) error {
	if c.ContentLength != 0 {
		body := bytes.NewBuffer(make([]byte, 0, min(max(c.ContentLength, 0), 4<<20)+bytes.MinRead))
		if _, err := body.ReadFrom(http.MaxBytesReader(c.w, c.Body, maxBodyBytes)); err != nil {
			return err
		}
		c.body = body.Bytes()
	}
	if s.config.OnRequest != nil {
		s.config.OnRequest(c.Request, c.body)
	}
	if key := s.config.APIKey; key != "" && strings.HasPrefix(c.URL.Path, "/v1") && c.Header.Get("Authorization") != "Bearer "+key {
		return c.replyWith(http.StatusUnauthorized, object{"error": "Unauthorized"})
	}
	s.mu.Lock()
	status := s.failing[strings.TrimSuffix(c.URL.Path, "/")]
	refusal := s.trouble.status
	s.mu.Unlock()
	if refusal != 0 && c.Method == http.MethodPost && strings.HasPrefix(c.URL.Path, "/v1/") {
		return c.failWith(refusal)
	}
	if status != 0 {
		return c.replyWith(status, object{"detail": http.StatusText(status)})
	}
	return handle(c)
}

func notFound(c *call) error { return c.replyWith(http.StatusNotFound, object{"detail": "Not Found"}) }

// parse checks that the body is a JSON object, and reads its top level. Of two
// fields with one name the last counts, as in Python.
func (c *call) parse(api prompt.API) (*prompt.Request, error) {
	request, err := prompt.Parse(api, c.body)
	if err != nil {
		return nil, invalid("", "%v", err)
	}
	c.fields = map[string]gjson.Result{}
	for name, value := range gjson.ParseBytes(c.body).ForEach {
		c.fields[name.Str] = value
		if value.Type == gjson.Null {
			delete(c.fields, name.Str)
		}
	}
	return request, nil
}

// bodyWith returns the body with one field set.
func (c *call) bodyWith(name string, value any) []byte {
	body := object{}
	for name, value := range c.fields {
		body[name] = jsontext.Value(value.Raw)
	}
	body[name] = value
	return appendJSON(nil, body)
}

// require fails unless the body has each of these fields.
func (c *call) require(names ...string) error {
	for _, name := range names {
		if !c.fields[name].Exists() {
			return invalid(name, "Field required: %s", name)
		}
	}
	return nil
}

// count returns the first of these fields that is there, or 0.
func (c *call) count(names ...string) (int, error) {
	for _, name := range names {
		if field, ok := c.fields[name]; ok {
			if field.Type != gjson.Number || field.Num < 1 || field.Num != math.Trunc(field.Num) {
				return 0, badRequest(name, "%s must be an integer of at least 1, got %.40s.", name, field.Raw)
			}
			return int(min(field.Num, math.MaxInt32)), nil
		}
	}
	return 0, nil
}

// appendJSON encodes a value that is built of types that always can be.
func appendJSON(dst []byte, value any) []byte {
	text, err := json.Marshal(value, json.Deterministic(true), jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))
	if err != nil {
		panic(err)
	}
	return append(dst, text...)
}

func (c *call) reply(value any) error { return c.replyWith(http.StatusOK, value) }

// replyWith returns nil: a client that has gone needs no second answer.
func (c *call) replyWith(status int, value any) error {
	body := appendJSON(nil, value)
	c.w.Header().Set("Content-Type", "application/json")
	c.w.Header().Set("Content-Length", fmt.Sprint(len(body)))
	c.w.WriteHeader(status)
	_, _ = c.w.Write(body)
	return nil
}

// A refusal is an error as vLLM reports it.
type refusal struct {
	status               int
	kind, param, message string
}

func (r *refusal) Error() string { return r.message }

func (r *refusal) object() object {
	return object{"error": object{"message": r.message, "type": r.kind, "param": orNull(r.param), "code": r.status}}
}

const schemaError = "Bad Request"

// invalid is for a body that does not fit the route's schema.
func invalid(param, format string, args ...any) error {
	return &refusal{http.StatusBadRequest, schemaError, param, fmt.Sprintf(format, args...)}
}

func badRequest(param, format string, args ...any) error {
	return &refusal{http.StatusBadRequest, "BadRequestError", param, fmt.Sprintf(format, args...)}
}

func missing(param, format string, args ...any) error {
	return &refusal{http.StatusNotFound, "NotFoundError", param, fmt.Sprintf(format, args...)}
}

func (c *call) refuse(err error) {
	r, ok := errors.AsType[*refusal](err)
	if !ok {
		r = &refusal{http.StatusBadRequest, "BadRequestError", "", err.Error()}
	}
	if strings.HasPrefix(c.URL.Path, "/v1/messages") {
		_ = c.replyWith(r.status, object{"type": "error", "error": object{"type": r.kind, "message": r.message}})
		return
	}
	_ = c.replyWith(r.status, r.object())
}

func orNull(s string) any {
	if s == "" {
		return nil
	}
	return s
}
