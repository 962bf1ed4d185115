package main

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"github.com/alecthomas/kong"
	"go.yaml.in/yaml/v4"

	"github.com/stoker-llm/stoker/internal/util/yamlfile"

	"github.com/stoker-llm/stoker/internal/fleet/discovery"
)

// decode reads a setting as the command line would read each of its values.
func (f *configFile) decode(s setting) (reflect.Value, error) {
	target := reflect.New(s.flag.Target.Type()).Elem()
	items := []*yaml.Node{s.value}
	if s.value.Kind == yaml.SequenceNode && s.flag.IsCumulative() {
		items = s.value.Content
	}
	for i, item := range items {
		// YAML would make two keys of [KEY,pin], and the second is easy to guess.
		if i > 0 && s.flag.Tag.Sep == -1 && item.Style == 0 && item.Line == items[i-1].Line && item.Column == items[i-1].Column+len([]rune(items[i-1].Value))+1 {
			return target, f.ErrorAt(item.Line, "%s: a comma inside [ ] ends a value; put quotes around each", s.flag.Name)
		}
		if err := decodeItem(s.flag, yamlfile.Dealias(item), target); err != nil {
			return target, f.ErrorAt(item.Line, "%s: %w", s.flag.Name, err)
		}
	}
	return target, nil
}

var (
	variable = regexp.MustCompile(`^\$[A-Z_]+$|\$\{\w+[^}]*\}|\$\([A-Z_]+\)`)
	// plainValue matches what can be quoted back: one short word, which no stray line has been folded into.
	plainValue = regexp.MustCompile(`^[\w.,+-]{1,16}$`)
)

func decodeItem(flag *kong.Flag, item *yaml.Node, target reflect.Value) error {
	text := strings.TrimSpace(item.Value)
	switch {
	case item.Kind == yaml.SequenceNode:
		return errors.New("want one value, not a list")
	case item.Kind != yaml.ScalarNode:
		return errors.New("want a value as on the command line, not keys and values")
	case item.Style&yaml.TaggedStyle != 0 && item.Tag != "!!str":
		return errors.New("put quotes around a value that starts with an exclamation mark")
	case yamlfile.IsEmpty(item): // Skipping it would let a template's unset variable switch the API keys off.
		return errors.New("the value is missing; put quotes around one that starts with # or &")
	case len(text) > maxValueBytes:
		return fmt.Errorf("the value is longer than %d bytes", maxValueBytes)
	case strings.ContainsRune(text, unicode.ReplacementChar):
		return errors.New("this is not text; save the file as UTF-8")
	case variable.MatchString(text):
		return errors.New("variables are not expanded in this file; set the flag's own STOKER_ variable")
	case flag.Enum != "" && !flag.IsCumulative() && !flag.EnumMap()[text]:
		return fmt.Errorf("want one of %s", strings.TrimPrefix(strings.Join(flag.EnumSlice(), ", "), ", "))
	}
	if flag.Name == "worker" && flag.IsCumulative() { // The command would refuse it too, but knows only the line of the list.
		for _, spec := range words([]string{text}) {
			if _, err := discovery.ParseEntry(spec); err != nil {
				return err
			}
		}
	}
	// Helm writes a large whole number as 1.5e+06.
	if n, err := strconv.ParseFloat(text, 64); err == nil && target.CanInt() && strings.ContainsAny(text, ".e") {
		text = strconv.FormatFloat(n, 'f', -1, 64)
	}
	err := flag.Mapper.Decode(&kong.DecodeContext{Value: flag.Value, Scan: kong.ScanAsType(kong.FlagValueToken, text)}, target)
	if err != nil && !plainValue.MatchString(text) {
		return errors.New("this is not a value that the flag takes; see --help")
	}
	return err
}
