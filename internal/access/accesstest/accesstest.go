// Package accesstest makes certificates and files of secrets for tests.
package accesstest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// A Pair is a certificate for 127.0.0.1 and its key, in PEM. It serves a server, a client or an authority.
type Pair struct {
	Cert, Key string
	parsed    tls.Certificate
}

// NewCA returns a pair that signs itself.
func NewCA(tb testing.TB) *Pair { return issue(tb, "authority", nil) }

// Issue returns a pair with this common name, signed by ca.
func (ca *Pair) Issue(tb testing.TB, name string) *Pair { return issue(tb, name, ca) }

func issue(tb testing.TB, name string, ca *Pair) *Pair {
	check := func(err error) {
		if err != nil {
			tb.Fatal(err)
		}
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IsCA: ca == nil, BasicConstraintsValid: true,
	}
	parent, signer := template, any(key)
	if ca != nil {
		parent, signer = ca.parsed.Leaf, ca.parsed.PrivateKey
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, parent, &key.PublicKey, signer)
	check(err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	check(err)
	p := &Pair{
		Cert: string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})),
		Key:  string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})),
	}
	p.parsed, err = tls.X509KeyPair([]byte(p.Cert), []byte(p.Key))
	check(err)
	return p
}

// Trust returns settings for either end that accept only what ca has signed, and present own if it is not nil.
func (ca *Pair) Trust(own *Pair) *tls.Config {
	pool := x509.NewCertPool()
	pool.AddCert(ca.parsed.Leaf)
	config := &tls.Config{RootCAs: pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert}
	if own != nil {
		config.Certificates = []tls.Certificate{own.parsed}
	}
	return config
}

// File writes text to a new file, and returns its path.
func File(tb testing.TB, text string) string {
	path := filepath.Join(tb.TempDir(), "file")
	Write(tb, path, text)
	return path
}

// Write replaces a file's text in place.
func Write(tb testing.TB, path, text string) {
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		tb.Fatal(err)
	}
}
