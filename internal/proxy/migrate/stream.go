// Package migrate continues a stream on another engine.
//
// A Stream notes what the client has been sent, and says which events to withhold so
// that it can always be taken on from there (stream.go). When the engine fails, Continue
// (continue.go) works out the tokens that the model has seen and written (tokens.go), chooses
// a way to make them the next prompt (plan.go), and writes that request (request.go). Stitch
// checks the new engine's reply, and makes it into more of the old stream (stitch.go).
package migrate

import (
	"errors"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

// Why a stream cannot be continued. Each completes the sentence "the reply cannot be continued:".
var (
	errChoices    = errors.New("it has several choices")
	errTokenIDs   = errors.New("it returns token ids or log probabilities")
	errBackground = errors.New("it runs in the background")
	errStructured = errors.New("its output is structured")
	errPrompt     = errors.New("its prompt cannot be extended")
	errHidden     = errors.New("its reasoning is hidden")
	errSpecial    = errors.New("its text spells out one of the model's special tokens")
	errToolCall   = errors.New("a tool call was under way, and had been sent in part (--hold-tool-calls)")
	errBlocks     = errors.New("it has changed between reasoning and text more than once")
	errEngine     = errors.New("the engine is of a kind that is not known to continue such a reply")
	errTokenizer  = errors.New("neither the router nor an engine can tokenize it")
	errTemplate   = errors.New("the chat template does not show how the model wrote the reply so far")
	errMedia      = errors.New("its prompt has images or other media")
	errPreamble   = errors.New("its text may be either an answer or the preamble to a tool call")
	errIgnored    = errors.New("the next engine did not take the reply so far as its prompt; recent vLLM needs --enable-prompt-token-ids")
)

// A Stream is the reply to one request, over all the engines that write it.
type Stream struct {
	reply dialect.Reply
	// barred says why the reply can never move, and fixed why it can only be replayed.
	barred, fixed     error
	repeatable, media bool
	engine            engine.Continuation // Of the latest attempt.

	reach int
	seam  *seam // Nil until Continue.
	// failed has the ways that engines have shown not to work. Healing failed at unhealed bytes of output.
	failed   [ways]bool
	unhealed int
	// thought is the length of the output at which a completion has ended the reasoning.
	thought int
}

// NewStream returns the Stream for a request's reply. It keeps no part of the request.
// Media says that the prompt is known to have more than text.
func NewStream(r *prompt.Request, media bool) *Stream {
	chunked := r.API == prompt.Chat || r.API == prompt.Completion
	return &Stream{reply: dialect.Reply{API: r.API, Model: r.Model, WantsUsage: chunked && r.IncludeUsage}, barred: barred(r), fixed: fixed(r), repeatable: repeatable(r), media: media}
}

// GoesTo says which kind of engine makes the next attempt.
func (s *Stream) GoesTo(kind engine.Kind, rules prompt.Rules) {
	s.engine = kind.Traits().Continuation
	s.reply.AlwaysCompletes, s.reply.NamesPhases = s.engine.AlwaysCompletes != nil && s.engine.AlwaysCompletes(rules), s.engine.NamesPhases
}

// Note takes an event that is for the client as it is.
func (s *Stream) Note(e *dialect.Event) { s.reply.Note(e) }

// Aborts reports whether an event ends the turn inside a call, which is how SGLang's Messages route tells of an abort.
func (s *Stream) Aborts(e *dialect.Event) bool {
	return e.Finish == dialect.Stopped && e.StopString == "" && s.reply.API == prompt.Messages && (s.seam == nil || !s.seam.translated) && s.reply.InCall()
}

// Finished reports whether an engine has given the reason for the reply's end.
func (s *Stream) Finished() bool { return s.reply.Finished() }

// Sent says that the client has every event so far.
func (s *Stream) Sent() { s.reply.Sent() }

// Rewind forgets the events that were not sent. It is called when an attempt fails.
func (s *Stream) Rewind() {
	s.reach = max(s.reach, s.reply.Written())
	if s.reply.Rewind(); s.seam != nil {
		s.seam = new(seam)
	}
}

// Length grows whenever the client is sent more output.
func (s *Stream) Length() int { return s.reply.Length() }

// Reach is the greatest length that the output has had at a Rewind, whether or not it was sent.
func (s *Stream) Reach() int { return s.reach }

// Sequence returns the number of a Responses stream's next event.
func (s *Stream) Sequence() int { return s.reply.Sequence() }

// Calling reports whether the first tool call is among the events that have not been sent.
func (s *Stream) Calling() bool { return s.reply.Calling() }

// Fluent reports whether the events since Sent end in new output, and have no tool call.
func (s *Stream) Fluent() bool { return s.reply.Fluent() && !s.reply.Calling() }

// Withholds reports whether sending the events since Sent could keep the stream from moving.
// Those are the ones that only open or close something, and tool calls if calls is set.
func (s *Stream) Withholds(calls bool) bool {
	r := &s.reply
	if r.Settled() || r.Fluent() && (!calls || !r.Calling()) {
		return false
	}
	return s.Extends() || s.barred == nil && s.repeatable
}

// Barred reports whether the request is one whose reply can never move.
func (s *Stream) Barred() bool { return s.barred != nil }

// Extends reports whether Continue is expected to go on from the output so far. It is cheap enough for every chunk.
func (s *Stream) Extends() bool {
	return s.barred == nil && s.reply.Obstacle() == nil && (s.Length() == 0 || s.limitation() == nil)
}

// limitation says why the output so far cannot be put in a prompt, as far as that shows without a tokenizer.
func (s *Stream) limitation() error {
	reasoning, text, plain := s.output()
	switch {
	case s.fixed != nil:
		return s.fixed
	case s.reply.CallSent():
		return errToolCall
	case !plain:
		return errBlocks
	case s.reply.API != prompt.Completion && !s.engine.Continues, len(reasoning) > 0 && len(text) == 0 && s.engine.TokensField == nil:
		return errEngine
	case s.media && (s.reply.API != prompt.Chat || len(text) == 0):
		return errMedia
	}
	return nil
}

// output returns what the client has, if that is reasoning and then text, either of which may be missing.
func (s *Stream) output() (reasoning, text []byte, plain bool) {
	blocks := s.reply.Blocks()
	for i := range blocks {
		switch b := &blocks[i]; {
		case len(b.Text) == 0 && b.Kind != dialect.Call:
		case b.Kind == dialect.Reasoning && reasoning == nil && text == nil:
			reasoning = b.Text
		case b.Kind == dialect.Text && text == nil:
			text = b.Text
		default:
			return nil, nil, false
		}
	}
	return reasoning, text, true
}
