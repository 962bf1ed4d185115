package proxy

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"strings"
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
	// tenant is the party whose share of the queue the request uses. It is short, holds no secret and is the same on every router.
	tenant string
	// named is the client's own name for that party, if it gave one and may.
	named string
}

// admit checks a request's key and its rate limits. It runs before the body is read.
func (a *Access) admit(header http.Header, now time.Time) (caller, *failure) {
	key, f := a.authenticate(header)
	if f != nil {
		return caller{}, f
	}
	c := a.identify(key, header)
	if key == nil {
		return c, nil
	}
	if over := key.Admit(now); over != nil {
		f = fail(http.StatusTooManyRequests, "rate_limit_exceeded", "this API key is over its limit of %s", over.Limit)
		f.retryAfter = max(over.RetryAfter, time.Second)
	}
	c.limited = f != nil
	return c, f
}

// identify finds a request's tenant. Without the right, a client with a checked key cannot claim further shares by naming tenants.
func (a *Access) identify(key *access.Client, header http.Header) caller {
	c := caller{key: key}
	if key == nil || key.MayNameTenants {
		c.named = header.Get(TenantHeader)
	}
	switch {
	case key == nil:
		c.tenant = a.tenantID(cmp.Or(c.named, access.Credential(header)))
	case c.named != "": // No key can name another's tenant.
		c.tenant = a.tenantID(key.Tenant + "\n" + c.named)
	default:
		c.tenant = key.Tenant
	}
	return c
}

func (a *Access) tenantID(name string) string {
	if name == "" {
		return ""
	}
	digest := sha256.Sum256([]byte(a.TenantSecret + name))
	return hex.EncodeToString(digest[:6])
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

func (c caller) mayChoose(class string) bool { return c.key == nil || c.key.MayChoose(class) }

// maxTenantBytes is as much of a client's name for a tenant as is logged and shown.
const maxTenantBytes = 64

func (c caller) origin(class string) dispatch.Origin {
	o := dispatch.Origin{Tenant: c.tenant, Class: class}
	if c.key != nil {
		o.Key = c.key.Label
	}
	if c.named != "" {
		o.Tenant = strings.Clone(strings.ToValidUTF8(c.named[:min(len(c.named), maxTenantBytes)], ""))
	}
	return o
}

// salt returns the cache salt for a keyed request that names the salt own, or none. Each tenant that the key names has its own.
func (c caller) salt(own string) string {
	if c.key.MayNameTenants { // Even if it names none, or its own salt could spell a tenant's.
		own = c.tenant + "\n" + own
	}
	return c.key.Salt(own)
}

// owner names the party that alone may reach the responses which this request stores, or is "" if any may.
func (c caller) owner() string {
	if c.key == nil {
		return ""
	}
	return c.tenant
}
