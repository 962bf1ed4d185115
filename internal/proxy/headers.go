package proxy

import (
	"net/http"
	"net/textproto"
	"strconv"
	"strings"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet/rules"
	"github.com/stoker-llm/stoker/internal/route"
)

const (
	workerHeader        = "X-Stoker-Worker"
	prefillWorkerHeader = "X-Stoker-Prefill-Worker"
	predictedHeader     = "X-Stoker-Predicted-Tokens"
	priorityHeader      = "X-Stoker-Priority"
	// TenantHeader names the party whose share of the queue a request uses.
	TenantHeader = "X-Stoker-Tenant"
	// overridePrefix begins the headers that SGLang may take in place of a body's fields, its bootstrap fields among them.
	overridePrefix = "X-Override-"

	maxPriority = rules.MaxPriority
)

// steer reads the headers with which a client steers its request.
func steer(req *route.Request, header http.Header, c caller) *failure {
	req.Pin = header.Get(workerHeader)
	if req.Pin != "" && !c.mayPin() {
		return forbidden(workerHeader)
	}
	// A rank means something only on a chosen worker.
	if rank, err := strconv.ParseUint(header.Get(engine.RankHeader), 10, 32); err == nil && req.Pin != "" {
		req.PinRank = new(uint32(rank))
	}
	text := header.Get(priorityHeader)
	if text == "" {
		return nil
	}
	if !c.mayPrioritize() {
		return forbidden(priorityHeader)
	}
	priority, err := strconv.Atoi(text)
	if err != nil || priority < -maxPriority || priority > maxPriority {
		return fail(http.StatusBadRequest, "invalid_priority", "%s is %.40q; it must be an integer from %d to %d", priorityHeader, text, -maxPriority, maxPriority)
	}
	req.Priority = priority
	return nil
}

func forbidden(header string) *failure {
	return fail(http.StatusForbidden, "header_not_allowed", "this API key may not send %s", header)
}

// hopByHop reports whether a header is about one connection rather than the message.
func hopByHop(name string, header http.Header) bool {
	switch name {
	case "Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection",
		"Te", "Trailer", "Transfer-Encoding", "Upgrade", "Content-Length":
		return true
	}
	for _, list := range header["Connection"] {
		for listed := range strings.SplitSeq(list, ",") {
			if strings.EqualFold(textproto.TrimString(listed), name) {
				return true
			}
		}
	}
	return false
}

// keepsBack reports whether a client's header is not for an engine that has this authorization. Guarded says that it has a role.
func (p *Proxy) keepsBack(name, authorization string, guarded bool) bool {
	switch name {
	case workerHeader, priorityHeader, classHeader, TenantHeader, engine.RankHeader, "Expect",
		"Accept-Encoding": // The router reads replies, so they must not be compressed.
		return true
	case "Authorization", "X-Api-Key":
		return p.Keyring != nil || authorization != ""
	}
	return guarded && strings.HasPrefix(name, overridePrefix)
}

// appendRequestHeader appends the header lines for the engine. net/http has
// already refused names and values that could break a line.
func (p *Proxy) appendRequestHeader(dst []byte, header http.Header, t *requestTrace, authorization string, rank int, guarded bool) []byte {
	for name, values := range header {
		if !p.keepsBack(name, authorization, guarded) && !hopByHop(name, header) && !t.writes(name) {
			for _, value := range values {
				dst = appendLine(dst, name, value)
			}
		}
	}
	dst = appendLine(dst, "Via", p.via)
	if authorization != "" {
		dst = appendLine(dst, "Authorization", authorization)
	}
	if rank >= 0 {
		dst = appendLine(dst, engine.RankHeader, strconv.Itoa(rank))
	}
	return dst
}

func appendLine(dst []byte, name, value string) []byte {
	dst = append(append(dst, name...), ": "...)
	return append(append(dst, value...), "\r\n"...)
}

func copyReplyHeader(dst, src http.Header, t *requestTrace) {
	for name, values := range src {
		if !hopByHop(name, src) && name != workerHeader && name != prefillWorkerHeader && name != predictedHeader && !t.writes(name) {
			dst[name] = values
		}
	}
}
