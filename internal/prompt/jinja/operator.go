package jinja

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

type operator func(m *machine, a, b Value) Value

var operators = map[string]operator{
	"==": func(m *machine, a, b Value) Value { return m.equal(a, b, 0) },
	"!=": func(m *machine, a, b Value) Value { return !m.equal(a, b, 0) },
	"<":  func(m *machine, a, b Value) Value { return m.compare(a, b, 0) < 0 },
	"<=": func(m *machine, a, b Value) Value { return m.compare(a, b, 0) <= 0 },
	">":  func(m *machine, a, b Value) Value { return m.compare(a, b, 0) > 0 },
	">=": func(m *machine, a, b Value) Value { return m.compare(a, b, 0) >= 0 },
	"in": func(m *machine, a, b Value) Value { return m.contains(b, a) },
	"~":  func(m *machine, a, b Value) Value { return m.concat(m.text(a), m.text(b)) },
	"-":  func(_ *machine, a, b Value) Value { return arithmetic(a, b, toFloat(a)-toFloat(b)) },
	"*":  multiply,
	"/":  func(_ *machine, a, b Value) Value { return toFloat(a) / divisor(b) },
	"//": func(_ *machine, a, b Value) Value { return arithmetic(a, b, math.Floor(toFloat(a)/divisor(b))) },
	"%":  remainder,
	"**": func(_ *machine, a, b Value) Value {
		if toFloat(b) < 0 {
			a = toFloat(a)
		}
		return arithmetic(a, b, math.Pow(toFloat(a), toFloat(b)))
	},
}

// arithmetic gives the result of an operation on a and b the type it has in
// Python. Integers are worked as floats, and refused where that is not exact.
func arithmetic(a, b Value, result float64) Value {
	if is[float64](a) || is[float64](b) {
		return result
	}
	if max(math.Abs(result), math.Abs(toFloat(a)), math.Abs(toFloat(b))) >= 1<<53 {
		failf("arithmetic on integers past 2^53 is not supported")
	}
	return intValue(int(result))
}

func asFloat(v Value) (float64, bool) {
	switch v := v.(type) {
	case int:
		return float64(v), true
	case float64:
		return v, true
	case bool:
		return float64(toInt(v)), true
	}
	return 0, false
}

func toFloat(v Value) float64 {
	f, ok := asFloat(v)
	if !ok {
		failf("expected a number, not %s", typeName(v))
	}
	return f
}

func toInt(v Value) int {
	switch v := v.(type) {
	case int:
		return v
	case bool:
		if v {
			return 1
		}
		return 0
	}
	failf("expected an integer, not %s", typeName(v))
	return 0
}

func divisor(v Value) float64 {
	f := toFloat(v)
	if f == 0 {
		failf("division by zero")
	}
	return f
}

func add(m *machine, a, b Value) Value {
	switch a := a.(type) {
	case *Text:
		if b, ok := b.(*Text); ok {
			if a.markup || b.markup {
				return m.marked(m.concat(m.escape(a), m.escape(b)), true)
			}
			return m.concat(a, b)
		}
		failf("cannot add %s to a string", typeName(b))
	case *List:
		if b, ok := b.(*List); ok && a.kind == b.kind && a.kind != generatorList {
			m.spend((len(a.Items) + len(b.Items)) / 4)
			return m.list(slices.Concat(a.Items, b.Items), a.kind)
		}
	}
	return arithmetic(a, b, toFloat(a)+toFloat(b))
}

func multiplyNumbers(_ *machine, a, b Value) Value { return arithmetic(a, b, toFloat(a)*toFloat(b)) }

func multiply(m *machine, a, b Value) Value {
	if is[int](a) {
		a, b = b, a
	}
	switch a := a.(type) {
	case *Text:
		n := min(max(toInt(b), 0), maxTextBytes+1)
		m.reserve(n * a.Size())
		return m.like(a, m.Text(strings.Repeat(m.string(a), n)))
	case *List:
		n := min(max(toInt(b), 0), maxSteps+1)
		m.spend(n * len(a.Items))
		return m.list(slices.Repeat(a.Items, n), a.kind)
	}
	return multiplyNumbers(m, a, b)
}

// reserve pays for a string before it is made.
func (m *machine) reserve(bytes int) {
	checkSize(bytes, 0)
	m.spend(bytes / bytesPerStep)
}

func remainder(m *machine, a, b Value) Value {
	if is[*Text](a) {
		if l, ok := b.(*List); ok && l.kind == tupleList {
			return m.percentFormat(a, l.Items)
		}
		return m.percentFormat(a, []Value{b})
	}
	y := divisor(b)
	r := math.Mod(toFloat(a), y)
	if r != 0 && r < 0 != (y < 0) {
		r += y
	}
	return arithmetic(a, b, r)
}

// descend pays for one value at some depth of a walk. A template can nest
// values without limit, and share them so that a walk takes exponential time.
func (m *machine) descend(depth int) {
	if m.spend(1); depth > 2*jsonscan.MaxDepth {
		failf("a value is nested more than %d deep", 2*jsonscan.MaxDepth)
	}
}

func (m *machine) equal(a, b Value, depth int) bool {
	switch a := a.(type) {
	case *Text:
		b, ok := b.(*Text)
		return ok && m.equalTexts(a, b)
	case *List:
		b, ok := b.(*List)
		return ok && a.kind == b.kind && slices.EqualFunc(a.Items, b.Items, func(x, y Value) bool {
			m.descend(depth)
			return m.equal(x, y, depth+1)
		})
	case *Dict:
		b, ok := b.(*Dict)
		return ok && len(a.entries) == len(b.entries) && (a == b || !slices.ContainsFunc(a.entries, func(e Entry) bool {
			m.descend(depth)
			other, ok := b.Get(e.Key)
			return !ok || !m.equal(e.Value, other, depth+1)
		}))
	case int:
		if b, ok := b.(int); ok {
			return a == b
		}
	}
	if x, ok := asFloat(a); ok {
		y, ok := asFloat(b)
		return ok && x == y
	}
	return a == b
}

func (m *machine) compare(a, b Value, depth int) int {
	switch a := a.(type) {
	case *Text:
		return strings.Compare(m.string(a), m.string(b))
	case *List:
		if b, ok := b.(*List); ok {
			return slices.CompareFunc(a.Items, b.Items, func(x, y Value) int {
				if m.descend(depth); m.equal(x, y, depth+1) {
					return 0
				}
				return m.compare(x, y, depth+1)
			})
		}
	}
	return cmp.Compare(toFloat(a), toFloat(b))
}

func (m *machine) contains(whole, part Value) bool {
	switch whole := whole.(type) {
	case *Text:
		m.spend(whole.Size() / bytesPerStep)
		return whole.Contains(m.string(part))
	case *Dict:
		return whole.find(m.mustEntryKey(part)) >= 0
	}
	items := m.iterate(whole)
	m.spend(len(items) / 4)
	return slices.ContainsFunc(items, func(item Value) bool { return m.equal(item, part, 0) })
}
