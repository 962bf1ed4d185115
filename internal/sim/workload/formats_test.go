package workload

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

func sample(t testing.TB, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func source(t *testing.T, text string, c choice) Source {
	t.Helper()
	s, err := read(strings.NewReader(text), c)
	if err != nil {
		t.Fatal(err)
	}
	checkTrace(t, s.Requests)
	return s
}

func outline(trace Trace) string {
	var parts []string
	for _, r := range trace {
		parts = append(parts, fmt.Sprint(r.Arrival, " ", r.InputTokens, " ", r.OutputTokens))
	}
	return strings.Join(parts, ", ")
}

func wantNotes(t *testing.T, s Source, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(strings.Join(s.Notes, "\n"), part) {
			t.Errorf("%q is not in the notes %q", part, s.Notes)
		}
	}
}

// Commit 46a6932 wrote the recording, and then the other file from what it read there.
func TestAnOldRecordingReadsAsItDid(t *testing.T) {
	s := source(t, sample(t, "recording-v1.jsonl"), choice{})
	var got strings.Builder
	for _, r := range s.Requests {
		fmt.Fprintln(&got, r.Arrival, r.InputTokens, r.OutputTokens, r.TokensPerID, r.IDs)
		if r.Reply != nil || r.Conversation != 0 {
			t.Errorf("a request has gained something: %+v", r)
		}
	}
	fmt.Fprintln(&got, s.Requests.PooledHitRate(1<<20, 32))
	s.Requests = nil
	if got.String() != sample(t, "recording-v1.read.txt") || !reflect.DeepEqual(s, Source{}) {
		t.Errorf("got %+v and\n%s", s, &got)
	}
}

func TestTablesAreReadAsPublished(t *testing.T) {
	azure := sample(t, "azure-2023.csv")
	for name, text := range map[string]string{
		"Azure 2023": azure, "Azure 2024": sample(t, "azure-2024.csv"), "multimodal": gzipped(sample(t, "azure-multimodal.csv")),
		"BurstGPT":     sample(t, "burstgpt.csv"),
		"Vidur":        "arrived_at,num_prefill_tokens,num_decode_tokens\n0,1200,15\n1.5,4000,1\n3.75,310.0,220",
		"milliseconds": "output_length,input_length,timestamp_ms\n220,310,3750\n15,1200,0\n1,4000,1500\n",
		"spreadsheet":  "\ufeffMy trace;;\r\n;;\r\n" + strings.NewReplacer(",", ";", "\n", ";\r\n").Replace(azure) + ";;\r\n",
		"old Mac":      strings.ReplaceAll(azure, "\n", "\r"),
		"joined":       strings.Replace(azure, "15\n", "15\nTIMESTAMP,ContextTokens,GeneratedTokens\n", 1),
		"other zone":   strings.Replace(azure, "10:00:02.0000000", "12:00:02+02:00", 1),
	} {
		s := source(t, text, choice{likely: "small"})
		if got := outline(s.Requests); got != "0s 1200 15, 1.5s 4000 1, 3.75s 310 220" || s.Requests.PooledHitRate(1<<20, 16) != 0 {
			t.Errorf("%s: got %s", name, got)
		}
		wantNotes(t, s, "says nothing of what its prompts share")
	}
	wantNotes(t, source(t, sample(t, "burstgpt.csv"), choice{model: AllModels}), "1 rows have no prompt", `"large" (1), "small" (3)`)
	wantNotes(t, source(t, sample(t, "azure-multimodal.csv"), choice{}), "images")
}

func TestOnlyTheFirstRowsOfALongTableAreHeld(t *testing.T) {
	text := "timestamp_s,model,input_length,output_length\n"
	for i := range 100 {
		text += fmt.Sprintf("%d,%c,%d,1\n", i*37%100, 'a'+i%2, 1+i)
	}
	all, few := source(t, text, choice{model: "b"}).Requests, source(t, text, choice{model: "b", first: 5}).Requests
	if len(few) > 10 || outline(few[:5]) != outline(all[:5]) {
		t.Errorf("got %s", outline(few))
	}
}

func TestBailianIsInSecondsAndSmallBlocks(t *testing.T) {
	trace := source(t, sample(t, "bailian.jsonl"), choice{}).Requests
	// The second has an id of the first's, but after another prefix.
	if got := outline(trace); got != "0s 40 9, 1.5s 64 30, 3.75s 70 12" || trace.PooledHitRate(1<<20, 16) != 32.0/174 || !slices.Equal(trace.PreviousTurns(), []int{-1, -1, 0}) {
		t.Errorf("got %s, with hit rate %v and turns %v", got, trace.PooledHitRate(1<<20, 16), trace.PreviousTurns())
	}
}

func sharedBlocks(a, b []kv.LocalHash) (n int) {
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return n
}

func TestSessionsAreJoined(t *testing.T) {
	s := source(t, sample(t, "aiperf.jsonl"), choice{})
	trace := s.Requests
	if got := outline(trace); got != "0s 1100 200, 400ms 600 20, 1.500001s 1400 50, 1.750002s 1480 10, 9s 700 5" ||
		!s.ClosedLoop || !slices.Equal(trace.PreviousTurns(), []int{-1, -1, 0, 2, 1}) || trace[2].Think != 1500*time.Millisecond {
		t.Fatalf("got %s, from %+v", got, s)
	}
	for pair, want := range map[[2]int]int{{0, 1}: 512, {0, 2}: 1280, {2, 3}: 1408, {1, 4}: 592, {3, 4}: 512} {
		if got := 16 * sharedBlocks(trace[pair[0]].AppendAllHashes(nil, 16), trace[pair[1]].AppendHashes(nil, 16)); got != want {
			t.Errorf("requests %v share %d tokens, want %d", pair, got, want)
		}
	}
	wantNotes(t, s, "3 later turns")

	const whole = `{"session_id":1,"timestamp":0,"input_length":600,"output_length":9,"hash_ids":[0,1]}
{"session_id":1,"timestamp":50,"input_length":700,"output_length":9,"hash_ids":[0,2]}`
	if s = source(t, whole, choice{}); outline(s.Requests) != "0s 600 9, 50ms 700 9" || s.ClosedLoop {
		t.Errorf("whole prompts were read as %+v", s)
	}
	wantNotes(t, s, "a whole prompt")
}

func TestWhatCannotBeReadIsNamed(t *testing.T) {
	azure := sample(t, "azure-2023.csv")
	with := func(old, new string) string { return strings.Replace(azure, old, new, 1) }
	for text, want := range map[string]string{
		"[\n {\n  \"id\": \"x\",\n  \"conversations\": []}]":         "ShareGPT",
		`{"id":"x","conversations":[{"from":"human","value":"Hi"}]}`: "ShareGPT",
		`[{"timestamp":0}]`:                                                "one JSON array",
		"{\n\"timestamp\":0}":                                              "several lines",
		"version https://git-lfs.github.com/spec/v1\n":                     "Git LFS",
		"PAR1\x15\x04":                                                     "Parquet",
		`{"session_id":"a","text_input":"Hi"}`:                             "aiperf's format with texts",
		`{"session_id":"a","input_length":5,"output_length":1}`:            "line 1: this session of aiperf's has no timestamp",
		`{"session_id":"a","input_length":5,"output_length":1,"delay":-1}`: "delay is -1",
		"a,b\n1,2": "neither JSON lines nor CSV",
		"timestamp,input_length,output_length\n5,1,1":     "line 2: timestamp is 5, which may be seconds or milliseconds",
		"timestamps,input_length,output_length\n5,1,1":    "may be seconds or milliseconds",
		"timestamp_s;input_length;output_length\n1,5;1;1": `line 2: timestamp_s is "1,5"`,
		with("TIMESTAMP", "When"):                         "line 1: no column has the time",
		with("Tokens\n", "Tokens,input_length\n"):         "mean the same",
		with("Tokens\n", "Tokens,hash_ids\n"):             "only from JSON lines",
		with("4000", "4.000"):                             `line 3: ContextTokens is "4.000"`,
		with("4000", `"4,000"`):                           `line 3: ContextTokens is "4,000"`,
		with("4000", "4,000"):                             "line 3: the header has 3 columns, and this row",
		with("2023-03-04 10:00:02.0000000", "#REF!"):      "line 4: TIMESTAMP is",
		with("4000", "NaN"):                               "line 3: ContextTokens is NaN",
		with("4000", `4"0`):                               "line 3: bare",
		with("2023-03-04 10", "03/04/2023 10"):            "line 4: TIMESTAMP is",
		with("2023-03-04 10:00:02.0000000", "45000.4"):    "earlier rows have dates",
		sample(t, "burstgpt.csv"):                         `several models: "large" (1), "small" (3); choose one with --trace-model`,
	} {
		if _, err := Read(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

// record appends to a file as one run of a router would, and returns all of it.
func record(t *testing.T, path string, requests ...Served) string {
	t.Helper()
	recorder, err := OpenRecorder(path)
	if err != nil {
		t.Fatal(err)
	}
	for _, s := range requests {
		recorder.Record(s)
	}
	if err := recorder.Close(); err != nil {
		t.Fatal(err)
	}
	text, _ := os.ReadFile(path)
	return string(text)
}

func TestARecordingNamesItsModelsAndFleet(t *testing.T) {
	path := filepath.Join(t.TempDir(), "recorded.jsonl")
	if err := os.WriteFile(path, []byte(sample(t, "recording-v1.jsonl")), 0o600); err != nil {
		t.Fatal(err)
	}
	first := Served{Arrival: time.Now(), Model: `a "b"`, Fleet: Fleet{32, 3, 5000}, InputTokens: 40, Hashes: []kv.LocalHash{1}}
	s := source(t, record(t, path, first, first), choice{})
	if s.Model != first.Model || s.Fleet != first.Fleet || len(s.Requests) != 18 {
		t.Errorf("got %+v", s)
	}
	wantNotes(t, s, "16 requests name no model", "joins 2 recordings")

	resized, other := first, first
	resized.BlockSize, other.Model, other.Ranks = 16, "c", 9
	text := record(t, path, resized, other)
	for c, want := range map[choice]string{{}: "several models", {likely: "d"}: "several models", {model: "d"}: "not among"} {
		if _, err := read(strings.NewReader(text), c); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", c, err, want)
		}
	}
	if s = source(t, text, choice{model: "c", likely: first.Model}); len(s.Requests) != 1 || s.Fleet != other.Fleet {
		t.Errorf("got %+v", s)
	}
	if s = source(t, text, choice{likely: first.Model}); len(s.Requests) != 3 || s.Fleet != first.Fleet {
		t.Errorf("got %+v", s)
	}
	wantNotes(t, s, "block sizes [16 32]", "Only the requests for")
}

func TestARecordingShowsWhichRepliesAreRepeated(t *testing.T) {
	// Each conversation has a prompt of 2 blocks, a reply of 3, and a next turn that found so much in a cache.
	replies := func(found ...int) (blocks []int) {
		var requests []Served
		for i, cached := range found {
			hashes := []kv.LocalHash{kv.LocalHash(i), 1, 2, 3, 4, 5}
			at := time.Unix(int64(i), 0)
			requests = append(requests,
				Served{Arrival: at, Fleet: Fleet{BlockSize: 16}, InputTokens: 36, OutputTokens: 48, Hashes: hashes[:2]},
				Served{Arrival: at.Add(time.Millisecond), Fleet: Fleet{BlockSize: 16}, InputTokens: 100, CachedTokens: cached, Hashes: hashes})
		}
		for turns := range slices.Chunk(source(t, record(t, filepath.Join(t.TempDir(), "r"), requests...), choice{}).Requests, 2) {
			blocks = append(blocks, sharedBlocks(turns[0].AppendAllHashes(nil, 16), turns[1].AppendHashes(nil, 16)))
		}
		return blocks
	}
	if got := replies(80, 64, 32, 0); !slices.Equal(got, []int{5, 4, 2, 5}) {
		t.Errorf("where most repeat their replies, turns share %v blocks", got)
	}
	if got := replies(96, 32, 32, 0); !slices.Equal(got, []int{5, 2, 2, 2}) {
		t.Errorf("where most drop their replies, turns share %v blocks", got)
	}
}
