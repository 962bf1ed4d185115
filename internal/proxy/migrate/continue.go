package migrate

import (
	"cmp"
	"errors"
	"strings"
	"unicode"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/proxy/dialect"
)

// A way is how another engine is brought to where the last one stopped. They are tried in this order.
type way uint8

const (
	// byText adds the reply to a completion's prompt, or to a chat as a message that is left open.
	byText way = iota
	// byTokens gives the chat route the tokens of the prompt and the reply.
	byTokens
	// byCompletion gives them to the completions route. That has no parsers, so it writes only
	// the rest of the reasoning, or of a text that no call can follow.
	byCompletion
	// byReplay sends the request again, and checks that the reply repeats what the client has.
	byReplay
	ways
)

// longestWord bounds the bytes that are written again to heal a cut.
const longestWord = 24

// An Origin is the request that a Stream answers, and what is known of the engine that failed it.
type Origin struct {
	Request *prompt.Request
	Engine  engine.Kind
	Rules   prompt.Rules
	// MaxContext is the most tokens that the model takes, or 0 if that is unknown.
	MaxContext int
	// Tokens tokenizes as the model does, or fails.
	Tokens func(*prompt.Request) ([]uint32, error)
	// PromptTokens is an estimate, for when Tokens fails.
	PromptTokens int
}

// A Sequel says how a stream goes on. It has one of Prompt and Ending.
type Sequel struct {
	// Prompt is a request with the prompt that the next engine will have, for routing.
	Prompt *prompt.Request
	// API is the route to which Body goes. The engine's events go through Stitch.
	API prompt.API
	// Ending is the events that close a stream which needs no more output.
	Ending []byte
	// Carried is the number of the reply's tokens that Prompt has, or that came before Ending.
	Carried int

	way     way
	first   engine.Kind
	request *prompt.Request
	fields  []prompt.Field // To be set in request.
	tokens  []uint32
	// answering says that the reasoning is over. Translated says that the client speaks another API.
	answering, translated bool
}

// Continue works out how the stream goes on, after Rewind. Its errors complete the sentence "the reply cannot be continued:".
func (s *Stream) Continue(o Origin) (Sequel, error) {
	if s.reply.Whole() {
		return Sequel{Ending: s.reply.End(nil, "", nil), Carried: s.reply.Pieces()}, nil
	}
	err := cmp.Or(s.barred, s.reply.Obstacle())
	if errors.Is(err, dialect.ErrFraming) && !s.repeatable { // Nothing was withheld if there was a greater obstacle.
		err = cmp.Or(s.limitation(), err)
	}
	if err != nil {
		return Sequel{}, err
	}
	if s.Length() > 0 {
		var sequel Sequel
		if sequel, err = s.extend(o); err == nil {
			return sequel, nil
		} else if !s.repeatable {
			return Sequel{}, err
		}
	}
	s.seam = newSeam(o.Request, byReplay, o.Request.API)
	for _, b := range s.reply.Blocks() {
		if len(b.Text) > 0 || b.Kind == dialect.Call {
			s.seam.expect(b.Kind, b.Name, string(b.Text))
		}
	}
	return Sequel{Prompt: o.Request, API: o.Request.API, way: byReplay, request: o.Request}, nil
}

// CanContinue reports whether Continue would succeed if the attempt failed now. It changes nothing.
func (s *Stream) CanContinue(o Origin) bool {
	trial := *s
	trial.reply = s.reply.Clone()
	trial.Rewind()
	_, err := trial.Continue(o)
	return err == nil
}

// A cut is the reply so far, as the next engine is to have it.
type cut struct {
	reasoning, text string
	// open is the kind that the engine goes on with. Healed is its end, which the engine is to write again.
	open   dialect.Kind
	healed string
}

// sent returns all that the client has of the open kind.
func (c *cut) sent() string {
	if c.open == dialect.Text {
		return c.text + c.healed
	}
	return c.reasoning + c.healed
}

// cut takes back the last word where that may not end with a token: parsers and stop strings
// hold some characters back, and white space joins with what follows.
func (s *Stream) cut(r *prompt.Request) cut {
	reasoning, text, _ := s.output()
	c := cut{reasoning: string(reasoning), text: string(text)}
	open := &c.text
	if c.text == "" && s.thought != s.Length() {
		c.open, open = dialect.Reasoning, &c.reasoning
	}
	doubtful := c.reasoning != "" || has(r, "tools") || s.engine.CutsWords && has(r, "stop", "stop_sequences") || trimEnd(*open) != *open
	if doubtful && s.unhealed != s.Length() && s.thought != s.Length() {
		kept := beforeLastWord(*open)
		*open, c.healed = kept, (*open)[len(kept):]
	}
	return c
}

func trimEnd(text string) string { return strings.TrimRightFunc(text, unicode.IsSpace) }

// beforeLastWord cuts text before its last word, if that is near the end. Some tool
// parsers take a leading bracket for a call, so a word that starts with one does not count.
func beforeLastWord(text string) string {
	rest := trimEnd(text)
	for rest != "" {
		start := strings.LastIndexAny(rest, " \t\n") + 1
		if len(text)-start > longestWord {
			return text
		}
		word := rest[start:]
		if rest = trimEnd(rest[:start]); word[0] != '{' && word[0] != '[' {
			return text[:max(len(rest), strings.LastIndexByte(text[:start], '\n')+1)] // A line's end may be one token with what it follows.
		}
	}
	return ""
}

// extend returns the sequel that has the reply so far in its prompt, and sets up the seam for it.
func (s *Stream) extend(o Origin) (Sequel, error) {
	if err := s.limitation(); err != nil {
		return Sequel{}, err
	}
	p := plan{tokenizer: tokenizer{Origin: o}, cut: s.cut(o.Request), failed: s.failed, closed: s.thought == s.Length()}
	choose := p.chat
	if o.Request.API == prompt.Completion {
		choose = func() (Sequel, error) { return p.completion(s.reply.Pieces()) }
	}
	sequel, err := choose()
	if (errors.Is(err, errTemplate) || errors.Is(err, errIgnored)) && p.healed != "" { // The template may not show what was left as it is.
		s.unhealed = s.Length()
		return s.extend(o)
	} else if err != nil {
		return Sequel{}, err
	}
	if limit := outputLimit(o); limit > 0 && sequel.Carried >= limit {
		usage := dialect.Counted(cmp.Or(len(p.before), o.PromptTokens), limit)
		usage.Reasoning = p.reasoningTokens
		return Sequel{Ending: s.reply.End(nil, dialect.Limited, &usage), Carried: limit}, nil
	}
	sequel.first, sequel.translated = o.Engine, sequel.API != o.Request.API
	sequel.fields = append(sequel.fields, budget(o, sequel.request, sequel.Carried)...)

	m := newSeam(o.Request, sequel.way, sequel.API)
	m.open, m.given, m.closing, m.lead, m.trims = p.open, p.text, p.closing, p.lead, p.trims
	m.answering = sequel.answering || p.closed && s.engine.CountsMarkers // Such an engine counts until it meets one.
	m.carried, m.carriedReasoning, m.promptTokens = sequel.Carried, p.reasoningTokens, cmp.Or(len(p.before), o.PromptTokens)
	m.counted = o.Request.API != prompt.Completion && !p.media
	if m.watchStops(sequel.request, p.sent()); p.healed != "" {
		m.expect(p.open, "", p.healed)
	}
	s.seam = m
	return sequel, nil
}
