//go:build e2e

package e2e

import (
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// A streamed is what testdata/migration.py makes of one stream.
type streamed struct {
	Text, Finishes, Usage string
	IDs                   int
}

// signalMidStream sends an engine a signal while it streams, and compares the answers with undisturbed ones.
func signalMidStream(t *testing.T, victim, spare server, signal string) {
	victim.awaitHealth(t)
	spare.awaitHealth(t)
	r := startRouter(t, 1, "--worker", victim.url)
	var cases map[string]struct{ Calm, Disturbed streamed }
	python(t, &cases, "migration.py", r.url, r.admin, spare.url, strconv.Itoa(victim.cmd.Process.Pid), signal)
	for name, c := range cases {
		if c.Disturbed != c.Calm || c.Calm.IDs != 1 || c.Calm.Finishes == "" || len(c.Calm.Text) < 100 {
			t.Errorf("%s:\n got %+v\nwant %+v", name, c.Disturbed, c.Calm)
		}
	}
	moved := regexp.MustCompile(`stoker_migrations_total\{result="continued"\} (\d+)`).FindStringSubmatch(page(t, r.admin+"/metrics"))
	if moved == nil || moved[1] != strconv.Itoa(len(cases)) {
		t.Errorf("of %d streams, these moved: %q", len(cases), moved)
	}
	t.Log(r.output())
}

// compareClients runs a script of official clients at an engine and through a router with a key.
func compareClients(t *testing.T, engine server, script string) {
	engine.awaitHealth(t)
	r := startRouter(t, 1, "--worker", engine.url, "--api-key", "secret", "--usage-sample", "2")
	var got struct{ Routed, Direct map[string]string }
	python(t, &got, script, r.url, engine.url, "secret")
	for call, want := range got.Direct {
		if got.Routed[call] != want || want == `""` || want == "null" || want == "[]" || strings.HasSuffix(call, "tools=True") && !strings.Contains(want, "city") {
			t.Errorf("%s gave %s through the router, and %s without", call, got.Routed[call], want)
		}
	}
	t.Logf("%d calls agree: %v", len(got.Direct), got.Routed)
}

func TestFaultsOfVLLM(t *testing.T) {
	var engines []server
	for range 3 {
		engines = append(engines, startVLLM(t, nil, "--enable-auto-tool-choice", "--tool-call-parser=hermes"))
	}
	t.Run("the official clients", func(t *testing.T) { compareClients(t, engines[0], "clients.py") })
	t.Run("killed", func(t *testing.T) { signalMidStream(t, engines[0], engines[1], "SIGKILL") })
	t.Run("terminated", func(t *testing.T) { signalMidStream(t, engines[1], engines[2], "SIGTERM") })
}

func TestFaultsOfLlamaCpp(t *testing.T) {
	signalMidStream(t, startLlamaCpp(t), startLlamaCpp(t), "SIGKILL")
}

func TestGenerateRoutesOfVLLM(t *testing.T) {
	compareClients(t, startVLLM(t, nil, kvEvents(t, true), "--enable-scale-out"), "generate.py")
}

func TestGenerateRoutesOfSGLang(t *testing.T) {
	compareClients(t, startSGLang(t, model, kvEvents(t, true)), "generate.py")
}

func TestPoolingRoutes(t *testing.T) {
	compareClients(t, startVLLM(t, nil, "--runner=pooling", "--convert=embed"), "pooling.py")
}
