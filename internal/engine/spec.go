// Package engine speaks to LLM engines: it finds out what one serves, reads its
// load, and follows the events of its KV cache.
package engine

import (
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"math"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/dustin/go-humanize"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/zmtp"
	"github.com/stoker-llm/stoker/internal/util/spelling"
)

// Off is the value of Spec.Events or Spec.Replay that leaves the socket unused.
const Off = "off"

// bindPrefix before an address in Spec.Events says that we bind it.
const bindPrefix = "bind:"

// hostSeparator joins the names in Spec.Hosts.
const hostSeparator = "+"

// MaxBlockSize bounds a block's tokens. The largest in use are a few thousand.
const MaxBlockSize = 1 << 20

// A Spec names a worker, and overrides what probing it would find.
type Spec struct {
	// URL is the engine's base, with no credentials, trailing slash or /v1.
	URL string
	// ID names the worker. By default it is the host and port of Advertise.
	ID string
	// Events is the first rank's event socket, after "bind:" if we bind it; or
	// Off; or empty to ask the engine. Replay is the same for the replay socket.
	Events, Replay string
	// Hosts names the machines to which the engine deals its ranks, evenly and in
	// order, joined by "+". If it is empty, they are on the machine of URL.
	Hosts string
	// Advertise is the URL that routers should use. By default it is URL.
	Advertise string
	// Store is the path of the block store's socket, or empty.
	Store string
	// BlockSize and CacheTokens (per rank) replace the engine's figures unless 0.
	BlockSize, CacheTokens int
	// Repeats is set for an engine that announces blocks again without holding
	// another copy, so that one removal ends them.
	Repeats bool
	// Role is the part that the worker may take in split requests, unless its engine shows otherwise.
	Role gauge.Role

	authorization string
}

// Authorization returns the Authorization header that the engine needs, from
// the URL's credentials or api-key=, or "". Nothing else in a Spec reveals it.
func (s Spec) Authorization() string { return s.authorization }

// WithKey returns the spec with this API key, or with none if it is empty.
func (s Spec) WithKey(key string) Spec {
	s.authorization = ""
	if key != "" {
		s.authorization = "Bearer " + key
	}
	return s
}

// String returns the spec as ParseSpec reads it, less credentials and defaults.
func (s Spec) String() string {
	text := s.URL
	add := func(key, value, fallback string) {
		if value != "" && value != fallback {
			text += "," + key + "=" + value
		}
	}
	add("id", s.ID, hostPort(cmp.Or(s.Advertise, s.URL)))
	add("role", s.Role.String(), "")
	add("events", s.Events, "")
	add("replay", s.Replay, "")
	add("hosts", s.Hosts, "")
	add("advertise", s.Advertise, s.URL)
	add("store", s.Store, "")
	add("block-size", strconv.Itoa(s.BlockSize), "0")
	add("cache-tokens", strconv.Itoa(s.CacheTokens), "0")
	if s.Repeats {
		add("duplicates", "set", "")
	}
	return text
}

// AdvertisedHost returns the name or address by which other machines reach the worker's.
func (s Spec) AdvertisedHost() string {
	host, _, _ := net.SplitHostPort(hostPort(cmp.Or(s.Advertise, s.URL)))
	return host
}

// GoString keeps credentials out of the %#v format too.
func (s Spec) GoString() string { return strconv.Quote(s.String()) }

// apiKeys matches an api-key override, and any misspelling that has "key" in it or another sign around it.
var apiKeys = regexp.MustCompile(`(?i)([,;\s][^,=:]*?key[a-z]*\s*[=:\s])[^,]*`)

var overrides = []string{"id", "role", "events", "replay", "hosts", "advertise", "store", "block-size", "cache-tokens", "duplicates", "api-key"}

// ParseSpec reads a URL and its overrides, such as
// "10.0.0.5:8000,events=tcp://10.0.0.5:5557". An error is one line, which
// never holds credentials.
func ParseSpec(text string) (Spec, error) {
	spec, err := parseSpec(text)
	if err == nil {
		return spec, nil
	}
	// A password may hold any character and so land in any part of the error.
	// Find the mistake again in a text that has nothing secret.
	public := apiKeys.ReplaceAllString(text, "${1}...")
	if at := strings.LastIndexByte(public, '@'); at >= 0 {
		public = public[at+1:]
	}
	if query := strings.IndexAny(public, "?#"); query >= 0 {
		public = public[:query+1]
	}
	if _, err = parseSpec(public); err == nil {
		err = errors.New("its credentials or scheme are malformed: percent-encode a password, and give it once, in the first URL")
	}
	name, _, _ := strings.Cut(public, ",")
	return Spec{}, fmt.Errorf("worker %.200q: %w", name, err)
}

// NewSpec returns the spec of a worker that was announced and not typed, as by
// an agent. The URL may hold no credentials.
func NewSpec(address, id string) (Spec, error) {
	base, _, err := parseURL(address)
	switch {
	case strings.Contains(address, "@") || strings.Contains(address+id, ","): // First, as err may quote a password.
		return Spec{}, errors.New("the URL or the id holds a comma or credentials")
	case err != nil:
		return Spec{}, fmt.Errorf("a worker's URL: %w", err)
	case id != strings.TrimSpace(id):
		return Spec{}, errors.New("the id starts or ends with a space")
	}
	spec := Spec{URL: base, Advertise: base}
	if err := spec.override("id", id); err != nil {
		return Spec{}, fmt.Errorf("a worker's id: %w", err)
	}
	return spec, nil
}

func parseSpec(text string) (Spec, error) {
	parts := strings.Split(text, ",")
	base, user, err := parseURL(strings.TrimSpace(parts[0]))
	if err != nil {
		return Spec{}, err
	}
	spec := Spec{URL: base, Advertise: base}
	if user != nil {
		password, _ := user.Password()
		spec.authorization = "Basic " + base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password))
	}
	seen := map[string]bool{}
	for i, part := range parts[1:] {
		key, value, ok := strings.Cut(part, "=")
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		switch {
		case !ok && key == "":
			continue
		case !ok: // It may be a key whose name was left out, so it is not quoted.
			return Spec{}, fmt.Errorf("what follows comma %d is not KEY=VALUE (each worker needs its own --worker, or its own line)", i+1)
		case !slices.Contains(overrides, key):
			nearest, alike := spelling.Nearest(key, overrides)
			if alike {
				return Spec{}, fmt.Errorf("%q: unknown override; did you mean %s?", key, nearest)
			}
			return Spec{}, fmt.Errorf("unknown override after comma %d; the nearest is %s, of %s", i+1, nearest, strings.Join(overrides, ", "))
		case seen[key]:
			return Spec{}, fmt.Errorf("%s= is given twice", key)
		}
		seen[key] = true
		if err := spec.override(key, value); err != nil {
			return Spec{}, fmt.Errorf("%.40q: %w", key, err)
		}
	}
	if spec.Events == Off && spec.Replay != "" && spec.Replay != Off {
		return Spec{}, errors.New("replay= has no use with events=off")
	}
	spec.ID = cmp.Or(spec.ID, hostPort(spec.Advertise))
	return spec, nil
}

func (s *Spec) override(key, value string) (err error) {
	switch key {
	case "id":
		s.ID = value
		if len(value) > 255 || strings.ContainsFunc(value, func(r rune) bool { return r > unicode.MaxASCII }) {
			err = errors.New("want at most 255 ASCII characters, as it is sent in a header")
		}
	case "role":
		s.Role, _ = gauge.ParseRole(value) // Its error would quote the value, which may have run into a key.
		if s.Role == gauge.NoRole {
			err = errors.New("want prefill, decode or both")
		}
	case "events":
		address, bind := strings.CutPrefix(value, bindPrefix)
		s.Events, err = parseSocket(address)
		if bind && s.Events != Off {
			s.Events = bindPrefix + s.Events
		}
	case "replay":
		s.Replay, err = parseSocket(value)
	case "hosts":
		s.Hosts, err = parseHosts(value)
	case "advertise":
		var user *url.Userinfo
		s.Advertise, user, err = parseURL(value)
		if user != nil {
			err = errors.New("an advertised URL cannot hold credentials")
		}
	case "store":
		s.Store = value
	case "block-size":
		s.BlockSize, err = strconv.Atoi(value)
		if err != nil || s.BlockSize < 1 || s.BlockSize > MaxBlockSize {
			err = fmt.Errorf("want a number of tokens from 1 to %d", MaxBlockSize)
		}
	case "cache-tokens":
		tokens, bad := humanize.ParseBytes(value)
		s.CacheTokens = int(tokens)
		if bad != nil || tokens < 1 || tokens > math.MaxInt32 || strings.ContainsAny(value, "bB") {
			err = errors.New("want a number of tokens, such as 500000 or 2M")
		}
	case "duplicates":
		s.Repeats = value == "set"
		if !s.Repeats && value != "count" {
			err = errors.New("want count or set")
		}
	case "api-key":
		if s.authorization != "" {
			err = errors.New("the URL already holds credentials")
		}
		s.authorization = "Bearer " + value
	}
	if value == "" || strings.ContainsFunc(value, unicode.IsControl) {
		return errors.New("want a value, with no control characters")
	}
	return err
}

// parseURL returns the base URL that text stands for, and its credentials.
func parseURL(text string) (string, *url.Userinfo, error) {
	if text == "" {
		return "", nil, errors.New("the URL is missing")
	}
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil {
		return "", nil, fmt.Errorf("bad URL: %w", errors.Unwrap(err))
	}
	port, portErr := strconv.ParseUint(cmp.Or(u.Port(), "80"), 10, 16)
	switch {
	case u.Scheme != "http" && u.Scheme != "https":
		return "", nil, fmt.Errorf("the scheme is %q: want http or https", u.Scheme)
	case u.Hostname() == "" || strings.HasSuffix(u.Host, ":") || strings.Contains(u.Host, "="):
		return "", nil, errors.New("want a URL such as http://HOST:PORT")
	case strings.Trim(u.Host, "0123456789") == "":
		return "", nil, fmt.Errorf("the host is missing: did you mean 127.0.0.1:%s?", u.Host)
	case portErr != nil || port == 0:
		return "", nil, errors.New("want a port from 1 to 65535")
	case strings.ContainsAny(text, "?#") || strings.Contains(u.Path, "@"):
		return "", nil, errors.New("the URL cannot have a query, a fragment or an @ in its path")
	}
	path := strings.TrimRight(u.EscapedPath(), "/")
	for strings.HasSuffix(path, "/v1") {
		path = strings.TrimRight(strings.TrimSuffix(path, "/v1"), "/")
	}
	origin := url.URL{Scheme: u.Scheme, Host: u.Host}
	return origin.String() + path, u.User, nil
}

// parseSocket returns the full form of a socket's address, or Off. The scheme
// may be left out, and the host too, which then means "*".
func parseSocket(text string) (string, error) {
	switch {
	case text == Off:
		return Off, nil
	case strings.Contains(text, "://"):
	case strings.LastIndexByte(text, ':') <= 0:
		text = "tcp://*:" + strings.TrimPrefix(text, ":")
	default:
		text = "tcp://" + text
	}
	endpoint, err := zmtp.ParseEndpoint(text)
	if err != nil {
		return "", errors.New("want tcp://HOST:PORT, ipc://PATH or off")
	}
	return endpoint.String(), nil
}

var hostName = regexp.MustCompile(`^[\w][\w.-]{0,252}$`)

// parseHosts returns a list of machines with no brackets around its IPv6 addresses.
func parseHosts(text string) (string, error) {
	hosts := strings.Split(text, hostSeparator)
	for i, host := range hosts {
		hosts[i] = strings.Trim(host, "[] ")
		if len(hosts) > gauge.MaxRanks || net.ParseIP(hosts[i]) == nil && !hostName.MatchString(hosts[i]) {
			return "", errors.New("want names or addresses with no ports, such as gpu1+gpu2")
		}
	}
	return strings.Join(hosts, hostSeparator), nil
}

// hostPort returns the host and port of a base URL, the scheme's port if it has none.
func hostPort(base string) string {
	u, err := url.Parse(base)
	if err != nil {
		return ""
	}
	port := "80"
	if u.Scheme == "https" {
		port = "443"
	}
	return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port))
}
