package prompt

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// schema has keys out of order, an apostrophe, HTML, a float and non-ASCII
// text: the "chat template mismatch" fault.
const schema = `{"type":"object","properties":{"z":{"type":"string","description":"l'été <b> & 时间"},"a":{"type":"number","description":"When","default":2.0}},"required":["z"]}`

// A testModel is a family's tokenizer with its own template, or with a published one.
type testModel struct{ family, template string }

var deepSeekV4Model = testModel{family: "deepseek4"}

// folder lays a model out on disk.
func (m testModel) folder(t testing.TB) string {
	if m == deepSeekV4Model {
		return testenv.DeepSeek(t, "V4")
	}
	source := testenv.Tokenizer(t, m.family)
	if m.template == "" {
		return source
	}
	dir := t.TempDir()
	check(t, os.Symlink(testenv.Installed(t, "templates", m.template+".jinja"), filepath.Join(dir, templateFile)))
	for _, name := range []string{tokenizerFile, configFile} {
		check(t, os.Symlink(filepath.Join(source, name), filepath.Join(dir, name)))
	}
	return dir
}

// compareWithPython holds the text and ids of requests to what a script makes
// of the same cases, and returns how many it compared for each model.
func compareWithPython(t *testing.T, python, script string, models []testModel, cases []string, requests []*Request) (compared []int) {
	args := []string{filepath.Join("testdata", script)}
	for _, m := range models {
		args = append(args, m.folder(t))
	}
	command := exec.Command(python, args...)
	command.Stdin = strings.NewReader("[" + strings.Join(cases, ",") + "]")
	var log bytes.Buffer
	command.Stderr = &log
	day := time.Now().YearDay()
	out, err := command.Output()
	out = bytes.TrimSpace(out)
	var wants [][]*struct {
		Text string
		IDs  []uint32
	}
	if err != nil || json.Unmarshal(out[bytes.LastIndexByte(out, '\n')+1:], &wants) != nil {
		t.Fatalf("%s: %v\n%s", script, err, &log)
	}
	compared = make([]int, len(models))
	for i, m := range models {
		codec := must(Load(t.Context(), args[1+i])).model.codec(Rules{}) // The template, even where engines have an encoder.
		for j, want := range wants[i] {
			text, err := renderText(codec, requests[j])
			ids, _ := codec.Tokens(nil, requests[j])
			switch {
			case time.Now().YearDay() != day:
				t.Skip("the date, which templates print, has changed")
			case want == nil && err == nil:
				t.Errorf("%v, case %d: got %q, but Python fails", m, j+1, text)
			case want == nil:
			case err != nil || text != want.Text:
				t.Errorf("%v, case %d: %v\n got %q\nwant %q", m, j+1, err, text, want.Text)
			case !slices.Equal(ids, want.IDs):
				t.Errorf("%v, case %d:\n got %v\nwant %v", m, j+1, ids, want.IDs)
			default:
				compared[i]++
			}
		}
	}
	return compared
}

func renderText(codec *Codec, r *Request) (string, error) {
	w := newWorkspace()
	defer w.release()
	err := codec.render(w, r)
	return string(jinja.Append(nil, w.pieces...)), err
}

func TestChatsEqualTransformers(t *testing.T) {
	t.Parallel()
	// Each chat is both a request and the arguments of apply_chat_template,
	// so it is written as vLLM hands it on.
	const tools = `"tools":[{"type":"function","function":{"name":"clock","description":"It's time.","parameters":` + schema + `}}],`
	const call = `{"id":"call12345","function":{"arguments":{"z":"l'été \"<x>\"\n","a":2.0},"name":"clock"},"type":"function"}`
	chats := []string{
		`"messages":[{"role":"user","content":"It's 20250314,  or 3.14?\n\t你好 \ud83d\ude42 cafe\u0301"}]`,
		`"messages":[{"role":"system","content":" Be brief.\u001c\n"},{"role":"user","content":"\n\"Q\" \\n \u003cb\u003e"},
			{"role":"assistant","content":"<think>\nHm.\n</think>\n\nYes. "},{"role":"user","content":"More"}]`,
		`"add_generation_prompt":false,"messages":[{"role":"user","content":"Hi"},{"role":"assistant","content":"\n\nSure.","reasoning_content":" Why?\n"}]`,
		`"add_generation_prompt":false,"continue_final_message":true,"messages":[{"role":"user","content":"Count"},{"role":"assistant","content":"One, two, "}]`,
		tools + `"messages":[{"role":"user","content":"Time?"}]`,
		tools + `"messages":[{"role":"system","content":"Use tools."},{"role":"user","content":"Time?"},
			{"role":"assistant","content":"","tool_calls":[` + call + `]},{"role":"tool","content":"{\"hour\": 12}","tool_call_id":"call12345"},
			{"role":"assistant","content":"Noon."},{"role":"user","content":"Thanks"}]`,
		tools + `"messages":[{"role":"user","content":"Both?"},{"role":"assistant","content":"Calling.","tool_calls":[` + call + `,` + call + `]},
			{"role":"tool","content":"12","tool_call_id":"call12345"},{"role":"tool","content":"13","tool_call_id":"call12345"}]`,
	}
	var cases []string
	var requests []*Request
	for _, chat := range chats {
		cases = append(cases, `{"add_generation_prompt":true,`+strings.Replace(chat, `"messages"`, `"conversation"`, 1)+`}`)
		requests = append(requests, must(parse(Chat, "{"+chat+"}")))
	}
	models := []testModel{{"smollm2", ""}, {"llama2", "mistral"}, {"llama3", "llama3_1"}, {"qwen3", ""}, {"deepseek", ""}, {"gemma3", ""}, {"gptoss", "gptoss"}}
	for i, n := range compareWithPython(t, testenv.Python(t), "transformers_reference.py", models, cases, requests) {
		if n < 5 { // Some templates refuse the role "tool", or two calls at once.
			t.Errorf("%v: only %d chats were compared", models[i], n)
		}
	}
}

// sampleRequests returns the requests of testdata/requests.jsonl.
func sampleRequests() (requests []*Request) {
	text := strings.ReplaceAll(string(must(os.ReadFile("testdata/requests.jsonl"))), "$SCHEMA", schema)
	for line := range strings.Lines(text) {
		name, body, _ := strings.Cut(strings.TrimSpace(line), ", ")
		for api := range Other {
			if name == `["`+api.String()+`"` {
				requests = append(requests, must(parse(api, strings.TrimSuffix(body, "]"))))
			}
		}
	}
	return requests
}
