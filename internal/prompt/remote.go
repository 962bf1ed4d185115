package prompt

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// A Remote asks an engine for the tokens of a request, or of the first prompt
// of a batch. It must not use the request after it returns. Any error but
// ErrNoRemote and ErrRefused is taken to mean that the engine is down.
type Remote func(ctx context.Context, r *Request) (Answer, error)

// An Answer is an engine's tokens.
type Answer struct {
	Tokens []uint32
	// Restated is nil if they come from the client's own words, by the code that serves
	// requests. Otherwise it is the chat that the engine was asked about in their place.
	Restated *Request
}

// A PostFunc sends JSON to a route of an engine. It may keep body.
type PostFunc func(ctx context.Context, path string, body []byte) (status int, reply []byte, err error)

var (
	// ErrNoRemote means that the engine has no route that tokenizes such requests.
	ErrNoRemote = errors.New("the engine has no route that tokenizes")
	// ErrRefused means that the engine is well, but will not tokenize this request.
	ErrRefused = errors.New("the engine refuses to tokenize the request")
)

var renderRoutes = map[API]string{Chat: "/v1/chat/completions/render", Responses: "/v1/responses/render", Messages: "/v1/messages/render"}

// VLLMRemote asks vLLM. It prefers the render routes of --enable-scale-out,
// which run the very code that serves a request. Without them it asks
// /tokenize, which knows only the chat API and skips gpt-oss's Harmony format.
func VLLMRemote(post PostFunc, rules Rules) Remote {
	var absentUntil [Other]atomic.Int64
	return func(ctx context.Context, r *Request) (Answer, error) {
		if route, ok := renderRoutes[r.API]; ok && time.Now().UnixNano() >= absentUntil[r.API].Load() {
			tokens, err := post.tokens(ctx, route, []byte(r.body.Raw()), "token_ids")
			if errors.Is(err, ErrNoRemote) {
				absentUntil[r.API].Store(time.Now().Add(longestBackoff).UnixNano())
			} else if !errors.Is(err, ErrRefused) { // /tokenize also takes a prompt that is too long to serve.
				return Answer{Tokens: tokens}, err
			}
		}
		return post.tokenize(ctx, "/tokenize", r, rules)
	}
}

// SGLangRemote asks SGLang's /v1/tokenize, which takes chats only in recent releases.
func SGLangRemote(post PostFunc, rules Rules) Remote {
	return func(ctx context.Context, r *Request) (Answer, error) {
		return post.tokenize(ctx, "/v1/tokenize", r, rules)
	}
}

// LlamaCppRemote asks llama.cpp's /apply-template and /tokenize.
func LlamaCppRemote(post PostFunc, rules Rules) Remote {
	return func(ctx context.Context, r *Request) (answer Answer, err error) {
		text := r.prompt
		if r.isChat() {
			var body []byte
			body, answer.Restated, err = tokenizeBody(r, rules)
			if err != nil {
				return Answer{}, err
			}
			if text, err = post.ask(ctx, "/apply-template", body, "prompt"); err != nil {
				return Answer{}, err
			}
		}
		if text.Kind() != jsonscan.String {
			return Answer{}, ErrRefused
		}
		body := fmt.Appendf(nil, `{"model":%s,"content":%s,"add_special":true,"parse_special":true}`, rawOrNull(r.body.Get("model")), text.Raw())
		answer.Tokens, err = post.tokens(ctx, "/tokenize", body, "tokens")
		return answer, err
	}
}

func rawOrNull(v jsonscan.Value) string {
	if !v.Present() {
		return "null"
	}
	return v.Raw()
}

// ask returns one field of a route's reply. Its errors quote none of the
// reply, which may quote the prompt.
func (post PostFunc) ask(ctx context.Context, path string, body []byte, field string) (jsonscan.Value, error) {
	status, reply, err := post(ctx, path, body)
	switch {
	case err != nil:
	case status == http.StatusNotFound || status == http.StatusMethodNotAllowed || status == http.StatusNotImplemented ||
		status == http.StatusForbidden: // As vLLM answers for a route that is switched off.
		err = ErrNoRemote
	case status == http.StatusTooManyRequests || status > http.StatusInternalServerError:
		err = fmt.Errorf("%s answers with status %d", path, status)
	case status != http.StatusOK: // llama.cpp answers 500 when a template raises.
		err = fmt.Errorf("%w: %s answers with status %d", ErrRefused, path, status)
	default:
		if v, _ := jsonscan.Parse(string(reply)); v.Get(field).Present() {
			return v.Get(field), nil
		}
		err = ErrNoRemote // Some servers answer every path with a page.
	}
	return jsonscan.Value{}, err
}

func (post PostFunc) tokens(ctx context.Context, path string, body []byte, field string) ([]uint32, error) {
	v, err := post.ask(ctx, path, body, field)
	if err != nil {
		return nil, err
	}
	tokens, ok := v.AppendUint32s(nil)
	switch {
	case !ok:
		return nil, ErrNoRemote
	case len(tokens) == 0: // As a server answers that has looked for the text in another field.
		return nil, ErrRefused
	}
	return tokens, nil
}

func (post PostFunc) tokenize(ctx context.Context, path string, r *Request, rules Rules) (Answer, error) {
	body, restated, err := tokenizeBody(r, rules)
	if err != nil {
		return Answer{}, err
	}
	tokens, err := post.tokens(ctx, path, body, "tokens")
	return Answer{tokens, restated}, err
}

// tokenizeBody returns what to send to the engine's tokenize route, and the Restated of its Answer.
func tokenizeBody(r *Request, rules Rules) (body []byte, restated *Request, err error) {
	switch {
	case r.API == Chat && rules.Server == SGLang && (r.Stream || r.body.Get("add_generation_prompt").Present()):
		// It refuses to stream tokens, and heeds the last field here though its chat route does not.
		return r.AppendWith(nil, Field{"stream", "false"}, Field{"stream_options", "null"}, Field{"add_generation_prompt", "null"}), nil, nil
	case r.API == Chat && (rules.Server == SGLang || rules.Server == LlamaCpp): // Their routes share the chat route's code.
		return []byte(r.body.Raw()), nil, nil
	}
	if body, _, err = restate(r, rules); err == nil && r.isChat() {
		restated, err = parse(Chat, string(body))
	}
	return body, restated, err
}

// AsChat returns the chat that an engine makes of a Messages or Responses request, with only the fields
// that decide its prompt. A chat is returned as it is. Media says that the prompt has, or may have, more than text.
func (r *Request) AsChat(rules Rules) (chat *Request, media bool, err error) {
	if r.API == Chat {
		w := newWorkspace()
		defer w.release()
		w.rules = rules
		return r, w.read(r) != nil || w.hasMedia, nil
	}
	body, media, err := restate(r, rules)
	if err == nil {
		chat, err = Parse(Chat, body)
	}
	return chat, media, err
}

// restate writes a request as a prompt, or as a chat of OpenAI's, which has only the markers of any media.
func restate(r *Request, rules Rules) (data []byte, media bool, err error) {
	if !r.isChat() && r.prompt.Kind() != jsonscan.String {
		return nil, false, ErrRefused
	}
	w := newWorkspace()
	defer w.release()
	w.rules, w.inlineSystem = rules, true // As most templates have it.
	body := w.Dict(8)
	body.Set("add_special_tokens", r.addsSpecials())
	copyField := func(name string) {
		if v := r.body.Get(name); v.Present() {
			body.Set(name, w.FromJSON(v))
		}
	}
	copyField("model")
	switch {
	case !r.isChat():
		body.Set("prompt", w.FromJSON(r.prompt))
	case w.read(r) == nil:
		w.restateChat(body)
		copyField("chat_template")
		// The client's own words make the better check, but vLLM's /tokenize
		// does not take reasoning_content for reasoning as its chat route does.
		if r.API == Chat && !slices.ContainsFunc(w.messages, func(m message) bool { return m.reasoning != nil }) {
			copyField("messages")
			copyField("tools")
		}
	case r.API == Chat:
		return []byte(r.body.Raw()), false, nil
	default:
		return nil, false, ErrRefused
	}
	if data, err = jinja.AppendJSON(nil, body); err != nil || w.Overflowed() {
		return nil, false, ErrRefused
	}
	return data, w.hasMedia, nil
}

// restateChat sets the fields of body that say what w.chat does.
func (w *workspace) restateChat(body *jinja.Dict) {
	messages := w.List(len(w.messages))
	for _, m := range w.messages {
		d := w.dict("role", m.role, "content", w.partList(m.parts))
		if len(m.parts) <= 1 {
			d.Set("content", w.flatten(m.parts, false))
		}
		if len(m.calls) > 0 {
			d.Set("tool_calls", w.callList(m.calls, func(arguments *jinja.Dict) jinja.Value {
				data, _ := jinja.AppendJSON(nil, arguments) // What was read from JSON can be written as JSON.
				return w.Text(string(data))
			}))
		}
		for i, text := range [...]*jinja.Text{m.reasoning, m.reasoning, m.callID, m.name} {
			if text != nil {
				d.Set([...]string{"reasoning", "reasoning_content", "tool_call_id", "name"}[i], text)
			}
		}
		messages.Items = append(messages.Items, d)
	}
	body.Set("messages", messages)
	if w.tools != nil {
		body.Set("tools", w.tools)
	}
	if w.thinkingOff {
		w.options = withEffort(w.options, "none")
	}
	if len(w.options) > 0 {
		options := w.Dict(len(w.options))
		for _, option := range w.options {
			options.Set(option.Key, option.Value)
		}
		body.Set("chat_template_kwargs", options)
	}
	if w.rules.Server != SGLang || !w.generate && !w.resume { // It refuses the field for a model with no template.
		body.Set("add_generation_prompt", w.generate)
	}
	body.Set("continue_final_message", w.resume)
}
