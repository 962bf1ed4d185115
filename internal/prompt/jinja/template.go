// Package jinja renders chat templates as Hugging Face transformers does.
//
// A conversation resends its history with every turn, and the router has
// already tokenized that history. So strings stay inside the request's JSON,
// still encoded; joining them copies nothing; and the output is a list of
// pieces that the caller can recognise without reading them twice. No general
// Jinja library works that way, nor bounds a template's steps and recursion.
// BenchmarkRender compares this package with one.
//
// Inheritance, includes, call blocks and recursive loops are not supported.
// What is not supported is an error, never a guess.
package jinja

import (
	"fmt"
	"slices"
	"sync"
)

// Bounds on one rendering.
const (
	maxSteps     = 1 << 23   // turns of loops, calls, and items or runs of bytes handled
	bytesPerStep = 64        // so a template can read or write 512 MiB in all
	maxCalls     = 300       // depth of macro calls: enough to walk any parsed JSON
	maxTextBytes = 256 << 20 // one string, and the output
	maxPieces    = 1 << 20   // pieces of one string, and of the output
)

// A Template is safe for concurrent use.
type Template struct {
	body     block
	slots    map[string]int
	initial  []Value
	outline  outline
	machines sync.Pool
}

// A RaisedError is a template's own refusal, made with raise_exception. Unlike
// other errors of this package it may quote the template's input.
type RaisedError struct{ Message string }

func (e *RaisedError) Error() string { return "the chat template refuses the request: " + e.Message }

// A failure unwinds the parser or the machine to the exported function that
// started it.
type failure struct{ err error }

func failf(format string, args ...any) { panic(failure{fmt.Errorf(format, args...)}) }

// catch turns any panic into an error: a fault in a template, or in this
// package, must not cost the caller more than its result.
func catch(err *error) {
	switch r := recover().(type) {
	case nil:
	case failure:
		*err = r.err
	default:
		*err = fmt.Errorf("internal error: %v", r)
	}
}

// Parse compiles a template.
func Parse(source string) (_ *Template, err error) {
	defer catch(&err)
	p := &parser{tokens: lex(source), slots: map[string]int{}}
	body, _ := p.body()
	t := &Template{body: body, slots: p.slots, outline: p.outline}
	t.initial = slices.Repeat([]Value{undefined{}}, len(t.slots))
	for name, slot := range t.slots {
		if f, ok := globals[name]; ok {
			t.initial[slot] = &method{call: f}
		}
	}
	t.machines.New = func() any { return new(machine) }
	return t, nil
}

// Render appends the template's output to dst. Of two variables with one name
// the later counts. Strings among the variables may be decoded in place, so
// two calls at once must share none but those made by NewText.
func (t *Template) Render(dst []Piece, arena *Arena, variables []Entry) (_ []Piece, err error) {
	m := t.machines.Get().(*machine)
	defer func() {
		if m.reset() {
			t.machines.Put(m)
		}
	}()
	defer catch(&err)
	m.Arena, m.out, m.steps = arena, dst, maxSteps
	m.globals = append(m.globals, t.initial...)
	for _, v := range variables {
		if slot, ok := t.slots[v.Key]; ok {
			m.globals[slot] = v.Value
		}
	}
	m.vars = m.frame(m.globals)
	t.body.run(m)
	size := 0
	for _, piece := range m.out[len(dst):] {
		size += len(piece.Data)
	}
	checkSize(size, len(m.out))
	return m.out, nil
}

// A machine holds the state of one rendering.
//
// Each name has one slot in vars. A scope overwrites slots and notes their old
// values in trail, to put them back when it ends; a macro call gets a copy of
// the slots that its definition sees.
type machine struct {
	*Arena
	out     []Piece
	vars    []Value
	globals []Value // the slots as the top scope sees them
	stack   []Value // frames and arguments
	trail   []binding
	scopes  int
	calls   int
	steps   int // that are left
}

type binding struct {
	slot  variable
	value Value
}

// reset drops every reference to the input, and reports whether m is small
// enough to keep.
func (m *machine) reset() bool {
	clear(m.globals)
	clear(m.stack[:cap(m.stack)])
	clear(m.trail[:cap(m.trail)])
	*m = machine{globals: m.globals[:0], stack: m.stack[:0], trail: m.trail[:0]}
	return cap(m.stack)+cap(m.trail) < 1<<12
}

func (m *machine) spend(steps int) {
	m.steps -= steps
	if m.steps < 0 {
		failf("the template takes more than %d steps", maxSteps)
	}
}

// frame pushes a copy of slots.
func (m *machine) frame(slots []Value) []Value {
	m.stack = append(m.stack, slots...)
	return m.stack[len(m.stack)-len(slots):]
}

func (m *machine) bind(slot variable, value Value) {
	if m.scopes == 0 {
		m.globals[slot] = value
	} else {
		m.trail = append(m.trail, binding{slot, m.vars[slot]})
	}
	m.vars[slot] = value
}

// enter starts a scope, which leave ends.
func (m *machine) enter() (mark int) {
	m.scopes++
	return len(m.trail)
}

func (m *machine) leave(mark int) {
	for i := len(m.trail) - 1; i >= mark; i-- {
		m.vars[m.trail[i].slot] = m.trail[i].value
	}
	m.trail = m.trail[:mark]
	m.scopes--
}

func (m *machine) write(t *Text) {
	if t.left == nil {
		if t.Data != "" {
			m.out = append(m.out, t.Piece)
		}
		return
	}
	m.spend(t.pieces())
	m.out = t.AppendPieces(m.out)
	checkSize(0, len(m.out))
}

// capture runs body in a scope of its own and returns its output.
func (m *machine) capture(body block) *Text {
	start, mark := len(m.out), m.enter()
	body.run(m)
	m.leave(mark)
	return m.takeBack(start)
}

// takeBack removes the output from start on, and returns it.
func (m *machine) takeBack(start int) *Text {
	text := emptyText
	m.spend(len(m.out) - start)
	for _, piece := range m.out[start:] {
		text = m.concat(text, m.piece(piece))
	}
	clear(m.out[start:])
	m.out = m.out[:start]
	return text
}

// concat is Arena.Concat within the bounds. Its result is never Markup.
func (m *machine) concat(a, b *Text) *Text {
	m.spend(1)
	checkSize(a.Size()+b.Size(), a.pieces()+b.pieces())
	return m.marked(m.Concat(a, b), false)
}

func checkSize(bytes, pieces int) {
	if bytes > maxTextBytes || pieces > maxPieces {
		failf("the template makes a text of more than %d bytes or %d pieces", maxTextBytes, maxPieces)
	}
}
