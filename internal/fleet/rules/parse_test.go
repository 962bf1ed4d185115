package rules

import (
	"fmt"
	"math"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

const sample = `models:
  coder: {slo-ttft: 10s, slo-itl: 50ms}
aliases:
  claude-haiku-4-5: coder
  chat: {chat-v1: 90, chat-v2: 10}    # A comment
classes:
  batch: {priority: -50, slo-ttft: 0}
`

// String gives the rules on one line, in a fixed order.
func (r *rules) String() string {
	var parts []string
	for _, name := range sorted(r.terms.Models) {
		parts = append(parts, "model "+name+termsText(r.terms.Models[name]))
	}
	for _, name := range sorted(r.priorities) {
		parts = append(parts, fmt.Sprint("class ", name, " ", r.priorities[name], termsText(r.terms.Classes[name])))
	}
	for _, name := range sorted(r.aliases) {
		text := "alias " + name
		for _, t := range r.aliases[name].split {
			text += fmt.Sprintf(" %s=%.3g", t.model, t.share)
		}
		parts = append(parts, text)
	}
	return strings.Join(parts, "; ")
}

func termsText(terms route.Terms) (text string) {
	for _, limit := range []*time.Duration{terms.TTFT, terms.ITL} {
		if limit == nil {
			text += " -"
		} else {
			text += " " + limit.String()
		}
	}
	return text
}

var goodFiles = map[string]string{
	sample:                                   "model coder 10s 50ms; class batch -50 0s -; alias chat chat-v1=0.9 chat-v2=0.1; alias claude-haiku-4-5 coder=1",
	"# None.\n":                              "",
	"models:\naliases: {}\nclasses:\n  web:": "class web 0 - -",
	`{"aliases":{"a":"My Model"}}`:           "alias a My Model=1",
	"aliases:\r\n  3.10: 1e3\r\n  no: true\r\n  null: 007":              "alias 3.10 1e3=1; alias no true=1; alias null 007=1",
	"aliases:\n  gpt-4.1: {Qwen/Qwen3-0.6B: 1.5, llama3:8b: 0.5}":       "alias gpt-4.1 Qwen/Qwen3-0.6B=0.75 llama3:8b=0.25",
	"aliases: {chat: {chat: 90, v2: 10}, old: chat}":                    "alias chat chat=0.9 v2=0.1; alias old chat=0.9 v2=0.1",
	"aliases: {a: {x: 1, b: 1, gone: 0}, b: {x: 1, y: 1}}":              "alias a x=0.75 y=0.25 gone=0; alias b x=0.5 y=0.5",
	"models:\n  a: &fast {slo-itl: 20ms}\n  b: *fast\n":                 "model a - 20ms; model b - 20ms",
	"classes:\n  top:\n    priority: +100.0\n    slo-ttft: \"1m30s\"\n": "class top 100 1m30s -",
}

func TestRulesAreReadAsWritten(t *testing.T) {
	for text, want := range goodFiles {
		if got, err := parse("f", text); err != nil || got.String() != want {
			t.Errorf("%q gave %v, %v; want %s", text, got, err, want)
		}
	}
}

func numbered(format string, n int) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, format, i, i+1)
	}
	return text.String()
}

var badFiles = map[string]string{
	"\n```yaml\nmodels:\n```":                                   "f:2: bad YAML: take out Markdown",
	"classes:\n  c: {priority: nan}":                            "f:2: priority is",
	"classes:\n  none:":                                         "f:2: no class can",
	"aliases:\n  a: ' x'":                                       "f:2: the name \" x\" has a space",
	"alias:\n  a: b":                                            `f:1: unknown key "alias"; did you mean aliases?`,
	"models:\n  m:\n    slo_ttft: 1s":                           `f:3: unknown key "slo_ttft"; did you mean slo-ttft?`,
	"models:\n  m: {priority: 1}":                               `f:2: unknown key "priority"; the keys here are slo-ttft, slo-itl`,
	"classes:\n  c: {priority:1}":                               "f:2: put a space after the colon",
	"sk-7f3a9c0e41d2b8a6: x":                                    "f:1: unknown key; the keys",
	"models:\naliases:\nmodels:":                                `f:3: "models" is already on line 1`,
	"aliases:\n  a:\n    x: 1\n    'x': 2":                      `f:4: "x" is already on line 3`,
	"models:\n  m:\n    slo-ttft: 10":                           `f:3: slo-ttft is "10"; it must be a time with a unit`,
	"models:\n  m: {slo-itl: -1s}":                              "f:2: slo-itl is",
	"models:\n  m: {slo-itl: 25h}":                              "f:2: slo-itl is",
	"models:\n  m:\n    slo-itl:":                               "f:3: slo-itl is",
	"models:\n  m:\n  slo-itl: 1s":                              `f:3: the model "slo-itl" must hold`,
	"models:\n  - m":                                            "f:2: models must hold",
	"classes:\n  c: {priority: 101}":                            "f:2: priority is",
	"classes:\n  c: {priority: 1.5}":                            "f:2: priority is",
	"classes:\n  a+b: {}":                                       "f:2: a class's name",
	"aliases:\n  a: a":                                          "f:2: the aliases form a cycle: a -> a",
	"aliases:\n  z: a\n  a: b\n  b: {x: 1, a: 0}":               "f:4: the aliases form a cycle: a -> b -> a",
	"aliases:\n  a:":                                            `f:2: the alias "a" needs a model's name`,
	"aliases:\n  a: [x, y]":                                     `f:2: the alias "a" needs a model's name`,
	"aliases:\n  a: x, y":                                       `f:2: "x, y" is not one name`,
	"aliases:\n  a: “x”":                                        "f:2: the name",
	"aliases:\n  a: x\u200b":                                    "f:2: the name",
	"aliases:\n  a: {}":                                         "f:2: the alias \"a\" needs a weight above 0",
	"aliases:\n  a: {x: 0, y: 0}":                               "f:2: the alias \"a\" needs a weight above 0",
	"aliases:\n  a:\n    x: 1\n    y: -1":                       `f:4: the weight of "y" is "-1"`,
	"aliases:\n  a: {x: 90%}":                                   "f:2: the weight",
	"aliases:\n  a: {x: NaN}":                                   "f:2: the weight",
	"aliases:\n  a: {x: 1e7}":                                   "f:2: the weight",
	"aliases:\n  a: {x:90, y:10}":                               `f:2: "x:90" has no weight`,
	"aliases:\n  a: {x: 0,9, y: 0,1}":                           `f:2: "9" has no weight`,
	"aliases: &all\n  a: *all":                                  "f:2: the weight",
	"models:\n  a: &x {}\n  b: {<<: *x}":                        "f:3: merging",
	"aliases:\n\ta: b":                                          "f:2: bad YAML",
	"aliases: {}\n---\nmodels: {}":                              "f:2: a second YAML document",
	"aliases:\n  a: " + strings.Repeat("x", 257):                "f:2: a model's name has 1 to 256 bytes",
	"classes:\n" + numbered("  c%d-%d:\n", 65):                  "f:66: classes has more than 64",
	"aliases:\n" + numbered("  a%d: a%d\n", 4097):               "f:4098: aliases has more than 4096",
	"aliases:\n" + numbered("  a%d: {x%[1]d: 1, a%d: 1}\n", 16): `f:2: the alias "a0" stands for more than 16`,
	"#" + strings.Repeat(" ", maxFileBytes):                     "f is larger than 1 MiB",
}

func TestMistakesAreRefusedWithTheirLine(t *testing.T) {
	for text, want := range badFiles {
		if _, err := parse("f", text); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%.80q gave %v, want %s", text, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, files := range []map[string]string{goodFiles, badFiles} {
		for text := range files {
			f.Add(text[:min(len(text), 500)])
		}
	}
	oneLine := regexp.MustCompile(`^f(:[1-9]\d*:| is) [^\n]+$`)
	f.Fuzz(func(t *testing.T, text string) {
		r, err := parse("f", text)
		if err != nil {
			if !oneLine.MatchString(err.Error()) {
				t.Errorf("the error is %q", err)
			}
			return
		}
		for name, alias := range r.aliases {
			sum := 0.0
			for _, target := range alias.split {
				sum += target.share
			}
			if first := alias.split.ranked(1)[0]; !(math.Abs(sum-1) < 1e-9) || first.share <= 0 || len(alias.split) > maxTargets {
				t.Errorf("the alias %q of %v has shares that add up to %v", name, r, sum)
			}
		}
	})
}
