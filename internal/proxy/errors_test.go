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
