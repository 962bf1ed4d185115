package diagnose

import "github.com/stoker-llm/stoker/internal/fleet/rules"

// WatchRules has each poll name what keeps rules from holding. It must not be called after Close.
func (d *Doctor) WatchRules(list func() []rules.Problem) {
	d.every(d.fleet.PollInterval, func() {
		problems := list()
		d.mu.Lock()
		defer d.mu.Unlock()
		d.ruleProblems = problems
	})
}

// nameRuleProblems is called with the lock held.
func (d *Doctor) nameRuleProblems(faults map[faultKey]Finding) {
	for _, p := range d.ruleProblems {
		faults[faultKey{kind: p.Kind, model: p.Model, worker: p.Cure}] = Finding{Kind: p.Kind, Model: p.Model, Problem: p.Text, Cure: p.Cure}
	}
}
