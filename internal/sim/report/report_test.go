package report

import (
	"encoding/json/v2"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

const ms = time.Millisecond

// hundred has TTFTs of 1 to 100 ms, a tenth of them with slow tokens, and 25 failures.
func hundred(policy string) Run {
	var samples []Sample
	for i := range 125 {
		s := Sample{
			Arrival: time.Duration(i) * 100 * ms, TTFT: time.Duration(i+1) * ms,
			PromptTokens: 400, CachedTokens: 100, OutputTokens: 11, Failed: i >= 100,
		}
		s.E2E = s.TTFT + 100*ms
		if i%10 == 0 {
			s.E2E += 1000 * ms
		}
		samples = append(samples, s)
	}
	return Summarize(policy, samples, Objective{TTFT: 50 * ms, ITL: 10 * ms})
}

func TestJSON(t *testing.T) {
	var text strings.Builder
	r := Report{Runs: []Run{hundred("a")}, Extra: map[string]any{"workers": 3}}
	if err := r.WriteJSON(&text); err != nil {
		t.Fatal(err)
	}
	// The last of the 100 that are served ends at 10.191 s.
	const expected = `{"workers":3,"runs":[{"policy":"a","requests":125,"errors":25,"hit_rate":0.25,
		"ttft_ms":{"mean":50.5,"p50":50,"p90":90,"p99":99},"e2e_ms":{"mean":250.5,"p50":156,"p90":200,"p99":1181},
		"itl_ms":{"mean":20,"p50":10,"p90":10,"p99":110},"goodput":0.36,"requests_per_s":10,
		"turns_per_hour":35325.28701795702,"simulated":false}]}`
	var got, want any
	if json.Unmarshal([]byte(text.String()), &got) != nil || json.Unmarshal([]byte(expected), &want) != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %s", text.String())
	}
}

func TestTable(t *testing.T) {
	r := Report{Title: "chat", Notes: []string{"A note."}, Runs: []Run{hundred("a\nb"), Summarize("none", []Sample{{Failed: true}}, Objective{})}}
	r.Runs[0].Simulated = true
	var got strings.Builder
	if err := r.WriteTable(&got); err != nil {
		t.Fatal(err)
	}
	const want = `chat

policy  requests  errors  hit rate  TTFT mean   p50   p90   p99  E2E mean    p99  goodput
a b          125      25     25.0%       50.5  50.0  90.0  99.0       251  1,181    36.0%
none           1       1      0.0%          -     -     -     -         -      -     0.0%

Times are in ms. Goodput is the share of requests with TTFT within 50ms and 10ms between tokens.
These are simulated engines, not measured GPUs.
A note.
`
	if got.String() != want {
		t.Errorf("got\n%s", got.String())
	}
}

func page(t *testing.T, r Report) string {
	t.Helper()
	var html strings.Builder
	if err := r.WriteHTML(&html); err != nil {
		t.Fatal(err)
	}
	return html.String()
}

func TestPageKeepsNamesAsText(t *testing.T) {
	const name = `<b>"R&D"</b>`
	html := page(t, Report{Title: name, Notes: []string{name}, Runs: []Run{hundred(name)}})
	if strings.Contains(html, "<b>") || !strings.Contains(html, "&lt;b&gt;&#34;R&amp;D") {
		t.Error("a name was not escaped")
	}
	if strings.Contains(html, "<script") || strings.Contains(html, "//") || strings.Contains(html, "imulated") {
		t.Error("the page has a script, a link or a false label")
	}
}

func TestPageOfOddRuns(t *testing.T) {
	summary := func(samples ...Sample) []Run { return []Run{Summarize("p", samples, DefaultObjective)} }
	for name, runs := range map[string][]Run{
		"no runs":     nil,
		"no requests": summary(),
		"all failed":  summary(Sample{Failed: true}, Sample{Arrival: ms, Failed: true}),
		"no time":     summary(Sample{}),
		"all at once": summary(Sample{TTFT: ms, E2E: time.Hour, OutputTokens: 2}, Sample{TTFT: ms, E2E: ms}),
	} {
		search, plots := &Search{Goal: 0.9}, 12
		for range runs {
			search.Outcomes = append(search.Outcomes, Outcome{Found: true, Tried: runs})
		}
		if name == "no requests" || name == "all failed" {
			plots = 1 // Only the search has anything to show.
		}
		html := page(t, Report{Runs: runs}) + page(t, Report{Runs: runs, Search: search})
		if strings.Count(html, "<figure") != plots || strings.Contains(html, "NaN") || strings.Contains(html, "Inf") {
			t.Errorf("%s: got\n%s", name, html)
		}
	}
}

func TestPlottedFigures(t *testing.T) {
	// Ten requests a second that take half a second each keep five in flight.
	var samples []Sample
	for i := range 1001 {
		samples = append(samples, Sample{Arrival: time.Duration(i) * 100 * ms, E2E: 500 * ms, PromptTokens: 10, CachedTokens: 3})
	}
	run := Summarize("p", samples, DefaultObjective)
	windows, _ := run.windows()
	for _, w := range windows[1:] {
		if math.Abs(w.inFlight-5) > 1e-6 || w.HitRate != 0.3 {
			t.Fatalf("at %v: %v in flight, hit rate %v", w.middle, w.inFlight, w.HitRate)
		}
	}
	tried := []Run{{Policy: "p", Rate: 10, Goodput: 0.5}, {Rate: 20}, {Goodput: 1}}
	r := Report{Runs: tried[:1], Search: &Search{Goal: 0.4, Outcomes: []Outcome{{Found: true, Tried: tried}}}}
	if got := r.searchPlot(); len(got.Lines) != 1 || got.Lines[0].Path != "0,0 50,50 100,100 " || got.Level.At != 60 || got.Rings[0] != (dot{50, 50, "p: 10 requests/s"}) {
		t.Errorf("the search is drawn as %+v", got)
	}
	run.Sizes = []Size{{0, 2}, {50, 4}, {200, 1}}
	if got := (&Report{Runs: []Run{run}}).sizesPlot().Lines[0].Path; got != "0,50 50,50 50,0 100,0 " {
		t.Errorf("the sizes are drawn as %s", got)
	}
}

func TestTheBestAnswerLeadsAndIsMarked(t *testing.T) {
	runs := []Run{{Policy: "a", Workers: 9, Rate: 3}, {Policy: "b", Workers: 4, Rate: 1}, {Policy: "c", Workers: 1, Rate: 7}, {Policy: "d", Workers: 4, Rate: 2}}
	for workers, want := range map[bool]string{true: "Fewest workers for 90% goodput: 4, with b, d.\n", false: "Highest rate for 90% goodput: 3 requests/s, with a.\n"} {
		r := Report{Runs: runs, Search: &Search{Goal: 0.9, Workers: workers, Outcomes: []Outcome{{Found: true}, {Found: true}, {}, {Found: true}}}}
		var got strings.Builder
		if err := r.WriteTable(&got); err != nil || !strings.HasPrefix(got.String(), want) || strings.Contains(got.String(), "\nb *") != workers ||
			strings.Contains(got.String(), "\na *") == workers || strings.Count(page(t, r), "<em>best") != 1+strings.Count(want, "b, d") {
			t.Errorf("got\n%s", &got)
		}
	}
}

func TestFlags(t *testing.T) {
	f := Flags{Objective: DefaultObjective, JSON: true, Report: filepath.Join(t.TempDir(), "r.html")}
	if err := f.Check(""); err != nil {
		t.Fatal(err)
	}
	if _, err := os.Stat(f.Report); err == nil {
		t.Error("Check left a file")
	}
	var out strings.Builder
	r := Report{Runs: []Run{{Simulated: true}}}
	if err := f.Write(&out, &r); err != nil || !strings.HasPrefix(out.String(), "{") {
		t.Fatalf("got %q, %v", out.String(), err)
	}
	if html, _ := os.ReadFile(f.Report); !strings.Contains(string(html), "Simulated engines") {
		t.Errorf("the page is %q", html)
	}
	for _, bad := range []Flags{{}, {Objective: DefaultObjective, Report: filepath.Join(f.Report, "x")}} {
		if bad.Check("") == nil {
			t.Errorf("%+v passed", bad)
		}
	}
}
