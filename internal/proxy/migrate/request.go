package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

const (
	// defaultCompletionTokens is the limit that vLLM and SGLang put on a completion that has none.
	defaultCompletionTokens = 16
	// longestWord bounds the bytes that are written again to mend a cut word.
	longestWord = 24
)

var (
	errChoices    = errors.New("it has several choices")
	errStructured = errors.New("its output is structured")
	errTokenIDs   = errors.New("it returns token ids")
	errReasoning  = errors.New("the model was still reasoning")
	errEngine     = errors.New("the engine is of a kind that is not known to continue a reply")
	errTemplate   = errors.New("the chat template would change the text so far")
	errPrompt     = errors.New("its prompt cannot be extended")
)

// An Origin is the request that a Stream answers.
type Origin struct {
	Request *prompt.Request
	Engine  engine.Kind
	// Tokens tokenizes as the model does, or fails.
	Tokens func(*prompt.Request) ([]uint32, error)
	// PromptTokens is an estimate, for when Tokens fails.
	PromptTokens int
}

// A Sequel says how a stream goes on. It has one of Body and Ending.
type Sequel struct {
	// Body is the request for another engine, whose events go through Stitch.
	Body []byte
	// Ending is the events that close a stream which needs no more text.
	Ending []byte
	// Carried is the number of the reply's tokens that Body has in its prompt, or that came before Ending.
	Carried int
}

// Obstacle says why no engine could go on with the stream, or returns nil.
func (s *Stream) Obstacle(r *prompt.Request) error {
	switch {
	case r.Choices > 1 || len(r.Split()) > 1:
		return errChoices
	case s.obstacle != nil || s.finished:
		return s.obstacle
	case s.calls:
		return errToolCall
	case has(r, "return_token_ids"):
		return errTokenIDs
	case s.Length() == 0:
		return nil
	case structured(r):
		return errStructured
	}
	return nil
}

func structured(r *prompt.Request) bool {
	format, choice := r.Get("response_format"), r.Get("tool_choice")
	return format.Present() && format.Get("type").Text() != "text" || choice.Kind() == jsonscan.Object || choice.Text() == "required" ||
		has(r, "structured_outputs", "structural_tag", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema", "regex", "ebnf", "grammar")
}

// fixedPrompt reports whether text cannot be added to the request's prompt.
func fixedPrompt(r *prompt.Request) bool {
	return has(r, "echo", "suffix", "prompt_embeds", "input_ids", "truncate_prompt_tokens", "use_beam_search") || r.API != prompt.Chat && has(r, "logprobs")
}

// NewStream returns the Stream for a request's reply. It keeps no part of the request.
func NewStream(r *prompt.Request) *Stream {
	return &Stream{Chat: r.API == prompt.Chat, fixed: structured(r) || fixedPrompt(r) || has(r, "return_token_ids")}
}

// Extends reports whether Continue is expected to extend the text so far. It is cheap enough for every chunk.
func (s *Stream) Extends() bool {
	thinking := len(s.reasoning) > 0 && (len(s.text) == 0 || s.engine.DropsReasoning)
	return !s.fixed && s.obstacle == nil && !s.calls && !thinking && (!s.Chat || len(s.text) == 0 || s.engine.Continues)
}

// has reports whether the request sets any of these fields to something other than nothing.
func has(r *prompt.Request, names ...string) bool {
	for _, name := range names {
		if v := r.Get(name); v.Present() && v.Raw() != "false" && v.Raw() != `""` {
			return true
		}
	}
	return false
}

// Continue works out how the stream goes on after its engine has failed. Its
// errors complete the sentence "the reply cannot be continued:".
func (s *Stream) Continue(o Origin) (Sequel, error) {
	r := o.Request
	if err := s.Obstacle(r); err != nil {
		return Sequel{}, err
	}
	text, reasoning := decoded(s.text), decoded(s.reasoning)
	exact := s.finished || s.seam != nil && s.seam.exact
	s.seam = newSeam(o, text)
	s.seam.exact, s.before = exact, ""
	next, err := s.extend(o, text, reasoning)
	switch limit := outputLimit(o); {
	case s.finished:
		if err != nil || s.calls {
			s.seam.carried = s.pieces
		}
		return Sequel{Ending: s.appendEnding(nil, ""), Carried: s.seam.carried}, nil
	case err == nil && limit > 0 && s.seam.carried >= limit:
		s.seam.carried = limit
		return Sequel{Ending: s.appendEnding(nil, "length"), Carried: limit}, nil
	case err == nil:
		return Sequel{Body: next.AppendWith(nil, budget(o, s.seam.carried)...), Carried: s.seam.carried}, nil
	case !repeatable(r):
		return Sequel{}, err
	}
	// The same request should give the same text, and Stitch checks that it does.
	s.seam = newSeam(o, text)
	s.seam.overlap, s.seam.reasoningOverlap, s.seam.replay = text, reasoning, true
	return Sequel{Body: r.AppendWith(nil)}, nil
}

func repeatable(r *prompt.Request) bool {
	temperature := gjson.Parse(r.Get("temperature").Raw())
	seed, seeded := r.Get("seed").Int()
	return temperature.Type == gjson.Number && temperature.Num == 0 || r.Get("top_k").Raw() == "1" || seeded && seed >= 0
}

// extend returns the request with the reply so far in its prompt, and sets up the seam for it.
func (s *Stream) extend(o Origin, text, reasoning string) (*prompt.Request, error) {
	r, m := o.Request, s.seam
	switch {
	case text == "" && reasoning == "":
		return r, nil
	case reasoning != "" && (strings.TrimSpace(text) == "" || o.Engine.Traits().DropsReasoning):
		return nil, errReasoning
	case !o.Engine.Traits().Continues && (s.Chat || r.MaxTokens == 0):
		return nil, errEngine
	case fixedPrompt(r):
		return nil, errPrompt
	}
	v := verifier{Origin: o, chat: s.Chat, reasoning: reasoning}
	before, err := o.Tokens(r)
	if err != nil { // Engines send about one token to a chunk.
		if reasoning != "" {
			return nil, errTemplate
		}
		m.given, m.carried = text, s.pieces
		return v.extended(text)
	}
	m.given, m.promptTokens, v.before = text, len(before), before
	if o.Engine.Traits().CutsWords && has(r, "stop", "tools") && !m.exact {
		if whole := beforeLastWord(text); whole != "" || reasoning == "" {
			m.given, m.mending = whole, whole != text
		}
	}
	m.given, err = v.surviving(m.given)
	if err != nil {
		return nil, err
	}
	m.overlap = text[len(m.given):]
	next, err := v.check(m.given)
	m.carried, m.carriedReasoning = v.growth, v.reasoningTokens
	return next, err
}

// beforeLastWord cuts text before its last word that starts with no bracket, if that is near the end.
func beforeLastWord(text string) string {
	for rest := strings.TrimRightFunc(text, unicode.IsSpace); rest != ""; {
		start := strings.LastIndexAny(rest, " \t\n") + 1
		if len(text)-start > longestWord {
			break
		}
		word := rest[start:]
		if rest = strings.TrimRightFunc(rest[:start], unicode.IsSpace); word[0] != '{' && word[0] != '[' {
			return rest
		}
	}
	return text
}

// extended returns the request with the reasoning and this text after its prompt.
func (v *verifier) extended(text string) (*prompt.Request, error) {
	r := v.Request
	var fields []prompt.Field
	switch given := r.Get("prompt"); {
	case text == "":
		return r, nil
	case v.chat:
		messages, err := v.messages(text)
		if err != nil {
			return nil, err
		}
		fields = []prompt.Field{{Name: "messages", Value: messages}, {Name: "continue_final_message", Value: "true"}, {Name: "add_generation_prompt", Value: "false"}}
	default:
		if first := given.First(); first.Kind() == jsonscan.String || first.Kind() == jsonscan.Array { // A batch of one.
			given = first
		}
		longer := strings.TrimSuffix(given.Raw(), `"`) + prompt.Quote(text)[1:]
		if given.Kind() != jsonscan.String {
			ids, err := v.textTokens(text)
			if err != nil || !given.First().Present() {
				return nil, errPrompt
			}
			list := []byte(strings.TrimSuffix(given.Raw(), "]"))
			for _, id := range ids {
				list = strconv.AppendUint(append(list, ','), uint64(id), 10)
			}
			longer = string(list) + "]"
		}
		fields = []prompt.Field{{Name: "prompt", Value: longer}}
	}
	return prompt.Parse(r.API, r.AppendWith(nil, fields...))
}

// prefill returns the last message if the client's own request continues it.
func (o Origin) prefill() (last jsonscan.Value, ok bool) {
	for last = range o.Request.Get("messages").Elements() {
	}
	return last, has(o.Request, "continue_final_message") || o.Engine.Traits().ContinuesUnasked && last.Get("role").Text() == "assistant"
}

func (v *verifier) messages(text string) (string, error) {
	list := v.Request.Get("messages")
	last, prefilled := v.prefill()
	if list.Kind() != jsonscan.Array || !last.Present() || list.Partial() {
		return "", errPrompt
	}
	open := strings.TrimRightFunc(strings.TrimSuffix(list.Raw(), "]"), unicode.IsSpace)
	if prefilled {
		content := last.Get("content")
		if content.Kind() != jsonscan.String || v.reasoning != "" {
			return "", errPrompt
		}
		longer, err := sjson.SetRaw(last.Raw(), "content", strings.TrimSuffix(content.Raw(), `"`)+prompt.Quote(text)[1:])
		return strings.TrimSuffix(open, last.Raw()) + longer + "]", err
	}
	reasoning := ""
	if v.reasoning != "" {
		reasoning = fmt.Sprintf(`"reasoning":%s,"reasoning_content":%[1]s,`, prompt.Quote(v.reasoning))
	}
	return fmt.Sprintf(`%s,{"role":"assistant",%s"content":%s}]`, open, reasoning, prompt.Quote(text)), nil
}

// outputLimit returns the most tokens that the whole reply may have, or 0.
func outputLimit(o Origin) int {
	r := o.Request
	if field := o.Engine.Traits().LimitField; field != "" {
		own, _ := r.Get(field).Int()
		return cmp.Or(max(own, 0), r.MaxTokens)
	}
	if r.API == prompt.Completion {
		return cmp.Or(r.MaxTokens, defaultCompletionTokens)
	}
	return r.MaxTokens
}

// budget returns the request's limits, less the tokens that are already written.
func budget(o Origin, used int) (fields []prompt.Field) {
	for _, name := range []string{"max_tokens", "max_completion_tokens", "n_predict", "min_tokens"} {
		if n, _ := o.Request.Get(name).Int(); n > 0 && used > 0 {
			least := 1
			if name == "min_tokens" {
				least = 0
			}
			fields = append(fields, prompt.Field{Name: name, Value: strconv.Itoa(max(n-used, least))})
		}
	}
	if limit := outputLimit(o); limit > 0 && used > 0 && o.Request.MaxTokens == 0 {
		fields = append(fields, prompt.Field{Name: "max_tokens", Value: strconv.Itoa(limit - used)})
	}
	return fields
}
