package access

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/stoker-llm/stoker/internal/access/accesstest"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// serve starts a port, and returns a function that connects to it. With a
// client's settings it speaks TLS. Its route /slow takes three header time-outs.
func serve(t *testing.T, config PortConfig, client *tls.Config) func() net.Conn {
	config.Address, config.Log = "127.0.0.1:0", slog.New(slog.DiscardHandler)
	port, err := Listen(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(port.Close)
	go port.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			time.Sleep(3 * config.headerTimeout)
		}
		fmt.Fprint(w, "served ", r.TLS != nil, " ", r.Context().Err())
	}))
	return func() net.Conn {
		c, err := net.Dial("tcp", port.listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { c.Close() })
		_ = c.SetDeadline(time.Now().Add(30 * time.Second))
		if client == nil {
			return c
		}
		client.ServerName = "127.0.0.1"
		return tls.Client(c, client)
	}
}

// plainAndSecure runs a test on an http port and on an https one. Served is what a request that passes gets.
func plainAndSecure(t *testing.T, config PortConfig, test func(t *testing.T, dial func() net.Conn, served string)) {
	t.Run("http", func(t *testing.T) {
		t.Parallel()
		test(t, serve(t, config, nil), "200 served false <nil>")
	})
	t.Run("https", func(t *testing.T) {
		t.Parallel()
		ca, config := accesstest.NewCA(t), config
		config.TLS = &tls.Config{Certificates: ca.Trust(ca.Issue(t, "port")).Certificates}
		test(t, serve(t, config, ca.Trust(nil)), "200 served true <nil>")
	})
}

// ask sends text, and returns the status and body of the reply, or the error.
func ask(c net.Conn, text string) string {
	go func() { _, _ = io.WriteString(c, text) }() // The reply may come first.
	reply, err := http.ReadResponse(bufio.NewReader(c), nil)
	if err != nil {
		return err.Error()
	}
	defer reply.Body.Close()
	body, _ := io.ReadAll(reply.Body)
	return fmt.Sprint(reply.StatusCode, " ", string(body))
}

func get(path, headers string) string {
	return "GET " + path + " HTTP/1.1\r\nHost: h\r\n" + headers + "\r\n"
}

func wantRefusal(t *testing.T, got, status, names string) {
	t.Helper()
	if !strings.HasPrefix(got, status+" {") || !strings.Contains(got, names) {
		t.Errorf("got %q, want a %s that names %q", got, status, names)
	}
}

func TestALargeHeadIsToldTheLimit(t *testing.T) {
	plainAndSecure(t, PortConfig{}, func(t *testing.T, dial func() net.Conn, served string) {
		c := dial()
		for _, headers := range []string{"A: " + strings.Repeat("a", maxHeaderBytes-100) + "\r\n", strings.Repeat("A: a\r\n", maxHeaderLines-1)} {
			if got := ask(c, get("/", headers)); got != served {
				t.Errorf("%d bytes of headers: %s", len(headers), got)
			}
		}
		wantRefusal(t, ask(c, get("/", "A: "+strings.Repeat("a", 4<<20)+"\r\n")), "431", "65536 bytes")
		wantRefusal(t, ask(dial(), get("/", strings.Repeat("A: a\r\n", 5000))), "431", "500 lines")
	})
}

func TestASlowHeadIsToldTheLimit(t *testing.T) {
	plainAndSecure(t, PortConfig{headerTimeout: 700 * time.Millisecond}, func(t *testing.T, dial func() net.Conn, served string) {
		kept := dial()
		if got := ask(kept, get("/slow", "")); got != served {
			t.Errorf("a slow reply: %s", got)
		}
		silent := dial()
		wantRefusal(t, ask(dial(), "GET / HTTP/1.1\r\nHos"), "408", "within 700ms")
		wantRefusal(t, ask(kept, "GET / HTTP/1.1\r\n"), "408", "within 700ms")
		for _, c := range []net.Conn{kept, silent} {
			if rest, _ := io.ReadAll(c); len(rest) > 0 {
				t.Errorf("a further reply: %s", rest)
			}
		}
	})
}

func TestConnectionsAreBounded(t *testing.T) {
	plainAndSecure(t, PortConfig{MaxConnections: 3, LimitFlag: "--flag"}, func(t *testing.T, dial func() net.Conn, served string) {
		var held []net.Conn
		for i := range 3 {
			if held = append(held, dial()); ask(held[i], get("/", "")) != served {
				t.Fatalf("connection %d is refused", i)
			}
		}
		for range 40 { // More than may be refused at once.
			wantRefusal(t, ask(dial(), get("/", "")), "503", "limit of 3 connections (--flag)")
		}
		if probe, kept := ask(dial(), get("/live", "")), ask(held[0], get("/", "")); probe != served || kept != served {
			t.Errorf("at the limit, a probe gets %q and an open connection %q", probe, kept)
		}
		held[0].Close()
		testenv.Await(t, "a closed connection's place to go to another", func() bool { return ask(dial(), get("/", "")) == served })
	})
}

func TestCertificatesReload(t *testing.T) {
	var files Files
	ca := accesstest.NewCA(t)
	first, second := ca.Issue(t, "first"), ca.Issue(t, "second")
	certFile, keyFile := accesstest.File(t, "\ufeff"+strings.ReplaceAll(first.Cert, "\n", "\r\n")), accesstest.File(t, first.Key)
	secure, err := files.Certificate("--tls-", certFile, keyFile)
	if err != nil {
		t.Fatal(err)
	}
	client := ca.Trust(nil)
	client.NextProtos = []string{"h2", "http/1.1"}
	dial := serve(t, PortConfig{TLS: secure}, client)
	before := dial()
	ask(before, get("/", ""))
	for _, step := range []struct{ what, cert, key, want string }{
		{"a certificate before its key", second.Cert, first.Key, "first"},
		{"a chain cut short", second.Cert + ca.Cert[:200], second.Key, "first"},
		{"empty files", "", "", "first"},
		{"a new pair", second.Cert + ca.Cert, second.Key, "second"},
	} {
		accesstest.Write(t, certFile, step.cert)
		accesstest.Write(t, keyFile, step.key)
		settle(&files)
		c := dial().(*tls.Conn)
		if err := c.Handshake(); err != nil {
			t.Fatal(err)
		}
		if state := c.ConnectionState(); state.PeerCertificates[0].Subject.CommonName != step.want || state.NegotiatedProtocol != "http/1.1" {
			t.Errorf("after %s: %v over %s", step.what, state.PeerCertificates[0].Subject, state.NegotiatedProtocol)
		}
	}
	if got := ask(before, get("/", "")); !strings.HasPrefix(got, "200") {
		t.Errorf("a connection from before the reload: %s", got)
	}
	if got := ask(dial().(*tls.Conn).NetConn(), get("/", "")); !strings.Contains(got, "HTTP request to an HTTPS server") {
		t.Errorf("plain HTTP: %s", got)
	}
}
