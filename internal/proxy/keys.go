package proxy

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"net/http"
	"strings"
)

// Access says who may use the front door.
type Access struct {
	// Keys admit clients. With none, everyone is admitted.
	Keys []Key
}

// gate is the state that admission keeps between requests.
type gate struct{}

// openGate runs once, from New.
func (p *Proxy) openGate() {}

// admission is what is known of a request's client.
type admission struct{ key *Key }

// admit runs before the body is read.
func (x *exchange) admit() (f *failure) {
	x.key, f = x.authenticate(x.r.Header)
	return f
}

// salt returns the cache salt to put in place of the client's own, or "" to leave the body alone.
func (x *exchange) salt(string) string { return "" }

// account charges a finished request to its key.
func (x *exchange) account(*Report) {}

// keyed reports whether clients' credentials stop at the router.
func (p *Proxy) keyed() bool { return len(p.Keys) > 0 }

func (x *exchange) mayPin() bool        { return x.key == nil || x.key.MayPin }
func (x *exchange) mayPrioritize() bool { return x.key == nil || x.key.MayPrioritize }

// A Key admits a client, and says which steering headers it may send.
type Key struct {
	digest        [sha256.Size]byte
	MayPin        bool
	MayPrioritize bool
}

// ParseKey reads "SECRET[,pin][,priority]". Its errors never quote the text.
func ParseKey(text string) (Key, error) {
	parts := strings.Split(text, ",")
	secret := strings.TrimSpace(parts[0])
	if secret == "" {
		return Key{}, errors.New("an API key is empty")
	}
	key := Key{digest: sha256.Sum256([]byte(secret))}
	for _, right := range parts[1:] {
		switch strings.TrimSpace(right) {
		case "pin":
			key.MayPin = true
		case "priority":
			key.MayPrioritize = true
		default:
			return Key{}, errors.New("an API key has the form SECRET[,pin][,priority]; give the flag once for each key")
		}
	}
	return key, nil
}

// authenticate returns the request's key, or nil when the router uses none.
func (p *Proxy) authenticate(header http.Header) (*Key, *failure) {
	if len(p.Keys) == 0 {
		return nil, nil
	}
	digest := sha256.Sum256([]byte(credential(header)))
	var found *Key
	for i := range p.Keys {
		if subtle.ConstantTimeCompare(digest[:], p.Keys[i].digest[:]) == 1 {
			found = &p.Keys[i]
		}
	}
	if found == nil {
		return nil, fail(http.StatusUnauthorized, "invalid_api_key", "the API key is missing or wrong")
	}
	return found, nil
}

func credential(header http.Header) string {
	if scheme, secret, ok := strings.Cut(header.Get("Authorization"), " "); ok && strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(secret)
	}
	return header.Get("X-Api-Key")
}

// tenant names the party whose share of the queue a request uses. The name is
// a hash, so it is short and holds no secret. A client with a checked key
// cannot claim further shares by naming tenants.
func (x *exchange) tenant() string {
	header, key := x.r.Header, x.key
	name := header.Get(tenantHeader)
	if name == "" || key != nil {
		name = credential(header)
	}
	if name == "" {
		return ""
	}
	digest := sha256.Sum256([]byte(name)) // Not seeded, as every router must give the same.
	return hex.EncodeToString(digest[:6])
}
