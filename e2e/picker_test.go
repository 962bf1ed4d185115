//go:build e2e

package e2e

import (
	"net/http"
	"testing"

	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/proxy/picker/envoytest"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// TestPicker has the official clients talk to real vLLM through the real Envoy, which asks Stoker where to go.
func TestPicker(t *testing.T) {
	a, b := startVLLM(t, nil, kvEvents(t, true)), startVLLM(t, nil, kvEvents(t, true))
	address := "127.0.0.1:" + testenv.Port(t)
	envoy, err := envoytest.Start(testenv.Installed(t, "py"), map[string]envoytest.Gateway{"gateway": {Pickers: []string{address}}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(envoy.Close)
	for _, engine := range []server{a, b} {
		engine.awaitHealth(t)
		if _, _, err := postJSON(engine.url+"/v1/completions", map[string]any{"prompt": "Hello", "max_tokens": 2}); err != nil { // An engine's first request is slow.
			t.Fatal(err)
		}
	}
	r := startRouter(t, 2, "--worker", a.url, "--worker", b.url, "--picker", address)
	r.awaitSelfCheck(t)
	r.url = envoy.URLs["gateway"]

	var counted misses.Account
	for _, api := range []string{"chat", "messages"} {
		turns, _ := converse(t, r, api, api+" through Envoy")
		checkSticky(t, turns)
		for _, x := range turns {
			counted.PromptTokens, counted.Hit = counted.PromptTokens+int64(x.Prompt), counted.Hit+int64(x.Cached)
		}
	}
	checkIndex(t, r, "events")
	var account misses.Summary
	testenv.Await(t, "the miss account to have every turn", func() bool {
		return call(http.MethodGet, r.admin+"/misses", &account) == nil && account.PromptTokens == counted.PromptTokens
	})
	if account.Hit != counted.Hit {
		t.Errorf("the miss account is %+v, and the clients were told of %d cached tokens", account.Account, counted.Hit)
	}

	checkSequels(t, r)
}
