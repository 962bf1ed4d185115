package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
)

// A question is a request to the mock engines' model.
type question struct {
	prompt              string
	tokens              int // To generate.
	chat, stream, usage bool
	hangUpAfter         int // Tokens of a stream, unless 0.
}

// An answer is what a client made of a reply.
type answer struct {
	content
	first, last time.Time
	worker      string // The one whose reply it began as.
	prefiller   string // Empty unless that was split.
}

// A content is the part of an answer that no fault may change.
type content struct {
	text, finish               string
	promptTokens, outputTokens int64
}

// A refusal is a reply with an error status.
type refusal struct {
	status           int
	retryAfter, body string
}

func (r *refusal) Error() string { return fmt.Sprintf("status %d: %.300s", r.status, r.body) }

// words returns n tokens of text that depend on the seed alone.
func words(seed uint64, n int) string {
	random := rand.New(rand.NewPCG(seed, 0))
	var text strings.Builder
	for range n {
		text.WriteString(" " + builtin.Words[random.IntN(len(builtin.Words))])
	}
	return text.String()
}

func newClient() *http.Client {
	return &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 256}, Timeout: 3 * time.Minute}
}

func (q question) request() (path, body string) {
	path, body = "/v1/completions", fmt.Sprintf(`"prompt":%q`, q.prompt)
	if q.chat {
		path, body = "/v1/chat/completions", fmt.Sprintf(`"messages":[{"role":"user","content":%q}]`, q.prompt)
	}
	if q.stream && q.usage {
		body += `,"stream_options":{"include_usage":true}`
	}
	return path, fmt.Sprintf(`{"model":%q,"max_tokens":%d,"stream":%t,%s}`, builtin.Model, q.tokens, q.stream, body)
}

// ask sends the question, and fails unless the reply is well formed and whole.
func (q question) ask(ctx context.Context, client *http.Client, address string) (a answer, err error) {
	path, body := q.request()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+address+path, strings.NewReader(body))
	if err != nil {
		return a, err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := client.Do(req)
	if err != nil {
		return a, err
	}
	defer resp.Body.Close()
	worker, prefiller := resp.Header.Get("X-Stoker-Worker"), resp.Header.Get("X-Stoker-Prefill-Worker")
	if q.stream && resp.StatusCode == http.StatusOK {
		a, err = q.readStream(resp.Body)
		a.worker, a.prefiller = worker, prefiller
		return a, err
	}
	a.worker, a.prefiller = worker, prefiller
	data, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = &refusal{resp.StatusCode, resp.Header.Get("Retry-After"), string(data)}
	}
	a.take(gjson.ParseBytes(data))
	return a, err
}

// take adds a whole reply, or one event of a stream.
func (a *answer) take(reply gjson.Result) {
	choice := reply.Get("choices.0")
	if text := choice.Get("delta.content").Str + choice.Get("message.content").Str + choice.Get("text").Str; text != "" {
		a.last = time.Now()
		if a.text == "" {
			a.first = a.last
		}
		a.text += text
	}
	a.finish += choice.Get("finish_reason").Str // So that a second one shows.
	if usage := reply.Get("usage"); usage.IsObject() {
		a.promptTokens += usage.Get("prompt_tokens").Int()
		a.outputTokens += usage.Get("completion_tokens").Int()
	}
}

func (q question) readStream(body io.Reader) (a answer, err error) {
	var id string
	events, roles, done := 0, 0, false
	lines := bufio.NewScanner(body)
	for lines.Scan() {
		data, isData := strings.CutPrefix(lines.Text(), "data: ")
		event := gjson.Parse(data)
		switch {
		case !isData:
			continue
		case done:
			return a, fmt.Errorf("an event after [DONE]: %s", data)
		case data == "[DONE]":
			done = true
			continue
		case !gjson.Valid(data) || event.Get("id").Str == "":
			return a, fmt.Errorf("after %d events: %s", events, data)
		case id != "" && event.Get("id").Str != id:
			return a, fmt.Errorf("the stream has the ids %s and %s", id, event.Get("id").Str)
		}
		id = event.Get("id").Str
		a.take(event)
		if roles += strings.Count(data, `"role":"`); roles > 1 {
			return a, errors.New("the stream gives the role twice")
		}
		if events++; events == q.hangUpAfter {
			return a, nil
		}
	}
	if !done {
		return a, errors.Join(errors.New("the stream has no [DONE]"), lines.Err())
	}
	return a, lines.Err()
}
