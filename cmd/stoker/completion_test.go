package main

import (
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
		"--log-level debug ctl re":       "reset",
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
