package main

import (
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// cannedAdmin answers the routes that it has a reply for, to a caller with the token "sesame".
func cannedAdmin(t *testing.T, replies map[string]string) (flags string) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer sesame" {
			w.WriteHeader(http.StatusUnauthorized)
		} else if replies[r.URL.Path] == "" {
			w.WriteHeader(http.StatusNotFound)
		}
		_, _ = io.WriteString(w, replies[r.URL.Path])
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	ca := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600); err != nil {
		t.Fatal(err)
	}
	return "--admin " + server.Listener.Addr().String() + " --admin-ca " + ca
}

func TestCtlStatusShowsMissesAndFindingsAsText(t *testing.T) {
	const (
		name    = `"m\u001b[2J\u009b\u202e"`
		account = `"prompt_tokens":2000,"hit":1000,"first_seen":500,"evicted":300,"elsewhere":160,"mispredicted":40,"larger_cache":[{"factor":2,"hit_rate":0.6}]`
	)
	target := cannedAdmin(t, map[string]string{
		"/workers":   `{"workers":[{"id":"a","state":"ready","models":[` + name + `]}]}`,
		"/misses":    `{` + account + `,"models":[{"model":` + name + `,` + account + `}],"workers":[{"id":"a",` + account + `}]}`,
		"/diagnosis": `{"findings":[{"kind":"events_off","workers":["a"],"model":` + name + `,"problem":` + name + `,"cure":"Mend it.","flag":"--it"}]}`,
	}) + " --admin-token sesame"
	wantCtl(t, target, [][2]string{
		{"status", "50.0% events_off"},
		{"status", "MISPREDICTED HIT AT 2X CACHE"},
		{"status", "2,000 50.0% 25.0% 15.0% 8.0% 2.0% 60.0%"},
		{"status", "Cure: Mend it. Engine flag: --it"},
		{"status --json", `"findings":[{"kind":"events_off"`},
	})
	if got := ctl(t, target+" status"); strings.ContainsAny(got, "\x1b\u009b\u202e") {
		t.Errorf("a name reaches the terminal: %q", got)
	}
}

func TestCtlShowsRolesAndBothHalves(t *testing.T) {
	wantCtl(t, cannedAdmin(t, map[string]string{
		"/workers": `{"workers":[{"id":"p","state":"ready","role":"prefill"},{"id":"x","state":"ready"}]}`,
		"/explain": `{"chosen":"d","prefill_worker":"p","workers":[{"id":"p","role":"prefill","prefill_cost_ms":5},{"id":"d","role":"decode","decode_cost_ms":7}]}`,
	})+" --admin-token sesame", [][2]string{
		{"status", "STATE ROLE MODELS"},
		{"status", "p ready prefill 0 0 - x ready - 0"},
		{"explain {}", "prefill 5.0 - chosen to prefill"},
		{"explain {}", "decode - 7.0 chosen to decode"},
	})
}

func TestCtlReachesAGuardedAdminPort(t *testing.T) {
	target := cannedAdmin(t, map[string]string{"/workers": `{"workers":[{"id":"old","state":"ready"}]}`})
	address := strings.Fields(target)[1]
	wantCtl(t, "status", [][2]string{
		{target + " --admin-token sesame", "old ready"},
		{target + " --admin-token wrong", "401"},
		{"--admin https://" + address, "not trusted (see --admin-ca)"},
		{"--admin " + address + " --admin-ca " + os.DevNull, "error: --admin-ca: "},
		{target + " --admin http://" + address, "needs an https address"},
	})
}
