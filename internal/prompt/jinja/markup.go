package jinja

import "strings"

// transformers does not escape output. But the filters safe and escape still
// make a Markup string, which escapes for HTML any plain text that is added to
// it or put into it. Templates such as Functionary's come to depend on that.

var htmlEscaper = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", "'", "&#39;", `"`, "&#34;")

func isMarkup(v Value) bool {
	t, ok := v.(*Text)
	return ok && t.markup
}

// marked returns t's characters as Markup, or as a plain string.
func (m *machine) marked(t *Text, markup bool) *Text {
	if t.markup == markup {
		return t
	}
	other := &m.texts.take(1)[0]
	*other = *t
	other.markup = markup
	return other
}

// escape returns Markup as it is, and the text of anything else escaped.
func (m *machine) escape(v Value) *Text {
	t := m.text(v)
	if t.markup {
		return t
	}
	const longestEntity = 5
	if plain := m.string(t); strings.ContainsAny(plain, `&<>'"`) {
		m.reserve(longestEntity * len(plain))
		t = m.Text(htmlEscaper.Replace(plain))
	}
	return m.marked(t, true)
}

// textFor returns the text of a value that is about to be put into the string host.
func (m *machine) textFor(host, v Value) *Text {
	if isMarkup(host) {
		return m.escape(v)
	}
	return m.text(v)
}

// like makes the strings in a new result Markup, if they were made of Markup.
func (m *machine) like(source, result Value) Value {
	if !isMarkup(source) {
		return result
	}
	switch result := result.(type) {
	case *Text:
		return m.marked(result, true)
	case *List:
		for i, item := range result.Items {
			result.Items[i] = m.like(source, item)
		}
	}
	return result
}

// keepingMarkup makes a function of strings give Markup for Markup.
func keepingMarkup(f function) function {
	return func(m *machine, self Value, args arguments) Value { return m.like(self, f(m, self, args)) }
}

// allKeepingMarkup applies keepingMarkup to each of a table's functions.
func allKeepingMarkup(table map[string]function) map[string]function {
	for name, f := range table {
		table[name] = keepingMarkup(f)
	}
	return table
}
