package jinja

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

var filters = map[string]function{
	"tojson":     toJSON,
	"trim":       textMethods["strip"],
	"replace":    func(m *machine, v Value, args arguments) Value { return replace(m, m.marked(m.text(v), false), args) },
	"lower":      textMethods["lower"],
	"upper":      textMethods["upper"],
	"capitalize": textMethods["capitalize"],
	"title": mapper(func(s string) string {
		return titleCase(s, func(r rune) bool { return !IsSpace(r) && !strings.ContainsRune("-({[<", r) })
	}),
	"string":      func(m *machine, v Value, _ arguments) Value { return m.text(v) },
	"safe":        func(m *machine, v Value, _ arguments) Value { return m.marked(m.text(v), true) },
	"escape":      escape,
	"e":           escape,
	"forceescape": func(m *machine, v Value, _ arguments) Value { return m.escape(m.marked(m.text(v), false)) },
	"format":      func(m *machine, v Value, args arguments) Value { return m.percentFormat(m.text(v), args.values) },
	"indent":      keepingMarkup(indent),
	"default":     orDefault,
	"d":           orDefault,
	"length":      length,
	"count":       length,
	"int":         toInteger,
	"float":       toReal,
	"abs":         func(_ *machine, v Value, _ arguments) Value { return arithmetic(v, v, math.Abs(toFloat(v))) },
	"list":        func(m *machine, v Value, _ arguments) Value { return m.list(m.iterate(v), plainList) },
	"first":       func(m *machine, v Value, _ arguments) Value { return at(m.iterate(v), 0) },
	"last": func(m *machine, v Value, _ arguments) Value {
		return m.like(v, item(m, m.list(m.iterate(v), plainList), -1))
	},
	"reverse":    keepingMarkup(reverse),
	"select":     selector(true, false),
	"reject":     selector(false, false),
	"selectattr": selector(true, true),
	"rejectattr": selector(false, true),
	"unique":     unique,
	"min":        extreme(1),
	"max":        extreme(-1),
	"items": func(m *machine, v Value, _ arguments) Value {
		if is[undefined](v) {
			return m.list(nil, generatorList)
		}
		return m.list(m.pairs(v), generatorList)
	},
	"join": func(m *machine, v Value, args arguments) Value {
		path := args.get(1, "attribute", nil)
		return m.join(m.iterate(v), m.text(args.get(0, "d", emptyText)), func(v Value) *Text { return m.text(m.follow(v, path)) })
	},
	"sum": func(m *machine, v Value, args arguments) Value {
		sum := args.get(1, "start", 0)
		for _, item := range m.iterate(v) {
			sum = add(m, sum, m.follow(item, args.get(0, "attribute", nil)))
		}
		return sum
	},
	"sort": func(m *machine, v Value, args arguments) Value {
		order := m.order(args.get(2, "attribute", nil), args.get(1, "case_sensitive", nil), args.get(0, "reverse", nil))
		return m.list(slices.SortedStableFunc(slices.Values(m.iterate(v)), order), plainList)
	},
	"dictsort": func(m *machine, v Value, args arguments) Value {
		byValue := m.equal(args.get(1, "by", nil), m.Text("value"), 0)
		order := m.order(toInt(byValue), args.get(0, "case_sensitive", nil), args.get(2, "reverse", nil))
		return m.list(slices.SortedStableFunc(slices.Values(m.pairs(v)), order), plainList)
	},
}

var tests = map[string]function{
	"defined":     predicate(func(v Value) bool { return !is[undefined](v) }),
	"undefined":   predicate(is[undefined]),
	"none":        predicate(func(v Value) bool { return v == nil }),
	"true":        predicate(func(v Value) bool { return v == true }),
	"false":       predicate(func(v Value) bool { return v == false }),
	"boolean":     predicate(is[bool]),
	"string":      predicate(is[*Text]),
	"escaped":     predicate(isMarkup),
	"mapping":     predicate(is[*Dict]),
	"float":       predicate(is[float64]),
	"integer":     predicate(func(v Value) bool { return is[int](v) || is[hugeInt](v) }),
	"number":      predicate(func(v Value) bool { return is[int](v) || is[hugeInt](v) || is[float64](v) || is[bool](v) }),
	"callable":    predicate(func(v Value) bool { return is[*method](v) || is[undefined](v) }),
	"iterable":    predicate(isIterable),
	"sequence":    predicate(func(v Value) bool { return isIterable(v) && !isGenerator(v) }),
	"odd":         predicate(func(v Value) bool { return toInt(v)%2 != 0 }),
	"even":        predicate(func(v Value) bool { return toInt(v)%2 == 0 }),
	"divisibleby": func(m *machine, v Value, args arguments) Value { return !Truth(remainder(m, v, only(args))) },
	"sameas":      func(_ *machine, v Value, args arguments) Value { return v == only(args) },
}

func init() {
	filters["map"] = mapItems // It looks up filters itself.
	for op, names := range map[string][]string{
		"==": {"eq", "equalto"}, "!=": {"ne"}, "<": {"lt", "lessthan"}, "<=": {"le"}, ">": {"gt", "greaterthan"}, ">=": {"ge"}, "in": {},
	} {
		apply := operators[op]
		for _, name := range append(names, op) {
			tests[name] = func(m *machine, v Value, args arguments) Value { return apply(m, v, only(args)) }
		}
	}
}

func predicate(holds func(Value) bool) function {
	return func(_ *machine, v Value, _ arguments) Value { return holds(v) }
}

func isIterable(v Value) bool {
	return is[*List](v) || is[*Text](v) || is[*Dict](v) || is[undefined](v)
}

func isGenerator(v Value) bool {
	l, ok := v.(*List)
	return ok && l.kind == generatorList
}

func escape(m *machine, v Value, _ arguments) Value { return m.escape(v) }

func orDefault(_ *machine, v Value, args arguments) Value {
	if is[undefined](v) || Truth(args.get(1, "boolean", nil)) && !Truth(v) {
		return args.get(0, "default_value", emptyText)
	}
	return v
}

func length(m *machine, v Value, _ arguments) Value {
	switch v := v.(type) {
	case *Text:
		return utf8.RuneCountInString(m.string(v))
	case *Dict:
		return len(v.entries)
	}
	if isGenerator(v) {
		failf("a generator has no length")
	}
	return intValue(len(m.iterate(v)))
}

func toReal(m *machine, v Value, args arguments) Value {
	if f, ok := asFloat(v); ok {
		return f
	}
	if is[undefined](v) || is[hugeInt](v) {
		failf("cannot convert %s", typeName(v))
	}
	if is[*Text](v) {
		if f, err := strconv.ParseFloat(strings.TrimFunc(m.string(v), IsSpace), 64); err == nil {
			return f
		}
	}
	return args.get(0, "default", 0.0)
}

func toInteger(m *machine, v Value, args arguments) Value {
	if is[int](v) {
		return v
	}
	if f, ok := toReal(m, v, arguments{values: []Value{nil}}).(float64); ok && !math.IsNaN(f) {
		return arithmetic(0, 0, math.Trunc(f))
	}
	return args.get(0, "default", 0)
}

func indent(m *machine, v Value, args arguments) Value {
	width := args.get(0, "width", 4)
	if isMarkup(width) && !isMarkup(v) {
		failf("indenting plain text with a safe string is not supported")
	}
	margin := m.Text(m.indentation(width))
	first, blank := Truth(args.get(1, "first", nil)), Truth(args.get(2, "blank", nil))
	out := emptyText
	for i, line := range m.lines(m.string(v) + "\n") {
		if i > 0 {
			out = m.concat(out, m.Text("\n"))
		}
		if i == 0 && first || i > 0 && (blank || line != "") {
			out = m.concat(out, margin)
		}
		out = m.concat(out, m.Text(line))
	}
	return out
}

func reverse(m *machine, v Value, _ arguments) Value {
	if is[*Text](v) {
		return m.Text(string(slice(m, []rune(m.string(v)), nil, nil, -1)))
	}
	return m.list(slice(m, m.iterate(v), nil, nil, -1), generatorList)
}

// follow returns the part of v that a path such as "function.name" leads to,
// or v if the path is nil.
func (m *machine) follow(v, path Value) Value {
	m.spend(1)
	if path == nil {
		return v
	}
	if !is[*Text](path) {
		return item(m, v, path)
	}
	for name := range strings.SplitSeq(m.string(path), ".") {
		if name != "" && strings.Trim(name, "0123456789") == "" {
			v = item(m, v, parseNumber(name))
		} else {
			v = item(m, v, m.Text(name))
		}
	}
	return v
}

// sortKey returns what the sorting filters compare for v.
func (m *machine) sortKey(v, path, caseSensitive Value) Value {
	if v = m.follow(v, path); is[*Text](v) && !Truth(caseSensitive) {
		return m.Text(lower(m.string(v)))
	}
	return v
}

func (m *machine) order(path, caseSensitive, reversed Value) func(a, b Value) int {
	return func(a, b Value) int {
		if Truth(reversed) {
			a, b = b, a
		}
		return m.compare(m.sortKey(a, path, caseSensitive), m.sortKey(b, path, caseSensitive), 0)
	}
}

func extreme(sign int) function {
	return func(m *machine, v Value, args arguments) Value {
		items := m.iterate(v)
		if len(items) == 0 {
			return undefined{}
		}
		return slices.MinFunc(items, m.order(args.get(1, "attribute", nil), args.get(0, "case_sensitive", nil), sign < 0))
	}
}

func unique(m *machine, v Value, args arguments) Value {
	seen, kept := m.List(0), m.list(nil, generatorList)
	for _, item := range m.iterate(v) {
		if key := m.sortKey(item, args.get(1, "attribute", nil), args.get(0, "case_sensitive", nil)); !m.contains(seen, key) {
			seen.Items, kept.Items = append(seen.Items, key), append(kept.Items, item)
		}
	}
	return kept
}

// selector makes select, reject and their forms that look at an attribute.
func selector(keep, byAttribute bool) function {
	return func(m *machine, v Value, args arguments) Value {
		var path Value
		rest := args.positional()
		if byAttribute {
			path, rest = m.joined(at(rest, 0)), rest[1:]
		}
		test := predicate(Truth)
		if len(rest) > 0 {
			test, rest = lookUp(tests, "test", m.string(rest[0])), rest[1:]
		}
		kept := m.list(nil, generatorList)
		if Truth(v) {
			for _, item := range m.iterate(v) {
				if Truth(test(m, m.follow(item, path), arguments{values: rest})) == keep {
					kept.Items = append(kept.Items, item)
				}
			}
		}
		return kept
	}
}

func mapItems(m *machine, v Value, args arguments) Value {
	change := func(item Value) Value {
		item = m.follow(item, args.get(0, "attribute", undefined{}))
		if fallback := args.get(1, "default", nil); fallback != nil && is[undefined](item) {
			return fallback
		}
		return item
	}
	if len(args.positional()) > 0 {
		filter := lookUp(filters, "filter", m.string(args.values[0]))
		change = func(item Value) Value { return filter(m, item, arguments{args.values[1:], args.names}) }
	}
	mapped := m.list(nil, generatorList)
	if Truth(v) {
		for _, item := range m.iterate(v) {
			m.spend(1)
			mapped.Items = append(mapped.Items, change(item))
		}
	}
	return mapped
}
