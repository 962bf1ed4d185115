package main_test

import (
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/access/accesstest"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func bearer(secret string, more ...string) []string {
	return append([]string{"Authorization", "Bearer " + secret}, more...)
}

func startMock(t *testing.T, config mock.Config) *mock.Server {
	config.NoDelay, config.BlockSize, config.CacheTokens = true, 16, 1<<16
	engine, err := mock.Start(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(engine.Close)
	return engine
}

func (b binary) keys(t *testing.T) {
	engine := startMock(t, mock.Config{APIKey: "engine-key", OnRequest: func(r *http.Request, _ []byte) {
		if seen := fmt.Sprint(r.Header); strings.Contains(seen, "plain-key") || strings.Contains(seen, "boss-key") {
			t.Errorf("a client's key reached the engine: %s", seen)
		}
	}})
	p := b.serve(t, small, "--worker="+engine.URL()+",id=a,api-key=engine-key", "--api-key=plain-key", "--api-key=boss-key,pin,priority")
	for _, c := range []struct {
		status  int
		headers []string
	}{
		{401, nil},
		{401, bearer("engine-key")},
		{401, bearer("boss-key,pin,priority")},
		{200, bearer("plain-key")},
		{200, []string{"X-Api-Key", "plain-key"}},
		{403, bearer("plain-key", "X-Stoker-Worker", "a")},
		{403, bearer("plain-key", "X-Stoker-Priority", "1")},
		{200, bearer("boss-key", "X-Stoker-Priority", "1", "X-Stoker-Worker", "a")},
	} {
		if got := p.chat(chat("hello"), c.headers...); got.status != c.status {
			t.Errorf("%v gave %d %s, want %d", c.headers, got.status, got.body, c.status)
		}
	}
	for path, status := range map[string]int{"/v1/models": 401, "/v1/responses/r": 401, "/health": 200, "/live": 200} {
		p.want(p.send(http.MethodGet, p.url+path, nil), status, "")
	}
	p.want(p.send(http.MethodPost, p.url+"/v1/messages", nil), 401, `"type":"error"`)
}

func (b binary) keyFile(t *testing.T) {
	file := accesstest.File(t, "\ufeffold-key\r\n")
	p := b.serve(t, small, counter(t), "--api-key-file", file, "--api-key=flag-key")
	admits := func(keys ...string) func() bool {
		return func() bool {
			var admitted []string
			for _, key := range []string{"", "flag-key", "old-key", "new-key"} {
				if p.chat(chat("hi"), bearer(key)...).status != 401 {
					admitted = append(admitted, key)
				}
			}
			return fmt.Sprintf("%q", admitted) == fmt.Sprintf("%q", keys)
		}
	}
	accesstest.Write(t, file, "")
	p.awaitLog("is empty")
	if !admits("flag-key", "old-key")() || p.metric(`stoker_access_file_stale{flag="--api-key-file"}`) != 1 {
		t.Error("an emptied file changed who is admitted, or is not shown as stale")
	}
	accesstest.Write(t, file, "new-key\n")
	p.await("the new key to replace the old", admits("flag-key", "new-key"))
}

func (b binary) rateLimits(t *testing.T) {
	engine := startMock(t, mock.Config{})
	p := b.serve(t, small, "--worker", engine.URL(), "--api-key=k1,name=few,rpm=1", "--api-key=k2,name=brief,tpm=10", "--api-key=k3")
	statuses, all := make(chan int, 20), sync.WaitGroup{}
	for range cap(statuses) {
		all.Go(func() { statuses <- p.chat(chat("hi"), bearer("k1")...).status })
	}
	all.Wait()
	counts := map[int]int{}
	for range cap(statuses) {
		counts[<-statuses]++
	}
	if counts[200] != 1 || counts[429] != 19 {
		t.Errorf("20 requests at once with rpm=1 gave %v", counts)
	}

	long := chat(strings.Repeat(" the", 100))
	p.want(p.chat(long, bearer("k3")...), 200, "")
	usage := gjson.Get(p.chat(long, bearer("k2")...).body, "usage")
	p.await("the request to be charged", func() bool { return p.metric(`stoker_key_tokens_total{key="brief",kind="output"}`) == 2 })
	got := p.chat(long, bearer("k2")...)
	p.want(got, 429, "limit of 10 tokens a minute (tpm=)")
	// The debt is all but 10 of the tokens, and one more must be left.
	if wait, _ := strconv.Atoi(got.header.Get("Retry-After")); wait > 6*int(usage.Get("total_tokens").Int()-9) || wait < 500 {
		t.Errorf("after %s, Retry-After is %d", usage.Raw, wait)
	}
	p.want(p.chat(long, bearer("k3")...), 200, "")
	for series, want := range map[string]float64{
		`stoker_key_requests_total{key="few",result="limited"}`:  19,
		`stoker_key_requests_total{key="brief",result="served"}`: 1,
		`stoker_key_requests_total{key="#1",result="served"}`:    2,
		`stoker_key_tokens_total{key="brief",kind="prompt"}`:     usage.Get("prompt_tokens").Float(),
		`stoker_key_tokens_total{key="brief",kind="cached"}`:     96,
		`stoker_api_keys`: 3,
	} {
		p.await(fmt.Sprint(series, " to be ", want), func() bool { return p.metric(series) == want })
	}
}

// Tenancy: no key can learn from the cache what another has sent, on any router.
func (b binary) salts(t *testing.T) {
	var mu sync.Mutex
	salts := map[string]string{} // The last on each path.
	engine := startMock(t, mock.Config{OnRequest: func(r *http.Request, body []byte) {
		mu.Lock()
		defer mu.Unlock()
		salts[r.URL.Path] = gjson.GetBytes(body, "cache_salt").Str
	}})
	saltAt := func(path string) string {
		mu.Lock()
		defer mu.Unlock()
		return salts[path]
	}
	flags := []string{"--worker", engine.URL(), "--api-key=alice", "--api-key=bob", "--salt-per-key", "--tenant-secret-file", accesstest.File(t, "fleet\n")}
	first, second := b.serve(t, small, flags...), b.serve(t, small, flags...)
	hits := func(p *process, key, fields string) bool {
		got := p.chat("{"+fields+chat(strings.Repeat(" the", 100))[1:], bearer(key)...)
		p.want(got, 200, "")
		cached := gjson.Get(got.body, "usage.prompt_tokens_details.cached_tokens").Int() > 0
		if predicted := got.header.Get("X-Stoker-Predicted-Tokens"); !cached && predicted != "0" {
			t.Errorf("%s with %s is told of %s cached tokens", key, fields, predicted)
		}
		return cached
	}
	if hits(first, "alice", "") || !hits(first, "alice", "") || !hits(second, "alice", `"cache_salt":null,`) {
		t.Error("a key does not find its own prompt, on both routers")
	}
	alices := saltAt(chatPath)
	for _, fields := range []string{"", `"cache_salt":"` + alices + `",`, `"cache_salt":"` + alices + `","cache\u005fsalt":"` + alices + `x",`} {
		if hits(first, "bob", fields) || saltAt(chatPath) == alices {
			t.Errorf("with %q another key finds it", fields)
		}
	}
	if hits(first, "alice", `"cache_salt":"own",`) || !hits(first, "alice", `"cache_salt":"own",`) {
		t.Error("a client's own salt is not honoured")
	}
	for path, want := range map[string]string{
		"/v1/completions": alices, "/v1/responses": alices, "/v1/messages": alices, "/v1/embeddings": alices, "/v1/score": alices, "/detokenize": "",
	} {
		first.send(http.MethodPost, first.url+path, strings.NewReader(`{}`), bearer("alice")...)
		if got := saltAt(path); got != want {
			t.Errorf("%s has the salt %q, want %q", path, got, want)
		}
	}
}

func (b binary) storedResponses(t *testing.T) {
	p := b.serve(t, small, "--worker", startMock(t, mock.Config{}).URL(), "--api-key=a1,name=alice", "--api-key=a2,name=alice", "--api-key=b1")
	create := func(key, fields string) reply {
		body := `{"model":"` + builtin.Model + `",` + fields + `"input":"hi","max_output_tokens":2}`
		return p.send(http.MethodPost, p.url+"/v1/responses", strings.NewReader(body), bearer(key)...)
	}
	id := gjson.Get(create("a1", "").body, "id").Str
	for _, route := range [][2]string{{"GET", ""}, {"GET", "/input_items"}, {"POST", "/cancel"}, {"DELETE", ""}} {
		p.want(p.send(route[0], p.url+"/v1/responses/"+id+route[1], nil, bearer("b1")...), 404, "response_not_found")
	}
	p.want(create("b1", `"previous_response_id":"`+id+`",`), 404, "response_not_found")
	p.want(p.send(http.MethodGet, p.url+"/v1/responses/"+id, nil, bearer("a2")...), 200, id)
	p.want(create("a2", `"previous_response_id":"`+id+`",`), 200, "")
}

func (b binary) adminPorts(t *testing.T) {
	for path, start := range map[string]func(...string) *process{
		"/workers": func(flags ...string) *process { return b.serve(t, small, append(flags, counter(t))...) },
		"/pools":   func(flags ...string) *process { return b.store(t, flags...) },
	} {
		open := start()
		open.want(open.admin(path), 200, "")
		open.want(open.admin(path, "Host", "rebound.example"), 403, "localhost")
		open.want(open.admin(path, "Sec-Fetch-Site", "cross-site"), 403, "another site")

		file := accesstest.File(t, "old\n")
		locked := start("--admin-token-file", file, "--admin-open-metrics")
		locked.want(locked.admin(path), 401, "--admin-token")
		locked.want(locked.admin(path, bearer("old")...), 200, "")
		locked.want(locked.admin("/metrics"), 200, "stoker_access_file_stale")
		if path == "/pools" {
			locked.want(locked.admin("/live"), 200, "")
		}
		accesstest.Write(t, file, "new\n")
		locked.await("the new token", func() bool { return locked.admin(path, bearer("new")...).status == 200 })
		locked.want(locked.admin(path, bearer("old")...), 401, "")
	}

	// As it was started before it had tokens.
	p := b.serve(t, small, counter(t), "--admin=0.0.0.0:0")
	_, port, _ := net.SplitHostPort(strings.TrimPrefix(p.adminURL, "http://"))
	p.want(p.send(http.MethodGet, "http://127.0.0.1:"+port+"/workers", nil), 200, "ready")
	p.awaitLog("the admin port has no token")
}

func (b binary) tlsOnEverySide(t *testing.T) {
	ca := accesstest.NewCA(t)
	var callers sync.Map
	engine := newEngine(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "close")
		fmt.Fprintf(w, `{"caller":%q}`, r.TLS.PeerCertificates[0].Subject.CommonName)
	})
	routes := engine.Config.Handler
	engine.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		callers.Store(r.TLS.PeerCertificates[0].Subject.CommonName, true)
		routes.ServeHTTP(w, r)
	})
	engine.TLS, engine.Config.ErrorLog = ca.Trust(ca.Issue(t, "engine")), log.New(io.Discard, "", 0)
	engine.Config.SetKeepAlivesEnabled(false)
	engine.StartTLS()

	pair := ca.Issue(t, "first")
	caFile, cert, key := accesstest.File(t, ca.Cert), accesstest.File(t, pair.Cert), accesstest.File(t, pair.Key)
	toEngine := []string{"--worker", engine.URL, "--engine-ca", caFile, "--engine-tls-cert", cert, "--engine-tls-key", key}
	onAdmin := []string{"--admin-tls-cert", cert, "--admin-tls-key", key}
	router, store := b.serve(t, small, slices.Concat(toEngine, onAdmin, []string{"--tls-cert", cert, "--tls-key", key})...), b.store(t, onAdmin...)
	router.trust(ca.Trust(nil))
	router.want(router.chat(chat("hi")), 200, "first")

	own := ca.Issue(t, "agent")
	agentCert, agentKey := accesstest.File(t, own.Cert), accesstest.File(t, own.Key)
	noBus, err := net.Listen("tcp", "127.0.0.1:0") // An agent asks its engine with or without one.
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { noBus.Close() })
	b.start(t, small, slices.Concat([]string{"agent", "--bus", noBus.Addr().String()}, toEngine, []string{"--engine-tls-cert", agentCert, "--engine-tls-key", agentKey})...)
	called := func(name string) func() bool {
		return func() bool { _, ok := callers.Load(name); return ok }
	}
	router.await("the agent to reach its engine", called("agent"))

	pair, own = ca.Issue(t, "second"), ca.Issue(t, "renewed agent")
	for path, text := range map[string]string{cert: pair.Cert, key: pair.Key, agentCert: own.Cert, agentKey: own.Key} {
		accesstest.Write(t, path, text)
	}
	for _, url := range []string{router.url, router.adminURL, store.adminURL} {
		router.await("a new certificate at "+url, func() bool {
			c, err := tls.Dial("tcp", strings.TrimPrefix(url, "https://"), ca.Trust(nil))
			if err != nil {
				t.Fatal(err)
			}
			defer c.Close()
			return c.ConnectionState().PeerCertificates[0].Subject.CommonName == "second"
		})
	}
	router.await("the router's new client certificate", func() bool { return strings.Contains(router.chat(chat("hi")).body, "second") })
	router.await("the agent's new client certificate", called("renewed agent"))

	untrusting := b.start(t, small, slices.Concat([]string{"serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"}, toEngine,
		[]string{"--engine-ca", accesstest.File(t, accesstest.NewCA(t).Cert)})...)
	untrusting.awaitLog("unknown authority")
	untrusting.want(untrusting.chat(chat("hi")), 503, "no_worker")
}

func (b binary) badFlags(t *testing.T) {
	pair := accesstest.NewCA(t)
	paths := strings.NewReplacer("EMPTY", accesstest.File(t, ""), "SECRET", accesstest.File(t, "hush hush\n"), "FOLDER", t.TempDir(),
		"CERT", accesstest.File(t, pair.Cert), "OTHER", accesstest.File(t, accesstest.NewCA(t).Key))
	for flags, want := range map[string]string{
		"--api-key=hush,rmp=1":                             "rpm=N",
		"--api-key-file=":                                  "--api-key-file: the path is empty",
		"--api-key-file=EMPTY":                             "is empty",
		"--api-key-file=SECRET":                            "file:1: bad key",
		"--api-key-file=FOLDER":                            "not a regular file",
		"--api-key-file=FOLDER/absent":                     "no such file",
		"--salt-per-key":                                   "needs --api-key",
		"--admin-token=":                                   "--admin-token: it is empty",
		"--admin-token-file=SECRET":                        "file:1: bad token",
		"--admin-token=hush --admin-token-file=SECRET":     "not both",
		"--tenant-secret-file=EMPTY":                       "holds no secret",
		"--engine-api-key-file=SECRET":                     "file:1: bad secret",
		"--tls-cert=CERT":                                  "--tls-cert and --tls-key go together",
		"--tls-cert=CERT --tls-key=OTHER":                  "does not match",
		"--admin-tls-cert=OTHER --admin-tls-key=CERT":      "may have been switched",
		"--engine-tls-cert=SECRET --engine-tls-key=SECRET": "--engine-tls-cert",
		"--engine-ca=SECRET":                               "holds no PEM certificate",
		"--max-connections=-1":                             "--max-connections must be from 1",
		"--picker-plaintext":                               "need --picker",
		"--picker=127.0.0.1:0 --picker-fallbacks=-1":       "--picker-fallbacks must be from 0",
		"--picker=127.0.0.1:0 --picker-tls-cert=CERT":      "--picker-tls-key go together",
	} {
		// With no address to listen on, it ends even if it takes the flags.
		out, err := exec.Command(string(b), append([]string{"serve", "--listen="}, strings.Fields(paths.Replace(flags))...)...).CombinedOutput()
		if text := string(out); err == nil || !strings.Contains(text, want) || strings.Contains(text, "hush") || strings.Count(text, "\n") != 1 {
			t.Errorf("%s: want one line with %q and no secret, got %s", flags, want, text)
		}
	}
}
