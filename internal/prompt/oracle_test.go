package prompt

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/zeebo/xxh3"
)

// An oracle is an engine's own serving code, run as far as the token ids.
type oracle struct {
	name, environment, script string
	rules                     Rules
}

var (
	oldVLLM = oracle{"vllm-0.32", "vllm", "vllm_oracle.py", Rules{Release: "0.32.0"}}
	newVLLM = oracle{"vllm-0.36", "vllm-new", "vllm_oracle.py", Rules{Release: "0.36.0"}}
	rust    = oracle{"vllm-rust-0.36", "vllm-new", "rust_oracle.py", Rules{Server: VLLMRust, Release: "0.36.0"}}
	sglang  = oracle{"sglang-1.0", "sglang", "sglang_oracle.py", Rules{Server: SGLang, Release: "1.0.1"}}
)

// A deployment is an engine that has been started on a model.
type deployment struct {
	name   string // of its record, among its oracle's
	oracle oracle
	folder string
	// config is JSON to lay over the folder's config.json, or over a small Llama's if it has none.
	config string
	flags  []string          // for the engine
	env    map[string]string // likewise
	// rules says what the flags mean to us. The oracle supplies Server and Release, and the other fields become flags.
	rules   Rules
	samples []sample // or nil for agentSamples(1, 40)
	// accepted is the least share of each API's samples that the engine must accept, or 0 for a half.
	accepted float64
	// declined is how many of those we may leave to the engine. None may come out wrong.
	declined int
}

// A record is what an engine made of a deployment's samples.
type record struct {
	Day     string // on which it ran, since some prompts print that
	Samples string // their digest
	Digests string // of each one's ids, or "-" where the engine refused it
	answers []answer
}

type answer struct {
	IDs   []uint32
	Error string
}

// askEngine is set by the build tag e2e.
var askEngine func(t *testing.T, d *deployment) record

var loadedModels sync.Map

// loaded is Load, but shares the tables of a tokenizer.json, which take seconds to build under the race
// detector. Since config.json can choose a tokenizer's class, nothing is shared when the engines run.
func loaded(tb testing.TB, folder string) *Codec {
	spec, err := os.Stat(filepath.Join(folder, tokenizerFile))
	if err != nil || spec.Size() < 1<<20 || askEngine != nil {
		return must(Load(tb.Context(), folder))
	}
	// Each of the large ones has a size of its own.
	load, _ := loadedModels.LoadOrStore(spec.Size(), sync.OnceValue(func() *Codec { return must(Load(tb.Context(), folder)) }))
	m := &model{tokenizer: load.(func() *Codec)().model.tokenizer}
	return must(m.loadTemplates(os.DirFS(folder)))
}

func digestOf(v any) string { return fmt.Sprintf("%06x", xxh3.HashString(fmt.Sprint(v))>>40) }

// digestOfIDs is digestOf, but quick.
func digestOfIDs(ids []uint32) string {
	text := []byte{'['}
	for _, id := range ids {
		text = append(strconv.AppendUint(text, uint64(id), 10), ' ')
	}
	return digestOf(string(bytes.TrimSuffix(text, []byte{' '})) + "]")
}

func (d deployment) recordPath() string {
	return filepath.Join("testdata", "records", d.oracle.name, d.name+".json")
}

// compareWithEngine holds our tokens to an engine's, for every sample that the
// engine accepts. With the build tag e2e it runs the engine's code, and -record
// then saves the digests of its answers. Without the tag it goes by those.
func compareWithEngine(t *testing.T, d deployment) {
	t.Run(d.oracle.name+"/"+d.name, func(t *testing.T) {
		if d.samples == nil {
			d.samples = agentSamples(1, 40)
		}
		d.folder = d.layOut(t)
		d.rules.Server, d.rules.Release = d.oracle.rules.Server, d.oracle.rules.Release
		codec := loaded(t, d.folder).Under(d.rules)
		var want record
		if askEngine != nil {
			want = askEngine(t, &d)
		} else if data, err := os.ReadFile(d.recordPath()); err != nil || json.Unmarshal(data, &want) != nil || want.Samples != digestOf(d.samples) {
			t.Fatalf("%s is not a record of these samples: run this test with -tags e2e -record", d.recordPath())
		}
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(time.Until(must(time.ParseInLocation(time.DateTime, want.Day+" 12:00:00", time.Local))))
			d.compare(t, codec, want)
		})
	})
}

func (d deployment) compare(t *testing.T, codec *Codec, want record) {
	const mostShown = 3
	sent, accepted, reasons := map[API]int{}, map[API]int{}, map[string][]int{}
	agreed, declined, wrong := 0, 0, 0
	digests := strings.Fields(want.Digests)
	for i, s := range d.samples {
		if sent[s.api]++; digests[i] == "-" {
			continue
		}
		accepted[s.api]++
		got, err := codec.Tokens(nil, must(parse(s.api, s.body)))
		if err != nil {
			declined, reasons[err.Error()] = declined+1, append(reasons[err.Error()], i)
			continue
		}
		if digestOfIDs(got) == digests[i] {
			agreed++
			continue
		}
		if wrong++; wrong > mostShown && !testing.Verbose() {
			continue
		}
		detail := "run with -tags e2e to see the engine's tokens"
		if want.answers != nil {
			detail = firstDifference(codec, got, want.answers[i].IDs)
		}
		t.Errorf("sample %d, %v: %s\n%s", i, s.api, detail, s.body)
	}
	t.Logf("the engine accepts %v of %d samples: %d agree, %d are declined and %d are wrong", accepted, len(d.samples), agreed, declined, wrong)
	if declined > d.declined {
		t.Errorf("more than %d samples are declined: %v", d.declined, reasons)
	}
	for api, n := range sent {
		if float64(accepted[api]) < cmp.Or(d.accepted, 0.5)*float64(n) {
			t.Errorf("the engine accepts only %d of %d samples of %v", accepted[api], n, api)
		}
	}
}

func firstDifference(codec *Codec, got, want []uint32) string {
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	show := func(ids []uint32) string {
		text := func(from, to int) []byte { return codec.tokenizer.AppendText(nil, ids[max(from, 0):min(to, len(ids))]) }
		return fmt.Sprintf("%q %q %v", text(at-20, at), text(at, at+40), ids[at:min(at+4, len(ids))])
	}
	return fmt.Sprintf("from token %d\n got %s\nwant %s", at, show(got), show(want))
}

const smallLlama = `{"architectures":["LlamaForCausalLM"],"model_type":"llama","hidden_size":64,"intermediate_size":64,"num_hidden_layers":1,
	"num_attention_heads":1,"num_key_value_heads":1,"vocab_size":300000,"max_position_embeddings":32768,"torch_dtype":"bfloat16"}`

// layOut returns a copy of the folder with the config.json that an engine needs.
func (d deployment) layOut(t *testing.T) string {
	dir, config := t.TempDir(), []byte(smallLlama)
	for _, entry := range must(os.ReadDir(d.folder)) {
		if path := must(filepath.Abs(filepath.Join(d.folder, entry.Name()))); entry.Name() == modelConfigFile {
			config = must(os.ReadFile(path))
		} else {
			check(t, os.Symlink(path, filepath.Join(dir, entry.Name())))
		}
	}
	var members, over map[string]json.RawMessage
	check(t, json.Unmarshal(config, &members))
	check(t, json.Unmarshal([]byte(cmp.Or(d.config, "{}")), &over))
	maps.Copy(members, over)
	check(t, os.WriteFile(filepath.Join(dir, modelConfigFile), must(json.Marshal(members)), 0o600))
	return dir
}

// samplesOf keeps the samples of some APIs.
func samplesOf(samples []sample, apis ...API) []sample {
	return slices.DeleteFunc(slices.Clone(samples), func(s sample) bool { return !slices.Contains(apis, s.api) })
}
