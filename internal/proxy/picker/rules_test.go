package picker_test

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/server"
)

func TestAliasesAndClassesHoldAtAGateway(t *testing.T) {
	t.Parallel()
	path, reports := filepath.Join(t.TempDir(), "rules.yaml"), make(chan *dispatch.Report, 16)
	if err := os.WriteFile(path, []byte("aliases: {a: "+builtin.Model+", lost: gone}\nclasses: {batch: {priority: -50}}\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	seen, id := startRecorder(t)
	r := start(t, []string{id}, func(c *server.Config) {
		c.Files, c.RulesFile, c.Observer = new(access.Files), path, func(report *dispatch.Report) { reports <- report }
	})
	for _, c := range [][4]string{
		{"/v1/chat/completions", "X-Llm-D-Inference-Objective", "batch", "batch"},
		{"/v1/chat/completions", "X-Gateway-Inference-Objective", "not-a-class", ""},
		{"/some/other/route", "X-Stoker-Class", "batch", "batch"},
	} {
		r.ok(c[0], `{ "model": "a", "messages": [] }`, c[1], c[2])
		if got, report := <-seen, <-reports; got.body != `{ "model": "`+builtin.Model+`", "messages": [] }` || report.Alias != "a" || report.Request.Class != c[3] {
			t.Errorf("%q reached the engine as %s, with %+v", c, got.body, report.Origin)
		}
	}
	r.want(r.post("/v1/chat/completions", `{"model":"lost"}`), 503, "alias")
	r.want(r.post("/some/other/route", `{"model":"lost"}`), 503, "alias")
	r.want(r.do(http.MethodGet, r.url+"/v1/models", nil), 200, `"id":"a"`, builtin.Model)
	r.want(r.do(http.MethodGet, r.url+"/v1/models/a", nil), 200, `"id":"a"`)
}
