package route

import "time"

// Terms change the figures of an Objective that are not nil, and make them strict.
type Terms struct{ TTFT, ITL *time.Duration }

// Rules give models and classes objectives of their own. Each is by name. A request has its
// class's terms, then those of its model, then those of that model's base, and then Config.Objective.
type Rules struct{ Models, Classes map[string]Terms }

// SetRules replaces the rules. The router keeps the maps, which must not change.
func (r *Router) SetRules(rules Rules) {
	r.mu.Lock()
	defer r.serveAndUnlock()
	r.rules = rules
}
