package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

const (
	twoRoles = `{"model":"m","block_size":16,"timing_ms":{"request":30,"prefill_token":0.2,"step":10},
		"workers":[{"role":"decode","ranks":2,"cache_tokens":1600,"slots":3},{"role":"prefill","cache_tokens":800,"max_context":700}]}`
	recordedLine = `{"timestamp":0,"input_length":64,"output_length":2,"tokens_per_id":32,"hash_ids":[1,2],"model":"m","block_size":32,"ranks":5,"cache_tokens":320,"recording":"A"}` + "\n"
)

func inFolderWith(t *testing.T, files map[string]string) {
	t.Chdir(t.TempDir())
	for name, text := range files {
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

func TestFlagsWinOverAProfileAndThatOverARecording(t *testing.T) {
	inFolderWith(t, map[string]string{
		"p.json": twoRoles, "reference": "not a profile", "flags.yaml": "workers: 8",
		"one": recordedLine, "two": recordedLine + strings.Replace(recordedLine, `"m"`, `"n"`, 1),
	})
	for flags, want := range map[string]string{
		"--trace=one":                                        "fleet of 5 has blocks of 32 tokens, and 1,600 tokens",
		"--trace=one --profile=reference":                    "one (m) at speed-up 1, 5 workers, profile reference",
		"--trace=one --block-size=64 --config=flags.yaml":    "fleet of 8 has blocks of 64 tokens, and 2,560 tokens",
		"--trace=two --profile=p.json":                       "fleet of 3 has blocks of 16 tokens, and 4,000 tokens",
		"--trace=two --profile=p.json --workers=6":           "fleet of 6 has blocks of 16 tokens, and 8,000 tokens",
		"--trace=two --profile=p.json --cache-tokens=1Mi":    "3,145,728 tokens",
		"--trace=two --profile=p.json --disaggregate=always": "split 1 of the requests",
		"--trace=two --profile=p.json --trace-model=n":       `of the model "m", but the trace of "n"`,
		"--trace=two":                                              "several models",
		"--trace=one --profile=h100":                               "neither a file nor a built-in",
		"--trace=one --profile=./reference":                        "--profile: ./reference: line 1",
		"--trace=one --profile=p.json --report=p.json":             "is the profile",
		"--trace=one --cache-tokens=32 --policy=predictive,dynamo": "Every request failed: 1 of the requests are too long for the workers, which take at most 32 tokens",
		"--trace=one --cache-tokens=64 --find=workers":             "no request succeeded: 1 of the requests are too long",
	} {
		text, err := output(t, append([]string{"sim"}, strings.Fields(flags)...)...)
		if err != nil {
			text += err.Error()
		}
		if !strings.Contains(text, want) {
			t.Errorf("%s: %q is not in\n%s", flags, want, text)
		}
	}
}

func TestMockTakesItsEnginesFromAProfile(t *testing.T) {
	inFolderWith(t, map[string]string{"p.json": twoRoles})
	var root cli
	parser, err := newParser(&root)
	if err == nil {
		_, err = parser.Parse([]string{"mock", "--block-size=32"})
	}
	fleet, openErr := openHardware("p.json")
	if err != nil || openErr != nil {
		t.Fatal(err, openErr)
	}
	c := &root.Mock
	c.adopt(&fleet)
	prefiller, decoder := mock.Config{Role: c.Split.role(0)}, mock.Config{Role: c.Split.role(1)}
	c.fit(&prefiller, &fleet, 0)
	c.fit(&decoder, &fleet, 1)
	if c.Count != 2 || c.Model != "m" || c.BlockSize != 32 || prefiller.Role != gauge.Prefill || prefiller.MaxContext != 700 ||
		decoder.Ranks != 2 || decoder.CacheTokens != 1600 || decoder.Slots != 3 || decoder.MaxContext != 0 || decoder.Profile.Latency() == 0 {
		t.Errorf("got %+v, with %+v and %+v", c, prefiller, decoder)
	}
}

func TestReportsLeadWithTheirAnswers(t *testing.T) {
	page := filepath.Join(t.TempDir(), "report.html")
	for flag, wants := range map[string][]string{
		"--find=workers":     {"Fewest workers for 90% goodput", "Goodput against workers", "goal 90%", `class="ring"`},
		"--find=rate":        {"Highest rate for 90% goodput", "Goodput against load", "goal 90%", `class="ring"`},
		"--autoscale=stoker": {"chat at", "Workers over time", ">worker-hours<"},
	} {
		text, err := simulate(t, flag, "--policy=predictive,round-robin", "--requests=30", "--block-size=512", "--report", page)
		html, _ := os.ReadFile(page)
		if err != nil || !strings.HasPrefix(text, wants[0]) || !strings.Contains(string(html), "<h1>"+wants[0]) {
			t.Errorf("%s: got %s, %v", flag, text, err)
		}
		for _, want := range wants {
			if !strings.Contains(string(html), want) {
				t.Errorf("%s: %s is not in the page", flag, want)
			}
		}
	}
}
