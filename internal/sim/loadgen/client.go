package loadgen

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/sim/workload"
)

const maxReplyBytes = 16 << 20 // in one event, or in a reply that is not a stream

type client struct {
	Config
	http        *http.Client
	base, model string
}

// connect checks that the endpoint answers, and settles the model.
func connect(ctx context.Context, config Config) (*client, error) {
	text := config.URL
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	base, err := url.Parse(text)
	if err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https" {
		return nil, fmt.Errorf("%q is not an HTTP URL", config.URL)
	}
	for _, suffix := range []string{"/", "/completions", "/chat", "/v1"} {
		base.Path = strings.TrimSuffix(base.Path, suffix)
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConns, transport.MaxIdleConnsPerHost, transport.DisableCompression = 0, maxInFlight, true
	transport.IdleConnTimeout = 4 * time.Second // vLLM closes at 5 s, which would race with a new request.
	c := &client{Config: config, http: &http.Client{Transport: transport}, base: base.String(), model: config.Model}
	if err := c.findModel(ctx); err != nil {
		transport.CloseIdleConnections()
		return nil, fmt.Errorf("%s: %w", base.Redacted(), err)
	}
	return c, nil
}

func (c *client) findModel(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	reply, err := c.do(ctx, http.MethodGet, "/v1/models", nil)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode == http.StatusUnauthorized {
		return fmt.Errorf("--api-key: %w", refusal(reply))
	}
	list, _ := io.ReadAll(io.LimitReader(reply.Body, maxReplyBytes)) // A broken list names no model.
	c.model = cmp.Or(c.model, gjson.GetBytes(list, "data.0.id").Str)
	if c.model == "" {
		return fmt.Errorf("/v1/models (status %d) lists no model: name one with --model", reply.StatusCode)
	}
	return nil
}

func (c *client) do(ctx context.Context, method, path string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.base+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	if c.APIKey != "" {
		request.Header.Set("Authorization", "Bearer "+c.APIKey)
	}
	reply, err := c.http.Do(request)
	return reply, plain(err)
}

// plain strips addresses from an error, so that like failures count together.
func plain(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return errors.New("timed out")
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	if op, ok := errors.AsType[*url.Error](err); ok {
		return op.Err
	}
	return err
}

func (c *client) body(r *workload.Request) []byte {
	b := append(make([]byte, 0, 512+6*r.InputTokens), `{"model":`...)
	b, _ = jsontext.AppendQuote(b, c.model) // It mends invalid UTF-8 as it reports it.
	b = fmt.Appendf(b, `,"max_tokens":%d,"stream":true,"stream_options":{"include_usage":true}`, r.OutputTokens)
	if !c.AllowEOS {
		b = append(b, `,"ignore_eos":true`...)
	}
	before, after := `,"messages":[{"role":"user","content":"`, `"}]}`
	if c.Completions {
		before, after = `,"prompt":"`, `"}`
	}
	return append(appendPrompt(append(b, before...), r, c.Seed), after...)
}

func (c *client) send(ctx context.Context, body []byte) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	path := "/v1/chat/completions"
	if c.Completions {
		path = "/v1/completions"
	}
	a := answer{sent: time.Now()}
	reply, err := c.do(ctx, http.MethodPost, path, body)
	if err != nil {
		return a, err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return a, refusal(reply)
	}
	err = a.read(reply.Body, strings.HasPrefix(reply.Header.Get("Content-Type"), "application/json"))
	return a, plain(err)
}

func refusal(reply *http.Response) error {
	body, _ := io.ReadAll(io.LimitReader(reply.Body, 1<<16)) // The status says enough without it.
	return fmt.Errorf("status %d: %s", reply.StatusCode, cmp.Or(errorText(body), http.StatusText(reply.StatusCode)))
}

// errorText finds the message in the error shapes that engines and routers use.
func errorText(body []byte) string {
	found := gjson.GetManyBytes(body, "error.message", "message", "error", "detail")
	text := cmp.Or(found[0].Str, found[1].Str, found[2].Str, found[3].Str, string(body))
	return fmt.Sprintf("%.200s", strings.Join(strings.Fields(text), " "))
}
