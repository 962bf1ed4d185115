package lexicon

import (
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/testenv"
	"github.com/stoker-llm/stoker/internal/tokenizer"
)

func checkWords(t *testing.T, files fs.FS) *tokenizer.Tokenizer {
	tok, err := tokenizer.Load(files)
	if err != nil {
		t.Fatal(err)
	}
	ids := tok.Append(nil, []byte("A "+strings.Join(Words, " ")))[1:]
	if distinct := len(slices.Compact(slices.Sorted(slices.Values(ids)))); len(ids) != len(Words) || distinct != len(Words) {
		t.Errorf("%d words make %d tokens, %d of them distinct", len(Words), len(ids), distinct)
	}
	return tok
}

func TestBuiltInTokenizer(t *testing.T) {
	tok := checkWords(t, Files())
	var text []byte
	for b := range 256 {
		text = append(text, byte(b))
	}
	if got := tok.AppendText(nil, tok.Append(nil, text)); !slices.Equal(got, text) {
		t.Errorf("every byte comes back as %q", got)
	}
}

func TestWordsAreTokensOfEveryFamily(t *testing.T) {
	for _, family := range testenv.Families {
		t.Run(family, func(t *testing.T) { checkWords(t, os.DirFS(testenv.Tokenizer(t, family))) })
	}
}
