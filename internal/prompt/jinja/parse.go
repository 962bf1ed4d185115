package jinja

import "slices"

// maxNesting bounds the depth of a template's syntax tree.
const maxNesting = 200

type parser struct {
	tokens  []token
	slots   map[string]int
	depth   int
	loops   int // loops round this point, within the current macro
	macro   *macroStmt
	outline outline
}

func (p *parser) peek() token { return p.tokens[0] }

func (p *parser) next() token {
	t := p.tokens[0]
	if t.kind != tokenEOF {
		p.tokens = p.tokens[1:]
	}
	return t
}

func (p *parser) failf(format string, args ...any) {
	failf("line %d: "+format, append([]any{p.peek().line}, args...)...)
}

// accept takes the next tokens if they are these words.
func (p *parser) accept(words ...string) bool {
	for i, word := range words {
		if !p.tokens[i].is(word) {
			return false
		}
	}
	p.tokens = p.tokens[len(words):]
	return true
}

func (p *parser) expect(word string) {
	if !p.accept(word) {
		p.failf("expected %q", word)
	}
}

func (p *parser) closeTag() {
	if p.peek().kind != tokenClose {
		p.failf("unexpected %q", p.peek().text)
	}
	p.next()
}

func (t token) isName() bool {
	return t.kind == tokenWord && (t.text[0] == '_' || t.text[0] >= 0x80 || t.text[0]|0x20-'a' < 26)
}

func (p *parser) name() string {
	if !p.peek().isName() {
		p.failf("expected a name")
	}
	return p.next().text
}

// variable returns the slot that holds every variable of that name.
func (p *parser) variable(name string) variable {
	slot, ok := p.slots[name]
	if !ok {
		slot = len(p.slots)
		p.slots[name] = slot
	}
	return variable(slot)
}

// deeper notes one more level of the tree, and returns the depth before it.
func (p *parser) deeper() int {
	p.depth++
	if p.depth > maxNesting {
		p.failf("nested more than %d deep", maxNesting)
	}
	return p.depth - 1
}

func (p *parser) restore(depth int) { p.depth = depth }

// body parses statements up to a tag named in ends, and takes that name. With
// no ends it parses to the end of the template.
func (p *parser) body(ends ...string) (body block, end string) {
	defer p.restore(p.deeper())
	for {
		switch t := p.next(); t.kind {
		case tokenData:
			body = append(body, dataStmt(t.text))
		case tokenPrint:
			body = append(body, newPrint(p.tuple(p.expression)))
			p.closeTag()
		case tokenBlock:
			name := p.name()
			if slices.Contains(ends, name) {
				return body, name
			}
			body = append(body, p.statement(name))
			p.closeTag()
		default:
			if len(ends) > 0 {
				p.failf("expected %q", ends[len(ends)-1])
			}
			return body, ""
		}
	}
}

// inner closes the current tag and parses the body that it opens.
func (p *parser) inner(ends ...string) (block, string) {
	p.closeTag()
	return p.body(ends...)
}

// captured parses a body that break and continue cannot leave.
func (p *parser) captured(end string) block {
	loops := p.loops
	p.loops = 0
	body, _ := p.inner(end)
	p.loops = loops
	return body
}

func (p *parser) statement(name string) stmt {
	switch name {
	case "if":
		return p.ifStatement()
	case "for":
		return p.forStatement()
	case "set":
		return p.setStatement()
	case "macro":
		return p.macroStatement()
	case "filter":
		text := &captureExpr{}
		filtered := p.filters(p.filter(text))
		text.body = p.captured("endfilter")
		return newPrint(filtered)
	case "generation": // transformers' mark round the assistant's text
		return newPrint(&captureExpr{p.captured("endgeneration")})
	case "break", "continue":
		if p.loops == 0 {
			p.failf("%s outside a loop", name)
		}
		if name == "break" {
			return flowBreak
		}
		return flowContinue
	}
	p.failf("the tag %q is not supported here", name)
	return nil
}

func (p *parser) ifStatement() stmt {
	s := &ifStmt{}
	for end := "elif"; end == "elif"; {
		b := branch{condition: p.tuple(p.or)}
		b.body, end = p.inner("elif", "else", "endif")
		s.branches = append(s.branches, b)
		if end == "else" {
			s.otherwise, _ = p.inner("endif")
		}
	}
	return s
}

func (p *parser) targets() (targets []variable) {
	bracketed := p.accept("(")
	for more := true; more; more = p.accept(",") {
		targets = append(targets, p.variable(p.name()))
	}
	if bracketed {
		p.expect(")")
	}
	return targets
}

func (p *parser) forStatement() stmt {
	s := &forStmt{targets: p.targets(), loop: p.variable("loop"), macro: p.macro}
	p.expect("in")
	s.items = p.tuple(p.or)
	if p.accept("if") {
		s.condition = p.expression()
	}
	p.outline.loops = append(p.outline.loops, s)
	var end string
	p.loops++
	s.body, end = p.inner("else", "endfor")
	p.loops--
	if end == "else" {
		s.otherwise, _ = p.inner("endfor")
	}
	return s
}

func (p *parser) setStatement() stmt {
	s := &setStmt{targets: p.targets()}
	if len(s.targets) == 1 && p.accept(".") {
		s.attribute = p.name()
	}
	if p.accept("=") {
		s.value = p.tuple(p.expression)
	} else {
		text := &captureExpr{}
		s.value = p.filters(text)
		text.body = p.captured("endset")
	}
	p.outline.sets = append(p.outline.sets, s)
	return s
}

func (p *parser) macroStatement() stmt {
	s := &macroStmt{name: p.variable(p.name())}
	p.expect("(")
	p.list(")", func() {
		name := p.name()
		param := parameter{name: name, variable: p.variable(name)}
		if p.accept("=") {
			param.fallback = p.expression()
		}
		s.params = append(s.params, param)
	})
	outer := p.macro
	p.macro = s
	s.body = p.captured("endmacro")
	p.macro = outer
	return s
}

// list calls item for each entry of a list with commas, and takes its end.
func (p *parser) list(end string, item func()) {
	for !p.accept(end) {
		item()
		if !p.accept(",") {
			p.expect(end)
			return
		}
	}
}
