package bus

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
)

// DefaultFleet is the name of a fleet that was given none.
const DefaultFleet = "default"

// Config says how to reach the bus. Its tags make it a set of command-line flags.
type Config struct {
	URL   string `name:"bus" placeholder:"URL" help:"NATS servers to join, separated by commas: nats://[USER:PASSWORD@]HOST:PORT, or tls:// to insist on TLS."`
	Fleet string `name:"bus-fleet" default:"${bus_fleet}" placeholder:"NAME" help:"Name that keeps this fleet apart from others on the same bus."`
	Creds string `name:"bus-creds" placeholder:"FILE" help:"NATS credentials file."`
	CA    string `name:"bus-ca" placeholder:"FILE" help:"Certificates that the other end of a bus connection must be signed by."`
	Cert  string `name:"bus-cert" placeholder:"FILE" help:"Certificate to present on the bus."`
	Key   string `name:"bus-key" placeholder:"FILE" help:"Private key of --bus-cert."`

	// Listen is the address of a server to embed, in place of URL. With
	// USER:PASSWORD@ or TOKEN@ before it, the server admits only those.
	Listen string `kong:"-"`
}

// Enabled reports whether there is a bus to join or to embed.
func (c Config) Enabled() bool { return c.URL != "" || c.Listen != "" }

var fleetName = regexp.MustCompile(`^[A-Za-z0-9_-]{0,64}$`)

// Check finds mistakes without touching the network or a file. An error is one
// line, and never holds credentials.
func (c Config) Check() error {
	switch {
	case !fleetName.MatchString(c.Fleet):
		return errors.New("--bus-fleet takes up to 64 letters, digits, - and _")
	case !c.Enabled() && c.Creds+c.CA+c.Cert+c.Key != "":
		return errors.New("--bus-creds, --bus-ca, --bus-cert and --bus-key have no use without a bus")
	case (c.Cert == "") != (c.Key == ""):
		return errors.New("--bus-cert and --bus-key go together")
	case c.Listen == "" && c.URL == "":
		return nil
	case c.Listen == "":
		for server := range strings.SplitSeq(c.URL, ",") {
			if u, err := parseAddress(server, "nats", "tls", "ws", "wss"); err != nil {
				return fmt.Errorf("--bus: %w", err)
			} else if u.Hostname() == "" {
				return errors.New("--bus: the host is missing")
			}
		}
		return nil
	case c.URL != "":
		return errors.New("give --bus to join a server or --bus-listen to be one, not both")
	case c.Creds != "":
		return errors.New("--bus-creds is for an outside server; write --bus-listen as USER:PASSWORD@HOST:PORT")
	case c.CA != "" && c.Cert == "":
		return errors.New("--bus-listen needs --bus-cert and --bus-key to check clients against --bus-ca")
	}
	if u, err := parseAddress(c.Listen, "nats"); err != nil {
		return fmt.Errorf("--bus-listen: %w", err)
	} else if u.Port() == "" {
		return errors.New("--bus-listen: the port is missing; want an address such as 127.0.0.1:4222")
	}
	return nil
}

// parseAddress reads a server's address, whose scheme may be left out. Any part
// of it may be a password, so errors quote none.
func parseAddress(text string, schemes ...string) (*url.URL, error) {
	if text = strings.TrimSpace(text); !strings.Contains(text, "://") {
		text = "nats://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Host == "" || strings.Trim(u.Host, "0123456789") == "" || u.Scheme == "nats" && len(u.Path) > 1 {
		return nil, errors.New("want an address such as 127.0.0.1:4222, with any password percent-encoded")
	}
	if !slices.Contains(schemes, u.Scheme) {
		return nil, fmt.Errorf("the scheme must be %s", strings.Join(schemes, " or "))
	}
	if _, err := strconv.ParseUint(u.Port(), 10, 16); err != nil && u.Port() != "" {
		return nil, errors.New("want a port up to 65535")
	}
	return u, nil
}

// tls returns the settings for either end of a connection, or nil if no flag asks for TLS.
func (c Config) tls() (*tls.Config, error) {
	if c.CA == "" && c.Cert == "" {
		return nil, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if c.Cert != "" {
		pair, err := tls.LoadX509KeyPair(c.Cert, c.Key)
		if err != nil {
			return nil, fmt.Errorf("--bus-cert and --bus-key: %w", err)
		}
		// Connections to a bus are few and long, so each can read the files anew.
		var lastGood atomic.Pointer[tls.Certificate]
		lastGood.Store(&pair)
		current := func() *tls.Certificate {
			if pair, err := tls.LoadX509KeyPair(c.Cert, c.Key); err == nil {
				lastGood.Store(&pair)
			}
			return lastGood.Load()
		}
		config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current(), nil }
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return current(), nil }
	}
	if c.CA != "" {
		pem, err := os.ReadFile(c.CA)
		if err != nil {
			return nil, fmt.Errorf("--bus-ca: %w", err)
		}
		pool := x509.NewCertPool()
		if !pool.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--bus-ca: %s holds no PEM certificate", c.CA)
		}
		config.RootCAs, config.ClientCAs, config.ClientAuth = pool, pool, tls.RequireAndVerifyClientCert
	}
	return config, nil
}
