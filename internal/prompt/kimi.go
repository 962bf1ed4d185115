package prompt

import (
	"bytes"
	"errors"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

// kimi writes chats with the model's template, as the tokenizer class in Moonshot's folders
// does. That class sorts the tools' keys, and offers the template the tools in TypeScript.
type kimi struct {
	model *model
	// whole is set for SGLang, which has the class slice a chat's whole text, and not each part between special tokens.
	whole textTokenizer
}

func kimiFor(c *Codec) encoder {
	k := &kimi{model: c.model}
	switch {
	case !c.model.kimi || c.rules.Server == LlamaCpp:
		return nil
	case strings.HasPrefix(c.model.config.Get("architectures").First().Text(), "KimiK3"): // Its chats are written in code.
		return unknownEncoder{}
	case c.rules.Server == VLLMRust: // It does not run the class.
		c.tokenizer = c.tokenizer.Unsliced()
		return nil
	case c.rules.Server == SGLang:
		k.whole = brokenText{c.tokenizer.Unsliced()}
	}
	return k
}

func (k *kimi) render(w *workspace, r *Request) error {
	w.showTools = func(tools *jinja.List) ([]jinja.Entry, error) { return k.showTools(w, tools, mostText(r)) }
	if err := k.model.render(w, r); err != nil || k.whole == nil {
		return err
	}
	if err := w.checkGrowth(r); err != nil {
		return err
	}
	w.tokenizer = k.whole
	w.breakAtKimiCuts()
	return nil
}

func (k *kimi) showTools(w *workspace, tools *jinja.List, limit int) ([]jinja.Entry, error) {
	sorted := w.sortedKeys(tools)
	variables := []jinja.Entry{{Key: "tools", Value: sorted}}
	if !k.model.forTools.wantsTypeScript {
		return variables, nil
	}
	s := kimiTypeScript{typeScript: typeScript{Arena: &w.Arena, limit: limit}}
	switch s.namespace(itemsOf(sorted)); {
	case errors.Is(s.err, errNoTypeScript): // The template then shows JSON.
		return variables, nil
	case s.err != nil:
		return nil, s.err
	}
	return append(variables, jinja.Entry{Key: "tools_ts_str", Value: w.Text(string(s.out))}), nil
}

// sortedKeys returns a copy of v in which every dict is sorted. JSON's depth bounds its own.
func (w *workspace) sortedKeys(v jinja.Value) jinja.Value {
	switch v := v.(type) {
	case *jinja.List:
		list := w.List(len(v.Items))
		for _, item := range v.Items {
			list.Items = append(list.Items, w.sortedKeys(item))
		}
		return list
	case *jinja.Dict:
		entries := slices.Clone(v.Entries())
		slices.SortFunc(entries, func(a, b jinja.Entry) int { return strings.Compare(a.Key, b.Key) })
		d := w.Dict(len(entries))
		for _, entry := range entries {
			d.Set(entry.Key, w.sortedKeys(entry.Value))
		}
		return d
	}
	return v
}

// breakAtKimiCuts puts a Break into w.pieces wherever the class would cut their text.
func (w *workspace) breakAtKimiCuts() {
	w.text = jinja.Append(w.text[:0], w.pieces...)
	cuts := tokenizer.KimiCuts(w.text)
	if cuts == nil {
		return
	}
	text, from := string(w.text), 0
	w.pieces = wiped(w.pieces, cap(w.pieces))
	for _, cut := range append(cuts, len(text)) {
		w.pieces, from = append(w.pieces, jinja.Piece{Data: text[from:cut]}, jinja.Piece{Data: tokenizer.Break}), cut
	}
}

// A brokenText is a Tokenizer that encodes the texts between Breaks apart.
type brokenText struct{ *tokenizer.Tokenizer }

func (b brokenText) Append(dst []uint32, text []byte) []uint32 {
	for part := range bytes.SplitSeq(text, []byte(tokenizer.Break)) {
		dst = b.Tokenizer.Append(dst, part)
	}
	return dst
}

func (b brokenText) AppendRest(dst []uint32, text []byte) []uint32 { return b.Append(dst, text) }
