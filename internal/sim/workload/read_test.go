package workload

import (
	"bytes"
	"compress/gzip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

const clean = `{"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}
{"timestamp": 1000, "input_length": 1024, "output_length": 7, "hash_ids": [0, 2]}
{"timestamp": 3500, "input_length": 10, "output_length": 1, "hash_ids": [3]}
`

func gzipped(text string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = w.Write([]byte(text))
	w.Close()
	return b.String()
}

func mustRead(t *testing.T, text string) Trace {
	t.Helper()
	trace, err := Read(strings.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	return trace
}

func TestUntidyFilesReadAsCleanOnes(t *testing.T) {
	want := Trace{
		{InputTokens: 600, OutputTokens: 5, IDs: []uint64{0, 1}, TokensPerID: 512},
		{InputTokens: 1024, OutputTokens: 7, IDs: []uint64{0, 2}, TokensPerID: 512},
		{Arrival: 2500 * time.Millisecond, InputTokens: 10, OutputTokens: 1, IDs: []uint64{3}, TokensPerID: 512},
	}
	reversed := strings.Split(clean, "\n")
	slices.Reverse(reversed)
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	replace := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	for name, text := range map[string]string{
		"clean":             clean,
		"byte-order mark":   "\ufeff" + clean,
		"joined files":      replace("{", "\ufeff{"),
		"UTF-16":            utf16,
		"CRLF":              replace("\n", "\r\n"),
		"blank lines":       "\n" + replace("\n", "\n \t\n\n"),
		"no last newline":   strings.TrimSpace(clean),
		"extra fields":      replace("{", `{"meta": {"timestamp": "x", "hash_ids": 1}, "note": "caf`+"\xe9"+`", `),
		"floats":            replace("1000", "1.0e3", "3500", "3500.0", "600", "600.0", "[3]", "[3.0]"),
		"quoted numbers":    replace("1000", `"1000"`, "[3]", `["3"]`),
		"epoch times":       replace("1000", "1798198287574.123", "3500", "1798198290074.123"),
		"unsorted, in ties": strings.Join(reversed, "\n"),
		"no output":         replace(`"output_length": 1,`, `"output_length": 0,`),
		"gzip":              gzipped("\ufeff" + clean),
	} {
		if got, err := Read(strings.NewReader(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}

func TestErrorsNameLineAndCause(t *testing.T) {
	good := `{"timestamp":0,"input_length":600,"output_length":5,"hash_ids":[0,1]}`
	with := func(old, new string) string { return good + "\n\n" + strings.Replace(good, old, new, 1) + "\n" + good }
	for text, want := range map[string]string{
		"":                                  "no requests",
		with(good, "timestamp,length"):      "line 3: not one JSON object",
		with("}", ""):                       "line 3: not one JSON object",
		with("}", "}{}"):                    "line 3: not one JSON object: text follows",
		with("{", `{"timestamp":1,`):        "line 3: not one JSON object: jsontext: duplicate",
		with(good, "[1]"):                   "line 3: not a JSON object",
		with("timestamp", "time"):           "line 3: timestamp is missing",
		with(":0,", `:"NaN",`):              `line 3: timestamp is "NaN", not a number`,
		with(":0,", ":1e300,"):              "line 3: timestamp 1e+300 is over 50 years",
		with("600", "-1"):                   "line 3: input_length is -1",
		with("600", "1e12"):                 "line 3: input_length is 1e+12",
		with(":5", ":2.5"):                  "line 3: output_length is 2.5",
		with(":5", ":null"):                 "line 3: output_length is null",
		with("hash_ids", "ids"):             "line 3: hash_ids is missing",
		with("[0,1]", "7"):                  "line 3: hash_ids is 7, not a list",
		with("[0,1]", "[0,null]"):           "line 3: hash_ids holds null",
		with("600", "6000"):                 "line 3: hash_ids has 2 ids, but input_length 6000 needs 12",
		with("{", `{"tokens_per_id":0,`):    "line 3: tokens_per_id is 0",
		gzipped(good)[:40]:                  "line 1: unexpected EOF",
		"\x1f\x8b" + strings.Repeat("x", 9): "line 1: reading gzip",
	} {
		if _, err := Read(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestWhatHasNoIDIsNotShared(t *testing.T) {
	for ids, want := range map[string]float64{`[]`: 0, `[1]`: 0.256, `["a","b"]`: 0.48, `[-1,18446744073709551616]`: 0.48} {
		line := `{"timestamp":0,"input_length":1000,"output_length":1,"hash_ids":` + ids + "}\n"
		if got := mustRead(t, line+line).PooledHitRate(1<<20, 64); got != want {
			t.Errorf("%s: hit rate %v, want %v", ids, got, want)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(clean)
	f.Add(gzipped(clean))
	f.Add(`{"timestamp":"1e3","input_length":9,"output_length":0,"tokens_per_id":4,"hash_ids":["a",-2]}`)
	for _, name := range []string{"azure-2024.csv", "azure-multimodal.csv", "burstgpt.csv", "bailian.jsonl", "aiperf.jsonl"} {
		f.Add(sample(f, name))
	}
	f.Add(`{"timestamp":0,"input_length":4,"output_length":9,"tokens_per_id":4,"hash_ids":[1],"block_size":4,"recording":"A"}
{"timestamp":1,"input_length":13,"output_length":1,"tokens_per_id":4,"hash_ids":[1,2,3],"block_size":4,"cached_tokens":8,"recording":"A"}`)
	f.Fuzz(func(t *testing.T, text string) {
		s, err := read(strings.NewReader(text), choice{model: AllModels, first: 2})
		if err == nil {
			checkTrace(t, s.Requests)
			for _, r := range s.Requests {
				if r.Reply != nil && len(r.Reply)*r.TokensPerID < r.InputTokens {
					t.Errorf("the ids with the reply do not cover the prompt: %+v", r)
				}
			}
		} else if strings.Contains(err.Error(), "\n") {
			t.Errorf("the error has several lines: %q", err)
		}
	})
}
