package rules

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"go.yaml.in/yaml/v4"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/util/spelling"
	"github.com/stoker-llm/stoker/internal/util/yamlfile"
)

const (
	maxFileBytes = 1 << 20
	maxNameBytes = 256
	// maxEntries bounds the models, and the aliases.
	maxEntries = 4096
	// maxClasses is small, since each class multiplies the series of metrics.
	maxClasses = 64
	// maxTargets bounds the models of one alias, those that it has through others included.
	maxTargets   = 16
	maxWeight    = 1_000_000
	maxObjective = 24 * time.Hour
)

// A parser fills in rules. It takes names as they are written, so 3.10 and no are not a number and a boolean.
type parser struct {
	yamlfile.File
	rules
	// written has the aliases as the file gives them, where a target may be another alias.
	written map[string][]writtenTarget
	order   []string
}

type writtenTarget struct {
	name   string
	weight float64
	line   int
}

// parse reads a file's text. An error names the path, and the line if there is one.
func parse(path, text string) (*rules, error) {
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileBytes>>20)
	}
	p := &parser{File: yamlfile.File{Path: path}, written: map[string][]writtenTarget{}, rules: rules{
		terms:      route.Rules{Models: map[string]route.Terms{}, Classes: map[string]route.Terms{}},
		priorities: map[string]int{}, aliases: map[string]*Alias{},
	}}
	top, err := p.Parse(text)
	if err == nil && top != nil {
		err = p.each(top, "the file", maxEntries, p.section)
	}
	if err != nil {
		return nil, err
	}
	for _, name := range p.order {
		if _, err := p.flatten([]string{name}); err != nil {
			return nil, err
		}
	}
	return &p.rules, nil
}

// each visits the entries of a mapping, which may be left empty.
func (p *parser) each(node *yaml.Node, what string, limit int, visit func(key, value *yaml.Node) error) error {
	if node.Kind != yaml.MappingNode && !yamlfile.IsEmpty(node) {
		return p.ErrorAt(node.Line, "%s must hold entries of the form NAME: VALUE, with a space after the colon and no dash before the name", what)
	}
	lines := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		key := yamlfile.Dealias(pair[0])
		switch {
		case key.Kind != yaml.ScalarNode:
			return p.ErrorAt(key.Line, "want a name here; put quotes around one that starts with a sign")
		case key.ShortTag() == "!!merge":
			return p.ErrorAt(key.Line, "merging with << is not supported; write the entries out")
		case lines[key.Value] != 0:
			return p.ErrorAt(pair[0].Line, "%.64q is already on line %d", key.Value, lines[key.Value])
		case len(lines) == limit:
			return p.ErrorAt(key.Line, "%s has more than %d entries", what, limit)
		}
		lines[key.Value] = pair[0].Line
		if err := visit(key, yamlfile.Dealias(pair[1])); err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) section(key, value *yaml.Node) error {
	switch key.Value {
	case "models":
		return p.each(value, key.Value, maxEntries, p.model)
	case "classes":
		return p.each(value, key.Value, maxClasses, p.class)
	case "aliases":
		return p.each(value, key.Value, maxEntries, p.alias)
	}
	return p.unknown(key, "models", "classes", "aliases")
}

// unknown quotes only a key that is plainly a name, since a file of secrets may have been given by mistake.
func (p *parser) unknown(key *yaml.Node, known ...string) error {
	nearest, alike := spelling.Nearest(key.Value, known)
	switch before, _, found := strings.Cut(key.Value, ":"); {
	case found && slices.Contains(known, before):
		return p.ErrorAt(key.Line, "put a space after the colon of %s", before)
	case alike:
		return p.ErrorAt(key.Line, "unknown key %.64q; did you mean %s?", key.Value, nearest)
	case len(key.Value) <= 16 && !strings.ContainsFunc(key.Value, unicode.IsDigit):
		return p.ErrorAt(key.Line, "unknown key %q; the keys here are %s", key.Value, strings.Join(known, ", "))
	}
	return p.ErrorAt(key.Line, "unknown key; the keys here are %s", strings.Join(known, ", "))
}

func (p *parser) checkName(node *yaml.Node) error {
	name, quoted := node.Value, node.Style&(yaml.SingleQuotedStyle|yaml.DoubleQuotedStyle) != 0
	switch {
	case name == "" || len(name) > maxNameBytes:
		return p.ErrorAt(node.Line, "a model's name has 1 to %d bytes", maxNameBytes)
	case strings.ContainsRune(name, unicode.ReplacementChar):
		return p.ErrorAt(node.Line, "this is not text; save the file as UTF-8")
	case strings.Trim(name, " ") != name:
		return p.ErrorAt(node.Line, "the name %.64q has a space at one end", name)
	case strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) }):
		return p.ErrorAt(node.Line, "the name %.64q holds an invisible character", name)
	case strings.ContainsAny(name, "“”‘’"):
		return p.ErrorAt(node.Line, "the name %.64q holds a curly quotation mark; use straight ones", name)
	case !quoted && strings.ContainsAny(name, " ,"):
		return p.ErrorAt(node.Line, "%.64q is not one name; put it in quotes if it is, and write weights as {a: 90, b: 10}", name)
	}
	return nil
}

func (p *parser) model(name, settings *yaml.Node) error {
	if err := p.checkName(name); err != nil {
		return err
	}
	var terms route.Terms
	err := p.each(settings, fmt.Sprintf("the model %q", name.Value), maxEntries, func(key, value *yaml.Node) error {
		return p.objective(&terms, key, value)
	})
	p.terms.Models[name.Value] = terms
	return err
}

func (p *parser) class(name, settings *yaml.Node) error {
	if !access.IsClassName(name.Value) {
		return p.ErrorAt(name.Line, "a class's name has %s", access.ClassNames)
	}
	if name.Value == "none" {
		return p.ErrorAt(name.Line, "no class can be called none, as metrics use that word for requests that have no class")
	}
	var terms route.Terms
	var priority int
	err := p.each(settings, fmt.Sprintf("the class %q", name.Value), maxEntries, func(key, value *yaml.Node) error {
		if key.Value != "priority" {
			return p.objective(&terms, key, value, "priority")
		}
		number, err := strconv.ParseFloat(value.Value, 64)
		if priority = int(number); err != nil || math.Abs(number) > MaxPriority || float64(priority) != number {
			return p.ErrorAt(key.Line, "priority is %.40q; it must be a whole number from %d to %d", value.Value, -MaxPriority, MaxPriority)
		}
		return nil
	})
	p.terms.Classes[name.Value], p.priorities[name.Value] = terms, priority
	return err
}

// objective sets one of the terms. Others are the further keys that could have been meant.
func (p *parser) objective(terms *route.Terms, key, value *yaml.Node, others ...string) error {
	limit, err := time.ParseDuration(value.Value)
	switch key.Value {
	case "slo-ttft":
		terms.TTFT = &limit
	case "slo-itl":
		terms.ITL = &limit
	default:
		return p.unknown(key, append(others, "slo-ttft", "slo-itl")...)
	}
	if err != nil || limit < 0 || limit > maxObjective {
		return p.ErrorAt(key.Line, "%s is %.40q; it must be a time with a unit, such as 10s or 50ms, of at most 24h, or 0 for no limit", key.Value, value.Value)
	}
	return nil
}

func (p *parser) alias(name, value *yaml.Node) error {
	if err := p.checkName(name); err != nil {
		return err
	}
	p.order = append(p.order, name.Value)
	switch {
	case value.Kind == yaml.MappingNode:
		return p.weights(name, value)
	case value.Kind != yaml.ScalarNode || yamlfile.IsEmpty(value):
		return p.ErrorAt(name.Line, "the alias %q needs a model's name, or weights such as {a: 90, b: 10}", name.Value)
	case value.Value == name.Value:
		return p.ErrorAt(name.Line, "the aliases form a cycle: %s -> %[1]s", name.Value)
	}
	p.written[name.Value] = []writtenTarget{{value.Value, 1, name.Line}}
	return p.checkName(value)
}

func (p *parser) weights(alias, weights *yaml.Node) error {
	var targets []writtenTarget
	sum := 0.0
	err := p.each(weights, fmt.Sprintf("the alias %q", alias.Value), maxTargets, func(name, value *yaml.Node) error {
		weight, err := strconv.ParseFloat(value.Value, 64)
		switch {
		case yamlfile.IsEmpty(value):
			return p.ErrorAt(name.Line, "%.64q has no weight; write NAME: NUMBER, with a space after the colon and a point for decimals", name.Value)
		case err != nil || !(weight >= 0 && weight <= maxWeight):
			return p.ErrorAt(name.Line, "the weight of %.64q is %.40q; it must be a plain number from 0 to %d", name.Value, value.Value, maxWeight)
		}
		targets, sum = append(targets, writtenTarget{name.Value, weight, name.Line}), sum+weight
		return p.checkName(name)
	})
	if err == nil && sum == 0 {
		return p.ErrorAt(alias.Line, "the alias %q needs a weight above 0", alias.Value)
	}
	for i := range targets {
		targets[i].weight /= sum
	}
	p.written[alias.Value] = targets
	return err
}

// flatten gives the last alias of a chain its models. Among its own weights, an alias's name stands for the model of that name.
func (p *parser) flatten(chain []string) (*Alias, error) {
	name := chain[len(chain)-1]
	if done := p.aliases[name]; done != nil {
		return done, nil
	}
	shares := map[string]float64{}
	for _, t := range p.written[name] {
		switch first := slices.Index(chain, t.name); {
		case t.name == name || p.written[t.name] == nil:
			shares[t.name] += t.weight
		case first >= 0:
			return nil, p.ErrorAt(t.line, "the aliases form a cycle: %.400s -> %s", strings.Join(chain[first:], " -> "), t.name)
		default:
			inner, err := p.flatten(append(chain, t.name))
			if err != nil {
				return nil, err
			}
			for _, u := range inner.split {
				shares[u.model] += t.weight * u.share
			}
		}
		if len(shares) > maxTargets {
			return nil, p.ErrorAt(t.line, "the alias %q stands for more than %d models", name, maxTargets)
		}
	}
	a := &Alias{Name: name}
	for _, model := range sorted(shares) {
		a.split = append(a.split, newTarget(model, shares[model]))
	}
	slices.SortStableFunc(a.split, func(x, y *target) int { return cmp.Compare(y.share, x.share) })
	p.aliases[name] = a
	return a, nil
}
