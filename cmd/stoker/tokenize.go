package main

import (
	"bufio"
	"bytes"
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
	Tokenizer string `required:"" placeholder:"NAME_OR_DIR" help:"A folder with a tokenizer.json, or a model on the Hugging Face hub."`
}

func (*tokenizeCommand) Help() string {
	return `Reads one request body a line from standard input, and writes one JSON array of token ids for each:

    echo '{"messages":[{"role":"user","content":"Hi"}]}' | stoker tokenize --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct`
}

func (c *tokenizeCommand) Run(ctx context.Context) error {
	codec, err := prompt.Load(ctx, c.Tokenizer)
	if err != nil {
		return err
	}
	// A read of standard input cannot be cancelled, so a signal leaves it behind.
	done := make(chan error, 1)
	go func() { done <- tokenizeLines(codec, os.Stdin, os.Stdout) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return errors.New("interrupted")
	}
}

// tokenizeLines answers each line before it reads the next, so that another
// program can hold a dialogue with it.
func tokenizeLines(codec *prompt.Codec, in io.Reader, out io.Writer) error {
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
		if answer, err = appendAnswer(answer[:0], codec, line); err != nil {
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
func appendAnswer(dst []byte, codec *prompt.Codec, body []byte) ([]byte, error) {
	if !utf8.Valid(body) {
		return nil, errors.New("the text is not UTF-8")
	}
	request, err := prompt.ParseAny(body)
	if err != nil {
		return nil, err
	}
	batch := request.Split()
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
