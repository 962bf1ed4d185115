package jinja

import "slices"

type expr interface{ eval(*machine) Value }

type constant struct{ value Value }

func (e *constant) eval(*machine) Value { return e.value }

// A variable is the number of its slot.
type variable int

func (e variable) eval(m *machine) Value { return m.vars[e] }

type captureExpr struct{ body block }

func (e *captureExpr) eval(m *machine) Value { return m.capture(e.body) }

type listExpr struct {
	items []expr
	kind  listKind
}

func (e *listExpr) eval(m *machine) Value {
	m.spend(len(e.items))
	items := m.values.take(len(e.items))
	for i, item := range e.items {
		items[i] = item.eval(m)
	}
	return m.list(items, e.kind)
}

type dictExpr struct{ keys, values []expr }

func (e *dictExpr) eval(m *machine) Value {
	m.spend(len(e.keys))
	d := m.Dict(len(e.keys))
	for i, key := range e.keys {
		m.setKey(d, key.eval(m), e.values[i].eval(m))
	}
	return d
}

type choiceExpr struct{ condition, then, otherwise expr }

func (e *choiceExpr) eval(m *machine) Value {
	if Truth(e.condition.eval(m)) {
		return e.then.eval(m)
	}
	return e.otherwise.eval(m)
}

// A logicExpr is a chain of "and" or of "or".
type logicExpr struct {
	operands []expr
	or       bool
}

func (e *logicExpr) eval(m *machine) (value Value) {
	for _, operand := range e.operands {
		if value = operand.eval(m); Truth(value) == e.or {
			break
		}
	}
	return value
}

type notExpr struct{ operand expr }

func (e *notExpr) eval(m *machine) Value { return !Truth(e.operand.eval(m)) }

type binaryExpr struct {
	left, right expr
	apply       operator
}

func (e *binaryExpr) eval(m *machine) Value { return e.apply(m, e.left.eval(m), e.right.eval(m)) }

// An equalsExpr is the commonest condition, as in message.role == "user".
type equalsExpr struct {
	left  expr
	right *Text
}

func (e *equalsExpr) eval(m *machine) Value {
	left, ok := e.left.eval(m).(*Text)
	return ok && m.equalTexts(left, e.right)
}

type sumExpr struct{ terms []expr }

func (e *sumExpr) eval(m *machine) Value {
	sum := e.terms[0].eval(m)
	for _, term := range e.terms[1:] {
		sum = add(m, sum, term.eval(m))
	}
	return sum
}

// An attrExpr is of.name, or of["name"] if subscript is set. The two differ
// only where a dict has both a key and a method of that name.
type attrExpr struct {
	of        expr
	name      string
	subscript bool
	methods   methodSet
}

func newAttr(of expr, name string, subscript bool) *attrExpr {
	return &attrExpr{of, name, subscript, methodsNamed(name)}
}

func (e *attrExpr) eval(m *machine) Value {
	if slot, ok := e.of.(variable); ok {
		return e.get(m.vars[slot])
	}
	return e.get(e.of.eval(m))
}

func (e *attrExpr) get(of Value) Value {
	switch of := of.(type) {
	case *Dict:
		if e.subscript || e.methods.dict == nil {
			if value, ok := of.Get(e.name); ok {
				return value
			}
		}
	case *namespace:
		if value, ok := of.Get(e.name); ok {
			return value
		}
	case *loopState:
		if e.methods.loop == nil {
			return of.attribute(e.name)
		}
	case undefined:
		failf("cannot read %q of something undefined", e.name)
	}
	if call := e.methods.of(of); call != nil {
		return &method{of, call}
	}
	return undefined{}
}

// item returns of[key].
func item(m *machine, of, key Value) Value {
	if is[undefined](of) {
		failf("cannot index something undefined")
	}
	if is[*Text](key) {
		name := m.string(key)
		return (&attrExpr{name: name, subscript: true, methods: methodsNamed(name)}).get(of)
	}
	if d, ok := of.(*Dict); ok {
		if name, ok := m.entryKey(key, 0); ok && d.find(name) >= 0 {
			return d.entries[d.find(name)].Value
		}
	}
	if !is[int](key) && !is[bool](key) || !is[*List](of) && !is[*Text](of) {
		return undefined{}
	}
	i, items := toInt(key), m.iterate(of)
	if i < 0 {
		i += len(items)
	}
	return m.like(of, at(items, i))
}

func at(items []Value, i int) Value {
	if i < 0 || i >= len(items) {
		return undefined{}
	}
	return items[i]
}

type sliceExpr struct {
	of     expr
	bounds [3]expr // start, stop and step
}

func (e *sliceExpr) eval(m *machine) Value {
	of := e.of.eval(m)
	start, stop, step := e.bounds[0].eval(m), e.bounds[1].eval(m), e.bounds[2].eval(m)
	switch of := of.(type) {
	case *List:
		return m.list(slice(m, of.Items, start, stop, step), of.kind)
	case *Text:
		return m.like(of, m.Text(string(slice(m, []rune(m.string(of)), start, stop, step))))
	}
	failf("cannot slice %s", typeName(of))
	return nil
}

// slice returns items[start:stop:step] by Python's rules.
func slice[T any](m *machine, items []T, start, stop, step Value) []T {
	by := 1
	if step != nil {
		by = max(min(toInt(step), len(items)+1), -len(items)-1)
	}
	low, high := 0, len(items)
	first, last := low, high
	if by < 0 {
		low, high = -1, high-1
		first, last = high, low
	} else if by == 0 {
		failf("a slice's step is zero")
	}
	clamp := func(bound Value, fallback int) int {
		if bound == nil {
			return fallback
		}
		i := toInt(bound)
		if i < 0 {
			i += len(items)
		}
		return min(max(i, low), high)
	}
	first, last = clamp(start, first), clamp(stop, last)
	if by == 1 {
		return items[first:max(first, last)]
	}
	m.spend(len(items))
	picked := make([]T, 0, max((last-first)/by+1, 0))
	for i := first; (last-i)*by > 0; i += by {
		picked = append(picked, items[i])
	}
	return picked
}

// A function is a method, filter, test, macro or global. Self is the value
// before the dot or the bar.
type function func(m *machine, self Value, args arguments) Value

// A method is a function as a value.
type method struct {
	self Value
	call function
}

// The last len(names) of a call's arguments have names.
type argumentExprs struct {
	values []expr
	names  []string
	spread expr // the dict after **, or nil
}

// A function must not keep its arguments' values slice.
type arguments struct {
	values []Value
	names  []string
}

func (a arguments) positional() []Value { return a.values[:len(a.values)-len(a.names)] }

// find returns the argument with that position or name, or else undefined.
func (a arguments) find(position int, name string) (Value, bool) {
	unnamed := len(a.values) - len(a.names)
	if position < unnamed {
		return a.values[position], true
	}
	for i := range a.names {
		if a.names[i] == name {
			return a.values[unnamed+i], true
		}
	}
	return undefined{}, false
}

func (a arguments) get(position int, name string, fallback Value) Value {
	if value, ok := a.find(position, name); ok {
		return value
	}
	return fallback
}

func (m *machine) call(f function, self Value, args *argumentExprs) Value {
	top := len(m.stack)
	for _, arg := range args.values {
		value := arg.eval(m)
		m.stack = append(m.stack, value)
	}
	names := args.names
	if args.spread != nil {
		for _, pair := range m.pairs(args.spread.eval(m)) {
			pair := pair.(*List).Items
			names, m.stack = append(slices.Clip(names), m.string(pair[0])), append(m.stack, pair[1])
			m.spend(len(names) / 4)
		}
	}
	result := f(m, self, arguments{m.stack[top:], names})
	m.stack = m.stack[:top]
	return result
}

type callExpr struct {
	callee expr
	args   argumentExprs
}

func (e *callExpr) eval(m *machine) Value {
	var callee Value
	if attr, ok := e.callee.(*attrExpr); ok && !attr.subscript {
		self := attr.of.eval(m)
		if f := attr.methods.of(self); f != nil {
			return m.call(f, self, &e.args)
		}
		if callee = attr.get(self); is[undefined](callee) {
			failf("%s has no method %q that is supported", typeName(self), attr.name)
		}
	} else {
		callee = e.callee.eval(m)
	}
	f, ok := callee.(*method)
	if !ok {
		failf("cannot call %s", typeName(callee))
	}
	return m.call(f.call, f.self, &e.args)
}

// A filterExpr applies a filter or a test.
type filterExpr struct {
	of     expr
	filter function
	args   argumentExprs
}

func (e *filterExpr) eval(m *machine) Value {
	if len(e.args.values) == 0 && e.args.spread == nil {
		return e.filter(m, e.of.eval(m), arguments{})
	}
	return m.call(e.filter, e.of.eval(m), &e.args)
}

// lookUp finds a filter or a test. As in Jinja, an unknown one is an error only
// if it is reached.
func lookUp(table map[string]function, what, name string) function {
	if f, ok := table[name]; ok {
		return f
	}
	return func(*machine, Value, arguments) Value {
		failf("the %s %q is not supported", what, name)
		return nil
	}
}
