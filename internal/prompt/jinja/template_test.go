package jinja

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	library "github.com/ardanlabs/jinja"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func render(source, variables string) (string, error) {
	t, err := Parse(source)
	if err != nil {
		return "", err
	}
	var arena Arena
	pieces, err := t.Render(nil, &arena, arena.FromJSON(must(jsonscan.Parse(variables))).(*Dict).Entries())
	return string(Append(nil, pieces...)), err
}

// compare renders every template with every set of variables, here and in
// Python, and returns the number that Python rendered.
func compare(t *testing.T, names, templates, variables []string) (rendered int) {
	python := exec.Command(testenv.Python(t), "testdata/reference.py")
	python.Stdin = strings.NewReader(fmt.Sprintf(`{"templates":%s,"variables":[%s]}`, must(json.Marshal(templates)), strings.Join(variables, ",")))
	var log bytes.Buffer
	python.Stderr = &log
	day := time.Now().YearDay()
	out, err := python.Output()
	var want [][]*string
	if err != nil || json.Unmarshal(out, &want) != nil {
		t.Fatalf("reference.py: %v\n%s", err, &log)
	}
	for i, source := range templates {
		for j, want := range want[i] {
			switch got, err := render(source, variables[j]); {
			case want == nil && err == nil:
				t.Errorf("%s, variables %d: got %q, but Python fails", names[i], j, got)
			case want == nil:
			case time.Now().YearDay() != day:
				t.Skip("the date, which templates print, has changed")
			case err != nil || got != *want:
				t.Errorf("%s, variables %d: %v\n got %q\nwant %q", names[i], j, err, got, *want)
			default:
				rendered++
			}
		}
	}
	return rendered
}

const snippetVariables = `"n":3,"l":["b","A","a","C"],"numbers":[2.0,-0.0,1E400,12345678901234567890123,1e-7],
	"d":{"z":1,"items":"<é'>\u0001","a":[1.0,null,{"k":false}],"z":0},"people":[{"name":"x","age":9,"pet":"cat"},{"name":"y","age":1}]`

// One string, as each kind of encoder writes it.
var encodings = []string{
	`"\n a \"</think>\" é\tb 🙂\\ \n"`,
	`"\n a \"</think>\" \u00e9\tb \ud83d\ude42\\ \n"`,
	`"\u000a a \u0022\u003c\/think\u003e\" é\tb 🙂\u005c\u0020\n"`,
}

func snippets() []string {
	text := strings.TrimSpace(string(must(os.ReadFile("testdata/snippets.txt"))))
	lines := strings.Split(text, "\n")
	for i := range lines {
		lines[i] = strings.ReplaceAll(lines[i], "⏎", "\n")
	}
	return lines
}

func TestSnippetsEqualPython(t *testing.T) {
	t.Parallel()
	var variables []string
	for _, s := range encodings {
		variables = append(variables, `{"s":`+s+`,`+snippetVariables+`}`)
	}
	const faulty = 23 // The last snippets are meant to fail.
	if got, want := compare(t, snippets(), snippets(), variables), (len(snippets())-faulty)*len(variables); got != want {
		t.Errorf("%d renderings agree, want %d", got, want)
	}
}

func TestPublishedTemplatesEqualPython(t *testing.T) {
	t.Parallel()
	paths := must(filepath.Glob(filepath.Join(testenv.Installed(t, "templates"), "*.jinja")))
	var names, templates, variables []string
	for _, path := range paths {
		if !strings.HasSuffix(path, "_training.jinja") { // Those are trl's own edits of the others.
			names, templates = append(names, filepath.Base(path)), append(templates, string(must(os.ReadFile(path))))
		}
	}
	conversations := strings.ReplaceAll(string(must(os.ReadFile("testdata/conversations.json"))), `"$TOOLS"`, string(must(os.ReadFile("testdata/tools.json"))))
	for v := range must(jsonscan.Parse(conversations)).Elements() {
		variables = append(variables, `{"bos_token":"<s>","eos_token":"</s>","tools":null,"documents":null,"add_generation_prompt":true,`+v.Raw()[1:])
	}
	rendered := compare(t, names, templates, variables)
	t.Logf("%d templates, %d renderings", len(templates), rendered)
	if rendered < 500 {
		t.Errorf("only %d renderings agree", rendered)
	}
}

func TestWorkIsBounded(t *testing.T) {
	t.Parallel()
	const grow = `{% set ns = namespace(v=START) %}{% for i in range(9999) %}{% set ns.v = STEP %}{% endfor %}`
	growing := func(start, step string) string {
		return strings.NewReplacer("START", start, "STEP", step).Replace(grow)
	}
	for source, want := range map[string]string{
		`{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}`:                                   "deep",
		`{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}`: "steps",
		`{% for a in range(9999) %}{% for b in range(999) %}x{% endfor %}{% endfor %}`:      "pieces",
		`{{ range(10 ** 9) }}`:                            "range",
		`{{ 'ab' * 10 ** 12 }}`:                           "bytes",
		`{{ [1] * 10 ** 12 }}`:                            "steps",
		`{{ [[1]]|tojson(indent=10 ** 12) }}`:             "bytes",
		`{{ ('a' * 99999).replace('a', 'b' * 99999) }}`:   "bytes",
		growing("'a'", "ns.v + ns.v"):                     "pieces",
		`{{ ('&' * 6 * 10 ** 7)|escape }}`:                "bytes",
		growing("()", "(ns.v, ns.v)") + "{{ {ns.v: 1} }}": "nested",
		growing("[]", "[ns.v]") + "{{ ns.v }}":            "nested",
		growing("[]", "[ns.v]") + "{{ ns.v|tojson }}":     "nested",
		growing("[]", "[ns.v]") + "{{ ns.v == [ns.v] }}":  "nested",
		"{{ " + strings.Repeat("(", 9999) + " }}":         "nested",
		"{{ 1" + strings.Repeat("|abs", 9999) + " }}":     "nested",
		"{{ 1" + strings.Repeat(" - 1", 9999) + " }}":     "nested",
		strings.Repeat("{% if 1 %}", 9999):                "nested",
	} {
		if _, err := render(source, "{}"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80s: got %v, want an error about %q", source, err, want)
		}
	}
}

func TestRaiseException(t *testing.T) {
	_, err := render(`{{ raise_exception('no ' ~ s) }}`, `{"s":"way"}`)
	if raised, ok := errors.AsType[*RaisedError](err); !ok || raised.Message != "no way" {
		t.Errorf("got %v", err)
	}
}

func TestStrftime(t *testing.T) {
	got := strftime(time.Date(2025, 3, 4, 15, 6, 7, 0, time.UTC), "%Y-%m-%d 1 Jan %-d %b %B %A %I:%M:%S %p")
	if want := "2025-03-04 1 Jan 4 Mar March Tuesday 03:06:07 PM"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestHistoryIsNotDecoded(t *testing.T) {
	template := must(Parse(`{% macro f(t) %}{{ t }}{% endmacro %}{% if '</think>' not in s and not s.endswith('x') and s != '' %}{{ f('<' + s|trim + '>') }}{% endif %}`))
	var arena Arena
	pieces := must(template.Render(nil, &arena, []Entry{{"s", arena.FromJSON(must(jsonscan.Parse(`"\n a\nb \n"`)))}}))
	if len(pieces) != 3 || pieces[1].Data != `a\nb` {
		t.Errorf("got pieces %+v", pieces)
	}
}

func TestLoopsOverContent(t *testing.T) {
	const each = `{% for m in messages %}`
	for source, want := range map[string]bool{
		each + `{{ m.content }}{% endfor %}`:                                                                           false,
		each + `{% for c in m.tool_calls %}{% endfor %}{% endfor %}`:                                                   false,
		each + `{% for p in m['content']|select %}{% endfor %}{% endfor %}`:                                            true,
		each + `{% set content = m.content %}{% for p in content %}{% endfor %}{% endfor %}`:                           true,
		`{% set rest = messages[1:] %}{% for m in rest %}{% for p in m.content %}{% endfor %}{% endfor %}`:             true,
		`{% macro f(a, b) %}{% for p in b %}{% endfor %}{% endmacro %}` + each + `{{ f(1, m.content) }}{% endfor %}`:   true,
		`{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}` + each + `{{ f(tools) }}{% endfor %}`: false,
	} {
		if got := must(Parse(source)).LoopsOverContent(); got != want {
			t.Errorf("%s: got %v", source, got)
		}
	}
}

// No template may panic, and how a string was encoded may not show.
func FuzzRender(f *testing.F) {
	for _, source := range snippets() {
		f.Add(source)
	}
	f.Fuzz(func(t *testing.T, source string) {
		var first string
		for i, s := range encodings {
			got, err := render(source, `{"s":`+s+`,`+snippetVariables+`}`)
			if err != nil && strings.Contains(err.Error(), "internal error") {
				t.Fatal(err)
			}
			if err != nil || strings.Contains(source, "strftime_now") {
				return
			}
			if i == 0 {
				first = got
			} else if got != first {
				t.Fatalf("with %s got %q, want %q", s, got, first)
			}
		}
	})
}

// BenchmarkRender renders 100 messages of 4 KB with Qwen3's template. The
// library is given its values ready made, and we start from indexed JSON.
func BenchmarkRender(b *testing.B) {
	config := must(jsonscan.Parse(string(must(os.ReadFile(filepath.Join(testenv.Tokenizer(b, "qwen3"), "tokenizer_config.json"))))))
	source := config.Get("chat_template").Text()
	var messages []any
	for i := range 100 {
		messages = append(messages, map[string]any{"role": []string{"user", "assistant"}[i%2], "content": strings.Repeat("A line of text that comes to its end here.\n", 95)})
	}
	b.Run("ours", func(b *testing.B) {
		template, parsed := must(Parse(source)), must(jsonscan.Parse(string(must(json.Marshal(messages)))))
		var arena Arena
		var pieces []Piece
		for b.Loop() {
			pieces = must(template.Render(pieces[:0], &arena, []Entry{{"messages", arena.FromJSON(parsed)}}))
			arena.Reset()
		}
	})
	b.Run("ardanlabs", func(b *testing.B) {
		template, values := must(library.Compile(source)), map[string]library.Value{"messages": library.FromGoValue(messages)}
		for b.Loop() {
			must(template.RenderValues(values))
		}
	})
}
