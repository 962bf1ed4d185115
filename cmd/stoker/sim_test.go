package main

import (
	"encoding/json/v2"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/report"
)

// simulate runs stoker sim on a small workload and returns its standard output.
func simulate(t *testing.T, flags ...string) (string, error) {
	t.Helper()
	return output(t, append([]string{"sim", "--workload=chat", "--requests=60", "--workers=2", "--cache-tokens=64k,1Mi"}, flags...)...)
}

// output runs a command in this process and returns its standard output.
func output(t *testing.T, args ...string) (string, error) {
	t.Helper()
	out, err := os.Create(filepath.Join(t.TempDir(), "stdout"))
	if err != nil {
		t.Fatal(err)
	}
	defer out.Close()
	defer func(stdout *os.File) { os.Stdout = stdout }(os.Stdout)
	os.Stdout = out
	runErr := run(args)
	text, err := os.ReadFile(out.Name())
	if err != nil {
		t.Fatal(err)
	}
	return string(text), runErr
}

func TestSimWritesJSONAndAReport(t *testing.T) {
	page := filepath.Join(t.TempDir(), "report.html")
	text, err := simulate(t, "--policy=all", "--json", "--report", page)
	var result struct {
		Runs []report.Run `json:"runs"`
	}
	if err != nil || json.Unmarshal([]byte(text), &result) != nil || len(result.Runs) != len(route.Policies()) {
		t.Fatalf("got %s, %v", text, err)
	}
	html, _ := os.ReadFile(page)
	for i, policy := range route.Policies() {
		if run := result.Runs[i]; run.Policy != policy || run.Requests != 60 || run.HitRate == 0 || run.Misses.Share(run.Misses.Hit) != run.HitRate || !strings.Contains(string(html), policy) {
			t.Errorf("%s: got %+v, or it is not in the page", policy, run)
		}
	}
}

func TestSimShowsTheMissAccount(t *testing.T) {
	page := filepath.Join(t.TempDir(), "report.html")
	text, err := simulate(t, "--report", page)
	html, _ := os.ReadFile(page)
	for _, want := range []string{"first seen", "mispredicted", "hit at 8x cache"} {
		if err != nil || !strings.Contains(text, want) || !strings.Contains(string(html), want) {
			t.Errorf("%q is not in the page, or not in %s (%v)", want, text, err)
		}
	}
	if !strings.Contains(string(html), "worker 1") || strings.Contains(string(html), "ZgotmplZ") {
		t.Error("the page has no workers, or a bar was not drawn")
	}
}

func TestSimAnswersSizingQuestions(t *testing.T) {
	text, err := simulate(t, "--find=workers", "--speedup=4", "--slo-ttft=1s", "--json")
	var result struct {
		Sizing []sim.Sizing `json:"sizing"`
	}
	if err != nil || json.Unmarshal([]byte(text), &result) != nil || len(result.Sizing) != 1 ||
		!result.Sizing[0].Found || result.Sizing[0].Workers < 2 || result.Sizing[0].Speedup != 4 {
		t.Errorf("got %s, %v", text, err)
	}
	if text, err := simulate(t, "--find=rate", "--slo-ttft=1ms"); err != nil || !strings.Contains(text, "predictive cannot keep 90%") {
		t.Errorf("got %s, %v", text, err)
	}
}

func TestSimFindsTheWorkersOfEachRole(t *testing.T) {
	run := func(flags ...string) (result struct {
		Runs   []report.Run `json:"runs"`
		Sizing []sim.Sizing `json:"sizing"`
	}) {
		text, err := simulate(t, append(flags, "--disaggregate=always", "--speedup=4", "--slo-ttft=1s", "--json")...)
		if err != nil || json.Unmarshal([]byte(text), &result) != nil {
			t.Fatalf("got %s, %v", text, err)
		}
		return result
	}
	found := run("--find=workers", "--prefill-workers=1")
	s := found.Sizing[0]
	if !s.Found || s.PrefillWorkers < 1 || s.PrefillWorkers >= s.Workers || found.Runs[0].Split != found.Runs[0].Requests {
		t.Fatalf("got %+v", found)
	}
	for prefillers := 1; prefillers < s.Workers-1; prefillers++ {
		if got := run(fmt.Sprint("--workers=", s.Workers-1), fmt.Sprint("--prefill-workers=", prefillers)).Runs[0].Goodput; got >= 0.9 {
			t.Errorf("it asks for %d workers, but one fewer with %d prefillers has a goodput of %v", s.Workers, prefillers, got)
		}
	}
}

func TestSimNamesBadFlags(t *testing.T) {
	for flag, want := range map[string]string{
		"--policy=predictive,best": `"best"`, "--policy=": "--policy", "--cache-tokens=lots": `"lots"`, "--worker-speed=0": "speed",
		"--prefill-workers=99": "prefill workers", "--prefill-workers=-1": "prefill workers", "--split-flow=sglang": "prefill workers",
	} {
		if text, err := simulate(t, flag); err == nil || !strings.Contains(err.Error(), want) || text != "" {
			t.Errorf("%s: got %q and %v, want an error with %s", flag, text, err, want)
		}
	}
}

func TestAReportNeverReplacesItsTrace(t *testing.T) {
	const line = `{"timestamp":0,"input_length":10,"output_length":1,"hash_ids":[1]}`
	t.Chdir(t.TempDir())
	if err := os.WriteFile("trace.jsonl", []byte(line), 0o600); err != nil {
		t.Fatal(err)
	}
	err := run([]string{"sim", "--trace=trace.jsonl", "--report=./trace.jsonl"})
	if kept, _ := os.ReadFile("trace.jsonl"); err == nil || !strings.Contains(err.Error(), "is the trace") || string(kept) != line {
		t.Errorf("got %v, and the trace is now %.40q", err, kept)
	}
}

func TestSimClosesTheLoopAndRolls(t *testing.T) {
	runOf := func(flags ...string) (report.Run, string) {
		text, err := simulate(t, append(flags, "--json")...)
		var result report.Report
		if err != nil || json.Unmarshal([]byte(text), &result) != nil || len(result.Runs) != 1 {
			t.Fatalf("got %s, %v", text, err)
		}
		return result.Runs[0], strings.Join(result.Notes, "\n")
	}
	open, _ := runOf()
	if closed, notes := runOf("--closed-loop"); !(closed.TurnsPerHour > 0 && closed.TurnsPerHour < open.TurnsPerHour) || !strings.Contains(notes, "continue an earlier") {
		t.Errorf("%v turns an hour, against %v in an open loop; %s", closed.TurnsPerHour, open.TurnsPerHour, notes)
	}
	if late, notes := runOf("--roll"); late.WorkerHours <= open.WorkerHours || !strings.Contains(notes, "only 0 of 2 workers") {
		t.Errorf("%v worker-hours, against %v with no roll; %s", late.WorkerHours, open.WorkerHours, notes)
	}
	if rolled, notes := runOf("--roll", "--startup=1s", "--speedup=0.01"); rolled.Errors != 0 || strings.Contains(notes, "only") {
		t.Errorf("%d errors; %s", rolled.Errors, notes)
	}
	if _, err := simulate(t, "--startup=-1s"); err == nil || !strings.Contains(err.Error(), "start-up time") {
		t.Errorf("a negative start-up gave %v", err)
	}
}

func TestSimSaysWhenALiveRouterWouldHaveRefused(t *testing.T) {
	first := func(flags ...string) (report.Run, string) {
		text, err := simulate(t, append(flags, "--workload=no-reuse", "--requests=600", "--workers=1", "--cache-tokens=1Mi", "--block-size=512", "--json")...)
		var result report.Report
		if err != nil || json.Unmarshal([]byte(text), &result) != nil {
			t.Fatalf("got %s, %v", text, err)
		}
		return result.Runs[0], text
	}
	quiet, calm := first("--speedup=0.05")
	warned, text := first()
	live, _ := first("--shed")
	strict, _ := first("--shed", "--slo-ttft=2s")
	const note = "a live router would have refused"
	if quiet.WouldRefuse > 0 || strings.Contains(calm, note) || !strings.Contains(text, note) || warned.Errors > 0 {
		t.Errorf("with a light load:\n%s\nWith a heavy one:\n%s", calm, text)
	}
	if warned.WouldRefuse != live.Refused || live.Refused != live.Errors || live.Refused == 0 || strict.Refused <= live.Refused {
		t.Errorf("%d would have been refused, %d were, and %d with the objective set", warned.WouldRefuse, live.Refused, strict.Refused)
	}
}
