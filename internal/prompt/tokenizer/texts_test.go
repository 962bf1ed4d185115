package tokenizer

import (
	"math/rand/v2"
	"strings"
	"unicode/utf8"
)

// fragments holds the stuff of test texts, one kind a row.
var fragments = [][]string{
	strings.SplitAfter("The router reads each request, predicts its tokens and forwards the original bytes. Nobody waits; "+
		"unquestionably, internationalization (i18n) is “hard” — e.g. naïve café owners in São Paulo pay $1,234.50! ", " "),
	{"func ", "main() {\n", "\t", "\treturn nil\n", "}\n\n", "x := y[i+1]", "// TODO\r\n", "    ", "def __init__(self):\n", "HTTPServerError",
		"parseJSON", "snake_case_name", "<div>", "</div>", "> </", "a/b/\n/c", ";\n/", "https://example.com/?q=1&r=%20", "\\n", "...", "=====", "#include"},
	{"缓存", "路由器把请求发给最快的引擎", "，", "。", "的", "我们", "龥龦", "東京で", "ラーメンを食べた", "・", "ー", "゛", "「", "」", "한국어 ", "문장입니다", "\u3000", "𠀀", "鑫燚", "々", "〇", "⼀", "\U00016ff0"},
	{"Привет ", "МИР", "Ελληνικά ", "مرحبا ", "بِالْعَالَم", "שָׁלוֹם ", "नमस्ते ", "क़िला", "বাংলা", "தமிழ் கொ", "ภาษาไทยง่าย", "Việt ", "ǅ", "ʰ", "İß", "ſ", "K"},
	{"😀", "👩‍👩‍👧", "🇯🇵", "❤️", "👍🏽", "©", "→", "€", "▁", "▁▁", "\ufffd", "Ġ", "<0x0A>"},
	{" ", " ", "  ", "   ", "\n", "\n\n", "\r\n", "\r", "\t", "\v", "\f", "\u0085", "\u00a0", "\u2003", "\u2028", "\u200b", "\ufeff", "\u180e"},
	{"0", "7", "42", "123", "2024", "1234567", "3.14", "٣٤٥٦", "²", "½", "Ⅷ", "１２", "1st"},
	{"'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'RE", "'Ll", "'ſ", "'", "''", "’s", "it", "DON", "'r", "'l", "a", "A"},
	{"e", "A", "<", "\u0301", "\u0323", "\u0308", "\u0338", "\u0344", "\u034f", "\u1100", "\u1161", "\u11a8", "가", "\u212b", "か\u3099", "\uf900", "\u0f73", "\u1df6", "é"},
	{"\x00", "\x01", "\x04", "\x07", "\x1b[0m", "\x1c", "\x1f", "\x7f", "\u009f", "\u00ad", "\ue000", "\U000e0101", "\U0010ffff"},
}

// mixedTexts returns seeded texts. Each draws on a few kinds of fragment, on
// the added tokens and parts of them, and on characters from all of Unicode.
func mixedTexts(seed uint64, count int, added []string) []string {
	rng := rand.New(rand.NewPCG(seed, 0))
	pick := func(from []string) string { return from[rng.IntN(len(from))] }
	texts := []string{"", " ", "\n", "a", " a", "a "}
	for len(texts) < count {
		kinds := make([][]string, 1+rng.IntN(4))
		for i := range kinds {
			kinds[i] = fragments[rng.IntN(len(fragments))]
		}
		var text strings.Builder
		for range 1 + rng.IntN(1<<rng.IntN(9)) {
			fragment := pick(kinds[rng.IntN(len(kinds))])
			switch roll := rng.IntN(1000); {
			case roll < 60 && len(added) > 0:
				fragment = pick(added)
			case roll < 75 && len(added) > 0:
				token := []rune(pick(added))
				fragment = string(token[:rng.IntN(len(token))])
			case roll < 100:
				fragment = string(rng.Int32N(1 << (8 + rng.IntN(11))))
			case roll < 110:
				fragment = strings.Repeat(fragment, rng.IntN(70))
			case roll < 112: // A very long word.
				word := make([]byte, rng.IntN(1500))
				for i := range word {
					word[i] = "etaoinsh"[rng.IntN(8)]
				}
				fragment = string(word)
			case roll < 114 && utf8.RuneCountInString(fragment) < 4:
				fragment = strings.Repeat(fragment, rng.IntN(700))
			}
			text.WriteString(fragment)
		}
		texts = append(texts, text.String())
	}
	return texts
}

// addedContents returns some of a tokenizer's added tokens: the shortest, which
// are the likeliest to be in each other's way, and a spread of the rest.
func addedContents(t *Tokenizer) (contents []string) {
	for _, set := range []*addedSet{t.rawAdded, t.normalizedAdded} {
		for i, token := range set.tokens {
			if len(token.Content) < 8 || i%(len(set.tokens)/40+1) == 0 {
				contents = append(contents, token.Content)
			}
		}
	}
	return contents
}
