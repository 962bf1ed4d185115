package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
)

func TestCompletion(t *testing.T) {
	descriptions := regexp.MustCompile(`\t.*`)
	for line, want := range map[string]string{
		"s":                              "serve sim store",
		"_":                              "",
		"--log-level debug ctl re":       "request reset",
		"ctl --json --admin status ex":   "explain",
		"ctl reset d":                    "device disk",
		"ctl status disk --wor":          "--worker",
		"serve --log-":                   "--log-level --log-format",
		"serve --help":                   "--help",
		"serve --log-format ":            "text json",
		"serve --policy=r":               "--policy=round-robin --policy=random",
		"sim --policy dynamo,ll":         "dynamo,llm-d",
		"mock --no-rep":                  "--no-replay",
		"serve --listen ":                "",
		"serve --config ":                completeFiles,
		"serve --workers-file=w":         completeFiles,
		"ctl explain ":                   completeFiles,
		"completion ":                    "bash zsh fish",
		"serve --absent=x --policy pred": "predictive",
	} {
		out := printed(t, append([]string{"__complete"}, strings.Split(line, " ")...)...)
		if got := strings.Join(strings.Fields(descriptions.ReplaceAllString(out, "")), " "); got != want {
			t.Errorf("%q: got %q, want %q", line, got, want)
		}
	}
}

func TestCompletedValuesAreTaken(t *testing.T) {
	parser, _ := newParser(new(cli))
	used := map[string]bool{}
	_ = kong.Visit(parser.Model, func(node kong.Visitable, next kong.Next) error {
		if value, ok := node.(*kong.Value); ok {
			used[value.Name] = true
			for _, choice := range choices[value.Name] {
				if err := value.Parse(kong.Scan(choice), reflect.New(value.Target.Type()).Elem()); err != nil {
					t.Error(err)
				}
			}
		}
		return next(nil)
	})
	for name := range choices {
		if !used[name] {
			t.Errorf("nothing is named %s", name)
		}
	}
}

// Each script runs in its shell, against a stoker that notes its arguments and gives the real answer to them.
func TestCompletionScripts(t *testing.T) {
	dir := t.TempDir()
	answer := printed(t, "__complete", "serve", "--worker", "a:1", "--policy=ro")
	program := "#!/bin/sh\n[ \"$*\" = '__complete serve --worker a:1 --policy=ro' ] && printf %s '" + answer + "'\n"
	if err := os.WriteFile(filepath.Join(dir, "stoker"), []byte(program), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	t.Setenv("HOME", dir)
	const line = "stoker serve --worker a:1 --policy=ro"
	for shell, c := range map[string]struct{ before, after, want string }{
		"bash": {"", "COMP_LINE='" + line + "' COMP_POINT=99; _stoker stoker ro =; echo ${COMPREPLY[@]}", "round-robin"},
		"zsh":  {"compdef() {}; _describe() { print -r -- ${(P)2} }", "words=(" + line + ") CURRENT=5; _stoker", "--policy=round-robin"},
		"fish": {"", "complete -C '" + line + "'", "--policy=round-robin"},
	} {
		t.Run(shell, func(t *testing.T) {
			if _, err := exec.LookPath(shell); err != nil {
				t.Skip(err)
			}
			got, err := exec.Command(shell, "-c", c.before+"\n"+printed(t, "completion", shell)+c.after).CombinedOutput()
			if err != nil || strings.TrimSpace(string(got)) != c.want {
				t.Errorf("got %q, %v; want %s", got, err, c.want)
			}
		})
	}
}
