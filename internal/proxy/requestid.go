package proxy

import (
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"net/http"
	"strings"
)

const (
	requestIDHeader = "X-Request-Id"
	// anthropicIDHeader is where Anthropic's clients look for the id.
	anthropicIDHeader = "Request-Id"

	maxRequestIDBytes = 128
)

// identify takes the client's id for the request, or makes one, and puts it in the reply.
func (t *requestTrace) identify(w http.ResponseWriter, r *http.Request) {
	given := r.Header[requestIDHeader]
	if len(given) > 0 && saneID(given[0]) {
		t.id = given[0]
	} else {
		var id [32]byte
		t.id, t.unusedID = string(appendRandom(appendRandom(id[:0]))), true
	}
	header, value := w.Header(), []string{t.id}
	header[requestIDHeader] = value
	if t.endpoint.family == anthropic {
		header[anthropicIDHeader] = value
	}
}

// saneID allows the ids that gateways and clients make, and nothing that needs escaping in JSON or a page.
func saneID(id string) bool {
	return id != "" && len(id) <= maxRequestIDBytes && !strings.ContainsFunc(id, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("-_.:;=+/@|", r)
	})
}

// engineID returns the id that names the next attempt to its engines.
// vLLM keys its running requests on it, so it starts with the request's id but
// is never used twice: a client may repeat an id, through this router or another.
func (t *requestTrace) engineID() string {
	if t.unusedID {
		t.unusedID = false
		return t.id
	}
	var random [16]byte
	return t.id + "-" + string(appendRandom(random[:0]))
}

// appendRandom appends 16 random hexadecimal digits.
func appendRandom(dst []byte) []byte {
	var random [8]byte
	binary.BigEndian.PutUint64(random[:], rand.Uint64())
	return hex.AppendEncode(dst, random[:])
}
