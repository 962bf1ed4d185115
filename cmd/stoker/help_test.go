package main

import (
	"encoding/json"
	"errors"
	"net/url"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"
)

// printed returns what a command line writes through kong: help, the version or completions.
func printed(t *testing.T, args ...string) string {
	t.Helper()
	parser, err := newParser(new(cli))
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	exited := false
	parser.Stdout, parser.Exit = &out, func(code int) { exited = code == 0 }
	command, err := parser.Parse(args)
	if err == nil && !exited {
		err = command.Run()
	}
	if err != nil && !exited {
		t.Fatalf("%q: %v", args, err)
	}
	return out.String()
}

func TestEveryCommandHasExamplesThatParse(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.WriteFile("stoker.yaml", nil, 0o600); err != nil {
		t.Fatal(err)
	}
	parser, _ := newParser(new(cli))
	_ = kong.Visit(parser.Model.Node, func(node kong.Visitable, next kong.Next) error {
		command, ok := node.(*kong.Node)
		if !ok || command.Hidden {
			return nil
		}
		_, shown, _ := strings.Cut(printed(t, append(strings.Fields(command.Path()), "--help")...), "Examples:\n")
		count := 0
		for line := range strings.Lines(shown) {
			if end := strings.IndexAny(line, "<>#"); end >= 0 {
				line = line[:end]
			}
			if args := strings.Fields(line); len(args) > 0 {
				count++
				if _, parsed, err := parseArgs(t, args[1:]...); err != nil || args[0] != "stoker" || !strings.HasPrefix(parsed.Command(), command.Path()) {
					t.Errorf("the example %q of %q: %v", line, command.Path(), err)
				}
			}
		}
		if count == 0 {
			t.Errorf("%q has no example", command.Path())
		}
		return next(nil)
	})
}

func TestHelpGroupsFlags(t *testing.T) {
	_, routing, _ := strings.Cut(printed(t, "serve", "--help"), "\nRouting:\n")
	if routing, _, _ = strings.Cut(routing, "\n\n"); !strings.Contains(routing, "--policy") || strings.Contains(routing, "--listen") {
		t.Errorf("under Routing: %s", routing)
	}
}

func TestVersionIsPrintedWhateverTheEnvironment(t *testing.T) {
	t.Setenv("STOKER_VERSION", "1.0") // As a Dockerfile might.
	t.Setenv("STOKER_CONFIG", "absent.yaml")
	version = "v1.2.3"
	defer func() { version = "" }()
	if got := printed(t, "--version"); !strings.HasPrefix(got, "stoker v1.2.3 "+runtime.Version()) {
		t.Errorf("got %q", got)
	}
	if got := printed(t, "completion", "fish"); !strings.Contains(got, "complete -c stoker") {
		t.Errorf("got %q", got)
	}
}

func TestJSONLogsSayWhatTextDoes(t *testing.T) {
	root, _, err := parseArgs(t, "serve", "--log-format", "json", "--log-level", "warn")
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	root.logger(&out).Info("hidden")
	root.logger(&out).Warn("shown", "grace", 30*time.Second, "error", errors.New("a\nb"), "url", &url.URL{Scheme: "http", Host: "a"}, "count", 2)
	var got struct {
		Level, Msg, Grace, Error, URL string
		Count                         int
	}
	if err := json.Unmarshal([]byte(out.String()), &got); err != nil || got.Level != "WARN" || got.Msg != "shown" || got.Grace != "30s" || got.Error != "a\nb" || got.URL != "http://a" || got.Count != 2 {
		t.Errorf("%s: %v", &out, err)
	}
}
