package jinja

import "slices"

// An outline lists the parts of a template that LoopsOverContent reads.
type outline struct {
	loops []*forStmt
	sets  []*setStmt
	calls []*callExpr
}

// LoopsOverContent reports whether the template loops over the content of a
// message. By this sign vLLM gives it content as a list of parts, not a string.
//
// The loop may be over the "content" of an item of the variable "messages" or
// of an alias, over a macro's parameter that is given such content, or outside
// macros over any variable named "content".
func (t *Template) LoopsOverContent() bool {
	named := func(name string) (found []variable) {
		if slot, ok := t.slots[name]; ok {
			found = append(found, variable(slot))
		}
		return found
	}
	lists := named("messages")
	for i := 0; i < len(lists); i++ {
		for _, set := range t.outline.sets {
			if !isOneOf(unwrap(set.value), lists[i:i+1]) {
				continue
			}
			if len(set.targets) > 1 || set.attribute != "" {
				return false // vLLM gives up here.
			}
			if !slices.Contains(lists, set.targets[0]) {
				lists = append(lists, set.targets[0])
			}
		}
	}
	var messages []variable
	for _, loop := range t.outline.loops {
		if isOneOf(unwrap(loop.items), lists) {
			messages = append(messages, loop.targets[0])
		}
	}
	isContent := func(e expr) bool {
		attr, ok := unwrap(e).(*attrExpr)
		return ok && attr.name == "content" && isOneOf(attr.of, messages)
	}
	return slices.ContainsFunc(t.outline.loops, func(loop *forStmt) bool {
		if loop.macro == nil {
			return isContent(loop.items) || isOneOf(loop.items, named("content"))
		}
		return isContent(loop.items) || isOneOf(loop.items, t.outline.parametersGiven(loop.macro, isContent))
	})
}

// parametersGiven returns the parameters for which some call passes a matching argument.
func (o *outline) parametersGiven(macro *macroStmt, matches func(expr) bool) (found []variable) {
	for _, call := range o.calls {
		if call.callee != macro.name {
			continue
		}
		args := arguments{names: call.args.names}
		for _, arg := range call.args.values {
			args.values = append(args.values, matches(arg))
		}
		for i, param := range macro.params {
			if Truth(args.get(i, param.name, nil)) {
				found = append(found, param.variable)
			}
		}
	}
	return found
}

// unwrap strips filters, tests and slices from e.
func unwrap(e expr) expr {
	switch e := e.(type) {
	case *filterExpr:
		return unwrap(e.of)
	case *sliceExpr:
		return unwrap(e.of)
	}
	return e
}

func isOneOf(e expr, variables []variable) bool {
	v, ok := e.(variable)
	return ok && slices.Contains(variables, v)
}
