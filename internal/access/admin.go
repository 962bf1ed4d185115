package access

import (
	"crypto/subtle"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/stoker-llm/stoker/internal/util/textfile"
)

// AdminTokens admit the callers of an admin port. They are safe for concurrent use.
type AdminTokens struct{ valid atomic.Pointer[[]digest] }

// AdminToken returns a set of one token, which a flag gave.
func AdminToken(flag, token string) (*AdminTokens, error) {
	if err := checkSecret(token); err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	t := new(AdminTokens)
	t.valid.Store(&[]digest{digestOf(token)})
	return t, nil
}

// AdminTokens returns the tokens of a file, which has one a line, and keeps them in step with it.
func (f *Files) AdminTokens(flag, path string) (*AdminTokens, error) {
	t := new(AdminTokens)
	return t, f.followList(flag, path, func(text string) error {
		var valid []digest
		for number, line := range textfile.Lines(text) {
			if err := checkSecret(line); err != nil {
				return fmt.Errorf("%s:%d: bad token: %w", path, number, err)
			}
			valid = append(valid, digestOf(line))
		}
		t.valid.Store(&valid)
		return nil
	})
}

func (t *AdminTokens) admit(secret string) bool {
	offered, matches := digestOf(secret), 0
	for _, token := range *t.valid.Load() {
		matches |= subtle.ConstantTimeCompare(offered[:], token[:])
	}
	return matches == 1
}

// Admin says who may use an admin port. The zero value admits only loopback.
type Admin struct {
	// Tokens, if not nil, are needed by every caller, this machine included.
	Tokens *AdminTokens
	// OpenMetrics lets GET /metrics through from anywhere, with no token.
	OpenMetrics bool
	// Open makes it an agent's port, which admits anybody unless there are Tokens, and GET /health even then.
	Open bool
	// TLS, if not nil, makes it an https port.
	TLS *tls.Config
}

// adminConnections is the most that an admin port keeps open.
const adminConnections = 1024

// Listen binds an admin port. Whatever it serves is behind the guard.
func (a Admin) Listen(address string, log *slog.Logger) (*Port, error) {
	port, err := Listen(PortConfig{Address: address, TLS: a.TLS, MaxConnections: adminConnections, Log: log})
	if err != nil {
		return nil, err
	}
	if a.Open && a.Tokens == nil {
		return port, nil
	}
	port.guard = &a
	if a.Tokens == nil && !isLoopback(port.listener.Addr().String()) {
		log.Warn("the admin port has no token, so it refuses all but loopback; give --admin-token or --admin-token-file", "address", address, "open_metrics", a.OpenMetrics)
	}
	return port, nil
}

// protect returns next behind the guard. Address is the one that the port listens on.
func (a Admin) protect(address string, next http.Handler) http.Handler {
	machine, _ := os.Hostname() // Without it, localhost still serves.
	names := []string{"localhost", strings.ToLower(machine), hostname(address)}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("X-Frame-Options", "DENY")
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
		status, message := a.judge(r, names)
		if status == http.StatusOK {
			next.ServeHTTP(w, r)
			return
		}
		if status == http.StatusUnauthorized {
			header.Set("WWW-Authenticate", `Bearer realm="stoker"`)
		}
		refusal{status: status, message: message}.ServeHTTP(w, r)
	})
}

func (a Admin) judge(r *http.Request, ownNames []string) (status int, message string) {
	reading := r.Method == http.MethodGet || r.Method == http.MethodHead
	switch {
	case reading && (holdsNoData(r.URL.Path) || a.Open && r.URL.Path == "/health"):
	case isCrossSite(r):
		return http.StatusForbidden, "the admin port refuses requests that another site's page makes"
	case reading && a.OpenMetrics && r.URL.Path == "/metrics":
	case a.Tokens != nil:
		if !a.Tokens.admit(Credential(r.Header)) {
			name := "the admin token (--admin-token)"
			if a.Open {
				name = "the agent's token (--agent-token)"
			}
			return http.StatusUnauthorized, name + " is missing or wrong; send it as Authorization: Bearer TOKEN"
		}
	case !isLoopback(r.RemoteAddr):
		return http.StatusUnauthorized, "with no token the admin port serves only loopback; start Stoker with --admin-token or --admin-token-file, or with --admin-open-metrics for /metrics alone"
	case !isOwnName(hostname(r.Host), ownNames):
		// A page can make its own site's name resolve to this machine, and is then not cross-site.
		return http.StatusForbidden, "with no token the admin port answers only to localhost or an IP address; start Stoker with --admin-token to use another name"
	}
	return http.StatusOK, ""
}

// holdsNoData reports whether a path is the liveness probe's or one of the dashboard's static files.
func holdsNoData(p string) bool {
	return p == "/" || p == "/live" || strings.HasPrefix(p, "/assets/") && path.Clean(p) == p
}

var sameSite http.CrossOriginProtection

func isCrossSite(r *http.Request) bool {
	// net/http checks only the methods that change things.
	return sameSite.Check(&http.Request{Method: http.MethodPost, URL: r.URL, Host: r.Host, Header: r.Header}) != nil
}

func isLoopback(peer string) bool {
	address, err := netip.ParseAddrPort(peer)
	return err == nil && address.Addr().Unmap().IsLoopback()
}

func hostname(hostPort string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: hostPort}).Hostname()), ".")
}

func isOwnName(host string, ownNames []string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil || host == "" || slices.Contains(ownNames, host) || strings.HasSuffix(host, ".localhost")
}
