//go:build e2e

package e2e

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"regexp"
	"slices"
	"sync"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A moment is when a relay can hold a client's request back.
type moment int

const (
	arriving  moment = iota // The engine has not got the request.
	working                 // The engine has it, and the router has none of the reply.
	streaming               // The router has had textBeforeHold bytes of the reply's text.
)

// textBeforeHold is a few tokens. Events cannot be counted instead, since a busy engine merges them.
const textBeforeHold = 12

// eventText finds the text in an event of any API.
var eventText = regexp.MustCompile(`"(?:content|text|delta)": ?"([^"]+)`)

// promptMark is in the clients' prompt, and tells their requests from the router's own.
const promptMark = "lighthouse"

// A front is a router whose engines are behind relays. An engine takes most of a minute to start,
// so closing its relay stands in for most deaths, and the relays' gates decide when those come.
type front struct {
	router
	relays []*relay

	gates  sync.Map // From a point to its *gate, until a request comes there.
	chosen sync.Map // From a role to the first *relay of that role that a client's request reached.
}

type point struct {
	role string
	moment
}

// A gate holds one request until it is opened.
type gate struct {
	reached, opened chan struct{}
	open            func()
}

// A relay is one worker in the router's eyes. An engine may be behind several.
type relay struct {
	half
	id    string
	front *front
	http  *http.Server
}

// startFront starts a relay for each engine, and a router that always splits.
func startFront(t *testing.T, engines ...half) *front {
	f, args := &front{}, []string{"--disaggregate=always"}
	for i, engine := range engines {
		listener, err := net.Listen("tcp", "127.0.0.1:"+testenv.Port(t))
		if err != nil {
			t.Fatal(err)
		}
		r := &relay{half: engine, id: fmt.Sprint(engine.role, i), front: f}
		target, _ := url.Parse(engine.url)
		r.http = &http.Server{Handler: &httputil.ReverseProxy{
			Rewrite: func(out *httputil.ProxyRequest) { out.SetURL(target) }, Transport: r, FlushInterval: -1,
			ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
			ErrorLog:     log.New(io.Discard, "", 0),
		}}
		go func() { _ = r.http.Serve(listener) }()
		t.Cleanup(r.close)
		spec := "--worker=http://" + listener.Addr().String() + ",id=" + r.id
		if !engine.atOnce {
			spec += ",role=" + engine.role
		}
		f.relays, args = append(f.relays, r), append(args, spec)
	}
	f.router = startRouter(t, len(engines), args...)
	return f
}

// close breaks the relay's connections and refuses new ones, as a dead engine's machine does.
func (r *relay) close() { _ = r.http.Close() }

// kill ends the engine too.
func (r *relay) kill() {
	r.process.kill()
	r.close()
}

// serving returns the relay of a role that has the client's request, or else the first.
func (f *front) serving(role string) *relay {
	if r, ok := f.chosen.Load(role); ok {
		return r.(*relay)
	}
	for _, r := range f.relays {
		if r.role == role {
			return r
		}
	}
	return nil
}

// hold stops the next request that comes to a point.
func (f *front) hold(t *testing.T, role string, at moment) *gate {
	g := &gate{reached: make(chan struct{}), opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	t.Cleanup(g.open)
	f.gates.Store(point{role, at}, g)
	return g
}

func (g *gate) await(t *testing.T) {
	t.Helper()
	testenv.Await(t, "the request to reach a gate", func() bool {
		select {
		case <-g.reached:
			return true
		default:
			return false
		}
	})
}

// take claims the gate at a point, or returns one that is open.
func (r *relay) take(at moment) *gate {
	if g, ok := r.front.gates.LoadAndDelete(point{r.role, at}); ok {
		return g.(*gate)
	}
	g := &gate{reached: make(chan struct{}), opened: make(chan struct{})}
	close(g.opened)
	return g
}

func (g *gate) pass() {
	close(g.reached)
	<-g.opened
}

// direct keeps no idle connection, which an engine might close just as it is used.
var direct = &http.Transport{DisableKeepAlives: true}

func (r *relay) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body == nil || !slices.Contains([]string{"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"}, req.URL.Path) {
		return direct.RoundTrip(req)
	}
	body, err := io.ReadAll(req.Body)
	if err != nil {
		return nil, err
	}
	req.Body = io.NopCloser(bytes.NewReader(body))
	if !bytes.Contains(body, []byte(promptMark)) {
		return direct.RoundTrip(req)
	}
	r.front.chosen.LoadOrStore(r.role, r)
	r.take(arriving).pass()
	busy := r.take(working)
	trace := &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) { close(busy.reached) }}
	resp, err := direct.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), trace)))
	<-busy.opened
	if err == nil {
		resp.Body = &gatedBody{Closer: resp.Body, events: bufio.NewReader(resp.Body), gate: r.take(streaming)}
	}
	return resp, err
}

// A gatedBody gives a reply one event at a time.
type gatedBody struct {
	io.Closer
	events *bufio.Reader
	gate   *gate
	text   int // The bytes so far.
	rest   string
	err    error
}

func (b *gatedBody) Read(p []byte) (int, error) {
	if b.rest == "" && b.err == nil {
		if b.text >= textBeforeHold && b.gate != nil {
			b.gate.pass()
			b.gate = nil
		}
		b.rest, b.err = readEvent(b.events)
		if match := eventText.FindStringSubmatch(b.rest); match != nil {
			b.text += len(match[1])
		}
	}
	if b.rest == "" {
		return 0, b.err
	}
	n := copy(p, b.rest)
	b.rest = b.rest[n:]
	return n, nil
}
