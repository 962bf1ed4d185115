package proxy

import (
	"net/http"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// checkCoding refuses a body that the router cannot read. No engine could either.
func checkCoding(r *http.Request) *failure {
	for _, list := range r.Header["Content-Encoding"] {
		for coding := range strings.SplitSeq(list, ",") {
			switch coding = strings.ToLower(strings.TrimSpace(coding)); coding {
			case "", "identity", "utf-8", "utf8": // Some clients put their character set here.
			default:
				return fail(http.StatusUnsupportedMediaType, "unsupported_encoding", "the body has Content-Encoding %.40q; send it uncompressed", coding)
			}
		}
	}
	return nil
}

func wantsWebSocket(r *http.Request) bool {
	return strings.EqualFold(r.Header.Get("Upgrade"), "websocket")
}

// errWebSocket has the status on which Codex falls back to HTTP at once.
var errWebSocket = fail(http.StatusUpgradeRequired, "websocket_not_supported", "the router takes no WebSocket; use plain HTTP")

// parse reads the body as its endpoint has it, and finds the model of a request that names none there.
func (x *exchange) parse() (parsed *prompt.Request, f *failure) {
	e, data, code := x.endpoint, x.body.buffer.data, "invalid_json"
	var err error
	switch kind := x.r.Header.Get("Content-Type"); {
	case e.is(audio) || e.is(unknown) && prompt.IsForm(kind):
		x.body.verbatim, code = true, "invalid_form"
		parsed, err = prompt.ParseForm(kind, data)
	case e.is(unknown) && len(data) == 0:
		x.body.verbatim, parsed = true, prompt.NoBody()
	default:
		parsed, err = prompt.Parse(e.api, data)
	}
	if err != nil {
		return nil, fail(http.StatusBadRequest, code, "%v", err)
	}
	if parsed.Model == "" && e.is(mayBeUnnamed) {
		parsed.Model = x.impliedModel()
	}
	return parsed, nil
}

// impliedModel returns the model in the query, or else that of the worker to which the request is pinned, or "".
func (x *exchange) impliedModel() string {
	if model := x.r.URL.Query().Get("model"); model != "" {
		return model
	}
	if pin := x.r.Header.Get(workerHeader); pin != "" {
		if w := x.proxy.Fleet.Worker(pin); w != nil {
			if status := w.Status(); len(status.BaseModels()) > 0 {
				return status.BaseModels()[0]
			}
		}
	}
	return ""
}
