package access

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/util/textfile"
)

// Certificate returns settings with which a server or a client presents the
// pair in these files, as they are at the time of each handshake. It returns nil
// if neither file is named. Errors name the flags prefix+"cert" and prefix+"key".
func (f *Files) Certificate(prefix, certFile, keyFile string) (*tls.Config, error) {
	if certFile == "" && keyFile == "" {
		return nil, nil
	}
	if certFile == "" || keyFile == "" {
		return nil, fmt.Errorf("%scert and %skey go together", prefix, prefix)
	}
	var current atomic.Pointer[tls.Certificate]
	err := f.follow(prefix+"cert", func(texts []string) error {
		pair, err := parsePair(texts[0], texts[1])
		if err != nil {
			return fmt.Errorf("%s with the key %s: %w", certFile, keyFile, err)
		}
		current.Store(&pair)
		return nil
	}, certFile, keyFile)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current.Load(), nil },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return current.Load(), nil },
	}, nil
}

func parsePair(chain, key string) (tls.Certificate, error) {
	// crypto/tls passes over a block that is cut short, which would drop an issuer from the chain.
	blocks := 0
	for block, rest := pem.Decode([]byte(chain)); block != nil; block, rest = pem.Decode(rest) {
		blocks++
	}
	if blocks < strings.Count(chain, "-----BEGIN") {
		return tls.Certificate{}, errors.New("a certificate is damaged or half-written")
	}
	return tls.X509KeyPair([]byte(chain), []byte(key))
}

// ReadCAs returns the certificates in a PEM file.
func ReadCAs(path string) (*x509.CertPool, error) {
	text, err := textfile.Read(path, maxFileBytes)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM([]byte(text)) {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return pool, nil
}

// SelfSigned returns a new certificate, for a port whose clients encrypt but do not verify.
func SelfSigned() (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "stoker"}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(10, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}
