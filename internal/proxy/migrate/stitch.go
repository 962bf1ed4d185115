package migrate

import (
	"cmp"
	"errors"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

// After each of these the engine's reply is of no more use, through no fault of its own.
var (
	// ErrEnded means that Stitch has closed the stream, at a stop string that lay across the seam.
	ErrEnded = errors.New("the stream has ended")
	// ErrAgain means that the stream must be continued once more, in the next way.
	ErrAgain = errors.New("the engine did not go on from the cut")
	// ErrDiverged means that the engine's reply does not fit what the client has.
	ErrDiverged = errors.New("the next engine wrote a different reply")
)

// A seam is where one engine's reply meets the next.
type seam struct {
	way        way
	translated bool         // The engine speaks another API than the client.
	open       dialect.Kind // What it is to go on with.
	answering  bool         // The reasoning is over.
	closing    []uint32     // The tokens that end it.
	lead       string       // What goes before the first text.
	// trims says that the reasoning must not end in white space, so a completion's waits in space.
	trims bool
	space string
	// counted says that the engine's prompt must have promptTokens and carried, and proven that it has said so.
	counted, proven bool
	begun           bool // It has written something.
	// given is the text in the new prompt. An engine that repeats it does so in its first chunk.
	given string
	// overlap is what the client has and the new engine is to write again. Calls is how many calls that has had.
	overlap []dialect.Delta
	calls   int
	stops   stops
	tools   tools

	runningUsage                            bool // The client wants usage in every chunk.
	usage                                   *dialect.Usage
	promptTokens, carried, carriedReasoning int
	pieces                                  int // Events with output from the new engine.
	reasoned                                int // Its tokens up to its latest reasoning.
	deltas                                  []dialect.Delta
}

func newSeam(r *prompt.Request, by way, api prompt.API) *seam {
	m := &seam{way: by, translated: api != r.API, runningUsage: r.IncludeUsage && r.Get("stream_options").Get("continuous_usage_stats").True()}
	if m.translated && r.API == prompt.Responses {
		m.tools.read(r)
	}
	return m
}

func (m *seam) expect(kind dialect.Kind, name, text string) {
	m.overlap = append(m.overlap, dialect.Delta{Kind: kind, Name: name, Text: text, Call: m.calls})
	if kind == dialect.Call {
		m.calls++
	}
}

// Stitching reports whether the engine's events must go through Stitch.
func (s *Stream) Stitching() bool { return s.seam != nil }

// Refused says that the engine took the sequel for a bad request. It reports whether there may be another way.
func (s *Stream) Refused() bool {
	if m := s.seam; m == nil || m.way == byReplay || !s.repeatable && (m.way == byCompletion || m.way == byText && !m.translated) {
		return false
	}
	s.failed[s.seam.way] = true
	return s.reply.API != prompt.Completion
}

// Stitch takes an event of the new engine, whose bytes are raw, and appends those that the client gets for it.
func (s *Stream) Stitch(dst, raw []byte, e *dialect.Event) ([]byte, error) {
	m := s.seam
	if e.Ping || e.Unread {
		return s.pass(dst, raw, e)
	}
	if err := s.check(e); err != nil {
		return dst, err
	}
	if e.Usage != nil {
		if n := len(e.Deltas); n > 0 && e.Deltas[n-1].Kind == dialect.Reasoning || m.way == byCompletion && m.open == dialect.Reasoning {
			m.reasoned = e.Usage.Output
		}
		m.usage = m.whole(*e.Usage)
	}
	ends := e.Finish != "" || e.Last
	if err := s.read(e, ends); err != nil {
		return dst, err
	}
	out := *e
	out.Deltas, out.Usage = m.deltas, nil
	if m.runningUsage && e.Usage != nil {
		out.Usage = m.usage
	}
	if m.translated {
		out = dialect.Event{Deltas: out.Deltas, Finish: out.Finish, StopString: out.StopString, Usage: out.Usage}
	}
	if m.stops.met != "" {
		out.Finish, out.StopString = dialect.Stopped, m.stops.met
	}
	// A completion has ended the reasoning, and the chat route can go on. If it has ended otherwise, it may have run into a call.
	thought := m.way == byCompletion && m.open == dialect.Reasoning && out.Finish == dialect.Stopped && out.StopString == ""
	if thought && e.StopToken != m.closing[0] {
		return dst, ErrDiverged
	} else if thought {
		out.Finish = ""
	}
	var err error
	if len(out.Deltas) > 0 || out.Finish != "" || len(e.Deltas) == 0 && len(m.overlap) == 0 && out.Shows() {
		dst, err = s.reply.Write(dst, &out)
	}
	switch {
	case err != nil, e.Last && !s.reply.Finished() && !s.reply.AfterCall():
		return dst, ErrDiverged
	case thought:
		s.thought = s.reply.Written()
		return dst, ErrAgain
	case m.stops.met != "":
		usage := cmp.Or(m.usage, m.whole(dialect.Counted(m.promptTokens+m.carried, m.pieces)))
		return s.reply.End(dst, "", usage), ErrEnded
	case e.Last:
		return s.reply.End(dst, dialect.Called, m.usage), nil // Some engines give no reason after a call.
	}
	return dst, nil
}

// pass gives the client an event that says nothing or cannot be read, if it can stand in the client's stream.
func (s *Stream) pass(dst, raw []byte, e *dialect.Event) ([]byte, error) {
	m := s.seam
	chunked := s.reply.API == prompt.Chat || s.reply.API == prompt.Completion
	switch {
	case e.Ping && m.translated:
		return dst, nil
	case e.Ping:
	case m.translated || len(m.overlap) > 0 || !e.Alien && (!chunked || !m.begun):
		return dst, ErrDiverged
	default:
		s.reply.Note(e)
	}
	return append(dst, raw...), nil
}

// check looks, up to the engine's first output, for signs that it has not started where it was meant to.
func (s *Stream) check(e *dialect.Event) error {
	m := s.seam
	if m.begun || m.way == byReplay {
		return nil
	}
	wrong := false
	if u := e.Usage; u != nil && u.Prompt > 0 && m.counted {
		m.proven = u.Prompt == m.promptTokens+m.carried
		wrong = !m.proven
	}
	if len(e.Deltas) > 0 {
		first := e.Deltas[0].Kind
		m.begun, wrong = true, wrong || m.way == byTokens && !m.proven
		// Its parser must be in the state in which the last one was.
		wrong = wrong || m.way != byCompletion && m.open == dialect.Text && first == dialect.Reasoning && s.thought != s.Length()
		wrong = wrong || m.way == byTokens && m.open == dialect.Reasoning && first != dialect.Reasoning && e.Usage != nil && e.Usage.Output <= len(m.closing)
	}
	if !wrong {
		return nil
	}
	if s.failed[m.way] {
		return ErrDiverged
	}
	s.failed[m.way] = true
	return ErrAgain
}

// read leaves in the seam's deltas what the client lacks of an event's output.
func (s *Stream) read(e *dialect.Event, ends bool) (err error) {
	m := s.seam
	m.deltas = m.deltas[:0]
	if e.Shows() {
		m.pieces++
	}
	for _, d := range e.Deltas {
		if m.way == byCompletion {
			d.Kind = m.open
		}
		if m.way == byCompletion && m.open == dialect.Reasoning && m.trims {
			text := m.space + d.Text
			d.Text = trimEnd(text)
			m.space = strings.Clone(text[len(d.Text):])
		}
		// An engine that repeats the message which it continues sends a token at a time, so only a text of several can be told from a new one.
		if m.way == byText && s.engine.MayRepeat && s.reply.API != prompt.Completion && m.carried > 1 && d.Kind == dialect.Text && trimEnd(m.given) != "" {
			d.Text, m.given = strings.TrimPrefix(d.Text, m.given), ""
		}
		if d.Kind == dialect.Text {
			d.Text = m.lead + d.Text
		}
		d.Starts, m.lead = d.Starts && d.Kind == dialect.Call, ""
		if !m.strike(&d) {
			// The right word under the wrong kind shows that the engine's parser is in another state.
			if have := m.overlap[0]; d.Kind != have.Kind && trimEnd(d.Text) != "" && (strings.HasPrefix(d.Text, have.Text) || strings.HasPrefix(have.Text, d.Text)) {
				s.failed[m.way] = true
			}
			return s.mismatch()
		}
		if (d.Text != "" || d.Starts) && m.stops.met == "" {
			if err = m.add(m.stops.filter(&m.deltas, m.open, d)); err != nil {
				return err
			}
		}
	}
	if ends && len(m.overlap) > 0 {
		return s.mismatch()
	} else if ends {
		m.deltas = m.tools.flush(m.stops.flush(m.deltas, m.open))
	}
	return nil
}

func (m *seam) add(d dialect.Delta) (err error) {
	switch {
	case d.Text == "" && !d.Starts:
	case m.translated:
		m.deltas, err = m.tools.translate(m.deltas, d)
	default:
		m.deltas = append(m.deltas, d)
	}
	return err
}

// strike takes from a delta what the client has already, and reports whether the two agree.
func (m *seam) strike(d *dialect.Delta) bool {
	for len(m.overlap) > 0 && (d.Text != "" || d.Starts) {
		have := &m.overlap[0]
		n := min(len(have.Text), len(d.Text))
		if d.Kind != have.Kind || d.Text[:n] != have.Text[:n] || d.Kind == dialect.Call && (d.Call != have.Call || d.Starts && d.Name != have.Name) {
			return false
		}
		d.Text, d.Starts, d.Name = d.Text[n:], false, ""
		have.Text = have.Text[n:]
		if have.Text == "" {
			m.overlap = m.overlap[1:]
		}
	}
	return true
}

// mismatch says what follows if the engine does not write the overlap.
func (s *Stream) mismatch() error {
	if s.seam.way == byReplay {
		return ErrDiverged
	}
	s.unhealed = s.Length()
	return ErrAgain
}

// whole turns the engine's usage into that of the whole reply, by moving the carried tokens from its prompt to its output.
func (m *seam) whole(u dialect.Usage) *dialect.Usage {
	if u.Prompt >= 0 {
		u.Prompt = max(u.Prompt-m.carried, 0)
		u.Cached = min(u.Cached, u.Prompt)
		u.Written = min(u.Written, u.Prompt-max(u.Cached, 0))
	}
	if u.Output >= 0 {
		u.Output += m.carried
	}
	// An engine takes it that its reply begins with reasoning, and with some parsers it counts none.
	if m.answering || m.carriedReasoning > 0 && u.Reasoning <= 0 {
		u.Reasoning = m.reasoned
	}
	if u.Reasoning >= 0 {
		u.Reasoning += m.carriedReasoning
	}
	return u.Kept()
}
