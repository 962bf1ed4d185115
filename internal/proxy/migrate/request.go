package migrate

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// defaultCompletionTokens is the limit that vLLM and SGLang put on a completion that has none.
const defaultCompletionTokens = 16

// has reports whether the request sets any of these fields to something other than nothing.
func has(r *prompt.Request, names ...string) bool {
	for _, name := range names {
		if v := r.Get(name); v.Present() && v.Raw() != "false" && v.Raw() != `""` && v.Raw() != "[]" {
			return true
		}
	}
	return false
}

// barred says why no other engine could go on with a request's reply, or returns nil.
func barred(r *prompt.Request) error {
	switch {
	case r.Choices > 1 || r.API == prompt.Completion && len(r.Split()) > 1:
		return errChoices
	// A call's log probabilities come before it shows, and so could not be held back with it.
	case has(r, "return_token_ids"), has(r, "logprobs") && has(r, "tools"), r.API == prompt.Responses && strings.Contains(r.Get("include").Raw(), "logprobs"):
		return errTokenIDs
	case r.API == prompt.Responses && has(r, "background"):
		return errBackground
	}
	return nil
}

// fixed says why a request's reply cannot be added to its prompt, or returns nil.
func fixed(r *prompt.Request) error {
	format, choice := r.Get("response_format"), r.Get("tool_choice")
	forced := choice.Kind() == jsonscan.Object || choice.Text() == "required"
	switch r.API {
	case prompt.Messages:
		format, forced = r.Get("output_config").Get("format"), slices.Contains([]string{"any", "tool"}, choice.Get("type").Text())
	case prompt.Responses:
		format = r.Get("text").Get("format")
	}
	switch {
	case forced, format.Present() && format.Get("type").Text() != "text",
		has(r, "structured_outputs", "structural_tag", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema", "regex", "ebnf", "grammar"):
		return errStructured
	case r.Get("include_reasoning").Raw() == "false":
		return errHidden
	case has(r, "echo", "suffix", "prompt_embeds", "input_ids", "truncate_prompt_tokens", "use_beam_search"),
		r.API == prompt.Completion && has(r, "logprobs"),
		r.API == prompt.Responses && has(r, "previous_response_id", "previous_input_messages", "conversation", "prompt"):
		return errPrompt
	}
	return nil
}

// repeatable reports whether the same request should give the same reply.
func repeatable(r *prompt.Request) bool {
	temperature := gjson.Parse(r.Get("temperature").Raw())
	seed, seeded := r.Get("seed").Int()
	return temperature.Type == gjson.Number && temperature.Num == 0 || r.Get("top_k").Raw() == "1" || seeded && seed >= 0
}

// These fields mean the same in a chat as in a request of another API.
var (
	messagesFields = []string{"temperature", "top_p", "top_k", "cache_salt", "vllm_xargs", "watermarking"}
	samplingFields = append([]string{
		"min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed", "stop", "ignore_eos", "logit_bias",
		"extra_key", "lora_path", "priority", "user", "session_id",
	}, messagesFields...)
	responsesFields = append([]string{"include_stop_str_in_output", "stop_token_ids", "skip_special_tokens", "parallel_tool_calls", "tool_choice"}, samplingFields...)
)

func copyFields(r *prompt.Request, names []string) (fields []prompt.Field) {
	for _, name := range names {
		if v := r.Get(name); v.Present() {
			fields = append(fields, prompt.Field{Name: name, Value: v.Raw()})
		}
	}
	return fields
}

// asChat returns the chat that an engine would make of a request, and whether its prompt has media.
func asChat(r *prompt.Request, rules prompt.Rules) (chat *prompt.Request, media bool, err error) {
	chat, media, err = r.AsChat(rules)
	if err != nil || r.API == prompt.Chat {
		return chat, media, err
	}
	fields := []prompt.Field{{Name: "stream", Value: "true"}}
	add := func(name, value string) {
		if value != "" {
			fields = append(fields, prompt.Field{Name: name, Value: value})
		}
	}
	if r.MaxTokens > 0 {
		add("max_tokens", strconv.Itoa(r.MaxTokens))
	}
	if r.API == prompt.Responses {
		fields = append(fields, copyFields(r, responsesFields)...)
	} else {
		fields = append(fields, copyFields(r, messagesFields)...)
		add("stop", r.Get("stop_sequences").Raw())
		add("thinking_token_budget", r.Get("thinking").Get("budget_tokens").Raw())
		add("tool_choice", r.Get("tool_choice").Get("type").Raw())
		if r.Get("tool_choice").Get("disable_parallel_tool_use").True() {
			add("parallel_tool_calls", "false")
		}
	}
	if !has(chat, "tools") { // vLLM's chat route refuses a choice among none.
		fields = slices.DeleteFunc(fields, func(f prompt.Field) bool { return f.Name == "tool_choice" })
		add("tools", "null")
	}
	chat, err = prompt.Parse(prompt.Chat, chat.AppendWith(nil, fields...))
	return chat, media, err
}

// asCompletion returns a completion of these tokens that samples as a chat does. Limit is that of the whole reply.
func asCompletion(chat *prompt.Request, tokens []uint32, limit int) (*prompt.Request, error) {
	r, _ := prompt.Parse(prompt.Completion, []byte(`{"stream":true}`))
	fields := append(copyFields(chat, append([]string{"model"}, samplingFields...)), prompt.Field{Name: "max_tokens", Value: strconv.Itoa(limit)}, prompt.Field{Name: "prompt", Value: tokenList(tokens)})
	return prompt.Parse(prompt.Completion, r.AppendWith(nil, fields...))
}

func tokenList(tokens []uint32) string {
	list := []byte{'['}
	for i, id := range tokens {
		if i > 0 {
			list = append(list, ',')
		}
		list = strconv.AppendUint(list, uint64(id), 10)
	}
	return string(list) + "]"
}

// longerCompletion returns the completion with text after its prompt.
func (t *tokenizer) longerCompletion(text string) (*prompt.Request, error) {
	r := t.Request
	given := r.Get("prompt")
	if first := given.First(); first.Kind() == jsonscan.String || first.Kind() == jsonscan.Array { // A batch of one.
		given = first
	}
	longer := strings.TrimSuffix(given.Raw(), `"`) + prompt.Quote(text)[1:]
	if given.Kind() != jsonscan.String {
		before, ok := given.AppendUint32s(nil)
		more, err := t.textTokens(text)
		if err != nil || !ok || len(before) == 0 {
			return nil, errPrompt
		}
		longer = tokenList(append(before, more...))
	}
	return prompt.Parse(r.API, r.AppendWith(nil, prompt.Field{Name: "prompt", Value: longer}))
}

// prefill returns the last message if the client's own request continues it.
func (t *tokenizer) prefill() (last jsonscan.Value, ok bool) {
	for last = range t.request.Get("messages").Elements() {
	}
	return last, has(t.request, "continue_final_message") || t.Engine.Traits().ContinuesUnasked && last.Get("role").Text() == "assistant"
}

// longerChat returns the chat with a reply that is to be continued.
func (t *tokenizer) longerChat(reasoning, text string) (r *prompt.Request, err error) {
	list := t.request.Get("messages")
	last, prefilled := t.prefill()
	if list.Kind() != jsonscan.Array || !last.Present() || list.Partial() {
		return nil, errPrompt
	}
	earlier, reply := trimEnd(strings.TrimSuffix(list.Raw(), "]")), ","+assistant(reasoning, text)
	if content := last.Get("content"); prefilled {
		earlier = strings.TrimSuffix(earlier, last.Raw())
		if reply, err = sjson.SetRaw(last.Raw(), "content", strings.TrimSuffix(content.Raw(), `"`)+prompt.Quote(text)[1:]); err != nil || content.Kind() != jsonscan.String {
			return nil, errPrompt
		}
	}
	return prompt.Parse(prompt.Chat, t.request.AppendWith(nil, continuing(earlier+reply+"]", true)...))
}

func assistant(reasoning, text string) string {
	if reasoning != "" {
		reasoning = fmt.Sprintf(`"reasoning":%s,"reasoning_content":%[1]s,`, prompt.Quote(reasoning))
	}
	return fmt.Sprintf(`{"role":"assistant",%s"content":%s}`, reasoning, prompt.Quote(text))
}

// continuing returns the fields of a chat that goes on with its last message if open is set, and else begins a reply.
func continuing(messages string, open bool) []prompt.Field {
	return []prompt.Field{
		{Name: "messages", Value: messages},
		{Name: "continue_final_message", Value: strconv.FormatBool(open)},
		{Name: "add_generation_prompt", Value: strconv.FormatBool(!open)},
	}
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

// budget returns the limits of the next request, less the tokens that are already written.
func budget(o Origin, next *prompt.Request, used int) (fields []prompt.Field) {
	for _, name := range []string{"max_tokens", "max_completion_tokens", "n_predict", "min_tokens"} {
		if n, _ := next.Get(name).Int(); n > 0 && used > 0 {
			least := 1
			if name == "min_tokens" {
				least = 0
			}
			fields = append(fields, prompt.Field{Name: name, Value: strconv.Itoa(max(n-used, least))})
		}
	}
	if limit := outputLimit(o); limit > 0 && used > 0 && next.MaxTokens == 0 {
		fields = append(fields, prompt.Field{Name: "max_tokens", Value: strconv.Itoa(limit - used)})
	}
	return fields
}

// Suits reports whether an engine of this kind can take the sequel. Any other might begin the reply afresh.
func (s *Sequel) Suits(kind engine.Kind) bool {
	switch s.way {
	case byReplay:
		return true
	case byText:
		return kind == s.first || kind.Traits().Continues
	}
	return kind.Traits().TokensField != nil
}

// Body returns the request for an engine of this kind. Disarmed leaves out the client's own transfer fields.
func (s *Sequel) Body(kind engine.Kind, disarmed bool) []byte {
	traits, fields := kind.Traits(), slices.Clip(s.fields)
	if disarmed {
		fields = append(s.request.Disarming(), fields...)
	}
	if s.way == byTokens {
		fields = append(fields, traits.TokensField(tokenList(s.tokens), s.answering)...)
	}
	switch {
	case s.way == byReplay || s.way == byText && s.API == prompt.Completion:
	case traits.TokensField != nil: // These count the prompt in every chunk, which shows at once whether they took it.
		fields = append(fields, prompt.Field{Name: "stream_options", Value: `{"include_usage":true,"continuous_usage_stats":true}`})
	case s.translated:
		fields = append(fields, s.request.AskingForUsage())
	}
	return s.request.AppendWith(nil, fields...)
}
