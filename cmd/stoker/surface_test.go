package main_test

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var release = flag.Bool("release", false, "add today's surface to "+releasedFile)

// releasedFile lists what a program written against a release may rely on, an item a line.
const releasedFile = "testdata/released.txt"

// kinds holds the function that finds each kind of item, by the words that start its lines.
var kinds = map[string]func(*survey){
	"command":           findCommands,
	"flag":              findFlags,
	"value":             findValues,
	"spec":              findOverrides,
	"route":             findRoutes,
	"header":            findHeaders,
	"json admin":        func(s *survey) { findAPI(s, s.router) },
	"json store":        func(s *survey) { findAPI(s, s.store) },
	"json agent":        findAgentFields,
	"json registration": findRegistration,
	"json sim":          findSimOutput,
	"json bench":        findBenchOutput,
	"json demo":         findDemoOutput,
	"json ctl":          findCtlOutput,
	"json tokenize":     findTokenizeOutput,
	"json trace":        findTraceFields,
	"json access-log":   findAccessLogKeys,
	"metric":            findMetrics,
	"go":                findGoNames,
	"python":            findPythonNames,
}

// TestReleasedSurface fails for each released item that has gone. New items pass, until a release adds them:
//
//	go test ./cmd/stoker -run TestReleasedSurface -release
func TestReleasedSurface(t *testing.T) {
	t.Parallel()
	text, err := os.ReadFile(releasedFile)
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	released := map[string][]string{}
	kindOf := regexp.MustCompile(`^(` + strings.Join(slices.Collect(maps.Keys(kinds)), "|") + `) (.+)`)
	for _, line := range lines {
		match := kindOf.FindStringSubmatch(line)
		if match == nil {
			t.Fatalf("%s has a line of no known kind: %s", releasedFile, line)
		}
		released[match[1]] = append(released[match[1]], match[2])
	}

	running := deploy(t)
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		t.Run(kind, func(t *testing.T) {
			s := &survey{T: t, deployment: running, released: released[kind], found: map[string]bool{}}
			kinds[kind](s)
			if len(s.found) == 0 {
				t.Error("found nothing of this kind")
			}
			for _, item := range s.missing() {
				t.Errorf("released, and now gone: %s %s", kind, item)
			}
			for item := range s.found {
				lines = append(lines, kind+" "+item)
			}
		})
	}
	if *release && !t.Failed() {
		slices.Sort(lines)
		if err := os.WriteFile(releasedFile, []byte(strings.Join(slices.Compact(lines), "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}

// A survey is the search for today's items of one kind.
type survey struct {
	*testing.T
	*deployment
	released []string
	found    map[string]bool
}

func (s *survey) add(format string, args ...any) { s.found[fmt.Sprintf(format, args...)] = true }

func (s *survey) missing() []string {
	return slices.DeleteFunc(slices.Clone(s.released), func(item string) bool { return s.found[item] })
}

// candidates returns names to try on a part that cannot list what it knows. They are the pattern's
// matches in the released items and, for a release, in the product's string literals.
func (s *survey) candidates(pattern string) []string {
	text := strings.Join(s.released, "\n")
	if *release {
		text += "\n" + strings.Join(literals(s.T), "\n")
	}
	names := regexp.MustCompile(pattern).FindAllString(text, -1)
	slices.Sort(names)
	return slices.Compact(names)
}

// word matches the name of a field, an override or a value.
const word = `[a-z][a-z0-9_-]*`

// known returns the names that get another answer than a made-up name does.
func known(names []string, ask func(name string) string) []string {
	const madeUp = "no-such-name"
	unknown := ask(madeUp)
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		return ask(name) == strings.ReplaceAll(unknown, madeUp, name)
	})
}
