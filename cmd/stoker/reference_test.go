package main_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

var update = flag.Bool("update", false, "write the generated pages in docs/reference")

const regenerate = "go test ./cmd/stoker -run TestReferenceIsCurrent -update"

func TestReferenceIsCurrent(t *testing.T) {
	t.Parallel()
	for name, generate := range map[string]func(*testing.T) string{"flags.md": flagsPage, "metrics.md": metricsPage} {
		t.Run(name, func(t *testing.T) {
			path, want := filepath.Join(testenv.Root(t), "docs", "reference", name), generate(t)
			if *update && !t.Failed() {
				if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
					t.Fatal(err)
				}
			}
			if got, err := os.ReadFile(path); err != nil || string(got) != want {
				t.Errorf("docs/reference/%s is out of date; run: %s", name, regenerate)
			}
		})
	}
}

// item is one line of a list. The note, if any, goes in parentheses after the name.
func item(name, note, meaning string) string {
	if note != "" {
		name += " (" + note + ")"
	}
	return "- " + name + ": " + meaning + "\n"
}

// code sets each word as code, with commas between them.
func code(words ...string) string {
	if len(words) == 0 || words[0] == "" {
		return ""
	}
	return "`" + strings.Join(words, "`, `") + "`"
}

// flagsPage lists a flag that is the same in several commands once, under a heading that names them.
func flagsPage(t *testing.T) string {
	nodes := slices.DeleteFunc(commands(t), func(node *kong.Node) bool { return node.Hidden })
	users := map[string][]string{}
	for _, node := range nodes {
		for _, line := range flagItems(node) {
			users[line] = append(users[line], node.Path())
		}
	}

	page := "# Flags\n\nThis page is generated. Defaults are in parentheses. " +
		"A command also takes the [shared flags](#shared-flags) whose heading names it.\n\n" +
		"Unless its entry says otherwise, a flag can also be set by a variable, as `STOKER_MAX_BODY` sets `--max-body`.\n"
	var groups []string
	shared := map[string]string{}
	for _, node := range nodes {
		var own string
		for _, argument := range node.Positional {
			own += item(code(argument.Summary()), argument.Default, argument.Help)
		}
		for _, line := range flagItems(node) {
			if len(users[line]) == 1 {
				own += line
				continue
			}
			group := strings.Join(users[line], ", ")
			if shared[group] == "" {
				groups = append(groups, group)
			}
			if users[line][0] == node.Path() {
				shared[group] += line
			}
		}
		if node.Parent == nil {
			page += "\n## Every command\n"
		} else {
			page += fmt.Sprintf("\n%s %s\n\n%s\n", strings.Repeat("#", node.Depth()+2), node.Path(), node.Help)
		}
		if own != "" {
			page += "\n" + own
		}
	}
	page += "\n## Shared flags\n"
	for _, group := range groups {
		page += "\n### " + group + "\n\n" + shared[group]
	}
	return page
}

func flagItems(node *kong.Node) (items []string) {
	for _, flag := range node.Flags {
		if flag.Hidden || flag.Name == "help" {
			continue
		}
		usage, help := "--"+flag.Name, flag.Help
		if flag.PlaceHolder != "" {
			usage += " " + flag.PlaceHolder
		}
		forms := []string{usage}
		if negated := negation(flag); negated == "no-"+flag.Name {
			forms[0] = "--[no-]" + flag.Name
		} else if negated != "" {
			forms = append(forms, "--"+negated)
		}
		usual := "STOKER_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if names := variables(flag); len(names) == 0 {
			help += " It has no variable."
		} else if !slices.Contains(names, usual) {
			help += " Its variable is " + code(names...) + "."
		}
		fallback := flag.Default
		if flag.Required {
			fallback = "required"
		}
		items = append(items, item(code(forms...), fallback, help))
	}
	return items
}

// metricItem leaves out a type that the name implies.
func metricItem(m metric) string {
	name, kind, implied := m.name, m.kind, "gauge"
	if strings.HasSuffix(name, "_total") {
		implied = "counter"
	}
	if kind == implied {
		kind = ""
	}
	if len(m.labels) > 0 {
		name += "{" + strings.Join(m.labels, ",") + "}"
	}
	return item(code(name), kind, m.help)
}

// metricsPage lists a metric that several processes export once.
func metricsPage(t *testing.T) string {
	running := deploy(t)
	var metrics []metric
	exporters, exported := map[string][]string{}, map[string]bool{}
	for _, name := range []string{"router", "agent", "store"} {
		for _, m := range running.metrics(running.processes()[name]) {
			line := metricItem(m)
			if exporters[line] == nil {
				metrics = append(metrics, m)
			}
			exporters[line], exported[m.name] = append(exporters[line], name), true
		}
	}
	// A registry does not show a metric until it has a series.
	metricName := regexp.MustCompile(`^stoker_\w*[a-z]$`)
	for _, text := range literals(t) {
		if metricName.MatchString(text) && !exported[text] {
			t.Errorf("no process exports %s; make deploy give it a series", text)
		}
	}

	var sections []string
	lists := map[string][]metric{}
	for _, m := range metrics {
		section := strings.Join(exporters[metricItem(m)], " and ")
		if lists[section] == nil {
			sections = append(sections, section)
		}
		lists[section] = append(lists[section], m)
	}
	slices.SortStableFunc(sections, func(a, b string) int { return strings.Count(a, " ") - strings.Count(b, " ") })
	page := "# Metrics\n\nRouters and stores serve these Prometheus metrics at `/metrics` on their admin ports, and agents on their `--listen` address. " +
		"This page is generated.\n\n" +
		"Labels are in braces. Unless marked, a name that ends in `_total` is a counter, and any other is a gauge. " +
		"A metric is absent while its feature is off or its labels have no value.\n"
	for _, section := range sections {
		page += "\n## " + strings.ToUpper(section[:1]) + section[1:] + "\n\n"
		for _, m := range lists[section] {
			page += metricItem(m)
		}
	}
	return page
}
