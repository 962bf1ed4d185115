package routers

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// A Corpus hands out pieces of real text, code and comments from the Go
// toolchain's sources, and comes round again only when it has used them all.
type Corpus struct {
	tokenizer *tokenizer.Tokenizer
	tokens    []uint32
	next      int
	serial    int
}

// LoadQwen returns the corpus in Qwen3's tokens, and the settings of engines that have that tokenizer.
func LoadQwen() (*Corpus, mock.Config, error) {
	dir, err := filepath.Abs(".cache/tokenizers/qwen3")
	if err != nil {
		return nil, mock.Config{}, err
	}
	codec, err := prompt.Load(context.Background(), dir)
	if err != nil {
		return nil, mock.Config{}, err
	}
	corpus, err := loadCorpus(codec.Tokenizer())
	return corpus, mock.Config{Codec: codec, Tokenizer: dir, BlockSize: 64}, err
}

func loadCorpus(t *tokenizer.Tokenizer) (*Corpus, error) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return nil, err
	}
	c := &Corpus{tokenizer: t}
	return c, filepath.WalkDir(filepath.Join(strings.TrimSpace(string(root)), "src"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || !strings.HasSuffix(path, ".go") || strings.Contains(path, "testdata") {
			return err
		}
		text, err := os.ReadFile(path)
		if len(text) < 200_000 && !bytes.Contains(text, []byte("DO NOT EDIT")) { // Leave out tables.
			c.tokens = t.Append(c.tokens, text)
		}
		return err
	})
}

// Message returns a message of about n tokens, as JSON, that starts like no other.
func (c *Corpus) Message(role string, n int) []byte {
	if c.next+n > len(c.tokens) {
		c.next = 0
	}
	c.serial++
	text := c.tokenizer.AppendText(fmt.Appendf(nil, "%d\n", c.serial), c.tokens[c.next:][:n])
	c.next += n
	var message bytes.Buffer
	encoder := json.NewEncoder(&message)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(struct { // A buffer takes any write.
		Role    string `json:"role"`
		Content string `json:"content"`
	}{role, string(text)})
	return message.Bytes()
}

// Chat returns the body of a streamed request.
func Chat(outputTokens int, messages ...[]byte) []byte {
	body := fmt.Appendf(nil, `{"model":%q,"stream":true,"ignore_eos":true,"max_tokens":%d,"messages":[`, Model, outputTokens)
	return append(append(body, bytes.Join(messages, []byte(","))...), "]}"...)
}

// Chats returns the bodies of n one-message requests.
func (c *Corpus) Chats(n, inputTokens, outputTokens int) (bodies [][]byte) {
	for range n {
		bodies = append(bodies, Chat(outputTokens, c.Message("user", inputTokens)))
	}
	return bodies
}

// Conversations begins n of them, each with 39 long messages. The function that
// it returns adds 200 tokens to each of the first few, and gives their bodies.
func (c *Corpus) Conversations(n int) func(first, outputTokens int) [][]byte {
	histories := make([][][]byte, n)
	for i := range histories {
		for turn := range 39 {
			histories[i] = append(histories[i], c.Message([]string{"user", "assistant"}[turn%2], 2550))
		}
	}
	return func(first, outputTokens int) (bodies [][]byte) {
		for i := range first {
			histories[i] = append(histories[i], c.Message("assistant", 100), c.Message("user", 100))
			bodies = append(bodies, Chat(outputTokens, histories[i]...))
		}
		return bodies
	}
}
