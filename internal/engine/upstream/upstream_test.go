package upstream

import (
	"bufio"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
)

func poolFor(t *testing.T, base string) *Pool {
	parsed, err := url.Parse(base)
	if err != nil {
		t.Fatal(err)
	}
	p := NewPool(parsed, nil)
	t.Cleanup(p.Close)
	return p
}

func post(p *Pool, body string) (string, error) {
	reply, err := p.Do(context.Background(), &Request{Method: http.MethodPost, Target: "/v1/x?a=1", Header: []byte("X-A: b\r\n"), Body: []byte(body)})
	if err != nil {
		return "", err
	}
	defer reply.Close()
	text, err := io.ReadAll(reply)
	return fmt.Sprint(reply.Status, " ", string(text)), err
}

// script serves each connection's requests with these raw replies, and then hangs up.
func script(t *testing.T, replies ...string) (url string, requests *atomic.Int32) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	requests = new(atomic.Int32)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			reader := bufio.NewReader(conn)
			for _, reply := range replies {
				if _, err := http.ReadRequest(reader); err == nil {
					requests.Add(1)
					_, _ = io.WriteString(conn, reply)
				}
			}
			conn.Close()
		}
	}()
	return "http://" + listener.Addr().String(), requests
}

const ok = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"

func TestOneConnectionServesManyRequests(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprint(w, r.URL, " ", r.Header.Get("X-A"), " ", string(body), " ", r.RemoteAddr)
	}))
	defer server.Close()
	p := poolFor(t, server.URL+"/prefix")
	if _, err := post(p, ""); !errors.Is(err, ErrUnreachable) {
		t.Fatalf("an unknown certificate gave %v", err)
	}
	p.place.Load().tls.RootCAs = x509.NewCertPool()
	p.place.Load().tls.RootCAs.AddCert(server.Certificate())
	first, err := post(p, "body")
	second, _ := post(p, "body")
	if err != nil || !strings.HasPrefix(first, "200 /prefix/v1/x?a=1 b body ") || second != first {
		t.Errorf("got %q, %q, %v", first, second, err)
	}
}

func TestAConnectionClosedWhileIdleCostsNothing(t *testing.T) {
	base, _ := script(t, "HTTP/1.1 103 Early Hints\r\n\r\n"+ok)
	p := poolFor(t, base)
	for range 5 {
		if got, err := post(p, ""); got != "200 ok" || err != nil {
			t.Fatalf("got %q, %v", got, err)
		}
	}
}

func TestARequestThatWasHeardIsNotSentAgain(t *testing.T) {
	base, requests := script(t, ok, "HTTP/1.1 200")
	p := poolFor(t, base)
	if _, err := post(p, ""); err != nil {
		t.Fatal(err)
	}
	if _, err := post(p, ""); err == nil || errors.Is(err, ErrUnreachable) || requests.Load() != 2 {
		t.Errorf("got %v after %d requests", err, requests.Load())
	}
}

func TestAnEarlyRefusalIsRelayed(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "too large", http.StatusRequestEntityTooLarge)
	}))
	defer server.Close()
	if got, err := post(poolFor(t, server.URL), strings.Repeat("x", 32<<20)); got != "413 too large\n" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestTheHeadIsBounded(t *testing.T) {
	base, _ := script(t, "HTTP/1.1 200 OK\r\nX: "+strings.Repeat("x", maxHeadBytes)+"\r\nContent-Length: 0\r\n\r\n")
	if got, err := post(poolFor(t, base), ""); err == nil {
		t.Errorf("got %q", got)
	}
}
