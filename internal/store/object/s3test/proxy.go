package s3test

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"sync"
	"testing"
)

// A Fault answers a request in the server's place. It may pass the request on.
type Fault func(w http.ResponseWriter, r *http.Request, server http.Handler)

// A Proxy stands before a Server until the test ends.
type Proxy struct {
	url string

	mu       sync.Mutex
	fault    Fault
	requests []string
}

// Proxy starts a proxy with no fault.
func (s *Server) Proxy(tb testing.TB) *Proxy {
	p, transport := new(Proxy), new(http.Transport)
	server := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: s.Address}) // It keeps the Host, which is signed.
	server.Transport, server.ErrorLog = transport, log.New(io.Discard, "", 0)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		p.mu.Lock()
		fault := p.fault
		p.requests = append(p.requests, r.Method+" "+r.URL.Path)
		p.mu.Unlock()
		if fault == nil {
			server.ServeHTTP(w, r)
		} else {
			fault(w, r, server)
		}
	}))
	tb.Cleanup(func() {
		front.CloseClientConnections()
		front.Close()
		transport.CloseIdleConnections()
	})
	p.url = front.URL
	return p
}

// URL returns the value of --s3 for a prefix of Bucket.
func (p *Proxy) URL(prefix string) string { return p.url + "/" + Bucket + "/" + prefix }

// Fail sets the fault of later requests. Nil ends it.
func (p *Proxy) Fail(fault Fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fault = fault
}

// Requests returns the method and path of each request so far.
func (p *Proxy) Requests() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.requests)
}
