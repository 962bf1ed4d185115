package rules

import (
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/access"
)

// The kinds of Problem.
const (
	FileRefused  = "rules_refused"
	AliasAbsent  = "alias_absent"
	ClassMissing = "class_missing"
	RuleUnused   = "rule_unused"
)

// maxProblems bounds those of each kind that are named at once.
const maxProblems = 16

// A Problem keeps a rule from doing what it says. Text and Cure are a sentence each.
type Problem struct{ Kind, Model, Text, Cure string }

// Problems returns those that stand now. The keyring may be nil.
func (b *Book) Problems(keys *access.Keyring) (problems []Problem) {
	counts := map[string]int{}
	add := func(p Problem) {
		counts[p.Kind]++
		if counts[p.Kind] <= maxProblems {
			problems = append(problems, p)
		}
	}
	if b.files != nil {
		if err := b.files.Problem(flag); err != nil {
			add(Problem{FileRefused, "", fmt.Sprintf("The rules file cannot be used, so the last good rules stay: %v", err), "Correct the file before this router restarts, as it would not start with it."})
		}
	}
	r := b.current.Load()
	for _, name := range sorted(r.aliases) {
		split := r.aliases[name].split
		effect := "its requests get 503"
		if slices.ContainsFunc(split, func(t *target) bool { return t.share > 0 && b.available(t.model) }) {
			effect = "its other models take that share"
		}
		for _, t := range split {
			if t.share > 0 && !b.available(t.model) {
				add(Problem{AliasAbsent, t.model, fmt.Sprintf("The alias %q stands for %q, which no worker can serve, so %s.", name, t.model, effect),
					fmt.Sprintf("Start a worker of %q, or correct the alias %q in the rules file.", t.model, name)})
			}
		}
	}
	if keys != nil {
		classes := keys.Classes()
		for _, class := range sorted(classes) {
			if _, ok := r.priorities[class]; !ok {
				add(Problem{ClassMissing, "", fmt.Sprintf("The key %q is in the class %q, which the rules lack, so its requests have the lowest priority.", classes[class], class),
					fmt.Sprintf("Add the class %q to the file of --rules, or correct the key's class=.", class)})
			}
		}
	}
	for _, name := range sorted(r.terms.Models) {
		switch alias := r.aliases[name]; {
		case alias != nil && alias.split.find(name) == nil:
			add(Problem{RuleUnused, name, fmt.Sprintf("The rules give objectives to %q, which is an alias, so they hold for no request.", name), "Give them to the models that it stands for."})
		case !b.catalog.Expects(time.Now(), name) && !b.catalog.Wakes(name) && b.catalog.Unready() == nil:
			add(Problem{RuleUnused, name, fmt.Sprintf("The rules give objectives to %q, which no worker serves.", name), "Write the name as GET /v1/models does, or take the entry out."})
		}
	}
	return problems
}
