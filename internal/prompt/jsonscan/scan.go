// Package jsonscan validates and indexes a JSON text in one pass, without
// copying it or decoding its strings.
//
// A chat request is mostly history that the router has seen before. Checking
// it with vector instructions and leaving it encoded is many times faster than
// a general decoder; BenchmarkParse compares the two.
//
// The grammar is that of encoding/json, but as in Python, which the engines are written in,
// NaN, Infinity and -Infinity are numbers, and of two members with one name the last counts.
package jsonscan

import (
	"errors"
	"fmt"
	"math"
	"strings"
)

const (
	// MaxDepth bounds the nesting of arrays and objects, and so the stack of
	// everything that walks a Value.
	MaxDepth = 256
	// maxNodes bounds the index at 16 MiB. Past it, values are still checked,
	// but only the next spareNodes of the top level are indexed.
	maxNodes   = 1 << 20
	spareNodes = 1 << 10
)

// A node locates one value or member name. Nodes lie in the order of the text.
// An array of numbers has no nodes for its elements.
type node struct {
	start, end uint32
	next       uint32 // the node after this one's descendants
	kind       Kind
	escapes    Escapes
	flat       bool // an array of numbers
}

type document struct {
	text    string
	nodes   []node
	partial bool
}

// Parse checks text and returns its top value. An error gives the offset of the
// fault and quotes none of the text.
func Parse(text string) (Value, error) {
	if len(text) > math.MaxInt32 {
		return Value{}, errors.New("JSON is longer than 2 GiB")
	}
	d := &document{text: text, nodes: make([]node, 0, min(32+len(text)/512, 1024))}
	end, err := d.value(d.space(0), 0)
	if err != nil {
		return Value{}, err
	}
	if end = d.space(end); end < len(text) {
		return Value{}, d.fault(end, "the end of the text")
	}
	return Value{d, d.nodes[0], 0}, nil
}

func (d *document) fault(at int, want string) error {
	if at >= len(d.text) {
		return fmt.Errorf("malformed JSON: the text ends where %s should be", want)
	}
	return fmt.Errorf("malformed JSON at byte %d: expected %s", at, want)
}

// at returns the byte at i, or 0 past the end.
func (d *document) at(i int) byte {
	if uint(i) < uint(len(d.text)) {
		return d.text[i]
	}
	return 0
}

func (d *document) space(i int) int {
	for s := d.text; i < len(s); i++ {
		if c := s[i]; c > ' ' || c != ' ' && c != '\n' && c != '\t' && c != '\r' {
			break
		}
	}
	return i
}

// value scans the value that starts at i and returns its end.
func (d *document) value(i, depth int) (end int, err error) {
	self := len(d.nodes)
	indexed := self < maxNodes || depth == 1 && self < maxNodes+spareNodes
	if indexed {
		d.nodes = append(d.nodes, node{})
	} else {
		d.partial = true
	}
	n := node{start: uint32(i)}
	switch c := d.at(i); c {
	case '"':
		var ok bool
		n.kind = String
		end, n.escapes, ok = skipString(d.text, i+1)
		if !ok {
			err = d.fault(end, "a character, an escape or a closing quote")
		}
	case '{', '[':
		if depth == MaxDepth {
			return 0, fmt.Errorf("JSON is nested more than %d deep", MaxDepth)
		}
		if c == '{' {
			n.kind = Object
			end, err = d.members(i+1, depth+1)
			break
		}
		n.kind = Array
		end, n.flat = d.numbers(i + 1)
		if !n.flat {
			end, err = d.elements(i+1, depth+1)
		}
	case 't':
		n.kind = Bool
		end, err = d.word(i, "true")
	case 'f':
		n.kind = Bool
		end, err = d.word(i, "false")
	case 'n':
		n.kind = Null
		end, err = d.word(i, "null")
	default:
		n.kind = Number
		if end = d.number(i); end == i {
			err = d.fault(i, "a value")
		}
	}
	if indexed {
		n.end, n.next = uint32(end), uint32(len(d.nodes))
		d.nodes[self] = n
	}
	return end, err
}

func (d *document) word(i int, word string) (int, error) {
	if end := i + len(word); end <= len(d.text) && d.text[i:end] == word {
		return end, nil
	}
	return 0, d.fault(i, "a value")
}

func (d *document) members(i, depth int) (_ int, err error) {
	if i = d.space(i); d.at(i) == '}' {
		return i + 1, nil
	}
	for {
		if d.at(i) != '"' {
			return 0, d.fault(i, "a name in quotes")
		}
		if i, err = d.value(i, depth); err != nil {
			return 0, err
		}
		if i = d.space(i); d.at(i) != ':' {
			return 0, d.fault(i, "a colon")
		}
		if i, err = d.value(d.space(i+1), depth); err != nil {
			return 0, err
		}
		if i = d.space(i); d.at(i) == '}' {
			return i + 1, nil
		}
		if d.at(i) != ',' {
			return 0, d.fault(i, "a comma or a closing brace")
		}
		i = d.space(i + 1)
	}
}

func (d *document) elements(i, depth int) (_ int, err error) {
	if i = d.space(i); d.at(i) == ']' {
		return i + 1, nil
	}
	for {
		if i, err = d.value(i, depth); err != nil {
			return 0, err
		}
		if i = d.space(i); d.at(i) == ']' {
			return i + 1, nil
		}
		if d.at(i) != ',' {
			return 0, d.fault(i, "a comma or a closing bracket")
		}
		i = d.space(i + 1)
	}
}

// numbers scans the rest of an array if it holds numbers and nothing else.
func (d *document) numbers(i int) (end int, ok bool) {
	for {
		i = d.space(i)
		if end = d.number(i); end == i {
			return 0, false
		}
		if i = d.space(end); d.at(i) != ',' {
			return i + 1, d.at(i) == ']'
		}
		i++
	}
}

// number returns the end of the longest number at start, or start if there is none.
func (d *document) number(start int) int {
	i := start
	if d.at(i) == '-' {
		i++
	}
	if d.at(i) == '0' {
		i++
	} else if end := d.digits(i); end > i {
		i = end
	} else {
		return d.constant(start)
	}
	if d.at(i) == '.' {
		if end := d.digits(i + 1); end > i+1 {
			i = end
		}
	}
	if d.at(i)|0x20 == 'e' {
		from := i + 1
		if c := d.at(from); c == '+' || c == '-' {
			from++
		}
		if end := d.digits(from); end > from {
			i = end
		}
	}
	return i
}

// constant is number for those that Python writes as words.
func (d *document) constant(start int) int {
	if c := d.at(start); c == 'N' || c == 'I' || c == '-' {
		for _, word := range [...]string{"NaN", "Infinity", "-Infinity"} {
			if strings.HasPrefix(d.text[start:], word) {
				return start + len(word)
			}
		}
	}
	return start
}

func (d *document) digits(i int) int {
	for d.at(i)-'0' <= 9 {
		i++
	}
	return i
}
