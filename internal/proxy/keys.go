package proxy

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"net/http"
	"strings"
)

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
func tenant(header http.Header, key *Key) string {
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
