package main

import (
	"fmt"
	"os"
	"regexp"
	"slices"

	"github.com/alecthomas/kong"
	"go.yaml.in/yaml/v4"

	"github.com/stoker-llm/stoker/internal/util/spelling"
	"github.com/stoker-llm/stoker/internal/util/textfile"
	"github.com/stoker-llm/stoker/internal/util/yamlfile"
)

const (
	maxConfigBytes = 1 << 20
	// maxValueBytes also bounds the work that many aliases of one value can make.
	maxValueBytes = 4 << 10
)

// notInFiles are the flags that only make sense on a command line.
var notInFiles = []string{"help", "version", "config"}

// BeforeResolve is kong's hook between reading the variables and applying the
// command line, which is where the values of --config belong.
func (c *cli) BeforeResolve(command *kong.Context) error {
	flags := command.Flags()
	path := command.FlagValue(flagNamed(flags, "config")).(string)
	// The commands for shells take no settings, and must work whatever STOKER_CONFIG holds.
	if selected := command.Selected(); path == "" || selected == nil || selected.Hidden || selected.Name == "completion" {
		return nil
	}
	text, err := textfile.Read(path, maxConfigBytes)
	if err != nil {
		return fmt.Errorf("--config: %w", err)
	}
	c.configured, err = applyConfig(command, path, text)
	return err
}

// origins maps the flags that a file has set, such as --listen, to their FILE:LINE.
type origins map[string]string

var leadingFlag = regexp.MustCompile(`^--[a-z0-9-]+`)

// locate puts the file and line before a command's error, if that starts with a flag that the file has set.
func (o origins) locate(err error) error {
	if err == nil {
		return nil
	}
	if origin, ok := o[leadingFlag.FindString(err.Error())]; ok {
		return fmt.Errorf("%s: %w", origin, err)
	}
	return err
}

// A configFile is a file of flags, as one command reads it.
type configFile struct {
	yamlfile.File
	running *kong.Node
	// settings holds the entries for the running command, outer sections first.
	settings []setting
}

type setting struct {
	flag       *kong.Flag
	key, value *yaml.Node
}

// applyConfig sets the flags that text has and that neither the command line nor a variable does.
func applyConfig(command *kong.Context, path, text string) (origins, error) {
	f := configFile{File: yamlfile.File{Path: path}, running: command.Selected()}
	top, err := f.Parse(text)
	if err == nil && top != nil {
		err = f.collect(top, command.Model.Node)
	}
	if err != nil {
		return nil, err
	}
	set := origins{}
	for _, s := range f.settings {
		value, err := f.decode(s)
		if err != nil {
			return nil, err
		}
		if !given(command, s.flag) {
			s.flag.Apply(value)
			set["--"+s.flag.Name] = fmt.Sprintf("%s:%d", path, s.key.Line)
		}
	}
	return set, nil
}

// given reports whether the command line or a variable sets the flag.
func given(command *kong.Context, flag *kong.Flag) bool {
	return slices.ContainsFunc(command.Path, func(p *kong.Path) bool { return p.Flag == flag }) ||
		slices.ContainsFunc(flag.Envs, func(name string) bool { _, ok := os.LookupEnv(name); return ok })
}

// collect checks the keys of a command's section, or of the top level, and keeps what is for the running command.
func (f *configFile) collect(section *yaml.Node, command *kong.Node) error {
	if section.Kind != yaml.MappingNode {
		return f.ErrorAt(section.Line, "want lines of the form NAME: VALUE, with a space after the colon")
	}
	// Outer sections hold any flag of the running command, so that a file for one command needs no sections.
	owner, applies := command, false
	for node := f.running; node != nil; node = node.Parent {
		if node == command {
			owner, applies = f.running, true
		}
	}
	flags := fileFlags(owner)
	if !applies {
		flags = append(flags, flagsBelow(command)...)
	}
	var inner []func() error
	lines := map[string]int{}
	for pair := range slices.Chunk(section.Content, 2) {
		key, value := yamlfile.Dealias(pair[0]), yamlfile.Dealias(pair[1])
		flag, child := flagNamed(flags, key.Value), childNamed(command, key.Value)
		switch {
		case flag == nil && child == nil:
			return f.unknownKey(key, command, flags)
		case lines[key.Value] != 0:
			return f.ErrorAt(key.Line, "%s is already set on line %d", key.Value, lines[key.Value])
		// "store" is both a command and a flag of ctl.
		case child != nil && (flag == nil || value.Kind == yaml.MappingNode || yamlfile.IsEmpty(value)):
			if !yamlfile.IsEmpty(value) {
				inner = append(inner, func() error { return f.collect(value, child) })
			}
		case applies:
			f.settings = append(f.settings, setting{flag, key, value})
		}
		lines[key.Value] = key.Line
	}
	for _, collect := range inner {
		if err := collect(); err != nil {
			return err
		}
	}
	return nil
}

// unknownKey names the nearest known key. It quotes only a key that is plainly a name, since a stray secret can land in a key's place.
func (f *configFile) unknownKey(key *yaml.Node, command *kong.Node, flags []*kong.Flag) error {
	var names []string
	for _, flag := range flags {
		names = append(names, flag.Name)
	}
	for _, child := range visibleChildren(command) {
		names = append(names, child.Name)
	}
	nearest, alike := spelling.Nearest(key.Value, names)
	if slices.Contains(notInFiles, key.Value) {
		return f.ErrorAt(key.Line, "--%s cannot be set in a file", key.Value)
	}
	if other := commandWith(command, key.Value); other != nil {
		return f.ErrorAt(key.Line, "unknown key %q for %s; the nearest known one is %s. If it is for %s, put it in a section of that name", key.Value, f.running.Path(), nearest, other.Name)
	}
	if alike {
		return f.ErrorAt(key.Line, "unknown key %.64q; did you mean %s?", key.Value, nearest)
	}
	return f.ErrorAt(key.Line, "unknown key; the nearest known one is %s", nearest)
}

// fileFlags returns the flags that a file may give a command, its parents' too.
func fileFlags(command *kong.Node) []*kong.Flag {
	return slices.DeleteFunc(slices.Concat(command.AllFlags(false)...), func(flag *kong.Flag) bool { return slices.Contains(notInFiles, flag.Name) })
}

// flagsBelow returns the flags of a command's subcommands.
func flagsBelow(command *kong.Node) (flags []*kong.Flag) {
	for _, child := range command.Children {
		flags = slices.Concat(flags, child.Flags, flagsBelow(child))
	}
	return flags
}

// commandWith returns the first command below parent that has the flag, or nil.
func commandWith(parent *kong.Node, flag string) *kong.Node {
	for _, child := range parent.Children {
		if flagNamed(slices.Concat(child.Flags, flagsBelow(child)), flag) != nil {
			return child
		}
	}
	return nil
}
