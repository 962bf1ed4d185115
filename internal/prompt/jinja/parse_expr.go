package jinja

import (
	"slices"
)

// The methods below run from the loosest operator to the tightest.

// tuple parses one item, or several with commas between them.
func (p *parser) tuple(item func() expr) expr {
	first := item()
	if !p.peek().is(",") {
		return first
	}
	items := []expr{first}
	for p.accept(",") && p.peek().kind != tokenClose && !p.peek().is(")") {
		items = append(items, item())
	}
	return &listExpr{items, tupleList}
}

func (p *parser) expression() expr {
	defer p.restore(p.deeper())
	e := p.or()
	for p.accept("if") {
		p.deeper()
		choice := &choiceExpr{then: e, condition: p.or(), otherwise: &constant{undefined{}}}
		if p.accept("else") {
			choice.otherwise = p.expression()
		}
		e = choice
	}
	return e
}

func (p *parser) or() expr  { return p.logic("or", p.and) }
func (p *parser) and() expr { return p.logic("and", p.not) }

func (p *parser) logic(op string, operand func() expr) expr {
	operands := []expr{operand()}
	for p.accept(op) {
		operands = append(operands, operand())
	}
	if len(operands) == 1 {
		return operands[0]
	}
	return &logicExpr{operands, op == "or"}
}

func (p *parser) not() expr {
	if p.accept("not") {
		defer p.restore(p.deeper())
		return &notExpr{p.not()}
	}
	return p.comparison()
}

// comparison turns a chain such as a < b < c into a < b and b < c.
func (p *parser) comparison() expr {
	left := p.sum()
	var links []expr
	for {
		negated := p.accept("not", "in")
		op := "in"
		if !negated {
			op = p.operator("==", "!=", "<", "<=", ">", ">=", "in")
		}
		if op == "" {
			break
		}
		if len(links) > 0 && !isAtom(left) {
			p.failf("only a name or a constant may stand in the middle of a comparison")
		}
		right := p.sum()
		var link expr = &binaryExpr{left, right, operators[op]}
		if c, ok := right.(*constant); ok && op == "==" && is[*Text](c.value) {
			link = &equalsExpr{left, c.value.(*Text)}
		}
		if negated {
			link = &notExpr{link}
		}
		links, left = append(links, link), right
	}
	switch len(links) {
	case 0:
		return left
	case 1:
		return links[0]
	}
	return &logicExpr{operands: links}
}

func isAtom(e expr) bool {
	switch e := e.(type) {
	case variable, *constant:
		return true
	case *attrExpr:
		return isAtom(e.of)
	}
	return false
}

// operator takes the next token if it is one of ops, and returns it.
func (p *parser) operator(ops ...string) string {
	if t := p.peek(); t.kind == tokenWord && slices.Contains(ops, t.text) {
		return p.next().text
	}
	return ""
}

func (p *parser) sum() expr {
	defer p.restore(p.depth)
	e := p.concatenation()
	for op := p.operator("+", "-"); op != ""; op = p.operator("+", "-") {
		right := p.concatenation()
		if sum, ok := e.(*sumExpr); ok && op == "+" {
			sum.terms = append(sum.terms, right)
		} else if p.deeper(); op == "+" {
			e = &sumExpr{[]expr{e, right}}
		} else {
			e = &binaryExpr{e, right, operators[op]}
		}
	}
	return e
}

func (p *parser) concatenation() expr { return p.binary(p.product, "~") }
func (p *parser) product() expr       { return p.binary(p.power, "*", "/", "//", "%") }
func (p *parser) power() expr         { return p.binary(p.filtered, "**") }

func (p *parser) binary(operand func() expr, ops ...string) expr {
	defer p.restore(p.depth)
	e := operand()
	for op := p.operator(ops...); op != ""; op = p.operator(ops...) {
		p.deeper()
		e = &binaryExpr{e, operand(), operators[op]}
	}
	return e
}

func (p *parser) filtered() expr { return p.filters(p.unary()) }

// filters parses the filters and tests that follow e.
func (p *parser) filters(e expr) expr {
	defer p.restore(p.depth)
	for ; ; p.deeper() {
		switch {
		case p.accept("|"):
			e = p.filter(e)
		case p.accept("is", "not"):
			e = &notExpr{p.test(e)}
		case p.accept("is"):
			e = p.test(e)
		default:
			return e
		}
	}
}

func (p *parser) filter(of expr) expr {
	e := &filterExpr{of: of, filter: lookUp(filters, "filter", p.name())}
	if p.accept("(") {
		e.args = p.arguments()
	}
	return e
}

func (p *parser) test(of expr) expr {
	e := &filterExpr{of: of, filter: lookUp(tests, "test", p.name())}
	t := p.peek()
	switch {
	case p.accept("("):
		e.args = p.arguments()
	case t.is("else") || t.is("or") || t.is("and"):
	case t.isName() || t.kind == tokenString || t.kind == tokenNumber || t.is("[") || t.is("{"):
		e.args.values = []expr{p.postfix()}
	}
	return e
}

func (p *parser) arguments() (args argumentExprs) {
	p.list(")", func() {
		if args.spread != nil {
			p.failf("an argument follows one with **")
		}
		if p.accept("**") {
			args.spread = p.expression()
			return
		}
		if p.peek().isName() && p.tokens[1].is("=") {
			args.names = append(args.names, p.name())
			p.next()
		} else if len(args.names) > 0 {
			p.failf("an argument with no name follows one with a name")
		}
		args.values = append(args.values, p.expression())
	})
	return args
}

func (p *parser) unary() expr {
	if op := p.operator("-", "+"); op != "" {
		defer p.restore(p.deeper())
		sign := 1
		if op == "-" {
			sign = -1
		}
		operand := p.unary()
		if c, ok := operand.(*constant); ok && is[int](c.value) {
			return &constant{sign * c.value.(int)}
		}
		return &binaryExpr{&constant{sign}, operand, multiplyNumbers}
	}
	return p.postfix()
}

func (p *parser) postfix() expr {
	defer p.restore(p.depth)
	for e := p.primary(); ; p.deeper() {
		switch {
		case p.accept("."):
			if p.peek().kind == tokenNumber {
				e = &binaryExpr{e, p.primary(), item}
			} else {
				e = newAttr(e, p.name(), false)
			}
		case p.accept("["):
			e = p.subscript(e)
			p.expect("]")
		case p.accept("("):
			call := &callExpr{e, p.arguments()}
			p.outline.calls = append(p.outline.calls, call)
			e = call
		default:
			return e
		}
	}
}

func (p *parser) subscript(of expr) expr {
	slice := &sliceExpr{of: of}
	for i := range slice.bounds {
		slice.bounds[i] = &constant{}
		if !p.peek().is(":") && !p.peek().is("]") {
			slice.bounds[i] = p.expression()
		}
		if i == 0 && !p.peek().is(":") {
			if key, ok := slice.bounds[0].(*constant); ok && is[*Text](key.value) {
				return newAttr(of, key.value.(*Text).String(), true)
			}
			return &binaryExpr{of, slice.bounds[0], item}
		}
		if i < 2 {
			p.accept(":")
		}
	}
	return slice
}

var namedConstants = map[string]Value{"true": true, "True": true, "false": false, "False": false, "none": nil, "None": nil}

func (p *parser) primary() expr {
	switch t := p.next(); {
	case t.isName():
		if value, ok := namedConstants[t.text]; ok {
			return &constant{value}
		}
		return p.variable(t.text)
	case t.kind == tokenString:
		for p.peek().kind == tokenString {
			t.text += p.next().text
		}
		return &constant{NewText(t.text)}
	case t.kind == tokenNumber:
		return &constant{parseNumber(t.text)}
	case t.is("("):
		if p.accept(")") {
			return &listExpr{kind: tupleList}
		}
		e := p.tuple(p.expression)
		p.expect(")")
		return e
	case t.is("["):
		e := &listExpr{}
		p.list("]", func() { e.items = append(e.items, p.expression()) })
		return e
	case t.is("{"):
		e := &dictExpr{}
		p.list("}", func() {
			e.keys = append(e.keys, p.expression())
			p.expect(":")
			e.values = append(e.values, p.expression())
		})
		return e
	}
	p.failf("expected an expression")
	return nil
}
