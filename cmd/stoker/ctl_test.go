package main

import (
	"fmt"
	"log/slog"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/stoker-llm/stoker/internal/bus/bustest"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/server"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/store/control"
	"github.com/stoker-llm/stoker/internal/store/storetest"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// ctl returns what a command prints, with runs of spaces made one, or its error.
func ctl(t *testing.T, line string) string {
	var out strings.Builder
	command := ctlCommand{out: &out}
	parsed, err := kong.Must(&command, flagVariables(), kong.BindFor(t.Context())).Parse(strings.Fields(line))
	if err == nil {
		err = parsed.Run()
	}
	if err != nil {
		return "error: " + err.Error()
	}
	return strings.Join(strings.Fields(out.String()), " ")
}

func wantCtl(t *testing.T, target string, cases [][2]string) {
	t.Helper()
	for _, c := range cases {
		if got := ctl(t, target+" "+c[0]); !strings.Contains(got, c[1]) {
			t.Errorf("%s: got %q, want %q in it", c[0], got, c[1])
		}
	}
}

func startMockEngine(t *testing.T) engine.Spec {
	started, err := mock.Start(mock.Config{NoDelay: true, BlockSize: 16, CacheTokens: 1600})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(started.Close)
	spec, err := engine.ParseSpec(started.URL() + ",id=a/1")
	if err != nil {
		t.Fatal(err)
	}
	return spec
}

func TestCtlOnAStore(t *testing.T) {
	s := storetest.Start(t, false)
	controller := &control.Controller{Store: s.Store, Workers: []engine.Spec{startMockEngine(t)}}
	admin := httptest.NewServer(controller.Handler())
	defer admin.Close()
	nats := bustest.Start(t)
	b := nats.Join()
	if err := controller.Serve(t.Context(), b, "node"); err != nil || b.Conn().Flush() != nil {
		t.Fatal(err)
	}
	for _, target := range []string{"--admin " + admin.URL, "--store node --bus " + nats.URL} {
		s.Connect(wire.Engine{}).Put(1, 2)
		wantCtl(t, target, [][2]string{
			{"status", "POOL ACTIVE INACTIVE EMPTY USED NOTE device a/1 0 0 100 host 0 2 254 8.0 KiB of 1.0 MiB"},
			{"status host --json", `"inactive_blocks":2`},
			{"status disk", "error: disk pool not found"},
			{"reset", "error: expected"},
			{"reset tape", "error: there is no tier"},
			{"reset host x", "not an unsigned"},
			{"reset host 1 7", "1 reset 7 not found"},
			{"reset device 7 --worker a/1", "7 not found"},
			{"reset all", "device of a/1 reset host reset"},
			{"drain a", "error: "},
		})
	}
}

func TestCtlOnARouter(t *testing.T) {
	config := server.DefaultConfig().OnFreePorts()
	config.Workers, config.Log = []engine.Spec{startMockEngine(t)}, slog.New(slog.DiscardHandler)
	router, err := server.Start(config)
	if err != nil {
		t.Fatal(err)
	}
	defer router.Close()
	testenv.Await(t, "the worker", func() bool { return router.Fleet.Worker("a/1").Status().State == health.Ready })
	testenv.Await(t, "the size", func() bool {
		return strings.Contains(ctl(t, "--admin "+router.AdminURL+" scale"), "WANTED WHY stoker-mock - 1 0 1 ")
	})
	const body = `{"model":"stoker-mock","prompt":[1,2,3]}`
	file := filepath.Join(t.TempDir(), "request.json")
	if err := os.WriteFile(file, []byte(body), 0o600); err != nil {
		t.Fatal(err)
	}
	wantCtl(t, "--admin "+strings.TrimPrefix(router.AdminURL, "http://"), [][2]string{
		{"status", "a/1 ready stoker-mock 0 0"},
		{"explain " + body, " 3 0 0 0 0 chosen"},
		{"explain " + file, "chosen"},
		{"explain {", "error: "},
		{"reset host", "error: there is no route"},
		{"drain b", `error: there is no worker "b"`},
		{"drain a/1 --grace=-1s", "error: "},
		{"drain a/1 --grace 1s", "a/1 removed"},
		{"status --json", `{"workers":[],"misses":{"prompt_tokens":0,`},
		{"undrain b", `error: "b": no worker with this id`},
		{"undrain a/1", "WORKER STATE a/1 "},
		{"add " + config.Workers[0].URL + ",id=b", "WORKER STATE b "},
		{"add " + config.Workers[0].URL + ",id=b", "error: two workers have one id"},
		{"add ftp://x", "error: "},
	})
}

func TestStoreRefusesBadFlags(t *testing.T) {
	dir := t.TempDir()
	running := storetest.Start(t, true)
	socket := running.Socket + "2"
	for flags, want := range map[string]string{
		"--disk-size 1G":                     "needs --disk-dir",
		"--host-size 100":                    "host tier needs",
		"--host-size 1000TB":                 "machine's memory",
		"--s3 bucket/prefix":                 "--s3: want s3://BUCKET/PREFIX",
		"--eviction fifo":                    "lru or learned",
		"--disk-turnover=-1":                 "negative",
		"--worker ftp://x":                   "--worker",
		"--admin nonsense":                   "--admin",
		"--socket " + running.Socket:         "another store is listening",
		"--disk-dir " + filepath.Dir(socket): "another store is using it",
		"--disk-size 4k --disk-dir " + dir:   "no room for a block",
	} {
		err := run(strings.Fields(fmt.Sprintf("store --socket %s --admin 127.0.0.1:0 --host-size 1MiB %s", socket, flags)))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", flags, err, want)
		}
	}
}
