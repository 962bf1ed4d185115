package prompt

import (
	"cmp"
	"errors"
	"os"
	"time"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

// harmony writes the prompts of gpt-oss as the Harmony library does. A prompt is a list of messages, each
//
//	<|start|> author, recipient and <|channel|> channel <|message|> content <|end|>
//
// The assistant reasons on the channel "analysis", calls tools on "commentary" and answers on "final".
type harmony struct {
	model *model
	// The sealed text of the special tokens, and of the headers that never vary.
	start, channel, message, end, call           string
	system, developer, user, plain               string
	analysis, commentary, final                  string
	beforeCall, afterCall, beforeTool, afterTool string

	rust bool // it follows vLLM's Rust front end
	json serdeJSON
	date string // in place of today's; vLLM reads it from its environment, and so do we
}

var errBadEffort = errors.New("the reasoning effort is not one of Harmony's: low, medium or high")

func harmonyFor(c *Codec) encoder {
	kind := c.model.config.Get("model_type").Text()
	if c.rules.Server == LlamaCpp || kind != "gpt_oss" && c.model.config.Present() {
		return nil
	}
	known := true
	seal := func(name string) string {
		id, ok := c.tokenizer.AddedID("<|" + name + "|>")
		known = known && ok
		return tokenizer.Seal(id)
	}
	h := &harmony{model: c.model, start: seal("start"), channel: seal("channel"), message: seal("message"), end: seal("end"), call: seal("call")}
	if !known {
		return nil
	}
	header := func(text string) string { return h.start + text + h.message }
	h.system, h.developer, h.user, h.plain = header("system"), header("developer"), header("user"), header("assistant")
	on := func(channel string) string { return header("assistant" + h.channel + channel) }
	h.analysis, h.commentary, h.final = on("analysis"), on("commentary"), on("final")
	h.beforeCall, h.afterCall = h.start+"assistant to=functions.", h.channel+"commentary json"+h.message
	h.beforeTool, h.afterTool = h.start+"functions.", h.channel+"commentary to=assistant"+h.message

	if c.rules.Server == SGLang { // It keeps to an early release of the library.
		h.afterTool, h.json.bareExponent = h.message, true
		return h
	}
	h.rust, h.date = c.rules.Server == VLLMRust, os.Getenv("VLLM_SYSTEM_START_DATE")
	return h
}

// A harmonyWriter appends one request's messages to its workspace's pieces.
type harmonyWriter struct {
	*workspace
	*harmony
	limit int                    // on the size of the tools' text
	names map[string]*jinja.Text // of the function that each call's id stands for
	// thoughts are the spans of pieces that hold reasoning and may yet be dropped.
	thoughts [][2]int
}

func (h *harmony) render(w *workspace, r *Request) (err error) {
	// Engines use the template for embeddings, and SGLang does for all but Responses.
	if r.API == Embeddings || w.rules.Server == SGLang && r.API != Responses {
		return h.model.render(w, r)
	}
	if r.body.Partial() {
		return errTooMany
	}
	if h.rust && w.rules.Before(36) {
		return errUnknownRules
	}
	if r.tokenLimit() > 0 { // Only some releases and routes heed it.
		return errUnknownField
	}
	w.tokenizer, w.generate = h.model.tokenizer.Sealed(), true
	out := harmonyWriter{workspace: w, harmony: h, limit: mostText(r), names: map[string]*jinja.Text{}}
	switch {
	case w.rules.Server == SGLang:
		err = out.sglangResponses(r.body)
	case r.API == Responses && h.rust:
		err = out.rustResponses(r.body)
	case r.API == Responses:
		err = out.responses(r.body)
	case r.API == Messages:
		err = out.anthropic(r)
	default:
		err = out.chatRequest(r)
	}
	if w.generate {
		out.put(h.start, "assistant")
	}
	w.hasMedia = false // Harmony leaves images out.
	if w.Overflowed() {
		return errTooMany
	}
	return err
}

// say writes a message.
func (w *harmonyWriter) say(header string, content *jinja.Text) {
	w.put(header)
	w.putText(content)
	w.put(w.end)
}

func (w *harmonyWriter) think(reasoning *jinja.Text) {
	from := len(w.pieces)
	w.say(w.analysis, reasoning)
	w.thoughts = append(w.thoughts, [2]int{from, len(w.pieces)})
}

// forget drops the reasoning that has been written so far.
func (w *harmonyWriter) forget() {
	for _, span := range w.thoughts {
		clear(w.pieces[span[0]:span[1]])
	}
	w.thoughts = w.thoughts[:0]
}

// answer writes a final message, which makes vLLM drop all reasoning before it.
func (w *harmonyWriter) answer(content *jinja.Text) {
	w.forget()
	w.say(w.final, content)
}

func (w *harmonyWriter) callTool(name, arguments *jinja.Text) {
	w.put(w.beforeCall)
	w.putText(name)
	w.put(w.afterCall)
	w.putText(arguments)
	w.put(w.call)
}

func (w *harmonyWriter) result(callID string, content *jinja.Text) {
	w.put(w.beforeTool)
	w.putText(w.names[callID])
	w.say(w.afterTool, content)
}

// preamble writes the system message, and the developer's if there is need. Instructions may be nil.
func (w *harmonyWriter) preamble(effort string, instructions *jinja.Text, tools []harmonyTool) error {
	if effort != "" && effort != "low" && effort != "medium" && effort != "high" {
		return errBadEffort
	}
	w.put(w.system, "You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06\nCurrent date: ",
		cmp.Or(w.date, time.Now().Format(time.DateOnly)), "\n\nReasoning: ", cmp.Or(effort, "medium"),
		"\n\n# Valid channels: analysis, commentary, final. Channel must be included for every message.")
	if tools != nil {
		w.put("\nCalls to these tools must go to the commentary channel: 'functions'.")
	}
	w.put(w.end)
	if tools == nil && isBlank(instructions) && w.rules.Server != SGLang {
		return nil
	}
	w.put(w.developer)
	separator := ""
	if instructions != nil {
		w.putText(w.Concat(harmonyInstructions, instructions))
		separator = "\n\n"
	}
	if tools != nil {
		s := typeScript{Arena: &w.Arena, out: w.text[:0], limit: w.limit, json: w.json}
		if err := s.namespace(tools); err != nil {
			return err
		}
		w.text = s.out
		w.put(separator, string(s.out))
	}
	w.put(w.end)
	return nil
}

var harmonyInstructions = jinja.NewText("# Instructions\n\n")

// instruct writes a system or developer message that comes after the preamble.
func (w *harmonyWriter) instruct(instructions *jinja.Text) {
	w.say(w.developer, w.Concat(harmonyInstructions, instructions))
}
