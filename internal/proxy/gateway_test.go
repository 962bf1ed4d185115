package proxy

import (
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestAReferredPathIsMatchedAsAnEngineWould(t *testing.T) {
	p, matched := &Proxy{referrals: http.NewServeMux()}, ""
	for _, pattern := range []string{"/", endpoints[0].pattern} {
		p.referrals.HandleFunc(pattern, func(http.ResponseWriter, *http.Request) { matched = pattern })
	}
	p.Refer(nil, httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/v1/chat%2Fcompletions", nil))
	if matched != "POST /v1/chat/completions" {
		t.Errorf("it went to %q", matched)
	}
}
