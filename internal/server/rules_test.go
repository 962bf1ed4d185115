package server_test

import (
	"cmp"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet/rules"
	"github.com/stoker-llm/stoker/internal/observe/diagnose"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// A rulesFile is laid out, and changes, as in a ConfigMap's volume.
type rulesFile struct {
	t      *testing.T
	folder string
}

func newRules(t *testing.T, text string) rulesFile {
	f := rulesFile{t, t.TempDir()}
	if err := os.Symlink("..data/rules.yaml", filepath.Join(f.folder, "rules.yaml")); err != nil {
		t.Fatal(err)
	}
	f.write(text + "\n")
	return f
}

func (f rulesFile) write(text string) {
	data, link := f.t.TempDir(), filepath.Join(f.folder, "..data_tmp")
	err := cmp.Or(os.WriteFile(filepath.Join(data, "rules.yaml"), []byte(text), 0o600), os.Symlink(data, link), os.Rename(link, filepath.Join(f.folder, "..data")))
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f rulesFile) use(c *server.Config) {
	c.Files, c.RulesFile = new(access.Files), filepath.Join(f.folder, "rules.yaml")
}

// change returns when the routers have the new rules.
func (f rulesFile) change(text string, routers ...*rig) {
	f.t.Helper()
	reloads := func(r *rig) int { return strings.Count(r.log.String(), "reloaded a file") }
	before := reloads(routers[0])
	f.write(text + "\n")
	for _, r := range routers {
		r.await("the new rules", func() bool { return reloads(r) > before })
	}
}

func (r *rig) awaitRulesFinding(kind, text string, present bool) {
	r.t.Helper()
	r.await(kind+": "+text, func() bool {
		return present == slices.ContainsFunc(r.Doctor.Findings(), func(f diagnose.Finding) bool { return f.Kind == kind && strings.Contains(f.Problem, text) })
	})
}

func TestTheLastGoodRulesStay(t *testing.T) {
	t.Parallel()
	_, urls := startMocks(t, 1, mock.Config{Model: "m"})
	file := newRules(t, "aliases:\n  a: m")
	r := start(t, urls, file.use)
	file.write("aliases:\n  a: b\n  b: a\n")
	r.awaitRulesFinding(rules.FileRefused, "rules.yaml:3: the aliases form a cycle", true)
	file.write("aliases:\n  a: m-half-wri")
	r.awaitRulesFinding(rules.FileRefused, "half-written", true)
	r.wantStatus("the old alias", <-r.ask("a"), 200, `"model":"m"`)
	if n := strings.Count(r.log.String(), "form a cycle"); n != 1 || r.metric("stoker_access_file_stale", `flag="--rules"`) != 1 {
		t.Errorf("the mistake was logged %d times, or is not in the metric", n)
	}
	file.change("aliases:\n  b: m", r)
	r.wantStatus("the old alias", <-r.ask("a"), 404, "does not exist")
	r.wantStatus("the new alias", <-r.ask("b"), 200, `"model":"m"`)
	r.awaitRulesFinding(rules.FileRefused, "", false)
}

func TestBadRulesStopTheStart(t *testing.T) {
	config := server.DefaultConfig().OnFreePorts()
	newRules(t, "models:\n  m: {slo-ttft: 10}").use(&config)
	if _, err := server.Start(config); err == nil || !strings.Contains(err.Error(), "--rules: "+config.RulesFile+":2: slo-ttft") {
		t.Errorf("got %v", err)
	}
}

func withKeys(t *testing.T, texts ...string) func(*server.Config) {
	var keys []access.Key
	for _, text := range texts {
		key, err := access.ParseKey(text)
		if err != nil {
			t.Fatal(err)
		}
		keys = append(keys, key)
	}
	return func(c *server.Config) { c.Proxy.Keyring = access.NewKeyring(keys, "") }
}

// reportOf sends a request, and returns its reply and what the router's observers are told of it.
type reportOf func(path string, body any, headers ...string) (reply, *dispatch.Report)

func startReporting(t *testing.T, specs []string, edits ...func(*server.Config)) (*rig, reportOf) {
	reports := make(chan *dispatch.Report, 1)
	r := start(t, specs, append(edits, func(c *server.Config) { c.Observer = func(report *dispatch.Report) { reports <- report } })...)
	return r, func(path string, body any, headers ...string) (reply, *dispatch.Report) {
		return r.post(path, body, headers...), <-reports
	}
}

func TestARequestsClassAndPriority(t *testing.T) {
	t.Parallel()
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Stoker-Class") != "" {
			t.Error("the engine got the header")
		}
		_, _ = io.WriteString(w, `{"choices":[]}`)
	})
	file := newRules(t, "classes: {batch: {priority: -50, slo-ttft: 0}, top: {priority: 20}}")
	keyed, sendKeyed := startReporting(t, []string{stub.URL}, file.use,
		withKeys(t, "old,priority", "night,class=batch", "pick,class=top,classes=batch", "all,classes,priority", "lost,name=typo,class=bacth"))
	_, sendOpen := startReporting(t, []string{stub.URL}, file.use)
	for _, c := range []struct {
		key, asks, asksPriority string
		status                  int
		class                   string
		priority                int
	}{
		{"", "", "", 200, "", 0},
		{"", "top", "", 200, "top", 20},
		{"", "batch", "0", 200, "batch", 0},
		{"", "nope", "", 400, "", 0},
		{"old", "", "7", 200, "", 7},
		{"old", "top", "", 403, "", 0},
		{"night", "", "", 200, "batch", -50},
		{"night", "batch", "", 200, "batch", -50},
		{"night", "top", "", 403, "batch", 0},
		{"night", "", "5", 403, "batch", 0},
		{"pick", "", "", 200, "top", 20},
		{"pick", "batch", "", 200, "batch", -50},
		{"all", "batch", "3", 200, "batch", 3},
		{"all", "nope", "", 400, "", 0},
		{"lost", "", "", 200, "", -100},
		{"stranger", "top", "", 401, "", 0},
	} {
		send := sendKeyed
		if c.key == "" {
			send = sendOpen
		}
		got, report := send(chatPath, with(chat("Hello"), "model", "m"), "X-Api-Key", c.key, "X-Stoker-Class", c.asks, "X-Stoker-Priority", c.asksPriority)
		if req := report.Request; got.status != c.status || report.Class != c.class || c.status == 200 && (req.Class != c.class || req.Priority != c.priority) {
			t.Errorf("%+v got %d %s, with %+v and %+v", c, got.status, got.body, report.Origin, req)
		}
	}
	keyed.awaitRulesFinding(rules.ClassMissing, `"typo" is in the class "bacth"`, true)
	if strings.Contains(keyed.do(http.MethodGet, keyed.AdminURL+"/metrics", nil).body, "nope") {
		t.Error("a client's word has become a label")
	}
}

func TestAGatewaysKeyNamesTenants(t *testing.T) {
	t.Parallel()
	var salt atomic.Value
	_, urls := startMocks(t, 1, mock.Config{OnRequest: func(r *http.Request, body []byte) {
		if r.URL.Path == responsesPath {
			salt.Store(reply{body: string(body)}.get("cache_salt").Str)
		}
	}})
	_, send := startReporting(t, urls, withKeys(t, "k1,name=gate,tenants", "k2,name=other,tenants", "k3,name=ann"), func(c *server.Config) { c.Proxy.SaltPerKey = true })
	tenants, salts, stored := map[string]bool{}, map[any]bool{}, ""
	for _, c := range [][3]string{
		{"k1", "ann", "ann"}, {"k1", "bob", "bob"}, {"k1", "", "gate"}, {"k2", "ann", "ann"}, {"k3", "bob", "ann"}, {"k1", strings.Repeat("x", 999), strings.Repeat("x", 64)},
	} {
		headers := []string{"X-Api-Key", c[0], "X-Stoker-Tenant", c[1]}
		got, report := send(responsesPath, asking(responsesPath, 1, false), headers...)
		if tenant := report.Request.Tenant; got.status != 200 || report.Tenant != c[2] || len(tenant) > 12 || tenants[tenant] || salts[salt.Load()] {
			t.Errorf("%.20q got %d, as %+v, with the share %q and the salt %q", c, got.status, report.Origin, tenant, salt.Load())
		}
		tenants[report.Request.Tenant], salts[salt.Load()] = true, true
		want := http.StatusNotFound
		if stored == "" {
			stored, want = got.get("id").Str, http.StatusOK
		}
		if got, _ := send(responsesPath, with(asking(responsesPath, 2, false), "previous_response_id", stored), headers...); got.status != want {
			t.Errorf("%.20q continued the first tenant's response with %d %s", c, got.status, got.body)
		}
	}
	for tenant := range tenants {
		for _, own := range []string{tenant, tenant + "\n"} {
			if send(responsesPath, with(asking(responsesPath, 1, false), "cache_salt", own), "X-Api-Key", "k1"); salts[salt.Load()] {
				t.Errorf("a request with no tenant and the salt %q got a tenant's cache", own)
			}
		}
	}
}

func TestALowClassLeavesMemoryForOthersBodies(t *testing.T) {
	t.Parallel()
	held := make(chan struct{})
	stub := startStub(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Hold") != "" {
			<-held
		}
		_, _ = io.WriteString(w, `{"choices":[]}`)
	})
	r := start(t, []string{stub.URL}, newRules(t, "classes: {batch: {priority: -50, slo-ttft: 0}}").use,
		func(c *server.Config) { c.Proxy.MaxBody, c.Proxy.MaxBodyMemory = 5000, 10_000 })
	body, first := `{"model":"m"}`+strings.Repeat(" ", 4000), make(chan reply)
	go func() { first <- r.ok("/v1/embeddings", body, "X-Stoker-Class", "batch", "X-Hold", "1") }()
	r.await("the first request", func() bool { return r.inFlight() == 1 })
	second, other := r.post("/v1/embeddings", body, "X-Stoker-Class", "batch"), r.post("/v1/embeddings", body)
	close(held)
	<-first
	r.wantStatus("a second of the batch", second, 429, "--max-body-memory")
	r.wantStatus("another request", other, 200, "choices")
}
