package server_test

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/access/accesstest"
	"github.com/stoker-llm/stoker/internal/server"
)

// After a stream's first few reads, a goroutine that it shares with others relays it. These tests begin with enough of those.
const manyReads = 30

func numbered(i, padding int) string {
	return fmt.Sprintf(`data: {"id":"c","choices":[{"index":0,"delta":{"content":"%d%s"}}]}`+"\n\n", i, strings.Repeat(" ", padding))
}

// A lockstep is a stream whose engine sends only what the test hands it. Closing send breaks it off.
type lockstep struct {
	*rig
	send   chan string
	left   chan struct{} // The router has hung up on the engine.
	socket net.Conn
	body   *bufio.Reader
}

// startLockstep opens a stream, and passes manyReads tokens through it one by one.
func startLockstep(t *testing.T, secure bool, protocol, request string, edits ...func(*server.Config)) *lockstep {
	l := &lockstep{send: make(chan string), left: make(chan struct{})}
	routes := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); !strings.Contains(string(body), `"hi"`) {
			emit(w, token+"data: [DONE]\n\n")
			return
		}
		for emit(w, ""); ; {
			select {
			case text, open := <-l.send:
				if !open {
					panic(http.ErrAbortHandler)
				} else if emit(w, text); strings.HasSuffix(text, "[DONE]\n\n") {
					return
				}
			case <-r.Context().Done():
				close(l.left)
				return
			}
		}
	}).Config.Handler
	var urls []string
	ca := accesstest.NewCA(t)
	own := &tls.Config{Certificates: ca.Trust(ca.Issue(t, "127.0.0.1")).Certificates}
	for range 2 {
		stub := httptest.NewUnstartedServer(routes)
		if secure {
			stub.TLS = own
			stub.StartTLS()
		} else {
			stub.Start()
		}
		t.Cleanup(func() { stub.CloseClientConnections(); stub.Close() })
		urls = append(urls, stub.URL)
	}
	l.rig = start(t, urls, append(edits, func(c *server.Config) {
		if secure {
			c.TLS, c.Fleet.EngineTLS = own, ca.Trust(nil)
		}
	})...)
	_, address, _ := strings.Cut(l.URL, "//")
	var err error
	if secure {
		l.socket, err = tls.Dial("tcp", address, ca.Trust(nil))
	} else {
		l.socket, err = net.Dial("tcp", address)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.socket.Close() })
	_ = l.socket.SetDeadline(time.Now().Add(time.Minute))
	fmt.Fprintf(l.socket, "POST %s %s\r\nHost: %s\r\nContent-Length: %d\r\n\r\n%s", chatPath, protocol, address, len(request), request)
	resp, err := http.ReadResponse(bufio.NewReader(l.socket), nil) //nolint:bodyclose // The socket is closed.
	if err != nil {
		t.Fatal(err)
	}
	l.body = bufio.NewReader(resp.Body)
	for i := range manyReads {
		l.pass(numbered(i, 0))
	}
	return l
}

// pass has the engine send text, and checks that the client gets it with nothing more to push it.
func (l *lockstep) pass(text string) {
	l.t.Helper()
	l.send <- text
	l.expect(text)
}

func (l *lockstep) expect(text string) {
	l.t.Helper()
	got := make([]byte, len(text))
	if _, err := io.ReadFull(l.body, got); err != nil || string(got) != text {
		l.t.Fatalf("got %.200q and %v, want %.200q", got, err, text)
	}
}

func (l *lockstep) expectEnd(part string) {
	l.t.Helper()
	if rest, err := io.ReadAll(l.body); err != nil || !strings.Contains(string(rest), part) {
		l.t.Errorf("the stream ended with %.300q and %v", rest, err)
	}
}

func TestALongStreamIsRelayedWhole(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		secure   bool
		protocol string
	}{{false, "HTTP/1.1"}, {true, "HTTP/1.1"}, {false, "HTTP/1.0"}} {
		l := startLockstep(t, c.secure, c.protocol, streamed)
		for _, padding := range []int{1900, 2048, 5000, 20_000, 40_000, 300_000} {
			event := numbered(padding, padding)
			l.send <- event[:len(event)/2]
			l.send <- event[len(event)/2:]
			l.expect(event)
			for i := range manyReads {
				l.pass(numbered(i, 0))
			}
		}
		event := strings.ReplaceAll(token, "\n", "\r\n")
		for cut := len(event) - 4; cut < len(event); cut++ {
			l.send <- event[:cut]
			time.Sleep(5 * time.Millisecond) // So that the rest comes in another read.
			l.send <- event[cut:]
			l.expect(event)
		}
		l.pass("data: [DONE]\n\n")
		l.expectEnd("")
		l.awaitMetric("stoker_requests_total", 1, `code="200"`)
	}
}

func TestALongStreamOutlastsAClientThatStopsReading(t *testing.T) {
	t.Parallel()
	for _, secure := range []bool{false, true} {
		l := startLockstep(t, secure, "HTTP/1.1", streamed)
		var sent strings.Builder
		for i, full := 0, false; !full; i++ {
			event := numbered(i, 20_000)
			select {
			case l.send <- event:
				sent.WriteString(event)
				time.Sleep(100 * time.Microsecond)
			case <-time.After(300 * time.Millisecond):
				full = true
			}
		}
		l.expect(sent.String())
		l.pass("data: [DONE]\n\n")
		l.expectEnd("")
	}
}

// Each event ends early in a TLS record. The rest of that record has no token, and is the last thing read before the wait.
func TestAWaitForTheClientDoesNotCountAgainstTheEngine(t *testing.T) {
	t.Parallel()
	const idle, events = time.Second, 600 // They are more than the client's socket holds.
	l := startLockstep(t, true, "HTTP/1.1", streamed, func(c *server.Config) { c.Proxy.StreamIdleTimeout = idle })
	event := numbered(0, 14_000)
	go func() {
		whole := strings.Repeat(event, events) + "data: [DONE]\n\n"
		for size := len(event) - 100; whole != ""; size = min(len(event), len(whole)) {
			select {
			case l.send <- whole[:size]:
				whole = whole[size:]
				time.Sleep(100 * time.Microsecond)
			case <-l.left:
				return
			}
		}
	}()
	time.Sleep(idle + 700*time.Millisecond) // A client has a second more than an engine.
	for range events {
		l.expect(event)
	}
	l.expectEnd("[DONE]")
}

func TestALongStreamEndsAsAShortOneDoes(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]func(l *lockstep){
		"the engine stalls":     func(l *lockstep) { l.expectEnd("--stream-idle-timeout") },
		"the engine breaks off": func(l *lockstep) { close(l.send); l.expectEnd(`"error"`) },
		"the client leaves":     func(l *lockstep) { l.socket.Close(); <-l.left; l.awaitMetric("stoker_requests_total", 1, `code="499"`) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(startLockstep(t, false, "HTTP/1.1", streamed, func(c *server.Config) { c.Proxy.StreamIdleTimeout = 3 * time.Second }))
		})
	}
}

func TestACallInALongStreamWaitsWithinItsBound(t *testing.T) {
	t.Parallel()
	const limit = 200 * time.Millisecond
	repeatable := `{"temperature":0,` + streamed[1:] // The stubs could only replay a reply.
	first, more := fmt.Sprintf(halfCall, "a"), strings.Replace(halfCall, `"id":"%s","function":{"name":"f",`, `"function":{`, 1)
	for _, parts := range []int{0, manyReads} {
		l, began := startLockstep(t, false, "HTTP/1.1", repeatable, holding(limit)), time.Now()
		l.send <- first
		for range parts {
			time.Sleep(time.Millisecond)
			l.send <- more
		}
		if l.expect(first + strings.Repeat(more, parts)); time.Since(began) < limit {
			t.Error("the call was not withheld")
		}
		l.pass(restCall)
		l.expectEnd("")
	}
}
