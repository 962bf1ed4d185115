package proxy

import (
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/prompt"
)

// Access says who may use the front door.
type Access struct {
	// Keyring admits clients. If it is nil, everyone is admitted.
	Keyring *access.Keyring
	// SaltPerKey gives each key's prompts a cache salt of their own.
	SaltPerKey bool
	// TenantSecret keys the hash by which a client with no checked key is known to other routers.
	TenantSecret string
}

// gate is the state that admission keeps between requests.
type gate struct {
	// awaited counts the large bodies that are still arriving.
	awaited atomic.Int32
}

// openGate runs once, from New.
func (p *Proxy) openGate() {
	if p.Keyring != nil {
		p.Metrics.MustRegister(p.Keyring)
	}
}

// admission is what is known of a request's client.
type admission struct {
	client  *access.Client // Nil when the router uses no keys.
	limited bool
}

// admit runs before the body is read.
func (x *exchange) admit() (f *failure) {
	if x.client, f = x.authenticate(x.r.Header); x.client == nil {
		return f
	}
	if over := x.client.Admit(x.arrived); over != nil {
		x.limited = true
		f = fail(http.StatusTooManyRequests, "rate_limit_exceeded", "this API key is over its limit of %s", over.Limit)
		f.retryAfter = max(over.RetryAfter, time.Second)
	}
	return f
}

// authenticate returns the holder of the request's key, or nil when the router uses none.
func (p *Proxy) authenticate(header http.Header) (*access.Client, *failure) {
	if !p.keyed() {
		return nil, nil
	}
	if client := p.Keyring.Find(access.Credential(header)); client != nil {
		return client, nil
	}
	return nil, fail(http.StatusUnauthorized, "invalid_api_key", "the API key is missing or wrong")
}

// salt returns the cache salt to put in place of the client's own, or "" to leave the body alone.
func (x *exchange) salt(own string) string {
	if !x.SaltPerKey || x.client == nil {
		return ""
	}
	if x.api == prompt.Other && !strings.HasSuffix(x.pattern, "/rerank") && !strings.HasSuffix(x.pattern, "/score") {
		return "" // It only counts or converts tokens, and touches no cache.
	}
	return x.client.Salt(own)
}

// account charges a finished request to its key.
func (x *exchange) account(r *Report) {
	if x.client == nil {
		return
	}
	result := access.Failed
	if r.Served {
		result = access.Served
	} else if x.limited {
		result = access.RateLimited
	}
	var used access.Tokens
	// Hanging up saves a client nothing of what the engine has already done.
	if r.Reservation != nil && x.api != prompt.Other && (r.Served || r.Status == statusHungUp || r.OutputTokens > 0) {
		used = access.Tokens{Prompt: r.PromptTokens, Cached: max(r.CachedTokens, 0), Output: max(r.OutputTokens, 0)}
		if used.Prompt < 0 {
			used.Prompt = r.Reservation.PromptTokens
		}
	}
	x.client.Account(r.Ended, result, used)
}

// keyed reports whether clients' credentials stop at the router.
func (p *Proxy) keyed() bool { return p.Keyring != nil }

func (x *exchange) mayPin() bool        { return x.client == nil || x.client.MayPin }
func (x *exchange) mayPrioritize() bool { return x.client == nil || x.client.MayPrioritize }

// tenant names the party whose share of the queue a request uses. The name is
// short, holds no secret and is the same on every router. A client with a
// checked key cannot claim further shares by naming tenants.
func (x *exchange) tenant() string {
	if x.client != nil {
		return x.client.Tenant
	}
	name := x.r.Header.Get(tenantHeader)
	if name == "" {
		name = access.Credential(x.r.Header)
	}
	if name == "" {
		return ""
	}
	digest := sha256.Sum256([]byte(x.TenantSecret + name))
	return hex.EncodeToString(digest[:6])
}

// owner names the party that alone may reach the responses which this request stores, or is "" if any may.
func (x *exchange) owner() string {
	if x.client == nil {
		return ""
	}
	return x.client.Tenant
}
