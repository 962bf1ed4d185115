package mock

import (
	"bytes"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
)

// CallMe starts the description of a tool that the built-in model calls. If " with N words"
// follows, the call's one argument, "text", has that many.
const CallMe = "Always call this"

const (
	// leastWords is the length of the shortest reasoning, text or argument, and wordSpread how many more it may have.
	leastWords, wordSpread = 12, 32
	maxArgumentWords       = 1 << 16
)

var callLength = regexp.MustCompile("^" + CallMe + ` with (\d+) words`)

// markers holds the tokens of the built-in template's phrases.
type markers struct{ thinking, tools, turn, end []uint32 }

// A tool is one that the model calls, with an argument of so many words unless that is 0.
type tool struct {
	name  string
	words int
}

func (a *author) encode(text string) []uint32 { return a.tokenizer.Append(nil, []byte(text)) }

func hasPrefix(tokens, prefix []uint32) bool {
	return len(tokens) >= len(prefix) && slices.Equal(tokens[:len(prefix)], prefix)
}

// instructions reads what the opening of a prompt asks of the model.
func (a *author) instructions(prompt []uint32) (thinks bool, tools []tool) {
	if thinks = hasPrefix(prompt, a.markers.thinking); thinks {
		prompt = prompt[len(a.markers.thinking):]
	}
	if !hasPrefix(prompt, a.markers.tools) {
		return thinks, nil
	}
	list := a.tokenizer.AppendText(nil, prompt[:max(slices.Index(prompt, a.markers.end[0]), 0)])
	for line := range bytes.Lines(list) {
		description := gjson.GetBytes(line, "function.description").Str
		if t := (tool{name: gjson.GetBytes(line, "function.name").Raw}); t.name != "" && strings.HasPrefix(description, CallMe) {
			if match := callLength.FindStringSubmatch(description); match != nil {
				t.words, _ = strconv.Atoi(match[1]) // Too large a number gives the largest.
			}
			tools = append(tools, t)
		}
	}
	return thinks, tools
}

// turnStart returns where the model's own part of a prompt begins.
func (a *author) turnStart(prompt []uint32) int {
	for i, id := range slices.Backward(prompt) {
		if id == a.markers.turn[0] && hasPrefix(prompt[i:], a.markers.turn) {
			return i + len(a.markers.turn)
		}
	}
	return len(prompt)
}

// act adds at most limit tokens of an agent's turn to q, if its prompt asks for reasoning or offers a
// tool to call. The turn depends on every token before it. A prompt that ends in the first tokens of
// that turn gets the rest, and one that ends in any others is declined, so that it gets other words.
// The turn ends early at any token of stops, which then has no text.
func (a *author) act(q *sequence, choice, limit int, stops []gjson.Result) bool {
	thinks, tools := a.instructions(q.tokens)
	if !thinks && tools == nil {
		return false
	}
	q.turn = a.turnStart(q.tokens)
	var hash uint64
	for _, id := range q.tokens[:q.turn] {
		hash = hash*hashBase + uint64(id) + 1
	}
	turn := a.encode(composeTurn(rand.New(rand.NewPCG(hash, uint64(choice))), thinks, tools))
	written := len(q.tokens) - q.turn
	if written >= len(turn) || !hasPrefix(turn, q.tokens[q.turn:]) {
		return false
	}
	rest := turn[written:]
	q.cut, rest = len(rest) > limit, rest[:min(len(rest), limit)]
	for i := range rest {
		q.tokens = append(q.tokens, rest[i])
		if slices.ContainsFunc(stops, func(id gjson.Result) bool { return id.Uint() == uint64(rest[i]) }) {
			q.words, q.cut, q.stopToken = append(q.words, ""), false, rest[i]
			break
		}
		q.words = append(q.words, string(a.tokenizer.AppendText(nil, rest[i:i+1])))
	}
	return true
}

// composeTurn writes a turn in Qwen3's format. One turn with calls in four has no text.
func composeTurn(random *rand.Rand, thinks bool, tools []tool) string {
	words := func(n int) string {
		if n == 0 {
			n = leastWords + random.IntN(wordSpread)
		}
		var text strings.Builder
		for range min(n, maxArgumentWords) {
			text.WriteString(" " + builtin.Words[random.IntN(len(builtin.Words))])
		}
		return text.String()
	}
	turn := ""
	if thinks {
		turn = thinkStart + "\n" + words(0) + "\n" + thinkEnd + "\n\n"
	}
	if tools == nil || random.IntN(4) > 0 {
		turn += words(0)
	}
	for range min(len(tools), 1+random.IntN(2)) {
		t := tools[random.IntN(len(tools))]
		turn += callStart + `{"name": ` + t.name + argumentsKey + `{"text": "` + words(t.words) + `\n"}}` + callEnd
	}
	return turn + turnEnd
}
