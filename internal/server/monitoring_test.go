package server_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/internal/store/control"
	"github.com/stoker-llm/stoker/internal/store/storetest"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A monitored fleet has every part that exports metrics, and a worker with a fault.
type monitored struct {
	*rig
	targets []string // The base URLs of the router, an agent and a store.
}

const monitoredKey = "Bearer monitored-key"

func startMonitored(t *testing.T) monitored {
	_, urls := startMocks(t, 2, mock.Config{Speedup: 2}) // So that tokens come one at a time.
	_, blind := startMocks(t, 1, mock.Config{Speedup: 2, NoEvents: true})
	dir := t.TempDir()
	write := func(name, text string) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	recorder, err := workload.OpenRecorder(filepath.Join(dir, "trace"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { recorder.Close() })
	r := start(t, urls[:1], func(c *server.Config) {
		c.Bus.Listen, c.Discovery.File, c.Recorder = "127.0.0.1:0", write("workers", blind[0]), recorder
		c.Files, c.Proxy.Keyring = new(access.Files), access.NewKeyring(nil, "")
		if err := c.Proxy.Keyring.Follow(c.Files, write("keys", "monitored-key,name=team")); err != nil {
			t.Fatal(err)
		}
	})
	agent := startAgent(t, r.Bus.URL(), urls[1])
	store := httptest.NewServer((&control.Controller{Store: storetest.Start(t, true).Store}).Handler())
	t.Cleanup(store.Close)
	r.awaitState(id(urls[1]), "ready")
	m := monitored{r, []string{r.AdminURL, agent.URL, store.URL}}
	m.sendTraffic()
	return m
}

func (m monitored) sendTraffic() {
	m.ok(chatPath, with(chat(words(1, 500)), "stream", true), "Authorization", monitoredKey)
	m.post(chatPath, chat("Hello"), "Authorization", monitoredKey, "X-Stoker-Priority", "high")
}

func repositoryFiles(t *testing.T, pattern string) string {
	paths, _ := filepath.Glob(filepath.Join(testenv.Root(t), pattern))
	var all strings.Builder
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		all.Write(text)
	}
	if all.Len() == 0 {
		t.Fatalf("nothing matches %s", pattern)
	}
	return all.String()
}

func TestEveryMetricPassesTheLinterAndIsInTheManual(t *testing.T) {
	m, manual := startMonitored(t), repositoryFiles(t, "docs/reference/metrics.md")
	m.await("the miss account", func() bool { return m.metric("stoker_miss_tokens_total") > 0 })
	var all string
	for _, target := range m.targets {
		page := m.do(http.MethodGet, target+"/metrics", nil)
		if problems, err := promlint.New(strings.NewReader(page.body)).Lint(); page.status != http.StatusOK || err != nil || len(problems) > 0 {
			t.Errorf("status %d; promlint: %v %v", page.status, err, problems)
		}
		all += page.body
	}
	// The manual may leave out the prefix.
	for _, match := range regexp.MustCompile(`# TYPE (stoker_(?:store_)?(\w+))`).FindAllStringSubmatch(all, -1) {
		if !regexp.MustCompile("`(stoker_)?(store_)?" + match[2] + `\b`).MatchString(manual) {
			t.Errorf("docs/reference/metrics.md lacks %s: regenerate it", match[1])
		}
	}
	for _, match := range regexp.MustCompile("`(stoker_\\w+[a-z])[`{]").FindAllStringSubmatch(repositoryFiles(t, "docs/monitoring.md"), -1) {
		if !strings.Contains(all, "# TYPE "+match[1]+" ") {
			t.Errorf("docs/monitoring.md names %s, which nothing exports", match[1])
		}
	}
}

func TestAlertRules(t *testing.T) {
	t.Parallel()
	promtool := testenv.Installed(t, "prometheus", "bin", "promtool")
	for _, args := range []string{"check rules alerts.yml", "test rules alerts_test.yml"} {
		command := exec.CommandContext(t.Context(), promtool, strings.Fields(args)...)
		command.Dir = filepath.Join(testenv.Root(t), "deploy", "prometheus")
		if output, err := command.CombinedOutput(); err != nil {
			t.Errorf("promtool %s: %v\n%s", args, err, output)
		}
	}
	tests := repositoryFiles(t, "deploy/prometheus/alerts_test.yml")
	for _, match := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(repositoryFiles(t, "deploy/prometheus/alerts.yml"), -1) {
		if !strings.Contains(tests, "alertname: "+match[1]+"\n") {
			t.Errorf("no test makes %s fire", match[1])
		}
	}
}

// startPrometheus runs a real Prometheus that scrapes the fleet, and returns its URL.
func (m monitored) startPrometheus(binary string) (address string) {
	var hosts []string
	for _, target := range m.targets {
		hosts = append(hosts, id(target))
	}
	list, _ := json.Marshal(hosts)
	dir := m.t.TempDir()
	config := fmt.Sprintf("scrape_configs: [{job_name: stoker, scrape_interval: 1s, static_configs: [{targets: %s}]}]", list)
	if err := os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600); err != nil {
		m.t.Fatal(err)
	}
	log := new(logBuffer)
	command := exec.CommandContext(m.t.Context(), binary, "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0")
	command.Dir, command.Stderr = dir, log
	if err := command.Start(); err != nil {
		m.t.Fatal(err)
	}
	m.t.Cleanup(func() { _ = command.Wait() }) // The test's context has killed it.
	listening := regexp.MustCompile(`"Listening on".* address=(\S+)`)
	m.await("Prometheus", func() bool {
		return listening.MatchString(log.String()) && strings.Contains(log.String(), "Server is ready")
	})
	return "http://" + listening.FindStringSubmatch(log.String())[1]
}

// Every query of the Grafana dashboard must give numbers, and every selector in
// it or in the alert rules must match a series, labels and all.
func TestPanelsAndAlertsFindDataInPrometheus(t *testing.T) {
	t.Parallel()
	binary := testenv.Installed(t, "prometheus", "bin", "prometheus")
	m := startMonitored(t)
	prometheus := m.startPrometheus(binary)

	dashboard := repositoryFiles(t, "deploy/grafana/stoker.json")
	if !json.Valid([]byte(dashboard)) {
		t.Fatal("the Grafana dashboard is not valid JSON")
	}
	variables := strings.NewReplacer("$job", ".+", "$instance", ".+", "$model", ".*", "$class", ".*", "$__rate_interval", "1m")
	var queries []string
	for _, expr := range gjson.Get(dashboard, "panels.#.targets.#.expr|@flatten").Array() {
		queries = append(queries, variables.Replace(expr.Str))
	}
	if len(queries) != strings.Count(dashboard, `"expr"`) {
		t.Fatalf("only %d of the dashboard's queries were found", len(queries))
	}
	text := strings.Join(queries, "\n") + repositoryFiles(t, "deploy/prometheus/alerts.yml")
	for _, selector := range regexp.MustCompile(`stoker_\w+(\{[^}]*\})?`).FindAllString(text, -1) {
		queries = append(queries, strings.NewReplacer(`"5.."`, `"[45].."`, `"429"`, `"403"`).Replace(selector)) // Nothing here fails or is refused for load.
	}

	defer func() {
		if len(queries) > 0 {
			t.Errorf("these gave no numbers:\n%s", strings.Join(queries, "\n"))
		}
	}()
	answered := func(query string) bool {
		reply := m.do(http.MethodGet, prometheus+"/api/v1/query?query="+url.QueryEscape(query), nil)
		if reply.status != http.StatusOK {
			t.Fatalf("%s: %s", query, reply.body)
		}
		return reply.get(`data.result.#(value.1!="NaN")`).Exists()
	}
	m.await("data for every query", func() bool {
		m.sendTraffic()
		if !answered(queries[0]) { // One is enough to ask while Prometheus has yet to scrape.
			return false
		}
		queries = slices.DeleteFunc(queries, answered)
		return len(queries) == 0
	})
}
