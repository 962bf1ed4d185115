package workload

import (
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/kv"
)

func checkTrace(t *testing.T, trace Trace) {
	t.Helper()
	for i, r := range trace {
		if r.InputTokens < 1 || r.OutputTokens < 1 || len(r.IDs) != idsFor(r.InputTokens, r.TokensPerID) ||
			r.Arrival < trace[max(i-1, 0)].Arrival || trace[0].Arrival != 0 {
			t.Fatalf("request %d is %+v", i, r)
		}
	}
}

func TestHashesShareWhatIDsShare(t *testing.T) {
	a := Request{InputTokens: 2000, IDs: []uint64{1, 2, 3, 4}, TokensPerID: 512}
	b := Request{InputTokens: 1900, IDs: []uint64{1, 2, 9, 4}, TokensPerID: 512}
	for _, size := range []int{1, 16, 64, 100, 512, 528, 1024, 1500, 4096} {
		x, y := a.AppendHashes(nil, size), b.AppendHashes(nil, size)
		shared := 0
		for shared < len(y) && x[shared] == y[shared] {
			shared++
		}
		if len(x) != 2000/size || shared != 1024/size || len(slices.Compact(slices.Sorted(slices.Values(x)))) != len(x) {
			t.Errorf("blocks of %d: %d hashes, %d shared", size, len(x), shared)
		}
	}
}

func TestPooledHitRateEqualsANaiveLRU(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		capacity := random.IntN(20)
		var trace Trace
		var cache []string // oldest first
		hit, all := 0, 0
		for range 100 {
			var r Request
			var path string
			for range 1 + random.IntN(6) {
				id := random.Uint64N(2)
				r.IDs, path = append(r.IDs, id), path+string(rune('a'+id))
			}
			r.InputTokens, r.TokensPerID, all = len(path), 1, all+len(path)
			trace = append(trace, r)
			for n := 1; n <= len(path) && slices.Contains(cache, path[:n]); n++ {
				hit++
			}
			for n := len(path); n > 0; n-- {
				cache = append(slices.DeleteFunc(cache, func(s string) bool { return s == path[:n] }), path[:n])
			}
			cache = cache[max(len(cache)-capacity, 0):]
		}
		if got, want := trace.PooledHitRate(capacity, 1), float64(hit)/float64(all); got != want {
			t.Errorf("seed %d: got %v, want %v", seed, got, want)
		}
	}
}

func generate(t *testing.T, name string, p Params) Trace {
	t.Helper()
	trace, err := Generate(name, p)
	if err != nil {
		t.Fatal(err)
	}
	return trace
}

func TestWorkloads(t *testing.T) {
	reuse := map[string][2]float64{
		"chat": {0.6, 0.85}, "agents": {0.9, 0.98}, "rag": {0.2, 0.5}, "hot-prefix": {0.9, 0.98}, "no-reuse": {0, 0},
	}
	for _, name := range Workloads() {
		p := Params{Requests: 1000, Rate: 7, Seed: 1}
		trace := generate(t, name, p)
		checkTrace(t, trace)
		if hit := trace.PooledHitRate(1<<30, 64); hit < reuse[name][0] || hit > reuse[name][1] {
			t.Errorf("%s: hit rate %v is outside %v", name, hit, reuse[name])
		}
		if len(trace) != 1000 || math.Abs(trace.Rate()-7) > 0.7 {
			t.Errorf("%s: %d requests at %v a second", name, len(trace), trace.Rate())
		}
		if !reflect.DeepEqual(trace, generate(t, name, p)) {
			t.Errorf("%s: one seed gave two traces", name)
		}
		p.Scale = 0.1
		if ratio := float64(generate(t, name, p)[0].InputTokens) / float64(trace[0].InputTokens); math.Abs(ratio-0.1) > 0.01 {
			t.Errorf("%s: scale 0.1 changed a length by %v", name, ratio)
		}
		p.Scale, p.Seed = 0, 2
		if reflect.DeepEqual(trace, generate(t, name, p)) {
			t.Errorf("%s: two seeds gave one trace", name)
		}
		checkTrace(t, generate(t, name, Params{Requests: 3, Scale: 1e-9}))
	}
}

func TestFlags(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.jsonl")
	if err := os.WriteFile(path, []byte(clean+`{"timestamp":9000,"input_length":1,"output_length":1,"hash_ids":[]}`), 0o600); err != nil {
		t.Fatal(err)
	}
	s, err := (&Flags{Trace: path, Speedup: 2, Requests: 3}).Load("")
	if trace := s.Requests; err != nil || len(trace) != 3 || trace.Duration() != 1250*time.Millisecond {
		t.Errorf("got %v, %v", trace, err)
	}
	for want, f := range map[string]Flags{
		"either --trace":   {Speedup: 1},
		"--speedup":        {Trace: path},
		"--requests":       {Trace: path, Speedup: 1, Requests: -1},
		"--rate and":       {Trace: path, Speedup: 1, Rate: 2},
		"no such file":     {Trace: path + "x", Speedup: 1},
		"unknown workload": {Workload: "chats", Speedup: 1},
		"rate is":          {Workload: "chat", Speedup: 1, Rate: math.NaN()},
		"scale is":         {Workload: "chat", Speedup: 1, Scale: -1},
	} {
		if _, err := f.Load(""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", f, err, want)
		}
	}
}

func recordAll(t *testing.T, trace Trace, blockSize int) Trace {
	t.Helper()
	path := filepath.Join(t.TempDir(), "recorded.jsonl")
	recorder, err := OpenRecorder(path)
	if err != nil {
		t.Fatal(err)
	}
	start := time.Now().Truncate(time.Microsecond)
	for _, r := range slices.Backward(trace) { // Requests end in any order.
		recorder.Record(Served{
			Arrival: start.Add(r.Arrival), Fleet: Fleet{BlockSize: blockSize}, InputTokens: r.InputTokens, OutputTokens: r.OutputTokens, Hashes: r.AppendHashes(nil, blockSize),
		})
	}
	if err := recorder.Close(); err != nil {
		t.Fatal(err)
	}
	if written, dropped := recorder.Counts(); int(written) != len(trace) || dropped != 0 {
		t.Errorf("%d written and %d dropped", written, dropped)
	}
	recorded, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	return recorded
}

func TestRecordingReplaysTheSame(t *testing.T) {
	trace := generate(t, "chat", Params{Requests: 200, Scale: 0.3})
	for _, blockSize := range []int{1, 16, 64, 528} {
		recorded := recordAll(t, trace, blockSize)
		for i, got := range recorded {
			if want := trace[i]; got.Arrival != want.Arrival || got.InputTokens != want.InputTokens || got.OutputTokens != want.OutputTokens {
				t.Fatalf("request %d is %+v, want %+v", i, got, want)
			}
		}
		size := max(blockSize, 16)
		if got, want := recorded.PooledHitRate(1<<30, size), trace.PooledHitRate(1<<30, size); got != want || want == 0 {
			t.Errorf("blocks of %d: hit rate %v, want %v", blockSize, got, want)
		}
	}
}

func TestRecordedIDsAreKeyed(t *testing.T) {
	trace := Trace{{InputTokens: 64, OutputTokens: 1, IDs: []uint64{1}, TokensPerID: 64}}
	if a, b := recordAll(t, trace, 64), recordAll(t, trace, 64); a[0].IDs[0] == b[0].IDs[0] {
		t.Error("two recordings gave a prompt the same id")
	}
}

func TestRecorderNeverBlocks(t *testing.T) {
	stalled, disk := io.Pipe()
	recorder := newRecorder(disk)
	const requests = 5 * recorderQueue
	for range requests {
		recorder.Record(Served{Arrival: time.Now(), Fleet: Fleet{BlockSize: 64}, InputTokens: 100, Hashes: []kv.LocalHash{1}})
	}
	if _, dropped := recorder.Counts(); dropped == 0 {
		t.Error("a stalled disk dropped nothing")
	}
	full := errors.New("disk full")
	stalled.CloseWithError(full)
	if err := recorder.Close(); !errors.Is(err, full) {
		t.Errorf("Close() = %v", err)
	}
	recorder.Record(Served{InputTokens: 100})
	if written, dropped := recorder.Counts(); written != 0 || dropped != requests+1 {
		t.Errorf("%d written and %d dropped", written, dropped)
	}
}
