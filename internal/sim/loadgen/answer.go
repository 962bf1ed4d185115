package loadgen

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/tidwall/gjson"
)

// An answer is what was seen of one reply. A count that it did not give is 0.
type answer struct {
	sent, first, last                        time.Time
	chunks                                   int // from the first token on
	promptTokens, cachedTokens, outputTokens int
	reportsCache, finished                   bool
}

// read takes in a stream of server-sent events or, from an endpoint that will
// not stream, a whole reply.
func (a *answer) read(body io.Reader, whole bool) error {
	if whole {
		reply, err := io.ReadAll(io.LimitReader(body, maxReplyBytes))
		if err != nil {
			return err
		}
		if err := a.chunk(reply); err != nil {
			return err
		}
	} else if err := a.stream(body); err != nil {
		return err
	}
	if a.first.IsZero() {
		return errors.New("the reply had no tokens")
	}
	if !a.finished {
		return errors.New("the reply broke off before its end")
	}
	return nil
}

func (a *answer) stream(body io.Reader) error {
	lines := bufio.NewScanner(body)
	lines.Buffer(nil, maxReplyBytes)
	for lines.Scan() {
		data, ok := bytes.CutPrefix(lines.Bytes(), []byte("data:"))
		if data = bytes.TrimSpace(data); !ok || len(data) == 0 {
			continue
		}
		if string(data) == "[DONE]" {
			a.finished = true
		} else if err := a.chunk(data); err != nil {
			return err
		}
	}
	return lines.Err()
}

func (a *answer) chunk(data []byte) error {
	// Nearly every chunk is a token in mid-stream, which is only counted.
	if !a.first.IsZero() && bytes.Contains(data, []byte(`"finish_reason":null`)) &&
		!bytes.Contains(data, []byte(`"prompt_tokens"`)) && !bytes.Contains(data, []byte(`"error"`)) {
		a.last, a.chunks = time.Now(), a.chunks+1
		return nil
	}
	chunk := gjson.ParseBytes(data)
	if chunk.Get("error").Type != gjson.Null || chunk.Get("object").Str == "error" {
		return fmt.Errorf("error in the reply: %s", errorText(data))
	}
	if usage := chunk.Get("usage"); usage.IsObject() {
		cached := usage.Get("prompt_tokens_details.cached_tokens")
		a.promptTokens, a.outputTokens = int(usage.Get("prompt_tokens").Int()), int(usage.Get("completion_tokens").Int())
		a.cachedTokens, a.reportsCache = int(cached.Int()), cached.Type == gjson.Number
	}
	choice := chunk.Get("choices.0")
	reason := choice.Get("finish_reason").Str
	if reason == "error" || reason == "abort" {
		return fmt.Errorf("the reply ended with finish_reason %q", reason)
	}
	a.finished = a.finished || reason != ""
	// A token may have no text, so a reply that ends has had one.
	if hasText(choice) || reason != "" && a.first.IsZero() {
		a.last, a.chunks = time.Now(), a.chunks+1
		if a.first.IsZero() {
			a.first = a.last
		}
	}
	return nil
}

func hasText(choice gjson.Result) bool {
	for _, path := range []string{"delta.content", "text", "delta.reasoning", "delta.reasoning_content", "delta.tool_calls.0"} {
		if choice.Get(path).String() != "" {
			return true
		}
	}
	return false
}
