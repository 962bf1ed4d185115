package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// After each of these the engine's reply is of no more use, through no fault of its own.
var (
	// ErrEnded means that Stitch has closed the stream, at a stop string that lay across the seam.
	ErrEnded = errors.New("the stream has ended")
	// ErrAgain means that the engine chose another word than the one that was cut. Continue then keeps the cut.
	ErrAgain = errors.New("the engine did not finish the cut word")
	// ErrDiverged means that the engine's reply does not fit what the client has.
	ErrDiverged = errors.New("the next engine wrote a different reply")
)

// A seam is where one engine's reply meets the next.
type seam struct {
	wantsUsage, keepsStop bool
	// given is the text in the new prompt. An engine that repeats it does so in its first chunk.
	given     string
	mayRepeat bool
	// The client has these, and the new engine is to write them again.
	overlap, reasoningOverlap string
	replay                    bool // They are the whole reply.
	mending, exact            bool // They are the last word; that has been tried and must not be again.
	// stops holds what is missing of each stop string that the client's text
	// ends in the start of. The new engine cannot see these. Text waits in held while it may be one.
	stops []string
	held  string

	promptTokens, carried, carriedReasoning int
	pieces                                  int // Chunks of text from the new engine.
}

func newSeam(o Origin, text string) *seam {
	r := o.Request
	m := &seam{wantsUsage: r.IncludeUsage, keepsStop: has(r, "include_stop_str_in_output", "no_stop_trim"), promptTokens: o.PromptTokens}
	for _, v := range append(slices.Collect(r.Get("stop").Elements()), r.Get("stop")) {
		if v.Kind() != jsonscan.String {
			continue
		}
		for stop, n := strings.Clone(v.Text()), 1; n < min(len(stop), maxStopBytes) && len(m.stops) < maxStops; n++ {
			if strings.HasSuffix(text, stop[:n]) {
				m.stops = append(m.stops, stop[n:])
			}
		}
	}
	return m
}

// These bound the work that stop strings can ask for at a seam.
const maxStops, maxStopBytes = 256, 256

// Stitching reports whether the engine's events must go through Stitch.
func (s *Stream) Stitching() bool { return s.seam != nil }

// GoesTo says which kind of engine gets the Sequel. One that repeats the message which it
// continues sends a token at a time, so only a text of several can be told from a new one.
func (s *Stream) GoesTo(kind engine.Kind) {
	s.engine = kind.Traits().Continuation
	if m := s.seam; m != nil {
		m.mayRepeat = s.Chat && s.engine.MayRepeat && m.carried > 1 && strings.TrimSpace(m.given) != ""
	}
}

// Stitch takes the data of an event of the new engine, and appends and notes the events that the client gets for it.
func (s *Stream) Stitch(dst []byte, data string) ([]byte, error) {
	m := s.seam
	c, ok := s.read(data)
	if data != "[DONE]" && (!ok || c.foreign) {
		return dst, ErrDiverged
	}
	if c.hasChoice {
		return s.stitchChoice(dst, data, c)
	}
	if data != "[DONE]" && !c.usage.IsObject() {
		return dst, nil
	}
	if !s.finished { // Strict clients wait for a reason, which some engines leave out after a tool call.
		if err := m.unwritten(); err != nil {
			return dst, err
		}
		reason := "stop"
		if s.calls {
			reason = "tool_calls"
		}
		dst = s.appendFinish(dst, m.held, reason)
	}
	if data == "[DONE]" {
		return appendEvent(dst, data), nil
	}
	return s.send(dst, s.relabel(data, c)), nil
}

func (s *Stream) stitchChoice(dst []byte, data string, c chunk) ([]byte, error) {
	m := s.seam
	if c.text.Str != "" || c.reasoning.Str != "" {
		m.pieces++
	}
	reasoning, fits := strike(&m.reasoningOverlap, c.reasoning.Str)
	if !fits || reasoning != "" && len(s.text) > 0 && (m.given != "" || m.overlap != "") {
		return dst, ErrDiverged
	}
	text, err := m.newText(c.text.Str)
	last := c.finish != "" || c.calls
	if err == nil && last {
		err = m.unwritten()
	}
	if err != nil {
		return dst, err
	}
	text, stopped := m.beforeStop(text, last)
	if stopped {
		m.carried += m.pieces
		return s.appendEnding(s.appendFinish(dst, text, "stop"), ""), ErrEnded
	}
	if text == "" && reasoning == "" && !last {
		return dst, nil
	}
	if c.role {
		data, _ = sjson.Delete(data, "choices.0.delta.role")
	}
	if text != c.text.Str {
		data = set(data, s.textPath(), prompt.Quote(text))
	}
	for _, key := range c.reasoningKeys {
		data = set(data, "choices.0.delta."+key, prompt.Quote(reasoning))
	}
	return s.send(dst, s.relabel(data, c)), nil
}

// strike takes from the start of text what overlap says that the client has.
func strike(overlap *string, text string) (rest string, fits bool) {
	n := min(len(*overlap), len(text))
	if text[:n] != (*overlap)[:n] {
		return text, false
	}
	*overlap = (*overlap)[n:]
	return text[n:], true
}

// newText returns the part of the engine's text that the client lacks.
func (m *seam) newText(text string) (string, error) {
	if text == "" {
		return "", nil
	}
	if m.reasoningOverlap != "" {
		return "", ErrDiverged
	}
	if m.mayRepeat {
		text = strings.TrimPrefix(text, m.given)
	}
	m.mayRepeat = false
	rest, fits := strike(&m.overlap, text)
	if fits {
		return rest, nil
	}
	if err := m.unwritten(); err != nil {
		return "", err
	}
	m.overlap = "" // It was white space that the template trimmed, and stands in for the engine's.
	return strings.TrimLeftFunc(text, unicode.IsSpace), nil
}

// unwritten says what follows if the engine will not write the rest of the overlap.
func (m *seam) unwritten() error {
	switch {
	case m.replay && m.overlap+m.reasoningOverlap != "":
		return ErrDiverged
	case m.mending && m.overlap != "":
		m.exact = true
		return ErrAgain
	}
	return nil
}

// beforeStop returns the text that may be sent now, and whether it completes a stop string.
func (m *seam) beforeStop(text string, last bool) (string, bool) {
	if len(m.stops) == 0 {
		return text, false
	}
	text, m.held = m.held+text, ""
	for _, rest := range m.stops {
		if strings.HasPrefix(text, rest) {
			if m.keepsStop {
				return rest, true
			}
			return "", true
		}
	}
	m.stops = slices.DeleteFunc(m.stops, func(rest string) bool { return last || !strings.HasPrefix(rest, text) })
	if len(m.stops) > 0 {
		text, m.held = "", text
	}
	return text, false
}

// relabel gives a chunk the stream's id, and moves the carried tokens from its usage's prompt to its completion.
func (s *Stream) relabel(data string, c chunk) string {
	if data = set(data, "id", s.id); s.created != "" {
		data = set(data, "created", s.created)
	}
	m := s.seam
	change := func(path string, to func(int) int) {
		if v := c.usage.Get(path); v.Type == gjson.Number {
			data = set(data, "usage."+path, strconv.Itoa(max(to(int(v.Num)), 0)))
		}
	}
	promptTokens := int(c.usage.Get("prompt_tokens").Num) - m.carried
	change("prompt_tokens", func(int) int { return promptTokens })
	change("prompt_tokens_details.cached_tokens", func(n int) int { return min(n, promptTokens) })
	change("completion_tokens", func(n int) int { return n + m.carried })
	change("completion_tokens_details.reasoning_tokens", func(n int) int { return n + m.carriedReasoning })
	return data
}

func (s *Stream) textPath() string {
	if s.Chat {
		return "choices.0.delta.content"
	}
	return "choices.0.text"
}

// appendEnding closes the stream with what it still lacks: a reason, usage and [DONE].
func (s *Stream) appendEnding(dst []byte, reason string) []byte {
	if !s.finished {
		dst = s.appendFinish(dst, "", reason)
	}
	if m := s.seam; m.wantsUsage && !s.usageSent {
		usage := fmt.Sprintf(`{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}`, m.promptTokens, m.carried, m.promptTokens+m.carried)
		dst = s.send(dst, set(s.ownChunk(""), "usage", usage))
	}
	return appendEvent(dst, "[DONE]")
}

func (s *Stream) appendFinish(dst []byte, text, reason string) []byte {
	data := s.ownChunk(`{"index":0,"logprobs":null,"finish_reason":"` + reason + `"}`)
	return s.send(dst, set(data, s.textPath(), prompt.Quote(text)))
}

func (s *Stream) ownChunk(choices string) string {
	object := "text_completion"
	if s.Chat {
		object = "chat.completion.chunk"
	}
	return fmt.Sprintf(`{"id":%s,"object":"%s","created":%s,"model":%s,"choices":[%s]}`, s.id, object, cmp.Or(s.created, "0"), cmp.Or(s.model, `""`), choices)
}

func (s *Stream) send(dst []byte, data string) []byte {
	s.Note(data)
	return appendEvent(dst, data)
}

func appendEvent(dst []byte, data string) []byte {
	return append(append(append(dst, "data: "...), data...), "\n\n"...)
}

// set changes a value in valid JSON. A path that runs through something other than an object changes nothing.
func set(data, path, value string) string {
	if changed, err := sjson.SetRaw(data, path, value); err == nil {
		return changed
	}
	return data
}
