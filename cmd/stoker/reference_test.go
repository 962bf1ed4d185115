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

func row(cells ...string) string {
	for i, cell := range cells {
		cells[i] = strings.ReplaceAll(cell, "|", `\|`)
	}
	return "| " + strings.Join(cells, " | ") + " |\n"
}

// code sets each word as code, with commas between them.
func code(words ...string) string {
	if len(words) == 0 || words[0] == "" {
		return ""
	}
	return "`" + strings.Join(words, "`, `") + "`"
}

// flagsPage gives a flag that is the same in several commands one row, under a heading that names them.
func flagsPage(t *testing.T) string {
	nodes := slices.DeleteFunc(commands(t), func(node *kong.Node) bool { return node.Hidden })
	users := map[string][]string{}
	for _, node := range nodes {
		for _, line := range flagRows(node) {
			users[line] = append(users[line], node.Path())
		}
	}

	page := "# Flags\n\nThese are Stoker's commands and their flags. The page is generated from the program by `" + regenerate + "`.\n\n" +
		"Unless its row says otherwise, a flag can also be set by a variable: `STOKER_` and its name in capitals, as `STOKER_MAX_BODY` for `--max-body`.\n"
	const head = "\n| Flag | Default | Meaning |\n|---|---|---|\n"
	var groups []string
	shared := map[string]string{}
	for _, node := range nodes {
		var own string
		var links []string
		for _, argument := range node.Positional {
			own += row(code(argument.Summary()), code(argument.Default), argument.Help)
		}
		for _, line := range flagRows(node) {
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
			link := fmt.Sprintf("[%s](#%s)", group, strings.NewReplacer(",", "", "(", "", ")", "", " ", "-").Replace(group))
			if !slices.Contains(links, link) {
				links = append(links, link)
			}
		}
		if node.Parent == nil {
			page += "\n## Every command\n"
		} else {
			page += fmt.Sprintf("\n%s %s\n\n%s", strings.Repeat("#", node.Depth()+2), node.Path(), node.Help)
			if len(links) > 0 {
				page += " Shared flags: " + strings.Join(links, "; ") + "."
			}
			page += "\n"
		}
		if own != "" {
			page += head + own
		}
	}
	page += "\n## Shared flags\n"
	for _, group := range groups {
		page += "\n### " + group + "\n" + head + shared[group]
	}
	return page
}

func flagRows(node *kong.Node) (rows []string) {
	for _, flag := range node.Flags {
		if flag.Hidden || flag.Name == "help" {
			continue
		}
		usage, help := "--"+flag.Name, flag.Help
		if flag.PlaceHolder != "" {
			usage += " " + flag.PlaceHolder
		}
		forms := []string{usage}
		if negated := negation(flag); negated != "" {
			forms = append(forms, "--"+negated)
		}
		usual := "STOKER_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if names := variables(flag); len(names) == 0 {
			help += " It has no variable."
		} else if !slices.Contains(names, usual) {
			help += " Its variable is " + code(names...) + "."
		}
		fallback := code(flag.Default)
		if flag.Required {
			fallback = "Required"
		}
		rows = append(rows, row(code(forms...), fallback, help))
	}
	return rows
}

// metricsPage gives a metric that several processes export one row.
func metricsPage(t *testing.T) string {
	running := deploy(t)
	var rows []string
	exporters, exported := map[string][]string{}, map[string]bool{}
	for _, name := range []string{"router", "agent", "store"} {
		for _, m := range running.metrics(running.processes()[name]) {
			line := row(code(m.name), m.kind, code(m.labels...), m.help)
			if exporters[line] == nil {
				rows = append(rows, line)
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
	tables := map[string]string{}
	for _, line := range rows {
		section := strings.Join(exporters[line], " and ")
		if tables[section] == "" {
			sections = append(sections, section)
		}
		tables[section] += line
	}
	slices.SortStableFunc(sections, func(a, b string) int { return strings.Count(a, " ") - strings.Count(b, " ") })
	page := "# Metrics\n\nRouters and stores serve these Prometheus metrics at `/metrics` on their admin ports, and agents on their `--listen` address. " +
		"A metric is absent while its feature is off or its labels have no value. The page is generated from running processes by `" + regenerate + "`.\n"
	for _, section := range sections {
		page += "\n## " + strings.ToUpper(section[:1]) + section[1:] + "\n\n| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n" + tables[section]
	}
	return page
}
