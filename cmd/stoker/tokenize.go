package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// maxLineBytes bounds one request of `stoker tokenize`.
const maxLineBytes = 1 << 30

type tokenizeCommand struct {
	Tokenizer          string   `required:"" placeholder:"NAME_OR_DIR" help:"A model's folder, or a model on the Hugging Face hub."`
	ChatTemplateKwargs []string `sep:"none" placeholder:"[MODEL=]JSON" help:"The engine's --default-chat-template-kwargs (repeatable)."`
	apiFlag            `embed:""`
}

func (*tokenizeCommand) Help() string {
	return `Reads one request body a line from standard input, and writes one JSON array of token ids for each:

    echo '{"messages":[{"role":"user","content":"Hi"}]}' | stoker tokenize --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct`
}

func (c *tokenizeCommand) Run(ctx context.Context) error {
	defaults, err := templateDefaults(c.ChatTemplateKwargs)
	if err != nil {
		return err
	}
	codec, err := prompt.Load(ctx, c.Tokenizer)
	if err != nil {
		return err
	}
	t := lineTokenizer{api: c.API, codecs: map[string]*prompt.Codec{"": codec}}
	for model, object := range defaults {
		t.codecs[model] = codec.Under(prompt.Rules{Defaults: object})
	}
	// A read of standard input cannot be cancelled, so a signal leaves it behind.
	done := make(chan error, 1)
	go func() { done <- t.run(os.Stdin, os.Stdout) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return errors.New("interrupted")
	}
}

type lineTokenizer struct {
	api    string
	codecs map[string]*prompt.Codec // By model, with "" for every other.
}

// run answers each line before it reads the next, so that another
// program can hold a dialogue with it.
func (t lineTokenizer) run(in io.Reader, out io.Writer) error {
	lines := bufio.NewScanner(in)
	lines.Buffer(make([]byte, 1<<16), maxLineBytes)
	lines.Split(splitLongLines())
	var answer []byte
	number := 1
	for ; lines.Scan(); number++ {
		line := bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff"))
		if len(bytes.TrimSpace(line)) == 0 {
			continue
		}
		var err error
		if answer, err = t.appendAnswer(answer[:0], line); err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
		if _, err := out.Write(append(answer, '\n')); err != nil {
			return err
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("line %d is longer than 1 GiB", number)
	}
	return lines.Err()
}

// splitLongLines is bufio.ScanLines, but searches each byte once however many
// reads a line takes.
func splitLongLines() bufio.SplitFunc {
	searched := 0
	return func(data []byte, atEOF bool) (int, []byte, error) {
		if !atEOF && bytes.IndexByte(data[searched:], '\n') < 0 {
			searched = len(data)
			return 0, nil, nil
		}
		searched = 0
		return bufio.ScanLines(data, atEOF)
	}
}

// appendAnswer appends a request's ids, or for a batch an array of each prompt's.
func (t lineTokenizer) appendAnswer(dst, body []byte) ([]byte, error) {
	if !utf8.Valid(body) {
		return nil, errors.New("the text is not UTF-8")
	}
	request, err := prompt.ParseAs(t.api, body)
	if err != nil {
		return nil, err
	}
	batch, codec := request.Split(), cmp.Or(t.codecs[request.Model], t.codecs[""])
	var arrays [][]byte
	for _, one := range batch {
		tokens, err := codec.Tokens(nil, one)
		if err != nil {
			return nil, err
		}
		if one.API != prompt.Completion && slices.ContainsFunc(tokens, prompt.IsMedia) {
			return nil, errors.New("the request holds an image, a sound or a video, whose tokens only the engine knows")
		}
		array := []byte{'['}
		for i, token := range tokens {
			if i > 0 {
				array = append(array, ',')
			}
			array = strconv.AppendUint(array, uint64(token), 10)
		}
		arrays = append(arrays, append(array, ']'))
	}
	if len(batch) > 1 {
		return fmt.Appendf(dst, "[%s]", bytes.Join(arrays, []byte{','})), nil
	}
	return append(dst, arrays[0]...), nil
}
