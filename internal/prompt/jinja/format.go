package jinja

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// text is Python's str, except that Markup stays so.
func (m *machine) text(v Value) *Text {
	switch v := v.(type) {
	case *Text:
		return v
	case undefined:
		return emptyText
	}
	return m.Text(string(m.appendRepr(nil, v, 0)))
}

// appendRepr is Python's repr.
func (m *machine) appendRepr(dst []byte, v Value, depth int) []byte {
	m.descend(depth)
	switch v := v.(type) {
	case nil:
		return append(dst, "None"...)
	case undefined:
		return append(dst, "Undefined"...)
	case bool:
		if v {
			return append(dst, "True"...)
		}
		return append(dst, "False"...)
	case int:
		return strconv.AppendInt(dst, int64(v), 10)
	case hugeInt:
		if strings.Contains(string(v), "e-") { // Rust writes a float with an exponent only in JSON.
			f, _ := strconv.ParseFloat(string(v), 64)
			return strconv.AppendFloat(dst, f, 'f', -1, 64)
		}
		return append(dst, m.string(m.Text(string(v)))...)
	case float64:
		return append(dst, formatFloat(v)...)
	case *Text:
		if v.markup {
			return append(appendQuoted(append(dst, "Markup("...), m.string(v)), ')')
		}
		return appendQuoted(dst, m.string(v))
	case *List:
		if v.kind == generatorList {
			break
		}
		open, end := "[", "]"
		if v.kind == tupleList {
			open, end = "(", ")"
			if len(v.Items) == 1 {
				end = ",)"
			}
		}
		dst = append(dst, open...)
		for i, item := range v.Items {
			if i > 0 {
				dst = append(dst, ", "...)
			}
			dst = m.appendRepr(dst, item, depth+1)
		}
		return append(dst, end...)
	case *Dict:
		dst = append(dst, '{')
		for i, entry := range v.entries {
			if i > 0 {
				dst = append(dst, ", "...)
			}
			dst = append(m.appendRepr(dst, m.key(v, entry), depth+1), ": "...)
			dst = m.appendRepr(dst, entry.Value, depth+1)
		}
		return append(dst, '}')
	}
	failf("cannot print a function, a generator or a namespace")
	return nil
}

func formatFloat(f float64) string {
	switch size := math.Abs(f); {
	case math.IsNaN(f) || math.IsInf(f, 0):
		return strings.ToLower(strings.TrimPrefix(fmt.Sprint(f), "+"))
	case size >= 1e16 || size < 1e-4 && size != 0:
		return strconv.FormatFloat(f, 'e', -1, 64)
	case f == math.Trunc(f):
		return strconv.FormatFloat(f, 'f', 1, 64)
	}
	return strconv.FormatFloat(f, 'f', -1, 64)
}

func appendQuoted(dst []byte, s string) []byte {
	quote := '\''
	if strings.Contains(s, "'") && !strings.Contains(s, `"`) {
		quote = '"'
	}
	dst = append(dst, byte(quote))
	for _, r := range s {
		switch short := strings.IndexRune("\n\r\t", r); {
		case r == quote || r == '\\':
			dst = append(dst, '\\', byte(r))
		case short >= 0:
			dst = append(dst, '\\', "nrt"[short])
		case unicode.IsPrint(r):
			dst = utf8.AppendRune(dst, r)
		case r <= 0xff:
			dst = fmt.Appendf(dst, `\x%02x`, r)
		case r <= 0xffff:
			dst = fmt.Appendf(dst, `\u%04x`, r)
		default:
			dst = fmt.Appendf(dst, `\U%08x`, r)
		}
	}
	return append(dst, byte(quote))
}

// A jsonEncoder is Python's json.dumps.
type jsonEncoder struct {
	*machine
	comma, colon    string
	indent          *string
	ascii, sortKeys bool
	data            []byte
}

// AppendJSON appends v as the tojson filter writes it.
func AppendJSON(dst []byte, v Value) (_ []byte, err error) {
	defer catch(&err)
	e := jsonEncoder{machine: &machine{Arena: new(Arena), steps: maxSteps}, comma: ", ", colon: ": ", data: dst}
	e.value(v, 0)
	return e.data, nil
}

// JSON returns v as the tojson filter writes it. The result lives only until Reset.
func (a *Arena) JSON(v Value) (*Text, error) {
	longer, err := AppendJSON(a.bytes, v)
	if err != nil {
		return nil, err
	}
	return a.Text(a.keep(longer)), nil
}

// toJSON is transformers' filter, which unlike Jinja's neither sorts keys nor escapes HTML.
func toJSON(m *machine, v Value, args arguments) Value {
	e := jsonEncoder{machine: m, comma: ", ", colon: ": "}
	e.ascii, e.sortKeys = Truth(args.get(0, "ensure_ascii", nil)), Truth(args.get(3, "sort_keys", nil))
	if indent := args.get(1, "indent", nil); indent != nil {
		e.comma, e.indent = ",", new(m.indentation(indent))
	}
	if separators := args.get(2, "separators", nil); separators != nil {
		pair := m.iterate(separators)
		e.comma, e.colon = m.string(at(pair, 0)), m.string(at(pair, 1))
	}
	if t, ok := v.(*Text); ok && e.keeps(t) {
		quote := m.Text(`"`)
		return m.concat(m.concat(quote, m.Text(t.Data)), quote)
	}
	e.data = m.bytes
	e.value(v, 0)
	return m.Text(m.keep(e.data))
}

// indentation returns a width in spaces, or a string as it is.
func (m *machine) indentation(width Value) string {
	if !is[*Text](width) {
		width = multiply(m, m.Text(" "), width)
	}
	return m.string(width)
}

// keeps reports whether t is already encoded as e would encode it.
func (e *jsonEncoder) keeps(t *Text) bool { return t.Escapes == jsonscan.ShortEscapes && !e.ascii }

func (e *jsonEncoder) write(s string) {
	e.reserve(len(s))
	e.data = append(e.data, s...)
}

func (e *jsonEncoder) value(v Value, depth int) {
	e.descend(depth)
	switch v := v.(type) {
	case nil:
		e.write("null")
	case bool:
		e.write(strconv.FormatBool(v))
	case hugeInt:
		e.data = append(e.data, e.string(e.Text(string(v)))...)
	case int:
		e.data = e.appendRepr(e.data, v, depth)
	case float64:
		e.write(strings.Replace(strings.Replace(formatFloat(v), "inf", "Infinity", 1), "nan", "NaN", 1))
	case *Text:
		if e.keeps(v) {
			e.data = append(e.data, '"')
			e.write(v.Data)
			e.data = append(e.data, '"')
		} else {
			e.quote(e.string(v))
		}
	case *List:
		if v.kind == generatorList {
			failf("cannot write a generator as JSON")
		}
		e.container("[]", len(v.Items), depth, func(i int) { e.value(v.Items[i], depth+1) })
	case *Dict:
		entries := v.entries
		if e.sortKeys {
			entries = e.sortedEntries(v)
		}
		e.container("{}", len(entries), depth, func(i int) {
			e.name(v, entries[i].Key)
			e.write(e.colon)
			e.value(entries[i].Value, depth+1)
		})
	default:
		failf("cannot write %s as JSON", typeName(v))
	}
}

// name writes a key, which JSON wants as a string.
func (e *jsonEncoder) name(d *Dict, name string) {
	switch key, ok := d.keys[name]; {
	case !ok || is[*Text](key):
		e.reserve(len(name))
		e.quote(name)
	case is[*List](key):
		failf("cannot write a tuple as a key in JSON")
	default:
		e.write(`"`)
		e.value(key, 0)
		e.write(`"`)
	}
}

func (e *jsonEncoder) container(brackets string, n, depth int, item func(int)) {
	e.data = append(e.data, brackets[0])
	for i := range n {
		if i > 0 {
			e.write(e.comma)
		}
		e.newline(depth + 1)
		item(i)
	}
	if n > 0 {
		e.newline(depth)
	}
	e.data = append(e.data, brackets[1])
}

func (e *jsonEncoder) newline(depth int) {
	if e.indent != nil {
		e.reserve(depth * len(*e.indent))
		e.data = append(append(e.data, '\n'), strings.Repeat(*e.indent, depth)...)
	}
}

func (e *jsonEncoder) quote(s string) {
	data, done := append(e.data, '"'), 0
	for i := 0; i < len(s); {
		if c := s[i]; c >= ' ' && c != '"' && c != '\\' && (c <= '~' || !e.ascii) {
			i++
			continue
		}
		data = append(data, s[done:i]...)
		r, size := utf8.DecodeRuneInString(s[i:])
		if short := strings.IndexRune("\"\\\n\r\t\b\f", r); short >= 0 {
			data = append(data, '\\', `"\nrtbf`[short])
		} else {
			for _, unit := range utf16.AppendRune(nil, r) {
				data = fmt.Appendf(data, `\u%04x`, unit)
			}
		}
		i += size
		done = i
	}
	e.data = append(append(data, s[done:]...), '"')
}

// percentFormat is Python's % on a string, for %s, %d and %%.
func (m *machine) percentFormat(format Value, args []Value) Value {
	out := emptyText
	for rest := m.string(format); ; rest = rest[1:] {
		before, after, found := strings.Cut(rest, "%")
		out, rest = m.concat(out, m.Text(before)), after
		switch {
		case !found && len(args) == 0:
			return m.like(format, out)
		case strings.HasPrefix(rest, "%"):
			out = m.concat(out, m.Text("%"))
		case len(args) > 0 && (strings.HasPrefix(rest, "s") || strings.HasPrefix(rest, "d") && is[int](args[0])):
			out, args = m.concat(out, m.textFor(format, args[0])), args[1:]
		default:
			failf("this use of %% on a string is not supported")
		}
	}
}

// braceFormat is Python's str.format, for fields with no conversion or format.
func braceFormat(m *machine, format Value, args arguments) Value {
	out, next := emptyText, 0
	for rest := m.string(format); ; {
		i := strings.IndexAny(rest, "{}")
		if i < 0 {
			return m.concat(out, m.Text(rest))
		}
		if i+1 < len(rest) && rest[i+1] == rest[i] {
			out, rest = m.concat(out, m.Text(rest[:i+1])), rest[i+2:]
			continue
		}
		field, after, closed := strings.Cut(rest[i+1:], "}")
		position, err := strconv.Atoi(field)
		if field == "" {
			position, next = next, next+1
		} else if err != nil || position < 0 {
			position = math.MaxInt
		}
		value, found := args.find(position, field)
		if !found || !closed || rest[i] == '}' {
			failf("this use of format is not supported")
		}
		out, rest = m.concat(m.concat(out, m.Text(rest[:i])), m.textFor(format, value)), after
	}
}

var timeLayouts = map[string]string{
	"Y": "2006", "y": "06", "m": "01", "-m": "1", "d": "02", "-d": "2", "e": "_2", "j": "002",
	"B": "January", "b": "Jan", "A": "Monday", "a": "Mon", "H": "15", "I": "03", "-I": "3",
	"M": "04", "S": "05", "p": "PM", "F": time.DateOnly, "T": time.TimeOnly, "%": "%",
	"Z": "", "z": "", // transformers' clock knows no zone.
}

func strftime(now time.Time, format string) string {
	var out []byte
	for {
		before, rest, found := strings.Cut(format, "%")
		if out = append(out, before...); !found {
			return string(out)
		}
		size := min(len(rest), 1)
		if len(rest) > 1 && rest[0] == '-' {
			size = 2
		}
		layout, ok := timeLayouts[rest[:size]]
		if !ok {
			failf("this format for strftime_now is not supported")
		}
		out, format = now.AppendFormat(out, layout), rest[size:]
	}
}
