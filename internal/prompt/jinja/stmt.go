package jinja

import "slices"

type stmt interface{ run(*machine) flow }

// A flow says how a statement ended. It is also the statement that ends so.
type flow uint8

const (
	flowOn flow = iota
	flowBreak
	flowContinue
)

func (f flow) run(*machine) flow { return f }

type block []stmt

func (b block) run(m *machine) flow {
	m.steps -= len(b) / 8 // Checked at the next turn of a loop, or the next call.
	for _, s := range b {
		if f := s.run(m); f != flowOn {
			return f
		}
	}
	return flowOn
}

type dataStmt string

func (s dataStmt) run(m *machine) flow {
	m.out = append(m.out, Piece{Data: string(s)})
	return flowOn
}

type printStmt struct{ value expr }

func (s *printStmt) run(m *machine) flow {
	m.write(m.text(s.value.eval(m)))
	return flowOn
}

// A printSumStmt prints a sum of strings term by term, without making the sum.
type printSumStmt struct{ terms []expr }

func (s *printSumStmt) run(m *machine) flow {
	start := len(m.out)
	for i, term := range s.terms {
		value := term.eval(m)
		text, ok := value.(*Text)
		if !ok {
			failf("cannot add %s to a string", typeName(value))
		}
		if text.markup { // It changes the other terms, so the sum is needed after all.
			value = add(m, m.takeBack(start), text)
			for _, term := range s.terms[i+1:] {
				value = add(m, value, term.eval(m))
			}
			m.write(m.text(value))
			break
		}
		m.write(text)
	}
	return flowOn
}

func newPrint(e expr) stmt {
	isString := func(e expr) bool {
		c, ok := e.(*constant)
		return ok && is[*Text](c.value)
	}
	if sum, ok := e.(*sumExpr); ok && slices.ContainsFunc(sum.terms, isString) {
		return &printSumStmt{sum.terms}
	}
	if isString(e) {
		return dataStmt(e.(*constant).value.(*Text).Data)
	}
	return &printStmt{e}
}

type branch struct {
	condition expr
	body      block
}

type ifStmt struct {
	branches  []branch
	otherwise block
}

func (s *ifStmt) run(m *machine) flow {
	for i := range s.branches {
		if b := &s.branches[i]; Truth(b.condition.eval(m)) {
			return b.body.run(m)
		}
	}
	return s.otherwise.run(m)
}

type forStmt struct {
	targets         []variable
	loop            variable
	items           expr
	condition       expr // or nil
	body, otherwise block
	macro           *macroStmt // that it stands in, or nil
}

// A loopState is the value of the variable loop.
type loopState struct {
	items []Value
	index int
}

func (s *forStmt) run(m *machine) flow {
	items := m.iterate(s.items.eval(m))
	if s.condition != nil {
		m.spend(len(items))
		items = slices.DeleteFunc(slices.Clone(items), func(item Value) bool {
			defer m.leave(m.enter())
			m.assign(s.targets, item)
			return !Truth(s.condition.eval(m))
		})
	}
	if len(items) == 0 {
		defer m.leave(m.enter())
		return s.otherwise.run(m)
	}
	loop, outer := &loopState{items: items}, m.enter()
	m.bind(s.loop, loop)
	for i, item := range items {
		m.spend(1)
		checkSize(0, len(m.out))
		loop.index = i
		mark := m.enter()
		m.assign(s.targets, item)
		f := s.body.run(m)
		m.leave(mark)
		if f == flowBreak {
			break
		}
	}
	m.leave(outer)
	return flowOn
}

func (l *loopState) attribute(name string) Value {
	switch name {
	case "index":
		return intValue(l.index + 1)
	case "index0":
		return intValue(l.index)
	case "first":
		return l.index == 0
	case "last":
		return l.index == len(l.items)-1
	case "length":
		return intValue(len(l.items))
	case "revindex":
		return intValue(len(l.items) - l.index)
	case "revindex0":
		return intValue(len(l.items) - l.index - 1)
	case "previtem":
		return at(l.items, l.index-1)
	case "nextitem":
		return at(l.items, l.index+1)
	case "depth":
		return 1
	case "depth0":
		return 0
	}
	return undefined{}
}

func (m *machine) assign(targets []variable, value Value) {
	if len(targets) == 1 {
		m.bind(targets[0], value)
		return
	}
	items := m.iterate(value)
	if len(items) != len(targets) {
		failf("cannot unpack %d values into %d names", len(items), len(targets))
	}
	for i, target := range targets {
		m.bind(target, items[i])
	}
}

type setStmt struct {
	targets   []variable
	attribute string // of the one target, a namespace; or empty
	value     expr
}

func (s *setStmt) run(m *machine) flow {
	value := s.value.eval(m)
	if s.attribute == "" {
		m.assign(s.targets, value)
	} else if ns, ok := m.vars[s.targets[0]].(*namespace); ok {
		ns.Set(s.attribute, value)
	} else {
		failf("cannot set %q on something other than a namespace", s.attribute)
	}
	return flowOn
}

type parameter struct {
	name     string
	variable variable
	fallback expr // or nil
}

type macroStmt struct {
	name   variable
	params []parameter
	body   block
}

func (s *macroStmt) run(m *machine) flow {
	macro, scope := &method{}, m.globals
	m.bind(s.name, macro)
	if m.scopes > 0 {
		m.spend(len(m.vars))
		scope = slices.Clone(m.vars)
	}
	macro.call = func(m *machine, _ Value, args arguments) Value { return s.call(m, scope, args) }
	return flowOn
}

func (s *macroStmt) call(m *machine, scope []Value, args arguments) Value {
	m.calls++
	if m.calls > maxCalls {
		failf("macros call each other more than %d deep", maxCalls)
	}
	m.spend(1 + len(scope)/16)
	caller, top, mark := m.vars, len(m.stack), m.enter()
	m.vars = m.frame(scope)
	used := 0
	for i, param := range s.params {
		value, given := args.find(i, param.name)
		if given {
			used++
		} else if param.fallback != nil {
			value = param.fallback.eval(m)
		}
		m.vars[param.variable] = value
	}
	if used != len(args.values) {
		failf("a macro is given an argument that it does not take")
	}
	text := m.capture(s.body)
	m.leave(mark)
	m.vars, m.stack = caller, m.stack[:top]
	m.calls--
	return text
}
