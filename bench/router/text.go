package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/stoker-llm/stoker/bench/internal/routers"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

// A corpus hands out pieces of real text, code and comments from the Go
// toolchain's sources, and comes round again only when it has used them all.
type corpus struct {
	tokenizer *tokenizer.Tokenizer
	tokens    []uint32
	next      int
	serial    int
}

func loadCorpus(t *tokenizer.Tokenizer) (*corpus, error) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return nil, err
	}
	c := &corpus{tokenizer: t}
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

// message returns a message of about n tokens, as JSON, that starts like no other.
func (c *corpus) message(role string, n int) []byte {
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

// chat returns the body of a streamed request.
func chat(outputTokens int, messages ...[]byte) []byte {
	body := fmt.Appendf(nil, `{"model":%q,"stream":true,"ignore_eos":true,"max_tokens":%d,"messages":[`, routers.Model, outputTokens)
	return append(append(body, bytes.Join(messages, []byte(","))...), "]}"...)
}

// chats returns the bodies of n one-message requests.
func (c *corpus) chats(n, inputTokens, outputTokens int) (bodies [][]byte) {
	for range n {
		bodies = append(bodies, chat(outputTokens, c.message("user", inputTokens)))
	}
	return bodies
}
