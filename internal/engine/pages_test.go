package engine

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestABrokenPageIsListedAndBarsNothing(t *testing.T) {
	for want, engine := range map[string]routes{
		"/metrics answers 500 Internal Server Error":          vllm.with(routes{"/metrics": "500", "/metrics/": "500"}),
		"/kv_event_sources answers 500 Internal Server Error": vllm.with(routes{"/kv_event_sources": "500"}),
		"/version answers 502 Bad Gateway":                    vllm.with(routes{"/version": "502"}),
		"/server_info answers 429 Too Many Requests":          sglang.with(routes{"/server_info": "429"}),
		"/v1/loads answers 500 Internal Server Error":         sglang.with(routes{"/v1/loads": "500"}),
		"/props answers 503 Service Unavailable":              llama.with(routes{"/props": "503"}),
	} {
		info, err := clientOf(t, remote, engine).Probe(t.Context())
		if err != nil || !slices.Equal(info.Broken, []string{want}) || info.Feed.Off {
			t.Errorf("%s: got %+v, %v", want, info, err)
		}
	}
}

func TestAPageThatHangsIsBroken(t *testing.T) {
	client := clientOf(t, remote, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/version" {
			<-r.Context().Done()
		}
		vllm.ServeHTTP(w, r)
	}))
	client.pageTimeout = 500 * time.Millisecond
	if info := must(client.Probe(t.Context())); !slices.Contains(info.Broken, "/version does not answer in time") {
		t.Errorf("got %q", info.Broken)
	}
}

func TestAnEngineThatFailsDuringAProbeHasNoBrokenPages(t *testing.T) {
	var answered atomic.Bool
	client := clientOf(t, remote, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if answered.Swap(true) {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		vllm.ServeHTTP(w, r)
	}))
	if info, err := client.Probe(t.Context()); err == nil {
		t.Errorf("got %+v", info)
	}
}

func TestATemplateIsTextWhateverTheEngineShows(t *testing.T) {
	dir := t.TempDir()
	write := func(name, text string) string {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return filepath.Join(dir, name)
	}
	showing := func(template string) *Client {
		return clientOf(t, remote+",events=off", sglang.with(routes{"/server_info": fmt.Sprintf(`{"chat_template":%q}`, template)}))
	}
	file := write("t.jinja", "\n{{ a }}\\n{{ b }}\r\n")
	for shown, want := range map[string]string{
		"{{ a }}": "{{ a }}", file: "{{ a }}\n{{ b }}", "chatml": "", filepath.Join(dir, "none.jinja"): "",
		write("t.json", "{{ a }}"): "", write("notes.jinja", "no template"): "", write("long.jinja", strings.Repeat("{", maxSetting+1)): "",
	} {
		if info := must(showing(shown).Probe(t.Context())); info.Template != want || (len(info.Warnings) == 0) != (want != "") {
			t.Errorf("%s: got %.40q, with the warnings %q", shown, info.Template, info.Warnings)
		}
	}

	client := showing(file)
	first := must(client.Probe(t.Context()))
	write("t.jinja", "{{ c }}")
	if running, restarted := must(client.Refresh(t.Context(), &first)), must(client.Probe(t.Context())); running.Template != first.Template || restarted.Template != "{{ c }}" {
		t.Errorf("with the file changed, a running engine has %q, and a new one %q", running.Template, restarted.Template)
	}
}

func TestRanksAreDialledWhereTheyRun(t *testing.T) {
	spread := func(endpoint string) routes {
		return sglang.with(routes{"/server_info": `{"dp_size":4,"nnodes":2,"kv_events_config":"{\"publisher\":\"zmq\",\"endpoint\":\"` + endpoint + `\"}"}`})
	}
	for _, c := range []struct {
		spec   string
		engine routes
		want   string
	}{
		{remote, spread("tcp://*:7000"), "tcp://203.0.113.5:7000 tcp://203.0.113.5:7001 elsewhere"},
		{remote + ",hosts=a+[2001:db8::1]", spread("tcp://*:7000"), "tcp://a:7000 tcp://a:7001 tcp://[2001:db8::1]:7002 tcp://[2001:db8::1]:7003 "},
		{"127.0.0.1", sglang.with(routes{"/server_info": `{"dp_size":2,"kv_events_config":"{\"publisher\":\"zmq\",\"endpoint\":\"ipc:///run/kv\"}"}`}), "ipc:///run/kv ipc:///run/kv_dp1 "},
	} {
		info, got := must(clientOf(t, c.spec, c.engine).Probe(t.Context())), ""
		for _, source := range info.Sources {
			got += source.Events.String() + " "
		}
		if info.Feed.Elsewhere {
			got += "elsewhere"
		}
		if got != c.want {
			t.Errorf("%s: got %s", c.spec, got)
		}
	}
}
