package prompt

import (
	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

// A Codec makes the tokens of one model's prompts, under one engine's Rules. It is safe for concurrent use.
type Codec struct {
	model     *model
	rules     Rules
	defaults  jsonscan.Value // rules.Defaults
	tokenizer *tokenizer.Tokenizer
	encoder   encoder // or nil, if the model's template writes its chats
	id        uint64  // keeps its entries in a Cache apart from other codecs'
}

// A textTokenizer is a Tokenizer, or its Sealed form for an encoder that keeps special tokens
// apart from text. Such an encoder starts with a seal, so that a Cache tells the two apart.
type textTokenizer interface {
	Append(dst []uint32, text []byte) []uint32
	AppendRest(dst []uint32, text []byte) []uint32
	NextCut(text []byte, from int) int
	Specials() (before, after []uint32)
}

// Tokenizer returns the model's tokenizer.
func (c *Codec) Tokenizer() *tokenizer.Tokenizer { return c.tokenizer }

// Tokens appends the tokens that the engine would make of r, or of the first prompt
// of a batch (see Request.Split). It uses no cache. For images and the like it
// gives stand-ins (see IsMedia). An Other request is read as a chat.
func (c *Codec) Tokens(dst []uint32, r *Request) ([]uint32, error) {
	if r.body.Partial() {
		return dst, errTooMany
	}
	start := len(dst)
	var before, after []uint32
	if r.hasIDs() {
		var ok bool
		if dst, ok = r.prompt.AppendUint32s(dst); !ok {
			return dst[:start], errBadIDs
		}
	} else {
		w := newWorkspace()
		defer w.release()
		if err := c.render(w, r); err != nil {
			return dst, err
		}
		before, after = w.specials(r)
		w.text = jinja.Append(w.text[:0], w.pieces...)
		dst = append(w.encode(append(dst, before...), w.text, true), after...)
	}
	return dst[:start+len(c.rules.Server.truncate(r, dst[start:], len(before), len(after)))], nil
}

func (w *workspace) specials(r *Request) (before, after []uint32) {
	if w.rules.Server == SGLang && r.isChat() {
		return w.sglangSpecials()
	}
	if !r.addsSpecials() {
		return nil, nil
	}
	return w.tokenizer.Specials()
}

// render leaves the text of r in w.pieces, and what reads that text in w.tokenizer.
func (c *Codec) render(w *workspace, r *Request) error {
	w.tokenizer = c.tokenizer
	if !r.isChat() {
		if c.encoder != nil && r.body.Get("suffix").Present() { // Some encoders fill in the middle.
			return errUnknownField
		}
		return w.readText(r)
	}
	w.rules, w.defaults, w.RustNumbers = c.rules, c.defaults, c.rules.Server == VLLMRust
	render := c.model.render
	if c.encoder != nil {
		render = c.encoder.render
	}
	if err := render(w, r); err != nil {
		return err
	}
	return w.checkGrowth(r)
}

// render writes a chat with the model's template.
func (m *model) render(w *workspace, r *Request) error {
	w.templated = m
	if err := w.readExactly(r); err != nil {
		return err
	}
	if w.rules.Server == SGLang {
		return m.plain.render(w)
	}
	if r.body.Get("chat_template").Text() != "" {
		return errOwnTemplate
	}
	if w.tools != nil {
		return m.forTools.render(w)
	}
	return m.plain.render(w)
}

func (w *workspace) readText(r *Request) error {
	if r.prompt.Kind() != jsonscan.String {
		return errNoPrompt
	}
	w.pieces = w.JSONText(r.prompt).AppendPieces(w.pieces)
	return nil
}

// encode tokenizes text that is the first of a prompt or follows a cut.
func (w *workspace) encode(dst []uint32, text []byte, first bool) []uint32 {
	for ; ; first = false {
		var digest, rest []byte
		if w.hasMedia {
			text, digest, rest = cutMedia(text)
		}
		if first {
			dst = w.tokenizer.Append(dst, text)
		} else {
			dst = w.tokenizer.AppendRest(dst, text)
		}
		if digest == nil {
			return dst
		}
		dst, text = appendStandIns(dst, digest), rest
	}
}
