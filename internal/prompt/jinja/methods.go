package jinja

import (
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

// A methodSet holds the methods of one name, for each type that has one.
type methodSet struct{ text, list, dict, loop function }

func methodsNamed(name string) methodSet {
	return methodSet{textMethods[name], listMethods[name], dictMethods[name], loopMethods[name]}
}

func (s *methodSet) of(v Value) function {
	switch v.(type) {
	case *Text:
		return s.text
	case *List:
		return s.list
	case *Dict:
		return s.dict
	case *loopState:
		return s.loop
	}
	return nil
}

var textMethods = allKeepingMarkup(map[string]function{
	"strip":      stripper(true, true),
	"lstrip":     stripper(true, false),
	"rstrip":     stripper(false, true),
	"startswith": affixTest((*Text).HasPrefix),
	"endswith":   affixTest((*Text).hasSuffix),
	"split":      splitter(false),
	"rsplit":     splitter(true),
	"find":       finder(strings.Index),
	"rfind":      finder(strings.LastIndex),
	"lower":      mapper(lower),
	"upper":      mapper(upper),
	"title":      mapper(func(s string) string { return titleCase(s, isCased) }),
	"capitalize": mapper(func(s string) string { return titleCase(s, func(rune) bool { return true }) }),
	"isdigit":    classTest(unicode.IsDigit),
	"isalpha":    classTest(unicode.IsLetter),
	"isspace":    classTest(IsSpace),
	"format":     braceFormat,
	"replace":    replace,
	"join": func(m *machine, separator Value, args arguments) Value {
		if isMarkup(separator) {
			return m.join(m.iterate(only(args)), m.joined(separator), m.escape)
		}
		return m.join(m.iterate(only(args)), m.joined(separator), m.joined)
	},
	"count": func(m *machine, s Value, args arguments) Value {
		return strings.Count(m.string(s), m.string(only(args)))
	},
	"removeprefix": func(m *machine, s Value, args arguments) Value {
		return m.Text(strings.TrimPrefix(m.string(s), m.string(only(args))))
	},
	"removesuffix": func(m *machine, s Value, args arguments) Value {
		return m.Text(strings.TrimSuffix(m.string(s), m.string(only(args))))
	},
	"partition": func(m *machine, s Value, args arguments) Value {
		separator := m.string(only(args))
		before, after, found := strings.Cut(m.string(s), separator)
		if !found {
			separator = ""
		}
		return m.list([]Value{m.Text(before), m.Text(separator), m.Text(after)}, tupleList)
	},
	"splitlines": func(m *machine, s Value, args arguments) Value {
		if len(args.values) > 0 {
			failf("splitlines with an argument is not supported")
		}
		return m.textList(m.lines(m.string(s)))
	},
})

var listMethods = map[string]function{
	"index": func(m *machine, l Value, args arguments) Value {
		items := m.iterate(l)
		m.spend(len(items))
		i := slices.IndexFunc(items, func(item Value) bool { return m.equal(item, only(args), 0) })
		if i < 0 {
			failf("a value is not in the list")
		}
		return i
	},
}

var dictMethods = map[string]function{
	"get": func(m *machine, d Value, args arguments) Value {
		if value, ok := d.(*Dict).Get(m.mustEntryKey(args.get(0, "", nil))); ok {
			return value
		}
		return args.get(1, "", nil)
	},
	"items": func(m *machine, d Value, _ arguments) Value { return m.list(m.pairs(d), plainList) },
	"keys":  func(m *machine, d Value, _ arguments) Value { return m.list(m.iterate(d), plainList) },
	"values": func(m *machine, d Value, _ arguments) Value {
		values := m.pairs(d)
		for i, pair := range values {
			values[i] = pair.(*List).Items[1]
		}
		return m.list(values, plainList)
	},
	"copy": func(_ *machine, d Value, _ arguments) Value { return d }, // No dict ever changes.
}

var loopMethods = map[string]function{
	"cycle": func(_ *machine, loop Value, args arguments) Value {
		return at(args.values, loop.(*loopState).index%max(len(args.values), 1))
	},
}

var globals = map[string]function{
	"dict":      func(m *machine, _ Value, args arguments) Value { return m.newDict(args) },
	"namespace": func(m *machine, _ Value, args arguments) Value { return &namespace{*m.newDict(args)} },
	"range":     integerRange,
	"raise_exception": func(m *machine, _ Value, args arguments) Value {
		panic(failure{&RaisedError{strings.Clone(m.string(m.text(only(args))))}})
	},
	"strftime_now": func(m *machine, _ Value, args arguments) Value {
		return m.Text(strftime(time.Now(), m.string(only(args))))
	},
}

// only returns a call's one argument.
func only(args arguments) Value {
	if len(args.values) != 1 {
		failf("a call with %d arguments is not supported where one is usual", len(args.values))
	}
	return args.values[0]
}

func (m *machine) newDict(args arguments) *Dict {
	d := m.Dict(len(args.names))
	for _, source := range args.positional() {
		if is[*Dict](source) {
			source = m.list(m.pairs(source), plainList)
		}
		for _, pair := range m.iterate(source) {
			m.spend(1)
			m.setKey(d, at(m.iterate(pair), 0), at(m.iterate(pair), 1))
		}
	}
	for i, name := range args.names {
		d.Set(name, args.values[len(args.positional())+i])
	}
	return d
}

// pairs returns the (key, value) tuples of a dict.
func (m *machine) pairs(v Value) []Value {
	d, ok := v.(*Dict)
	if !ok {
		failf("expected a dict, not %s", typeName(v))
	}
	m.spend(len(d.entries))
	pairs := m.values.take(len(d.entries))
	for i, entry := range d.entries {
		pairs[i] = m.list(append(m.values.take(2)[:0], m.key(d, entry), entry.Value), tupleList)
	}
	return pairs
}

func integerRange(m *machine, _ Value, args arguments) Value {
	const longest = 100_000 // as in Jinja's sandbox
	start, stop, step := 0, toInt(at(args.values, 0)), toInt(args.get(2, "", 1))
	if len(args.values) > 1 {
		start, stop = stop, toInt(args.values[1])
	}
	n := (float64(stop) - float64(start)) / divisor(step)
	if n > longest {
		failf("a range has more than %d items", longest)
	}
	var items []Value
	for i := 0; float64(i) < n; i++ {
		items = append(items, start+i*step)
	}
	m.spend(len(items))
	return m.list(items, plainList)
}

func stripper(left, right bool) function {
	return func(m *machine, s Value, args arguments) Value {
		return m.strip(m.text(s), args.get(0, "chars", nil), left, right)
	}
}

func affixTest(has func(*Text, string) bool) function {
	return func(m *machine, s Value, args arguments) Value {
		affixes := args.values
		if l, ok := only(args).(*List); ok {
			affixes = l.Items
			m.spend(len(affixes))
		}
		return slices.ContainsFunc(affixes, func(affix Value) bool { return has(m.joined(s), m.string(affix)) })
	}
}

func classTest(in func(rune) bool) function {
	return func(m *machine, s Value, _ arguments) Value {
		return Truth(s) && strings.TrimLeftFunc(m.string(s), in) == ""
	}
}

func finder(index func(s, part string) int) function {
	return func(m *machine, s Value, args arguments) Value {
		text := m.string(s)
		if i := index(text, m.string(only(args))); i >= 0 {
			return utf8.RuneCountInString(text[:i])
		}
		return -1
	}
}

func mapper(change func(string) string) function {
	return func(m *machine, s Value, _ arguments) Value {
		text := m.string(m.text(s))
		m.spend(len(text) / 8)
		return m.Text(change(text))
	}
}

func isASCII(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r > unicode.MaxASCII })
}

func isCased(r rune) bool { return unicode.IsUpper(r) || unicode.IsLower(r) || unicode.IsTitle(r) }

func lower(s string) string {
	if isASCII(s) {
		return strings.ToLower(s)
	}
	return cases.Lower(language.Und).String(s)
}

func upper(s string) string {
	if isASCII(s) {
		return strings.ToUpper(s)
	}
	return cases.Upper(language.Und).String(s)
}

// titleCase raises each character that follows no character of a word, and lowers the rest.
func titleCase(s string, inWord func(rune) bool) string {
	within := false
	return strings.Map(func(r rune) rune {
		changed := unicode.ToTitle(r)
		if within {
			changed = unicode.ToLower(r)
		}
		within = inWord(r)
		return changed
	}, s)
}

func replace(m *machine, s Value, args arguments) Value {
	text, old, with := m.text(s), m.string(m.text(args.get(0, "old", nil))), m.string(m.textFor(s, args.get(1, "new", nil)))
	if !m.contains(text, m.Text(old)) {
		return text
	}
	limit := -1
	if count := args.get(2, "count", nil); count != nil {
		limit = toInt(count)
	}
	m.reserve(text.Size() + strings.Count(text.String(), old)*len(with))
	return m.Text(strings.Replace(text.String(), old, with, limit))
}

func splitter(fromRight bool) function {
	return func(m *machine, s Value, args arguments) Value {
		separator, limit := args.get(0, "sep", nil), toInt(args.get(1, "maxsplit", -1))
		if separator == nil {
			if limit >= 0 {
				failf("splitting at whitespace with a limit is not supported")
			}
			m.spend(s.(*Text).Size() / 2)
			return m.textList(strings.FieldsFunc(m.string(s), IsSpace))
		}
		if !Truth(separator) {
			failf("the separator is empty")
		}
		if !m.contains(s, separator) {
			return m.list([]Value{s}, plainList)
		}
		cut, text, by := strings.Cut, m.string(s), m.string(separator)
		if fromRight {
			cut = func(s, by string) (string, string, bool) {
				if i := strings.LastIndex(s, by); i >= 0 {
					return s[i+len(by):], s[:i], true
				}
				return s, "", false
			}
		}
		var parts []string
		for ; limit != 0; limit-- {
			part, rest, found := cut(text, by)
			if m.spend(1); !found {
				break
			}
			parts, text = append(parts, part), rest
		}
		if parts = append(parts, text); fromRight {
			slices.Reverse(parts)
		}
		return m.textList(parts)
	}
}

// lines is Python's str.splitlines.
func (m *machine) lines(s string) (lines []string) {
	for s = strings.ReplaceAll(s, "\r\n", "\n"); s != ""; m.spend(1) {
		i := strings.IndexAny(s, "\n\r\v\f\x1c\x1d\x1e\u0085\u2028\u2029")
		if i < 0 {
			return append(lines, s)
		}
		_, size := utf8.DecodeRuneInString(s[i:])
		lines, s = append(lines, s[:i]), s[i+size:]
	}
	return lines
}

func (m *machine) textList(parts []string) *List {
	l := m.List(len(parts))
	for _, part := range parts {
		l.Items = append(l.Items, m.Text(part))
	}
	return l
}

func (m *machine) join(items []Value, separator *Text, convert func(Value) *Text) *Text {
	out := emptyText
	for i, item := range items {
		if i > 0 {
			out = m.concat(out, separator)
		}
		out = m.concat(out, convert(item))
	}
	return out
}
