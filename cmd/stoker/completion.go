package main

import (
	"embed"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/stoker-llm/stoker/internal/route"
)

//go:embed completion
var completionScripts embed.FS

type completionCommand struct {
	Shell string `arg:"" enum:"bash,zsh,fish" help:"bash, zsh or fish."`
}

func (c *completionCommand) Run(app *kong.Kong) error {
	script, err := completionScripts.ReadFile("completion/stoker." + c.Shell)
	if err == nil {
		_, err = app.Stdout.Write(script)
	}
	return err
}

// completeCommand answers the scripts, so that they never fall behind the flags.
type completeCommand struct {
	// Words follow "stoker" on the line, up to the one being typed, which may be empty.
	Words []string `arg:"" optional:""`
}

func (c *completeCommand) Run(app *kong.Kong) error {
	for _, line := range complete(app.Model.Node, c.Words) {
		if _, err := fmt.Fprintln(app.Stdout, line); err != nil {
			return err
		}
	}
	return nil
}

// completeFiles, as the only candidate, asks the shell to offer its own file names.
const completeFiles = ":files"

// complete returns what the last word could become. A tab and a description may follow each.
func complete(command *kong.Node, words []string) []string {
	if len(words) == 0 {
		return nil
	}
	var awaiting *kong.Flag // Its value is the next word.
	position := 0
	flag := func(word string) *kong.Flag {
		return flagNamed(slices.Concat(command.AllFlags(true)...), strings.TrimPrefix(word, "--"))
	}
	for _, word := range words[:len(words)-1] {
		switch child := childNamed(command, word); {
		case awaiting != nil:
			awaiting = nil
		case strings.HasPrefix(word, "-"):
			if f := flag(word); f != nil && !f.IsBool() {
				awaiting = f
			}
		case child != nil:
			command = child
		default:
			position++
		}
	}
	word := words[len(words)-1]
	name, _, assigned := strings.Cut(word, "=")
	var candidates []string
	switch {
	case awaiting != nil:
		candidates = completeValue(awaiting.Value, "", word)
	case assigned && strings.HasPrefix(word, "--") && flag(name) != nil:
		candidates = completeValue(flag(name).Value, name+"=", word)
	case strings.HasPrefix(word, "-") || position >= len(command.Positional) && len(command.Children) == 0:
		candidates = completeFlags(command)
	case position < len(command.Positional):
		candidates = completeValue(command.Positional[position], "", word)
	default:
		for _, child := range visibleChildren(command) {
			candidates = append(candidates, describe(child.Name, child.Help))
		}
	}
	return slices.DeleteFunc(candidates, func(c string) bool { return c != completeFiles && !strings.HasPrefix(c, word) })
}

func completeFlags(command *kong.Node) (candidates []string) {
	for _, flag := range slices.Concat(command.AllFlags(true)...) {
		candidates = append(candidates, describe("--"+flag.Name, flag.Help))
		if flag.Tag.Negatable != "" {
			candidates = append(candidates, describe("--no-"+flag.Name, "The opposite of --"+flag.Name))
		}
	}
	return candidates
}

func describe(candidate, help string) string {
	sentence, _, _ := strings.Cut(help, ". ")
	return candidate + "\t" + strings.TrimSuffix(sentence, ".")
}

// choices holds, by name, the values of the flags and arguments that kong has no enum for.
var choices = map[string][]string{
	"log-level": {"debug", "info", "warn", "error"},
	"policy":    route.Policies(),
	"eviction":  {"learned", "lru"},
	"profile":   {"reference", "dynamo-mocker"},
	"workload":  {"chat", "agents", "rag", "hot-prefix", "no-reuse"},
	"tier":      {"device", "host", "disk"},
}

var pathPlaceholder = regexp.MustCompile(`FILE|DIR|PATH`)

// completeValue returns the values that could follow prefix in word.
func completeValue(value *kong.Value, prefix, word string) (candidates []string) {
	if value.Name == "request" || value.Flag != nil && pathPlaceholder.MatchString(value.Flag.PlaceHolder) {
		return []string{completeFiles}
	}
	values := choices[value.Name]
	if value.Enum != "" {
		values = value.EnumSlice()
	}
	if comma := strings.LastIndexByte(word, ','); comma >= 0 && value.IsSlice() {
		prefix = word[:comma+1]
	}
	for _, v := range values {
		if v != "" {
			candidates = append(candidates, prefix+v)
		}
	}
	return candidates
}
