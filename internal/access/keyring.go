package access

import (
	"crypto/hmac"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"slices"
	"strconv"
	"sync/atomic"
)

// A Keyring holds the keys that are valid now, and is the prometheus.Collector
// of their usage. One with no keys admits nobody. It is safe for concurrent use.
type Keyring struct {
	fixed  []Key
	secret digest
	valid  atomic.Pointer[keySet]
	// unnamed counts the labels given to keys with no name. Only replace uses it.
	unnamed int
}

type keySet struct {
	// clients is indexed by the first half of a key's digest.
	clients map[[sha256.Size / 2]byte]*Client
	usage   map[string]*usage // By label.
	classes map[string]string // For each class= option, the label of the first key that has it.
}

// A Client is the holder of a valid key.
type Client struct {
	Key
	// Tenant is the same on every router, and for all keys of one name.
	Tenant string
	// Label is its name in metrics and logs: the key's own, or else a number.
	Label string

	saltKey   digest
	usage     *usage
	allowance *allowance
}

// NewKeyring returns a keyring of these keys. Of two with one secret, the later
// counts. The tenant secret, which may be empty, goes into all that is derived from a key.
func NewKeyring(keys []Key, tenantSecret string) *Keyring {
	r := &Keyring{fixed: keys, secret: digestOf(tenantSecret)}
	r.valid.Store(&keySet{})
	r.replace(nil)
	return r
}

// Follow adds the keys of a file, and keeps in step with it. Call it at most once.
func (r *Keyring) Follow(files *Files, path string) error {
	return files.followList("--api-key-file", path, func(text string) error {
		keys, err := parseKeys(path, text)
		if err == nil {
			r.replace(keys)
		}
		return err
	})
}

// replace sets the keys besides the fixed ones. A key that stays keeps what it
// has spent of its limits, and a label that stays keeps its counts.
func (r *Keyring) replace(keys []Key) {
	old := r.valid.Load()
	next := &keySet{clients: map[[sha256.Size / 2]byte]*Client{}, usage: map[string]*usage{}, classes: map[string]string{}}
	for _, key := range slices.Concat(r.fixed, keys) {
		c := &Client{Key: key, Tenant: key.name, Label: key.name, saltKey: r.derive(key, "salt"), allowance: new(allowance)}
		index := [sha256.Size / 2]byte(key.digest[:])
		before := old.clients[index]
		if before != nil && before.requestsPerMinute == key.requestsPerMinute && before.tokensPerMinute == key.tokensPerMinute {
			c.allowance = before.allowance
		}
		if key.name == "" {
			tenant := r.derive(key, "tenant")
			c.Tenant = "#" + hex.EncodeToString(tenant[:6]) // No name has a #.
			if before != nil && before.name == "" {
				c.Label = before.Label
			} else {
				r.unnamed++
				c.Label = "#" + strconv.Itoa(r.unnamed)
			}
		}
		c.usage = next.usage[c.Label]
		if c.usage == nil {
			c.usage = old.usage[c.Label]
			if c.usage == nil {
				c.usage = new(usage)
			}
		}
		if key.Class != "" && next.classes[key.Class] == "" {
			next.classes[key.Class] = c.Label
		}
		next.clients[index], next.usage[c.Label] = c, c.usage
	}
	r.valid.Store(next)
}

// Classes returns the classes that keys are in, each with the label of one such key. The caller must not change it.
func (r *Keyring) Classes() map[string]string { return r.valid.Load().classes }

func (r *Keyring) derive(key Key, purpose string) digest {
	return sha256.Sum256(slices.Concat(r.secret[:], key.digest[:], []byte(purpose)))
}

// Find returns the holder of a secret, or nil. Only digests are compared, so
// the time that it takes says nothing of how near a guess came to a key.
func (r *Keyring) Find(secret string) *Client {
	offered := digestOf(secret)
	c := r.valid.Load().clients[[sha256.Size / 2]byte(offered[:])]
	if c == nil || subtle.ConstantTimeCompare(offered[:], c.digest[:]) != 1 {
		return nil
	}
	return c
}

// Salt returns the cache salt for a request that names the salt own, or none.
// It is the same on every router, and cannot be computed without the key.
func (c *Client) Salt(own string) string {
	mac := hmac.New(sha256.New, c.saltKey[:])
	mac.Write([]byte(own))
	return hex.EncodeToString(mac.Sum(nil)[:16])
}
