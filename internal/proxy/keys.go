package proxy

import (
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/dispatch"
)

// Access says who may use the front door.
type Access struct {
	// Keyring admits clients, whose credentials then stop at the router. If it is nil, everyone is admitted.
	Keyring *access.Keyring
	// SaltPerKey gives each key's prompts a cache salt of their own.
	SaltPerKey bool
	// TenantSecret keys the hash by which a client with no checked key is known to other routers.
	TenantSecret string
}

// A caller is what is known of a request's client.
type caller struct {
	key     *access.Client // Nil when the router uses no keys.
	limited bool
}

// admit checks a request's key and its rate limits. It runs before the body is read.
func (a *Access) admit(header http.Header, now time.Time) (caller, *failure) {
	key, f := a.authenticate(header)
	if key == nil {
		return caller{}, f
	}
	if over := key.Admit(now); over != nil {
		f = fail(http.StatusTooManyRequests, "rate_limit_exceeded", "this API key is over its limit of %s", over.Limit)
		f.retryAfter = max(over.RetryAfter, time.Second)
	}
	return caller{key: key, limited: f != nil}, f
}

// authenticate returns the holder of the request's key, or nil when the router uses none.
func (a *Access) authenticate(header http.Header) (*access.Client, *failure) {
	if a.Keyring == nil {
		return nil, nil
	}
	if key := a.Keyring.Find(access.Credential(header)); key != nil {
		return key, nil
	}
	return nil, fail(http.StatusUnauthorized, "invalid_api_key", "the API key is missing or wrong")
}

// account charges a finished request to its key, with its tokens if the route counts them.
func (c caller) account(r *dispatch.Report, counts bool) {
	if c.key == nil {
		return
	}
	result := access.Failed
	if r.Served {
		result = access.Served
	} else if c.limited {
		result = access.RateLimited
	}
	var used access.Tokens
	// Hanging up saves a client nothing of what the engine has already done.
	if r.Reservation != nil && counts && (r.Served || r.Status == statusHungUp || r.OutputTokens > 0) {
		used = access.Tokens{Prompt: r.PromptTokens, Cached: max(r.CachedTokens, 0), Output: max(r.OutputTokens, 0)}
		if used.Prompt < 0 {
			used.Prompt = r.Reservation.PromptTokens
		}
	}
	c.key.Account(r.Ended, result, used)
}

func (c caller) mayPin() bool        { return c.key == nil || c.key.MayPin }
func (c caller) mayPrioritize() bool { return c.key == nil || c.key.MayPrioritize }

// tenant names the party whose share of the queue a request uses. The name is
// short, holds no secret and is the same on every router. A client with a
// checked key cannot claim further shares by naming tenants.
func (c caller) tenant(header http.Header, secret string) string {
	if c.key != nil {
		return c.key.Tenant
	}
	name := header.Get(TenantHeader)
	if name == "" {
		name = access.Credential(header)
	}
	if name == "" {
		return ""
	}
	digest := sha256.Sum256([]byte(secret + name))
	return hex.EncodeToString(digest[:6])
}

// owner names the party that alone may reach the responses which this request stores, or is "" if any may.
func (c caller) owner() string {
	if c.key == nil {
		return ""
	}
	return c.key.Tenant
}
