package jinja

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
	"unsafe"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// A Piece is a run of text. If it has escapes, Data is the inside of a JSON string.
type Piece struct {
	Data    string
	Escapes jsonscan.Escapes
}

// Append appends the characters of pieces to dst.
func Append(dst []byte, pieces ...Piece) []byte {
	for _, piece := range pieces {
		if piece.Escapes == jsonscan.NoEscapes {
			dst = append(dst, piece.Data...)
		} else {
			dst = jsonscan.AppendDecoded(dst, piece.Data)
		}
	}
	return dst
}

func (p Piece) firstRune() (rune, int) {
	if p.Escapes == jsonscan.NoEscapes {
		return utf8.DecodeRuneInString(p.Data)
	}
	return jsonscan.FirstRune(p.Data)
}

func (p Piece) lastRune() (rune, int) {
	if p.Escapes == jsonscan.NoEscapes {
		return utf8.DecodeLastRuneInString(p.Data)
	}
	return jsonscan.LastRune(p.Data)
}

// A Text is a string: one piece, or two texts joined. It is decoded and laid
// out in one run only when a template needs more than its ends.
type Text struct {
	Piece
	left, right *Text
	size, count uint32 // bytes and pieces of a joined text
	markup      bool   // see markup.go
}

var emptyText = NewText("")

// NewText returns a text that never changes, and so may be shared.
func NewText(s string) *Text { return &Text{Piece: Piece{Data: s}} }

// Text returns s as a text.
func (a *Arena) Text(s string) *Text { return a.piece(Piece{Data: s}) }

// JSONText returns a JSON string as a text, which is empty if v is no string.
func (a *Arena) JSONText(v jsonscan.Value) *Text {
	data, escapes := v.Encoded()
	return a.piece(Piece{data, escapes})
}

func (a *Arena) piece(p Piece) *Text {
	t := &a.texts.take(1)[0]
	t.Piece = p
	return t
}

// Concat returns left followed by right.
func (a *Arena) Concat(left, right *Text) *Text {
	if left.Size() == 0 {
		return right
	}
	if right.Size() == 0 {
		return left
	}
	t := &a.texts.take(1)[0]
	t.left, t.right = left, right
	t.size, t.count = uint32(left.Size()+right.Size()), uint32(left.pieces()+right.pieces())
	return t
}

// Size returns the length of t in bytes before decoding. That is never less
// than its length after, and is zero only if t is empty.
func (t *Text) Size() int { return len(t.Data) + int(t.size) }

func (t *Text) pieces() int { return max(int(t.count), 1) }

// AppendPieces appends the pieces of t to dst.
func (t *Text) AppendPieces(dst []Piece) []Piece {
	// Texts grow to the right, so walking from the right keeps the stack short.
	start := len(dst)
	for stack := append(make([]*Text, 0, 8), t); len(stack) > 0; {
		t, stack = stack[len(stack)-1], stack[:len(stack)-1]
		if t.left != nil {
			stack = append(stack, t.left, t.right)
		} else {
			dst = append(dst, t.Piece)
		}
	}
	slices.Reverse(dst[start:])
	return dst
}

// String returns the characters of t.
func (t *Text) String() string {
	if t.left != nil {
		data := Append(make([]byte, 0, t.Size()), t.AppendPieces(nil)...)
		*t = Text{Piece: Piece{Data: unsafe.String(unsafe.SliceData(data), len(data))}, markup: t.markup}
	} else if t.Escapes != jsonscan.NoEscapes {
		t.Piece = Piece{Data: jsonscan.Decode(t.Data)}
	}
	return t.Data
}

// whole returns t as one piece, which may have escapes.
func (t *Text) whole() Piece {
	if t.left != nil {
		return Piece{Data: t.String()}
	}
	return t.Piece
}

// HasPrefix reports whether t begins with prefix.
func (t *Text) HasPrefix(prefix string) bool {
	p := t.whole()
	if p.Escapes == jsonscan.NoEscapes {
		return strings.HasPrefix(p.Data, prefix)
	}
	return jsonscan.HasPrefix(p.Data, prefix)
}

func (t *Text) hasSuffix(suffix string) bool {
	for p := t.whole(); suffix != ""; {
		want, wantSize := utf8.DecodeLastRuneInString(suffix)
		r, size := p.lastRune()
		if r != want || size == 0 {
			return false
		}
		p.Data, suffix = p.Data[:len(p.Data)-size], suffix[:len(suffix)-wantSize]
	}
	return true
}

// Contains decodes t only if a look at its encoded bytes leaves a doubt.
func (t *Text) Contains(part string) bool {
	if p := t.whole(); p.Escapes != jsonscan.NoEscapes && !jsonscan.MayContain(p.Data, p.Escapes, part) {
		return false
	}
	return strings.Contains(t.String(), part)
}

// equalTexts decodes only texts whose lengths could agree.
func (m *machine) equalTexts(a, b *Text) bool {
	const longestEscape = 6
	if a.left == nil && b.left == nil && a.Escapes|b.Escapes == jsonscan.NoEscapes && len(a.Data) < bytesPerStep {
		return a.Data == b.Data
	}
	if a.Size() > longestEscape*b.Size() || b.Size() > longestEscape*a.Size() {
		return false
	}
	return m.string(a) == m.string(b)
}

// strip removes chars, or whitespace if that is nil, from the ends of t.
func (m *machine) strip(t *Text, chars Value, left, right bool) *Text {
	drop := IsSpace
	if chars != nil {
		set := m.string(chars)
		drop = func(r rune) bool { return strings.ContainsRune(set, r) }
	}
	p := m.joined(t).Piece
	for left && p.Data != "" {
		r, size := p.firstRune()
		if left = drop(r); left {
			p.Data = p.Data[size:]
		}
	}
	if right && drop('\\') { // Reading a run of escaped backslashes backwards is slow.
		p = Piece{Data: m.string(m.piece(p))}
	}
	for right && p.Data != "" {
		r, size := p.lastRune()
		if right = drop(r); right {
			p.Data = p.Data[:len(p.Data)-size]
		}
	}
	m.spend((t.Size() - len(p.Data)) / 8)
	return m.piece(p)
}

// WithoutTrailing returns t without any r at its end, which must not be a backslash.
func (a *Arena) WithoutTrailing(t *Text, r rune) *Text {
	p := t.whole()
	for last, size := p.lastRune(); last == r && size > 0; last, size = p.lastRune() {
		p.Data = p.Data[:len(p.Data)-size]
	}
	return a.piece(p)
}

// IsSpace is Python's str.isspace.
func IsSpace(r rune) bool { return unicode.IsSpace(r) || 0x1c <= r && r <= 0x1f }

// joined returns v, which must be a string, as a text of one piece.
func (m *machine) joined(v Value) *Text {
	t, ok := v.(*Text)
	if !ok || t.left != nil {
		m.string(v)
	}
	return t
}

// string returns the characters of v, which must be a string, and pays for reading them.
func (m *machine) string(v Value) string {
	t, ok := v.(*Text)
	if !ok {
		failf("expected a string, not %s", typeName(v))
	}
	m.spend(t.Size()/bytesPerStep + int(t.count))
	return t.String()
}
