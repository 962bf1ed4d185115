package builtin

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestBuiltInTokenizer(t *testing.T) {
	tok, err := tokenizer.Load(Files())
	if err != nil {
		t.Fatal(err)
	}
	ids := tok.Append(nil, []byte(" "+strings.Join(Words, " ")))
	if distinct := len(slices.Compact(slices.Sorted(slices.Values(ids)))); len(ids) != len(Words) || distinct != len(Words) {
		t.Errorf("%d words make %d tokens, %d of them distinct", len(Words), len(ids), distinct)
	}
	var text []byte
	for b := range 256 {
		text = append(text, byte(b))
	}
	if got := tok.AppendText(nil, tok.Append(nil, text)); !slices.Equal(got, text) {
		t.Errorf("every byte comes back as %q", got)
	}
}

func TestWordsAreTokensOfEveryFamily(t *testing.T) {
	const script = `
import sys, tokenizers
for folder in sys.argv[2:]:
    print(len(tokenizers.Tokenizer.from_file(folder + "/tokenizer.json").encode(sys.argv[1], add_special_tokens=False)))`
	args := []string{"-c", script, "A " + strings.Join(Words, " ")}
	for _, family := range testenv.Families {
		args = append(args, testenv.Tokenizer(t, family))
	}
	counts, err := exec.Command(testenv.Python(t), args...).Output()
	if want := strings.Repeat(fmt.Sprintln(1+len(Words)), len(testenv.Families)); err != nil || string(counts) != want {
		t.Errorf("%v give %q and %v; want %d tokens each", testenv.Families, counts, err, 1+len(Words))
	}
}
