package access

import (
	"bufio"
	"cmp"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/access/accesstest"
)

func TestAdminGuard(t *testing.T) {
	token, err := AdminToken("--admin-token", "hush")
	if err != nil {
		t.Fatal(err)
	}
	const far, bearer = "192.0.2.7:5000", "Authorization: Bearer hush"
	open, locked, scraped := Admin{}, Admin{Tokens: token}, Admin{Tokens: token, OpenMetrics: true}
	for _, c := range []struct {
		admin                       Admin
		request, peer, host, header string
		status                      int
		names                       string
	}{
		{admin: open, status: 200},
		{admin: open, peer: "[::1]:5000", host: "[::1]:8081", status: 200},
		{admin: open, peer: "[::ffff:127.0.0.1]:5000", host: "LOCALHOST.:8081", status: 200},
		{admin: open, host: "stoker.localhost", status: 200},
		{admin: open, host: "own.example:8081", status: 200},
		{admin: open, header: bearer, status: 200},
		{admin: open, peer: far, status: 401, names: "--admin-token"},
		{admin: open, peer: far, header: "X-Forwarded-For: 127.0.0.1", status: 401},
		{admin: open, peer: far, request: "GET /metrics", status: 401, names: "--admin-open-metrics"},
		{admin: open, host: "rebound.example:8081", header: "Sec-Fetch-Site: same-origin", status: 403, names: "localhost"},
		{admin: open, host: "localhost.rebound.example", status: 403},
		{admin: open, host: "127.0.0.1.rebound.example", status: 403},

		{admin: open, header: "Sec-Fetch-Site: cross-site", status: 403, names: "another site"},
		{admin: open, header: "Sec-Fetch-Site: same-site", status: 403},
		{admin: open, header: "Origin: http://localhost:3000", status: 403},
		{admin: open, request: "POST /workers", header: "Origin: null", status: 403},
		{admin: open, request: "POST /workers", header: "Origin: http://localhost:8081", status: 200},
		{admin: open, header: "Sec-Fetch-Site: none", status: 200},
		{admin: scraped, request: "GET /metrics", header: "Sec-Fetch-Site: cross-site", status: 403},

		{admin: locked, status: 401, names: "--admin-token"},
		{admin: locked, header: "Authorization: Bearer hus", status: 401},
		{admin: locked, header: "Authorization: Bearer ", status: 401},
		{admin: locked, header: "Authorization: bearer hush", status: 200},
		{admin: locked, peer: far, host: "stoker.example", header: bearer, status: 200},
		{admin: locked, request: "GET /metrics", status: 401},
		{admin: scraped, peer: far, request: "GET /metrics", status: 200},
		{admin: scraped, peer: far, status: 401},

		{admin: locked, peer: far, request: "GET /", header: "Sec-Fetch-Site: cross-site", status: 200},
		{admin: locked, peer: far, request: "GET /assets/app.js", status: 200},
		{admin: locked, peer: far, request: "GET /live", status: 200},
		{admin: locked, request: "POST /", status: 401},
		{admin: locked, request: "GET /assets/../workers", status: 401},
		{admin: locked, request: "GET /assets/%2e%2e/workers", status: 401},
	} {
		method, target, _ := strings.Cut(cmp.Or(c.request, "GET /workers"), " ")
		r := httptest.NewRequest(method, target, nil)
		r.RemoteAddr, r.Host = cmp.Or(c.peer, "127.0.0.1:5000"), cmp.Or(c.host, "localhost:8081")
		if name, value, ok := strings.Cut(c.header, ": "); ok {
			r.Header.Set(name, value)
		}
		reached, w := false, httptest.NewRecorder()
		c.admin.protect("own.example:8081", http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached = true })).ServeHTTP(w, r)
		if w.Code != c.status || reached != (c.status == 200) || !strings.Contains(w.Body.String(), c.names) {
			t.Errorf("%+v: got %d %s", c, w.Code, w.Body)
		}
	}
}

func TestAdminTokensRotate(t *testing.T) {
	var files Files
	path := accesstest.File(t, "old\n")
	tokens, err := files.AdminTokens("--admin-token-file", path)
	if err != nil {
		t.Fatal(err)
	}
	for _, step := range [][2]string{{"old\r\nnew # since May\r\n", "old new"}, {"", "old new"}, {"ne", "old new"}, {"new\n", "new"}, {"# nobody\n", ""}} {
		accesstest.Write(t, path, step[0])
		settle(&files)
		var admitted []string
		for _, token := range []string{"old", "new", "ne", ""} {
			if tokens.admit(token) {
				admitted = append(admitted, cmp.Or(token, "anyone"))
			}
		}
		if got := strings.Join(admitted, " "); got != step[1] {
			t.Errorf("after %q the port admits %q, want %q", step[0], got, step[1])
		}
	}
}

func settle(files *Files) {
	for range 2 {
		files.refresh(slog.New(slog.DiscardHandler))
	}
}

// FuzzOpenPaths checks that no way of writing a path that needs no token leads to a route with data.
func FuzzOpenPaths(f *testing.F) {
	for _, target := range []string{"/", "/assets/a.js?x", "/assets/%2e%2e/workers", "//workers", "http://h/assets/..%2fworkers", "/assets%2fx", "/%2f"} {
		f.Add(target)
	}
	mux := http.NewServeMux()
	for _, pattern := range []string{"/workers", "/workers/{id...}", "/metrics"} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) })
	}
	guarded := Admin{}.protect("", mux)
	f.Fuzz(func(t *testing.T, target string) {
		r, err := http.ReadRequest(bufio.NewReader(strings.NewReader(get(target, ""))))
		if err != nil {
			return
		}
		w := httptest.NewRecorder()
		if guarded.ServeHTTP(w, r); w.Code == http.StatusTeapot {
			t.Fatal("it passed the guard")
		}
	})
}
