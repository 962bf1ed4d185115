package proxy

import (
	"errors"
	"net/http"
	"testing"

	"github.com/stoker-llm/stoker/internal/route"
)

func TestAnUnlistedRoutingErrorIsTheRoutersFault(t *testing.T) {
	if f := routingFailure(errors.New("something new"), &route.Request{}); f.status != http.StatusInternalServerError {
		t.Errorf("got %+v", f)
	}
}

func TestCheckForward(t *testing.T) {
	for path, good := range map[string]bool{
		"/sleep": true, "/v1/classify": true, "/v1/chat/completions": true, "/v1/models-extra": true, "/a.b/c:d": true,
		"": false, "/": false, "sleep": false, "/a/": false, "//a": false, "/a/../b": false, "/a/*": false, "/{x}": false, "/a?b": false, "/%61": false,
		"POST /a": false, "/a\n": false, "/health": false, "/live": false, "/v1/models": false, "/v1/models/m": false,
	} {
		if err := CheckForward(path); (err == nil) != good {
			t.Errorf("%q: %v", path, err)
		}
	}
}
