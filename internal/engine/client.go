package engine

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"
)

// RankHeader addresses a request to one data-parallel rank of vLLM or SGLang.
const RankHeader = "X-Data-Parallel-Rank"

const (
	// getTimeout and postTimeout bound one exchange, whatever the context allows.
	getTimeout  = 10 * time.Second
	postTimeout = 30 * time.Second
	// maxReply bounds a reply. The tokens of a prompt of two million fit.
	maxReply = 32 << 20
)

// A Client asks one engine about itself. It is safe for concurrent use.
type Client struct {
	settings    atomic.Pointer[settings]
	http        *http.Client
	pageTimeout time.Duration

	noHealthRoute atomic.Bool
	loads         atomic.Pointer[loadReader] // Chosen by Probe.
	loadsFail     atomic.Bool
	life          atomic.Pointer[life] // Nil but for SGLang.
	hasMode       atomic.Bool          // It is an SGLang engine that has reported a role.
	sleep         sleepSigns
}

// NewClient returns a client for the engine that spec names. A nil client
// means http.DefaultClient.
func NewClient(spec Spec, client *http.Client) *Client {
	c := &Client{http: cmp.Or(client, http.DefaultClient), pageTimeout: pageTimeout}
	c.settings.Store(&settings{Spec: spec})
	return c
}

// NewHTTPClient returns what Clients should share. It reaches engines directly, as
// the proxy does, whatever HTTP_PROXY says. A nil secure means the system's certificate authorities.
func NewHTTPClient(secure *tls.Config) *http.Client {
	return &http.Client{
		Transport:     &http.Transport{MaxIdleConnsPerHost: 16, IdleConnTimeout: 4 * time.Second, TLSClientConfig: secure},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// Health returns nil when the engine can serve. An engine with no /health is
// healthy when it lists its models. SGLang takes at least a second to answer.
func (c *Client) Health(ctx context.Context) error {
	if !c.noHealthRoute.Load() {
		if err := c.get(ctx, "/health", nil); !isAbsent(err) {
			return err
		}
		c.noHealthRoute.Store(true)
	}
	return c.get(ctx, "/v1/models", nil)
}

// Post sends a JSON body to a path of the engine. Any status is a reply, not an error.
func (c *Client) Post(ctx context.Context, path string, body []byte) (status int, reply []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, postTimeout)
	defer cancel()
	var buffer bytes.Buffer
	status, _, err = c.exchange(ctx, http.MethodPost, path, nil, body, &buffer)
	return status, buffer.Bytes(), err
}

// pages holds the buffers that replies are read into, so that polling a fleet
// does not make garbage at the rate of its metrics pages.
var pages = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// get passes a successful reply to use, which may be nil and must not keep the body.
func (c *Client) get(ctx context.Context, path string, use func(http.Header, []byte)) error {
	ctx, cancel := context.WithTimeout(ctx, getTimeout)
	defer cancel()
	page := pages.Get().(*bytes.Buffer)
	defer pages.Put(page)
	page.Reset()
	status, header, err := c.exchange(ctx, http.MethodGet, path, nil, nil, page)
	switch {
	case err != nil:
		return err
	case status/100 != 2:
		return &statusError{url: c.Spec().URL + path, status: status}
	case use != nil:
		use(header, page.Bytes())
	}
	return nil
}

func (c *Client) getJSON(ctx context.Context, path string) (gjson.Result, error) {
	var text string
	if err := c.get(ctx, path, func(_ http.Header, body []byte) { text = strings.ToValidUTF8(string(body), "\ufffd") }); err != nil {
		return gjson.Result{}, err
	}
	reply := gjson.Parse(text)
	if reply.Type != gjson.JSON || !gjson.Valid(text) {
		return gjson.Result{}, fmt.Errorf("GET %s%s: %w", c.Spec().URL, path, errNotJSON)
	}
	return reply, nil
}

func (c *Client) exchange(ctx context.Context, method, path string, extra http.Header, body []byte, reply *bytes.Buffer) (int, http.Header, error) {
	for authorization, last := c.Authorization(), false; ; last = true {
		status, header, err := c.exchangeAs(ctx, authorization, method, path, extra, body, reply)
		if status != http.StatusUnauthorized {
			return status, header, err
		}
		if authorization = c.Refused(authorization); authorization == "" || last {
			return status, header, err
		}
		reply.Reset()
	}
}

func (c *Client) exchangeAs(ctx context.Context, authorization, method, path string, extra http.Header, body []byte, reply *bytes.Buffer) (int, http.Header, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.Spec().URL+path, bytes.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	maps.Copy(request.Header, extra)
	request.Header.Set("Accept-Encoding", "identity") // Compressing costs the engine more than the bytes cost us.
	if method == http.MethodPost {
		request.Header.Set("Content-Type", "application/json")
	}
	if authorization != "" {
		request.Header.Set("Authorization", authorization)
	}
	response, err := c.http.Do(request)
	if err != nil && body != nil && strings.Contains(err.Error(), "transport connection broken") {
		// net/http would quote the engine's bytes, which may hold the prompt.
		err = fmt.Errorf("%s %s%s: the reply is cut short or is not valid HTTP", method, c.Spec().URL, path)
	}
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	n, err := reply.ReadFrom(io.LimitReader(response.Body, maxReply+1))
	if n > maxReply {
		err = fmt.Errorf("the reply is over %d MiB", maxReply>>20)
	}
	if err != nil {
		reply.Reset()
		return 0, nil, fmt.Errorf("%s %s%s: %w", method, c.Spec().URL, path, err)
	}
	return response.StatusCode, response.Header, nil
}

var errNotJSON = errors.New("the reply is not JSON")

type statusError struct {
	url    string
	status int
}

func (e *statusError) Error() string {
	text := fmt.Sprintf("GET %s: %d %s", e.url, e.status, http.StatusText(e.status))
	if e.status == http.StatusUnauthorized {
		text += " (give the engine's key as api-key= in the worker's spec)"
	}
	return text
}

// isAbsent reports whether err means that the engine does not offer a route,
// as opposed to a failure that may pass.
func isAbsent(err error) bool {
	if e, ok := errors.AsType[*statusError](err); ok {
		passing := e.status == http.StatusRequestTimeout || e.status == http.StatusTooManyRequests
		return e.status < 500 && !passing || e.status == http.StatusNotImplemented
	}
	return errors.Is(err, errNotJSON)
}
