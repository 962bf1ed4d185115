package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"
	"golang.org/x/text/encoding/unicode"
)

const plainConfig = `log-level: warn
listen: "[::1]:9000"
worker:
  - http://a:8000,events=5557
  - b:8000,api-key=x#y
prompt-cache: 8MiB
serve:
  predicted-ttl: 0
  record: /tmp/café traffic
sim:
  workers: 3
`

func configPath(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "stoker.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func parseArgs(t testing.TB, args ...string) (*cli, *kong.Context, error) {
	root := new(cli)
	parser, err := newParser(root)
	if err != nil {
		t.Fatal(err)
	}
	command, err := parser.Parse(args)
	return root, command, err
}

func withConfig(t *testing.T, text string, args ...string) *cli {
	t.Helper()
	root, _, err := parseArgs(t, append(args, "--config", configPath(t, text))...)
	if err != nil {
		t.Fatal(err)
	}
	return root
}

func TestEverySavedFormOfAConfigReadsTheSame(t *testing.T) {
	want := withConfig(t, plainConfig, "serve")
	if s := want.Serve; want.LogLevel.String() != "WARN" || s.Listen != "[::1]:9000" || s.PromptCache != 8<<20 || s.PredictedTTL != 0 || s.Record != "/tmp/café traffic" ||
		!slices.Equal(s.Worker, []string{"http://a:8000,events=5557", "b:8000,api-key=x#y"}) {
		t.Fatalf("the plain file gives %+v", s)
	}
	windows := strings.ReplaceAll(plainConfig, "\n", "\r\n")
	little, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
	big, _ := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(plainConfig)
	for form, text := range map[string]string{
		"BOM":              "\ufeff" + plainConfig,
		"UTF-16LE":         little,
		"UTF-16BE":         big,
		"CRLF":             windows,
		"CR":               strings.ReplaceAll(plainConfig, "\n", "\r"),
		"no last break":    strings.TrimSpace(plainConfig),
		"blank lines":      "\n" + strings.ReplaceAll(plainConfig, "\n", " \n  \n\n"),
		"blanks with tabs": "\t\n" + strings.ReplaceAll(plainConfig, "\n", "\t\n\t\n"),
		"comments":         "# caf\xe9\n" + strings.ReplaceAll(plainConfig, "\n", "\t# rack 2\n  #max-queue: 1\n\t# more\n"),
		"document marks":   "---\n" + plainConfig + "---\n",
		"empty sections":   plainConfig + "mock:\nstore:\n  # host-size: 1GiB\n",
		"JSON": `{"log-level":"warn","listen":"[::1]:9000","worker":["http://a:8000,events=5557","b:8000,api-key=x#y"],
			"prompt-cache":8.388608e+06,"predicted-ttl":0,"record":"/tmp/caf\u00e9 traffic"}`,
	} {
		t.Run(form, func(t *testing.T) {
			if got := withConfig(t, text, "serve"); got.LogLevel != want.LogLevel || !reflect.DeepEqual(got.Serve, want.Serve) {
				t.Errorf("got %+v", got.Serve)
			}
		})
	}
	if got := withConfig(t, "# Nothing yet.\n", "serve"); got.Serve.Listen != "127.0.0.1:8080" {
		t.Errorf("a file of comments gives %+v", got.Serve)
	}
}

func TestFlagsWinOverVariablesOverSectionsOverTheTopLevel(t *testing.T) {
	t.Setenv("STOKER_CONFIG", configPath(t, "serve:\n  listen: a\n  admin: a\n  record: a\n  worker: [a, b]\nlisten: z\nrecord: z\nworkers-file: z\n"))
	t.Setenv("STOKER_LISTEN", "variable")
	t.Setenv("STOKER_ADMIN", "variable")
	root, _, err := parseArgs(t, "serve", "--listen", "flag", "--worker", "c")
	if err != nil {
		t.Fatal(err)
	}
	s := root.Serve
	if got, want := append([]string{s.Listen, s.Admin, s.Record, s.WorkersFile}, s.Worker...), []string{"flag", "variable", "a", "z", "c"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestOneFileServesSeveralCommands(t *testing.T) {
	const shared = `bus: nats://bus:4222
serve:
  admin: &admin 10.0.0.2:8081
agent: {worker: "a:1", shutdown-grace: 1m}
store:
  socket: /run/s
ctl:
  admin: *admin
  store: rack-1
  worker: outer
  reset: {worker: inner}
`
	if got := withConfig(t, shared, "agent").Agent; got.Worker[0] != "a:1" || got.ShutdownGrace != time.Minute {
		t.Errorf("agent: %+v", got)
	}
	if got := withConfig(t, shared, "store").Store; got.Socket != "/run/s" {
		t.Errorf("store: %+v", got)
	}
	if got := withConfig(t, shared, "ctl", "status").Ctl; got.Admin != "10.0.0.2:8081" || got.Store != "rack-1" || got.Status.Worker != "outer" {
		t.Errorf("ctl status: %+v", got)
	}
	if got := withConfig(t, shared, "ctl", "reset", "all").Ctl; got.Reset.Worker != "inner" {
		t.Errorf("ctl reset: %+v", got)
	}
}

// Each flag gets the first of some values that the command line takes, and the file must give the same.
func TestAConfigTakesEveryFlagOfEveryCommand(t *testing.T) {
	parser, _ := newParser(new(cli))
	for _, command := range parser.Model.Leaves(true) {
		path := strings.Fields(command.Path())
		if command.Name == "completion" {
			continue
		}
		var text strings.Builder
		for depth, name := range path {
			fmt.Fprintf(&text, "%*s%s:\n", 2*depth, "", name)
		}
		for _, argument := range command.Positional {
			if argument.Required {
				path = append(path, "host")
			}
		}
		line := slices.Clone(path)
		for _, flag := range fileFlags(command) {
			values := slices.Concat(flag.EnumSlice(), choices[flag.Name], []string{"a:7", "7", "0.5", "7s", "true", "false", "7/s", flag.Default})
			i := slices.IndexFunc(values, func(value string) bool {
				return value != "" && (value != flag.Default || value == values[len(values)-1] && !flag.IsBool() && flag.Enum == "") &&
					flag.Parse(kong.ScanAsType(kong.FlagValueToken, value), reflect.New(flag.Target.Type()).Elem()) == nil
			})
			if i < 0 {
				t.Fatalf("this test needs a value for --%s", flag.Name)
			}
			value := values[i]
			line = append(line, "--"+flag.Name+"="+value)
			if flag.IsCumulative() {
				line, value = append(line, line[len(line)-1]), fmt.Sprintf("[%q, %[1]q]", value)
			}
			fmt.Fprintf(&text, "%*s%s: %s\n", 2*command.Depth()+2, "", flag.Name, value)
		}
		_, typed, lineErr := parseArgs(t, line...)
		_, filed, fileErr := parseArgs(t, append(path, "--config", configPath(t, text.String()))...)
		if err := cmp.Or(lineErr, fileErr); err != nil {
			t.Fatalf("%s: %v", path, err)
		}
		for _, flag := range fileFlags(typed.Selected()) {
			if got, want := flagNamed(filed.Flags(), flag.Name).Target.Interface(), flag.Target.Interface(); !reflect.DeepEqual(got, want) {
				t.Errorf("%s --%s: the file gives %v, and the flag %v", path, flag.Name, got, want)
			}
		}
	}
}

var badConfigs = map[string]string{
	"listen: a\r\n\r\nwroker: b\r\n":          `:3: unknown key "wroker"; did you mean worker?`,
	"workers: [a]":                            `:1: unknown key "workers" for serve; the nearest known one is worker. If it is for sim, put it in a section`,
	"max_body: 1MiB":                          "did you mean max-body?",
	"--listen: a":                             "did you mean listen?",
	"# x\nmock:\n  cuont: 2":                  `:3: unknown key "cuont"; did you mean count?`,
	"sevre:\n  listen: a":                     "did you mean serve?",
	"sk-4f9a-secret: pin":                     ":1: unknown key; the nearest known one is ",
	"block-size: 16":                          "If it is for mock, ",
	"config: other.yaml":                      ":1: --config cannot be set in a file",
	"listen: a\nlisten: b":                    ":2: listen is already set on line 1",
	"\nmax-body: lots":                        `:2: max-body: "lots" is not a size`,
	"policy: fastest":                         ":1: policy: want one of predictive, ",
	"predicted-ttl: 5":                        ":1: predicted-ttl: ",
	"max-queue: 5\n  secret":                  ":1: max-queue: this is not a value",
	"listen: [a, b]":                          ":1: listen: want one value, not a list",
	"worker:\n  - a:1\n  - ftp://u:secret@b":  ":3: worker: ",
	"worker:\n  - url: a:1":                   ":2: worker: want a value as on the command line",
	"listen:\u00a0a\nadmin: b":                "line 1 has a no-break space",
	"max-index-blocks: 1.5":                   ":1: max-index-blocks: ",
	"serve: 8080":                             ":1: want lines of the form NAME: VALUE",
	"api-key:secret":                          ":1: want lines of the form NAME: VALUE",
	"api-key=secret\nlisten=a":                ":1: want lines of the form NAME: VALUE",
	"listen: a\napi-key secret\nadmin: b":     ":2: bad YAML",
	"api-key:":                                ":1: api-key: the value is missing",
	"api-key: #secret":                        ":1: api-key: the value is missing",
	"api-key: &secret":                        ":1: api-key: the value is missing",
	"api-key: !secret":                        ":1: api-key: put quotes",
	"\napi-key: *secret":                      ":2: bad YAML: bad anchor",
	"api-key: @secret":                        ":1: bad YAML",
	"api-key: \"secret\nlisten: a\n":          ":1: bad YAML",
	"api-key: ${KEY}":                         ":1: api-key: variables are not expanded",
	"api-key: [secret,pin]":                   ":1: api-key: a comma inside [ ] ends a value",
	"serve:\n\tlisten: a":                     ":2: bad YAML",
	"listen: a\n---\nlisten: b":               ":2: a second YAML document",
	"\nl\x00i\x00":                            ":2: this is not text",
	"record: caf\xe9":                         ":1: record: this is not text",
	"serve: &s {serve: *s}":                   ":1: unknown key",
	"record: " + strings.Repeat("x", 5000):    ":1: record: the value is longer than 4096 bytes",
	"record: " + strings.Repeat("[", 100_000): ":1: bad YAML",
	strings.Repeat("#", maxConfigBytes+1):     "is larger than 1.0 MiB",
	"listen: a\nmax-index-blocks: -1":         ":2: --max-index-blocks must not be negative",
	"\n\ntokenizer: ./absent/folder":          ":3: --tokenizer: ",
	"listen: a\napi-key: secret,other":        ":2: --api-key",
}

func TestABadConfigIsOneLineThatNamesTheLineAndNoSecret(t *testing.T) {
	for text, want := range badConfigs {
		err := run([]string{"serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0", "--config", configPath(t, text)})
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "stoker.yaml") || strings.Contains(err.Error(), "\n") || strings.Contains(err.Error(), "secret") {
			t.Errorf("%.50q: got %.300v, want %q", text, err, want)
		}
	}
	if err := run([]string{"serve", "--config", "absent.yaml"}); err == nil || !strings.Contains(err.Error(), "--config: open absent.yaml") {
		t.Errorf("an absent file: %v", err)
	}
}

func FuzzConfig(f *testing.F) {
	f.Add(plainConfig)
	for text := range badConfigs {
		if len(text) < 100 {
			f.Add(text)
		}
	}
	_, command, err := parseArgs(f, "serve")
	if err != nil {
		f.Fatal(err)
	}
	located := regexp.MustCompile(`^f(:[1-9]\d*:| is not YAML)[^\r\n]*$`)
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := applyConfig(command, "f", strings.ToValidUTF8(text, "\ufffd")); err != nil && !located.MatchString(err.Error()) {
			t.Fatalf("the error is not one line with a place: %q", err)
		}
	})
}

func TestAnObjectiveIsChosenEvenIfItEqualsTheDefault(t *testing.T) {
	want := func(root *cli, want chosenObjective) {
		t.Helper()
		if got := root.Serve.Overload.chosen; got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	want(withConfig(t, "", "serve"), chosenObjective{})
	want(withConfig(t, "", "serve", "--slo-ttft", "2s"), chosenObjective{ttft: true})
	want(withConfig(t, "serve:\n  slo-itl: 100ms\n", "serve"), chosenObjective{itl: true})
	t.Setenv("STOKER_SLO_TTFT", "2s")
	want(withConfig(t, "", "serve"), chosenObjective{ttft: true})
}
