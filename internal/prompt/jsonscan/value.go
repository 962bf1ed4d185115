package jsonscan

import (
	"iter"
	"math"
	"strconv"
)

// A Kind is one of JSON's types.
type Kind uint8

// Missing is the kind of the zero Value.
const (
	Missing Kind = iota
	Null
	Bool
	Number
	String
	Array
	Object
)

// A Value is a place in a parsed text. The strings that its methods return may
// share memory with that text. A method that expects another kind of value
// returns nothing, so lookups can be chained.
type Value struct {
	doc   *document
	node  node
	index uint32
}

// Kind returns the type of v.
func (v Value) Kind() Kind { return v.node.kind }

// Present reports whether v is neither missing nor null.
func (v Value) Present() bool { return v.node.kind > Null }

// Partial reports whether the text held too many values to index, so that
// arrays and objects below the top level may seem shorter than they are.
func (v Value) Partial() bool { return v.doc != nil && v.doc.partial }

// Raw returns v as it is written.
func (v Value) Raw() string {
	if v.doc == nil {
		return ""
	}
	return v.doc.text[v.node.start:v.node.end]
}

// Encoded returns what lies between a string's quotes.
func (v Value) Encoded() (string, Escapes) {
	if v.node.kind != String {
		return "", NoEscapes
	}
	return v.doc.text[v.node.start+1 : v.node.end-1], v.node.escapes
}

// Text returns a string's characters.
func (v Value) Text() string {
	s, escapes := v.Encoded()
	if escapes == NoEscapes {
		return s
	}
	return Decode(s)
}

// True reports whether v is true.
func (v Value) True() bool { return v.node.kind == Bool && v.doc.text[v.node.start] == 't' }

// Int returns a number that is whole, however it is written, and within 2^53.
func (v Value) Int() (int, bool) {
	if v.node.kind != Number {
		return 0, false
	}
	f, err := strconv.ParseFloat(v.Raw(), 64)
	if err != nil || f != math.Trunc(f) || math.Abs(f) > 1<<53 {
		return 0, false
	}
	return int(f), true
}

// Get returns an object's last member of that name.
func (v Value) Get(name string) (last Value) {
	if v.node.kind != Object {
		return last
	}
	d, found := v.doc, uint32(0)
	for i := v.index + 1; i+1 < v.node.next; i = d.nodes[i+1].next {
		key := &d.nodes[i]
		if text := d.text[key.start+1 : key.end-1]; key.escapes == NoEscapes && text == name || key.escapes != NoEscapes && Decode(text) == name {
			found = i + 1
		}
	}
	if found == 0 {
		return last
	}
	return d.node(found)
}

func (d *document) node(i uint32) Value { return Value{d, d.nodes[i], i} }

// Members yields an object's members in order, those with a repeated name too.
func (v Value) Members() iter.Seq2[string, Value] {
	return func(yield func(string, Value) bool) {
		if v.node.kind != Object {
			return
		}
		for i := v.index + 1; i+1 < v.node.next; i = v.doc.nodes[i+1].next {
			key := &v.doc.nodes[i]
			name := v.doc.text[key.start+1 : key.end-1]
			if key.escapes != NoEscapes {
				name = Decode(name)
			}
			if !yield(name, v.doc.node(i+1)) {
				return
			}
		}
	}
}

// Elements yields an array's elements.
func (v Value) Elements() iter.Seq[Value] {
	return func(yield func(Value) bool) {
		for e := v.First(); e.doc != nil && yield(e); {
			e = v.after(e)
		}
	}
}

// First returns an array's first element.
func (v Value) First() Value {
	switch {
	case v.node.flat:
		return v.doc.numberAt(int(v.node.start) + 1)
	case v.node.kind == Array && v.index+1 < v.node.next:
		return v.doc.node(v.index + 1)
	}
	return Value{}
}

// after returns the element that follows e in v.
func (v Value) after(e Value) Value {
	if v.node.flat {
		if i := v.doc.space(int(e.node.end)); v.doc.text[i] == ',' {
			return v.doc.numberAt(i + 1)
		}
	} else if e.node.next < v.node.next {
		return v.doc.node(e.node.next)
	}
	return Value{}
}

func (d *document) numberAt(i int) Value {
	i = d.space(i)
	return Value{doc: d, node: node{start: uint32(i), end: uint32(d.number(i)), kind: Number}}
}

// AppendUint32s appends the elements of an array of integers to dst. It
// reports false if v is anything else or an element is out of range.
func (v Value) AppendUint32s(dst []uint32) ([]uint32, bool) {
	if !v.node.flat {
		return dst, v.node.kind == Array && v.First().Kind() == Missing
	}
	var n uint64
	for _, c := range []byte(v.Raw()[1:]) {
		switch {
		case c-'0' <= 9:
			if n = n*10 + uint64(c-'0'); n > math.MaxUint32 {
				return dst, false
			}
		case c == ',' || c == ']':
			dst, n = append(dst, uint32(n)), 0
		case c > ' ':
			return dst, false
		}
	}
	return dst, true
}
