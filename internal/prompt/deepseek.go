package prompt

import (
	"errors"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// From V3.2 on, DeepSeek's models have no chat template. Each engine writes their
// prompts in code, and the engines disagree:
//
//	V3.2      deepseek_v32.go     every engine
//	V4, V4.1  deepseek_v4.go      vLLM and its Rust front end
//	V4, V4.1  deepseek_recipe.go  SGLang, through DeepSeek's library deepseek-recipe
//
// deepseek_words.go has the fixed texts.

type deepSeekVersion uint8

const (
	deepSeekV32 deepSeekVersion = iota + 1
	deepSeekV4
	deepSeekV41
)

// SGLang's tool parser outranks the model's architecture.
var deepSeekParsers = map[string]deepSeekVersion{"deepseekv32": deepSeekV32, "deepseekv4": deepSeekV4, "deepseekv41": deepSeekV41}

// deepSeekVersionOf returns 0 for other models. For vLLM it assumes that no flag names an encoder.
func deepSeekVersionOf(c *Codec) deepSeekVersion {
	architecture := c.model.config.Get("architectures").First().Text()
	switch c.rules.Server {
	case VLLM, VLLMRust:
		switch architecture {
		case "DeepseekV32ForCausalLM":
			return deepSeekV32
		case "DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration":
			return deepSeekV4
		case "DeepseekV41ForCausalLM":
			return deepSeekV41
		}
	case SGLang:
		if version := deepSeekParsers[c.rules.ToolParser]; version != 0 {
			return version
		}
		switch {
		case c.model.config.Get("model_type").Text() == "deepseek_v41" || strings.Contains(architecture, "DeepseekV41"):
			return deepSeekV41
		case strings.Contains(architecture, "DeepseekV4"):
			return deepSeekV4
		case strings.Contains(architecture, "DeepseekV3") && errors.Is(c.model.plain.err, errNoTemplate):
			return deepSeekV32
		}
	}
	return 0
}

// A deepSeek is the encoder of one version under one engine's rules.
type deepSeek struct {
	deepSeekWords
	version  deepSeekVersion
	rust     bool // it follows vLLM's Rust front end
	recipeV4 bool // SGLang writes V4's JSON and empty calls in a way of its own
	write    func(*deepSeekWriter, *Request) error
	sealed   textTokenizer // or nil, if special tokens in a client's text count as such
	// grounding seals the special tokens that an assistant's text may hold even so.
	grounding *strings.Replacer
}

func deepSeekFor(c *Codec) encoder {
	d := &deepSeek{version: deepSeekVersionOf(c), rust: c.rules.Server == VLLMRust}
	seals := false
	switch {
	case d.version == 0:
		return nil
	case d.version == deepSeekV32 && c.rules.Server == SGLang:
		d.write = (*deepSeekWriter).writeSGLangV32
	case d.version == deepSeekV32:
		d.write = (*deepSeekWriter).writeV32
	case d.rust:
		d.write, seals = (*deepSeekWriter).writeV4, true
	case c.rules.Server == SGLang:
		d.write, d.recipeV4, seals = (*deepSeekWriter).writeRecipe, d.version == deepSeekV4, true
	default:
		d.write, seals = (*deepSeekWriter).writeV4, d.version == deepSeekV41 && !c.rules.Before(35)
	}
	specials := strings.NewReplacer()
	if seals {
		d.sealed, d.grounding, specials = c.tokenizer.Sealed(), sealer(c.tokenizer, groundingTokens), sealer(c.tokenizer, deepSeekTokens)
	}
	d.deepSeekWords = newDeepSeekWords(d.version, specials.Replace)
	if d.rust && d.version == deepSeekV32 {
		d.beforeTools = spreadV32.Replace(d.beforeTools)
	}
	return d
}

var errDeepSeekChat = errors.New("DeepSeek's encoder refuses a message's role, content or place")

// A deepSeekWriter writes one prompt into the workspace's pieces.
type deepSeekWriter struct {
	*workspace
	*deepSeek
	thinking bool
	err      error // the first that a method has met
}

func (d *deepSeek) render(w *workspace, r *Request) error {
	if d.sealed != nil {
		w.tokenizer = d.sealed
	}
	w.RustNumbers = w.RustNumbers || d.recipeV4
	p := &deepSeekWriter{workspace: w, deepSeek: d}
	p.put(d.begin)
	if err := d.write(p, r); err != nil {
		return err
	}
	return p.err
}

// readPlain is read for a request whose messages have none of the fields that only these encoders know.
func (p *deepSeekWriter) readPlain(r *Request) error {
	if err := p.readExactly(r); err != nil {
		return err
	}
	for i := range p.messages {
		for key, member := range p.messages[i].source.Members() {
			switch key {
			case "tools", "response_format", "content_blocks", "wo_eos":
				if jinja.Truth(p.FromJSON(member)) {
					return errUnknownField
				}
			}
		}
	}
	return nil
}

// readVLLM reads a request, and settles what vLLM's Messages API leaves to the renderer.
func (p *deepSeekWriter) readVLLM(r *Request) error {
	if err := p.readPlain(r); err != nil {
		return err
	}
	if p.rust && p.rules.Before(36) {
		return errUnknownRules
	}
	if p.rust && (p.oddArguments || p.noArguments) {
		return errUnknownField
	}
	if !p.rust && (p.version != deepSeekV41 || p.rules.Before(34)) {
		p.gatherInline()
	}
	for i := range p.messages {
		if m := &p.messages[i]; m.inline && p.rust {
			m.role = roleDeveloper
		}
	}
	if p.thinkingOff {
		p.options = withEffort(p.options, "none")
	}
	thinking, enabled := p.option("thinking"), p.option("enable_thinking")
	p.thinking = jinja.Truth(thinking) || jinja.Truth(enabled) || thinking == nil && enabled == nil && p.version != deepSeekV32
	if p.rust {
		p.thinking = p.rustThinks(r)
		p.dropIdleEffort()
	} else if p.version != deepSeekV32 && stringOf(p.option("reasoning_effort")) == "none" {
		p.thinking = false
	}
	return nil
}

// dropIdleEffort forgets a default effort if the defaults also turn thinking off, as the Rust front end does.
func (p *deepSeekWriter) dropIdleEffort() {
	off := p.defaults.Get("thinking").Raw() == "false" || p.defaults.Get("enable_thinking").Raw() == "false"
	if at := slices.IndexFunc(p.options, func(e jinja.Entry) bool { return e.Key == "reasoning_effort" }); off && at >= 0 && p.defaults.Get("reasoning_effort").Present() {
		p.options[at].Value = nil
	}
}

// rustThinks follows the Rust front end, for which a switch outranks an effort, and a request the engine's defaults.
func (p *deepSeekWriter) rustThinks(r *Request) bool {
	options, anthropic := r.body.Get("chat_template_kwargs"), r.body.Get("thinking").Get("type")
	for _, v := range [...]jsonscan.Value{
		options.Get("thinking"), options.Get("enable_thinking"),
		r.body.Get("reasoning_effort"), r.body.Get("reasoning").Get("effort"), options.Get("reasoning_effort"), anthropic, r.body.Get("output_config").Get("effort"),
		p.defaults.Get("thinking"), p.defaults.Get("enable_thinking"), p.defaults.Get("reasoning_effort"),
	} {
		if v.Present() && (v != anthropic || p.thinkingOff) {
			return v.Raw() != "false" && v.Text() != "none" && v.Text() != "disabled"
		}
	}
	return p.version != deepSeekV32
}

// putAnswer is putText for an assistant's content or reasoning.
func (p *deepSeekWriter) putAnswer(text *jinja.Text) {
	if p.grounding != nil && text != nil && text.Contains("<｜") {
		text = p.Text(p.grounding.Replace(text.String()))
	}
	p.putText(text)
}

func (p *deepSeekWriter) putJSON(v jinja.Value) {
	text, err := p.JSON(v)
	if p.err == nil {
		p.err = err
	}
	p.putText(text)
}

// putMode opens the reasoning, or else closes it at once.
func (p *deepSeekWriter) putMode(thinks bool) {
	if thinks {
		p.put(p.think)
	} else {
		p.put(p.endThink)
	}
}

// putSchemas writes a line for each function.
func (p *deepSeekWriter) putSchemas(functions []*jinja.Dict) {
	for i, function := range functions {
		if i > 0 {
			p.put("\n")
		}
		if p.rust {
			function = p.bareFunction(function)
		}
		p.putJSON(function)
	}
}

// bareFunction leaves out defer_loading and what is null, but for the Rust front end's parameters.
func (p *deepSeekWriter) bareFunction(function *jinja.Dict) *jinja.Dict {
	bare := p.Dict(4)
	for _, entry := range function.Entries() {
		if entry.Key != "defer_loading" && (entry.Value != nil || p.rust && entry.Key == "parameters") {
			bare.Set(entry.Key, entry.Value)
		}
	}
	return bare
}

func (p *deepSeekWriter) putTools(functions []*jinja.Dict) {
	if len(functions) > 0 {
		p.put(p.beforeTools)
		p.putSchemas(functions)
		p.put(p.afterTools)
	}
}

// putCalls writes calls in DSML, DeepSeek's markup.
func (p *deepSeekWriter) putCalls(calls []toolCall) {
	if len(calls) == 0 {
		return
	}
	p.put(p.calls)
	for _, call := range calls {
		p.put(p.invoke)
		p.putText(call.name)
		p.put("\">\n")
		arguments := call.arguments.Entries()
		for _, argument := range arguments {
			p.put(p.parameter)
			p.put(argument.Key)
			if text, ok := argument.Value.(*jinja.Text); ok {
				p.put(`" string="true">`)
				p.putText(text)
			} else {
				p.put(`" string="false">`)
				p.putJSON(argument.Value)
			}
			p.put(p.endParameter)
		}
		if len(arguments) == 0 && !p.recipeV4 {
			p.put("\n")
		}
		p.put(p.endInvoke)
	}
	p.put(p.endCalls)
}

// paragraphs joins parts with blank lines.
func (p *deepSeekWriter) paragraphs(parts []part) *jinja.Text {
	if len(parts) == 0 {
		return noText
	}
	joined := parts[0].text
	for _, next := range parts[1:] {
		joined = p.join(joined, blankLine, next.text)
	}
	return joined
}

// sortResults puts the tool results among messages in the order of the calls. One that answers no call counts as the first.
func sortResults(messages []message, calls []toolCall) {
	if len(messages) < 2 || len(calls) < 2 {
		return
	}
	places := make(map[string]int, len(calls))
	for i, call := range calls {
		if id := stringOf(call.id); id != "" {
			places[id] = i
		}
	}
	results := slices.DeleteFunc(slices.Clone(messages), func(m message) bool { return m.role != roleTool })
	slices.SortStableFunc(results, func(a, b message) int { return places[stringOf(a.callID)] - places[stringOf(b.callID)] })
	for i := range messages {
		if messages[i].role == roleTool {
			messages[i], results = results[0], results[1:]
		}
	}
}

// taskOf returns the name of a quick instruction task, for which V4 answers in a few tokens.
func (p *deepSeekWriter) taskOf(v jsonscan.Value) string {
	if p.rust {
		return ""
	}
	return v.Get("task").Text()
}
