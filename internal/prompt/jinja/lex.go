package jinja

import (
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"
)

type tokenKind uint8

const (
	tokenEOF    tokenKind = iota
	tokenData             // text outside tags
	tokenPrint            // {{
	tokenBlock            // {%
	tokenClose            // }} or %}
	tokenWord             // a name or an operator
	tokenString           // with its escapes decoded
	tokenNumber
)

type token struct {
	kind tokenKind
	text string
	line int
}

var (
	tagStart = regexp.MustCompile(`\{[{%#][-+]?`)
	rawStart = regexp.MustCompile(`^\s*raw\s*(-%\}\s*|%\})`)
	rawEnd   = regexp.MustCompile(`(\{%[-+]?)\s*endraw\s*([-+]?%\})`)
	number   = regexp.MustCompile(`^\d[\d_]*(\.\d[\d_]*)?([eE][-+]?\d+)?`)
	integer  = regexp.MustCompile(`^\d+`)
	word     = regexp.MustCompile(`^([\pL_][\pL\pN_]*|\*\*|//|[=!<>]=|[-+*/%~<>=.,:|()\[\]{}])`)
	newlines = strings.NewReplacer("\r\n", "\n", "\r", "\n")
)

// A lexer applies the whitespace rules that transformers turns on: a block tag
// takes the indentation before it and the newline after it.
type lexer struct {
	rest      string
	line      int
	lineStart bool // rest begins a line
	tokens    []token
}

func lex(source string) []token {
	l := lexer{rest: strings.TrimSuffix(newlines.Replace(source), "\n"), line: 1, lineStart: true}
	for {
		at := tagStart.FindStringIndex(l.rest)
		if at == nil {
			l.data(len(l.rest), "")
			l.add(tokenEOF, "")
			return l.tokens
		}
		open := l.rest[at[0]:at[1]]
		l.data(at[0], open)
		l.take(len(open))
		switch {
		case open[1] == '#':
			l.comment()
		case open[1] == '{':
			l.add(tokenPrint, "")
			l.tag("}}")
		case rawStart.MatchString(l.rest):
			l.raw()
		default:
			l.add(tokenBlock, "")
			l.tag("%}")
		}
	}
}

func (l *lexer) add(kind tokenKind, text string) {
	l.tokens = append(l.tokens, token{kind, text, l.line})
}

func (l *lexer) take(n int) string {
	taken := l.rest[:n]
	l.rest = l.rest[n:]
	l.line += strings.Count(taken, "\n")
	if n > 0 {
		l.lineStart = taken[n-1] == '\n'
	}
	return taken
}

// data adds the n bytes of text before a tag that opens with open.
func (l *lexer) data(n int, open string) {
	lineStart := l.lineStart
	text := l.take(n)
	switch open {
	case "{{-", "{%-", "{#-":
		text = strings.TrimRightFunc(text, IsSpace)
	case "{%", "{#":
		last := strings.LastIndexByte(text, '\n') + 1
		if (last > 0 || lineStart) && strings.TrimFunc(text[last:], IsSpace) == "" {
			text = text[:last]
		}
	}
	if text != "" {
		l.add(tokenData, text)
	}
}

// close takes a tag's closing mark and the whitespace that goes with it.
func (l *lexer) close(mark string) {
	l.take(len(mark))
	switch {
	case mark[0] == '-':
		l.skipSpace()
	case mark[0] != '+' && mark != "}}" && strings.HasPrefix(l.rest, "\n"):
		l.take(1)
	}
}

func (l *lexer) skipSpace() { l.take(len(l.rest) - len(strings.TrimLeftFunc(l.rest, IsSpace))) }

func (l *lexer) comment() {
	end := strings.Index(l.rest, "#}")
	if end < 0 {
		failf("line %d: a comment is not closed", l.line)
	}
	size := 2
	if end > 0 && (l.rest[end-1] == '-' || l.rest[end-1] == '+') {
		end, size = end-1, 3
	}
	l.take(end)
	l.close(l.rest[:size])
}

func (l *lexer) raw() {
	l.take(len(rawStart.FindString(l.rest)))
	at := rawEnd.FindStringSubmatchIndex(l.rest)
	if at == nil {
		failf("line %d: a raw block is not closed", l.line)
	}
	mark := l.rest[at[4]:at[5]]
	l.data(at[0], l.rest[at[2]:at[3]])
	l.take(at[4] - at[0])
	l.close(mark)
}

// tag adds the tokens of a tag, up to its closing mark.
func (l *lexer) tag(end string) {
	for braces := 0; ; {
		l.skipSpace()
		for _, mark := range []string{end, "-" + end, "+%}"} {
			if braces == 0 && strings.HasPrefix(l.rest, mark) {
				l.add(tokenClose, "")
				l.close(mark)
				return
			}
		}
		if l.rest == "" {
			failf("line %d: a tag is not closed", l.line)
		}
		switch c := l.rest[0]; {
		case c == '"' || c == '\'':
			l.add(tokenString, l.quoted())
		case '0' <= c && c <= '9':
			pattern := number
			if l.tokens[len(l.tokens)-1].is(".") { // As in items.0.1
				pattern = integer
			}
			l.add(tokenNumber, strings.ReplaceAll(l.take(len(pattern.FindString(l.rest))), "_", ""))
		default:
			text := word.FindString(l.rest)
			if text == "" {
				failf("line %d: unexpected character %q", l.line, c)
			}
			braces += strings.Count(text, "{") - strings.Count(text, "}")
			l.add(tokenWord, l.take(len(text)))
		}
	}
}

func (t token) is(word string) bool { return t.kind == tokenWord && t.text == word }

// quoted takes a string literal. As in Python, an unknown escape keeps its backslash.
func (l *lexer) quoted() string {
	quote := l.rest[0]
	var text []byte
	for s := l.rest[1:]; s != ""; {
		switch {
		case s[0] == quote:
			l.take(len(l.rest) - len(s) + 1)
			return string(text)
		case s[0] != '\\' || len(s) == 1:
			text, s = append(text, s[0]), s[1:]
		case s[1] == '\n':
			s = s[2:]
		case s[1] == '"' || s[1] == '\'':
			text, s = append(text, s[1]), s[2:]
		default:
			r, _, rest, err := strconv.UnquoteChar(s, quote)
			if err != nil {
				r, rest = '\\', s[1:]
			}
			text, s = utf8.AppendRune(text, r), rest
		}
	}
	failf("line %d: a string is not closed", l.line)
	return ""
}
