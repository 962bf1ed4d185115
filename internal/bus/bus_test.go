package bus_test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) count(text string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.text.String(), text)
}

func open(t *testing.T, cfg bus.Config) (*bus.Bus, *logBuffer) {
	t.Helper()
	log := &logBuffer{}
	b, err := bus.Open(cfg, "test", slog.New(slog.NewTextHandler(log, nil)))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(b.Close)
	return b, log
}

func serveEcho(t *testing.T, b *bus.Bus) {
	t.Helper()
	if _, err := b.Subscribe(b.Subject("echo"), func(m bus.Message) error { return b.Publish(m.Reply, m.Payload) }); err != nil {
		t.Fatal(err)
	}
}

func echoes(t *testing.T, b *bus.Bus) func() bool {
	return func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		reply, err := b.Request(ctx, b.Subject("echo"), []byte("hello"))
		return err == nil && string(reply) == "hello"
	}
}

func TestWaitsForAServerAndOutlivesIt(t *testing.T) {
	s := bustest.Start(t)
	s.Stop()
	a, b := s.Join(), s.Join()
	serveEcho(t, a)
	connects := make(chan struct{}, 8)
	b.OnConnect(func() { connects <- struct{}{} })
	for range 2 {
		testenv.Await(t, "the connection to drop", func() bool { return !b.Connected() })
		if err := b.Publish(b.Subject("x"), nil); err == nil {
			t.Error("a publish with no server succeeded")
		}
		s.Start()
		<-connects
		testenv.Await(t, "an echo", echoes(t, b))
		s.Stop()
	}
}

func TestAClosedBusKeepsItsURL(t *testing.T) {
	b, _ := open(t, bus.Config{Listen: "127.0.0.1:0"})
	url := b.URL()
	if b.Close(); b.URL() != url || url == "" {
		t.Errorf("%q became %q", url, b.URL())
	}
}

func TestFleetsAreKeptApart(t *testing.T) {
	a, _ := open(t, bus.Config{Listen: "127.0.0.1:0", Fleet: "a"})
	serveEcho(t, a)
	testenv.Await(t, "an echo", echoes(t, a))
	b, _ := open(t, bus.Config{URL: a.URL(), Fleet: "b"})
	if _, err := b.Request(t.Context(), b.Subject("echo"), nil); !errors.Is(err, bus.ErrNobody) {
		t.Errorf("a request to another fleet gave %v", err)
	}
}

func TestBadMessagesAreCountedAndDropped(t *testing.T) {
	s, err := server.NewServer(&server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, NoSigs: true, MaxPayload: 2 * bus.MaxMessage})
	if err != nil {
		t.Fatal(err)
	}
	s.Start()
	t.Cleanup(s.Shutdown)
	b, log := open(t, bus.Config{URL: s.ClientURL()})
	got := make(chan string, 8)
	if _, err := b.Subscribe(b.Subject("x"), func(m bus.Message) error {
		if string(m.Payload) == "bad" {
			return errors.New("bad")
		}
		got <- string(m.Payload)
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	for _, raw := range []string{"", "{}", "\xd7\x02a", "\xd7\x02b", "\xd7\x01bad", "\xd7\x01" + strings.Repeat("x", bus.MaxMessage), "\xd7\x01good"} {
		if err := b.Conn().Publish(b.Subject("x"), []byte(raw)); err != nil {
			t.Fatal(err)
		}
	}
	if first := <-got; first != "good" {
		t.Errorf("received %.20q", first)
	}
	if n := b.Stats(); n.Foreign != 2 || n.Newer != 2 || n.Malformed != 1 || n.Oversized != 1 {
		t.Errorf("counts are %+v", n)
	}
	if n := log.count("a newer Stoker"); n != 1 {
		t.Errorf("%d lines about the newer version", n)
	}
}

func TestCredentials(t *testing.T) {
	for _, user := range []string{"ann:s3cret@", "s3cret@"} {
		host, hostLog := open(t, bus.Config{Listen: user + "127.0.0.1:0"})
		serveEcho(t, host)
		address := strings.TrimPrefix(host.URL(), "nats://")
		good, goodLog := open(t, bus.Config{URL: user + address})
		testenv.Await(t, "an echo", echoes(t, good))
		bad, badLog := open(t, bus.Config{URL: "x" + user + address})
		testenv.Await(t, "a refusal", func() bool { return badLog.count("uthorization") > 0 })
		if bad.Connected() {
			t.Error("wrong credentials were admitted")
		}
		if hostLog.count("s3cret")+goodLog.count("s3cret")+badLog.count("s3cret") > 0 {
			t.Error("a log holds the secret")
		}
	}
}

func TestRefusedClientsDoNotFloodTheLog(t *testing.T) {
	host, hostLog := open(t, bus.Config{Listen: "ann:s3cret@127.0.0.1:0"})
	testenv.Await(t, "the host to join", func() bool { return hostLog.count("joined the bus") > 0 })
	for range 4 {
		_, log := open(t, bus.Config{URL: host.URL()})
		testenv.Await(t, "a refusal", func() bool { return log.count("uthorization") > 0 })
	}
	if n := hostLog.count("authentication error"); n != 1 {
		t.Errorf("the host logged %d refusals", n)
	}
}

func TestMutualTLS(t *testing.T) {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, IsCA: true, BasicConstraintsValid: true}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	keyDER, keyErr := x509.MarshalPKCS8PrivateKey(private)
	cert, key := filepath.Join(t.TempDir(), "cert"), filepath.Join(t.TempDir(), "key")
	if err := errors.Join(err, keyErr,
		os.WriteFile(cert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}), 0o600),
		os.WriteFile(key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600)); err != nil {
		t.Fatal(err)
	}
	host, _ := open(t, bus.Config{Listen: "127.0.0.1:0", CA: cert, Cert: cert, Key: key})
	serveEcho(t, host)
	good, _ := open(t, bus.Config{URL: host.URL(), CA: cert, Cert: cert, Key: key})
	testenv.Await(t, "an echo", echoes(t, good))
	bad, log := open(t, bus.Config{URL: host.URL(), CA: cert})
	testenv.Await(t, "a refusal", func() bool { return log.count("unreachable") > 0 })
	if bad.Connected() {
		t.Error("a client with no certificate was admitted")
	}
}

func TestBadFlags(t *testing.T) {
	taken := bustest.Start(t).URL
	for want, cfg := range map[string]bus.Config{
		"--bus is missing":   {},
		"scheme must be":     {URL: "http://u:s3cret@127.0.0.1:1"},
		"percent-encoded":    {URL: "nats://u:s3cret%@127.0.0.1:1"},
		"host is missing":    {URL: ":4222"},
		"port up to":         {URL: "127.0.0.1:99999"},
		"not both":           {URL: taken, Listen: "127.0.0.1:0"},
		"port is missing":    {Listen: "127.0.0.1"},
		"password is empty":  {Listen: "u:@127.0.0.1:0"},
		"already in use":     {Listen: taken},
		"--bus-fleet takes":  {URL: taken, Fleet: "a.b"},
		"go together":        {URL: taken, Cert: "x"},
		"--bus-ca: open":     {URL: taken, CA: filepath.Join(t.TempDir(), "none")},
		"--bus-creds: open":  {URL: taken, Creds: filepath.Join(t.TempDir(), "none")},
		"no PEM certificate": {URL: taken, CA: "bus_test.go"},
	} {
		_, err := bus.Open(cfg, "test", slog.New(slog.DiscardHandler))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("want an error with %q, got %v", want, err)
		}
	}
}
