package prompt

import (
	"errors"
	"strings"
	"unsafe"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// An API is the route that a request came by.
type API uint8

// Of an Other request (rerank, score, tokenize, count_tokens) only the model and the salt are read.
const (
	Chat API = iota
	Completion
	Responses
	Messages
	Embeddings
	Other
	// The rest are routes that Parse reads as one of the above, so no Request has them as its API.
	Generate      // SGLang's /generate, a Completion.
	TokenGenerate // vLLM's /inference/v1/generate, a Completion.
	ChatBatch     // vLLM's /v1/chat/completions/batch, a Chat.
)

func (a API) String() string {
	return [...]string{"chat", "completions", "responses", "messages", "embeddings", "other"}[min(a, Other)]
}

// A Request is a parsed body. Its exported fields are copies; a field that is
// absent or of the wrong type is zero.
type Request struct {
	API                  API
	Model                string
	Stream, IncludeUsage bool
	// MaxTokens is the limit on each choice's output, and Choices is at least 1.
	MaxTokens, Choices       int
	Salt, PreviousResponseID string
	// Adapter is SGLang's lora_path. Of a list it is the first.
	Adapter string
	// Trial, if the caller sets it, keeps a Hasher from counting, checking, logging or remembering the request.
	Trial bool

	// route is what Parse was given. Form is nil if the body is JSON.
	route API
	form  *form
	// opaque says that the prompt can have no hashes, and media that it has more than text.
	opaque, media bool

	// text is the whole body, and body its top value.
	text string
	body jsonscan.Value
	// prompt is the text or ids to tokenize, if the request is no chat. Of a
	// batch it is the first, and batch is the whole.
	prompt, batch jsonscan.Value
}

// Parse reads a request's body. The body must not change while the Request is
// passed to this package, which never writes to it or keeps it.
//
// It fails only for malformed or too deeply nested JSON, or a body that is not
// an object: other faults are the engine's to refuse.
func Parse(api API, body []byte) (*Request, error) {
	return parse(api, unsafe.String(unsafe.SliceData(body), len(body)))
}

// NoBody returns the Other request of an empty body, which AppendWith leaves empty.
func NoBody() *Request { return &Request{API: Other, route: Other, Choices: 1, form: new(form)} }

func parse(api API, body string) (*Request, error) {
	root, err := jsonscan.Parse(strings.TrimPrefix(body, "\ufeff")) // Python's decoder skips a byte order mark.
	if err != nil {
		return nil, err
	}
	if root.Kind() != jsonscan.Object {
		return nil, errors.New("the request is not a JSON object")
	}
	text := func(name string) string { return strings.Clone(root.Get(name).Text()) }
	r := &Request{API: api, route: api, Model: text("model"), Choices: 1, text: body, body: root}
	r.Salt = text("cache_salt")
	if adapter := root.Get("lora_path"); adapter.Kind() == jsonscan.Array {
		r.Adapter = strings.Clone(adapter.First().Text())
	} else {
		r.Adapter = strings.Clone(adapter.Text())
	}
	switch api {
	case Other:
		return r, nil
	case Generate, TokenGenerate:
		r.readGenerate()
		return r, nil
	case ChatBatch:
		r.API, r.opaque = Chat, true
	}
	r.Stream = flag(root.Get("stream"), false) && api != ChatBatch
	r.IncludeUsage = flag(root.Get("stream_options").Get("include_usage"), false)
	r.Choices = max(count(root.Get("n")), 1)
	limit := root.Get("max_tokens")
	switch r.API {
	case Chat:
		if newer := root.Get("max_completion_tokens"); newer.Present() {
			limit = newer
		}
	case Responses:
		limit, r.PreviousResponseID = root.Get("max_output_tokens"), text("previous_response_id")
	case Completion:
		r.setPrompt(root.Get("prompt"))
	case Embeddings:
		r.setPrompt(root.Get("input"))
	}
	r.MaxTokens = count(limit)
	return r, nil
}

func (r *Request) setPrompt(v jsonscan.Value) {
	r.prompt = v
	if first := v.First(); first.Kind() == jsonscan.String || first.Kind() == jsonscan.Array {
		r.prompt = first
		for element := range v.Elements() {
			if element != first {
				r.batch = v
				break
			}
		}
	}
}

// Split returns a request for each prompt of a batch, or else r alone.
func (r *Request) Split() []*Request {
	if !r.batch.Present() {
		return []*Request{r}
	}
	var all []*Request
	for prompt := range r.batch.Elements() {
		one := *r
		one.prompt, one.batch = prompt, jsonscan.Value{}
		all = append(all, &one)
	}
	return all
}

// flag reads a boolean as leniently as the engines' validators do.
func flag(v jsonscan.Value, fallback bool) bool {
	if !v.Present() {
		return fallback
	}
	return isYes(strings.Trim(v.Raw(), `"`))
}

func isYes(text string) bool {
	switch strings.ToLower(text) {
	case "true", "1", "1.0", "yes", "on", "t", "y":
		return true
	}
	return false
}

// count reads a number that is not negative, and caps it so that sums and
// products of counts cannot overflow.
func count(v jsonscan.Value) int {
	n, _ := v.Int()
	return min(max(n, 0), 1<<30)
}

func (r *Request) isChat() bool {
	return r.API != Completion && (r.API != Embeddings || !r.prompt.Present() && r.body.Get("messages").Present())
}

func (r *Request) hasIDs() bool { return r.prompt.Kind() == jsonscan.Array }

// addsSpecials reports whether the engine puts the tokenizer's special tokens round the text.
func (r *Request) addsSpecials() bool {
	switch r.API {
	case Responses:
		return true // vLLM does, even where the template has written its own.
	case Messages:
		return false
	}
	return flag(r.body.Get("add_special_tokens"), !r.isChat())
}

// tokenLimit returns truncate_prompt_tokens, or 0 if the request gives no length.
func (r *Request) tokenLimit() int { return count(r.body.Get("truncate_prompt_tokens")) }

// truncate cuts a prompt to the request's limit. Unless the request names a
// side, the tokenizer does the cutting and spares the special tokens that it added.
func (s Server) truncate(r *Request, tokens []uint32, before, after int) []uint32 {
	limit := r.tokenLimit()
	if s == SGLang || limit == 0 || len(tokens) <= limit { // SGLang has no such field.
		return tokens
	}
	side := r.body.Get("truncation_side").Text()
	if side != "" || before+after > limit {
		before, after = 0, 0
	}
	head := before
	if side == "right" || side == "" && r.API == Embeddings {
		head = limit - after
	}
	return append(tokens[:head], tokens[len(tokens)-(limit-head):]...)
}

// lengthIsKnown reports whether the engine will need room for every token that
// we find, whatever its settings.
func (r *Request) lengthIsKnown() bool {
	limit, _ := r.body.Get("truncate_prompt_tokens").Int()
	choice := r.body.Get("tool_choice")
	dropsTools := (choice.Text() == "none" || choice.Get("type").Text() == "none") && r.body.Get("tools").First().Present()
	recounts := r.route == Generate && r.Choices > 1 // Each choice reports the prompt.
	return limit >= 0 && !recounts && !dropsTools && !r.batch.Present() && r.body.Get("truncation").Text() != "auto"
}
