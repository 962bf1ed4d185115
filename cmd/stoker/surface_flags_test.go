package main_test

import (
	"encoding"
	"os/exec"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	stoker "github.com/stoker-llm/stoker/cmd/stoker"
	"github.com/stoker-llm/stoker/internal/engine"
)

// commands returns the program itself and then each of its commands, a parent before its children.
func commands(t *testing.T) []*kong.Node {
	grammar, err := stoker.Grammar()
	if err != nil {
		t.Fatal(err)
	}
	var walk func(*kong.Node) []*kong.Node
	walk = func(node *kong.Node) []*kong.Node {
		nodes := []*kong.Node{node}
		for _, child := range node.Children {
			nodes = append(nodes, walk(child)...)
		}
		return nodes
	}
	return walk(grammar.Node)
}

// spellings returns each command under every way to type it, aliases included.
func spellings(t *testing.T) map[string]*kong.Node {
	all := map[string]*kong.Node{}
	var walk func(prefix string, node *kong.Node)
	walk = func(prefix string, node *kong.Node) {
		for _, name := range append([]string{node.Name}, node.Aliases...) {
			all[prefix+name] = node
			for _, child := range node.Children {
				walk(prefix+name+" ", child)
			}
		}
	}
	walk("", commands(t)[0])
	return all
}

func findCommands(s *survey) {
	for path, command := range spellings(s.T) {
		s.add("%s", path)
		for i, argument := range command.Positional {
			s.add("%s takes argument %d", path, i+1)
			if !argument.Required {
				s.add("%s can do without argument %d", path, i+1)
			}
		}
	}
}

// findFlags lists inherited flags under each command, so that a flag may move up to a parent.
func findFlags(s *survey) {
	for path, command := range spellings(s.T) {
		for _, flag := range slices.Concat(command.AllFlags(false)...) {
			prefix := path + " --"
			for _, name := range append([]string{flag.Name}, flag.Aliases...) {
				s.add("%s%s", prefix, name)
			}
			if flag.Short != 0 {
				s.add("%s -%c", path, flag.Short)
			}
			if negated := negation(flag); negated != "" {
				s.add("%s%s", prefix, negated)
			}
			for _, variable := range variables(flag) {
				s.add("%s%s from %s", prefix, flag.Name, variable)
			}
			if flag.IsBool() {
				s.add("%s%s is a switch", prefix, flag.Name)
			}
			if flag.IsCumulative() {
				s.add("%s%s is repeatable", prefix, flag.Name)
			}
		}
	}
}

// negation returns the name that switches a flag off, or "".
func negation(flag *kong.Flag) string {
	if flag.Tag.Negatable == "_" {
		return "no-" + flag.Name
	}
	return flag.Tag.Negatable
}

func variables(flag *kong.Flag) []string {
	return slices.DeleteFunc(slices.Clone(flag.Envs), func(name string) bool { return name == "-" })
}

// findValues lists the words that a flag or an argument chooses from.
func findValues(s *survey) {
	for path, command := range spellings(s.T) {
		values := slices.Clone(command.Positional)
		for _, flag := range command.Flags {
			values = append(values, flag.Value)
		}
		for _, value := range values {
			name := path + " " + value.ShortSummary()
			for _, choice := range choices(s, name, value) {
				if choice != "" {
					s.add("%s %s", name, choice)
				}
			}
		}
	}
}

// choices returns an enum's words. Where kong has no list, it tries the released words and those of the help.
func choices(s *survey, name string, value *kong.Value) []string {
	if value.Enum != "" {
		return value.EnumSlice()
	}
	words := regexp.MustCompile(word).FindAllString(value.Help, -1)
	for _, item := range s.released {
		if choice, ok := strings.CutPrefix(item, name+" "); ok {
			words = append(words, choice)
		}
	}
	slices.Sort(words)
	return slices.DeleteFunc(slices.Compact(words), func(choice string) bool {
		if parser, ok := reflect.New(value.Target.Type()).Interface().(encoding.TextUnmarshaler); ok {
			return parser.UnmarshalText([]byte(choice)) != nil
		}
		if name == "stoker sim --policy" || name == "stoker sim --workload" || name == "stoker sim --profile" {
			return exec.Command(string(s.program), "sim", "--requests=1", "--workload=chat", "--"+value.Name+"="+choice).Run() != nil
		}
		if name == "stoker mock --profile" { // With a good profile, it gets as far as the bad address.
			out, _ := exec.Command(string(s.program), "mock", "--profile="+choice, "--listen=127.0.0.1:x").CombinedOutput()
			return !strings.Contains(string(out), "--listen")
		}
		return true
	})
}

// findOverrides lists each override of a worker's SPEC, with the forms of value that it takes.
func findOverrides(s *survey) {
	forms := []string{"off", "set", "count", "64", "2M", "127.0.0.1:5557", "tcp://127.0.0.1:5557", "bind:tcp://127.0.0.1:5557", "ipc:///run/events", "http://127.0.0.1:8000"}
	takes := func(key, value string) bool {
		_, err := engine.ParseSpec("127.0.0.1:8000," + key + "=" + value)
		return err == nil
	}
	for _, key := range s.candidates(word) {
		if takes(key, "any text") {
			s.add("%s=TEXT", key)
		}
		for _, value := range forms {
			// A form means nothing to an override that takes any text, nor a word to one that takes any host.
			special := !takes(key, "any text") && (strings.Contains(value, ":") || !takes(key, "any-host"))
			if takes(key, value) && (special || slices.Contains(s.released, key+"="+value)) {
				s.add("%s=%s", key, value)
			}
		}
	}
}
