package tokenizer

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"slices"
)

// A seal is sealMark and then an id of four bytes. The mark starts with a byte
// that UTF-8 never uses, so it is quick to find. Its rest is drawn at random and
// never leaves the process, so no request can hold it.
var sealMark = []byte("\xff" + rand.Text()[:sealMarkBytes-1])

const (
	sealMarkBytes = 12
	sealBytes     = sealMarkBytes + 4
)

// Seal returns the text that a Sealed tokenizer reads as this one token.
func Seal(id uint32) string {
	return string(binary.LittleEndian.AppendUint32(slices.Clone(sealMark), id))
}

// Break is a seal with no token: it only keeps the texts on its two sides apart.
var Break = Seal(noToken)

// AddedID returns the id of the added token with this text.
func (t *Tokenizer) AddedID(content string) (id uint32, ok bool) {
	for _, set := range [...]*addedSet{t.rawAdded, t.normalizedAdded} {
		set.walk([]byte(content), func(token *addedToken) {
			if token.Content == content {
				id, ok = token.id, true
			}
		})
	}
	return id, ok
}

// Sealed reads prompts that an engine assembles from ids and texts, and not as one
// string. It looks for no added tokens, and encodes each text between seals on its own.
type Sealed struct{ t *Tokenizer }

// Sealed returns t as a reader of text with seals.
func (t *Tokenizer) Sealed() Sealed { return Sealed{t} }

// Append appends the ids of text to dst.
func (s Sealed) Append(dst []uint32, text []byte) []uint32 {
	e := s.t.encoders.Get().(*encoder)
	e.out = slices.Grow(dst, len(text)/4)
	for rest := text; len(rest) > 0; {
		plain, id, after := cutSeal(rest)
		for slice := range s.t.slices(plain) {
			e.encodePlain(e.normalize(&e.normalized, slice), true)
		}
		if rest = after; id != noToken {
			e.out = append(e.out, id)
		}
	}
	return e.finish(len(text))
}

// AppendRest is Append, as nothing carries over a seal.
func (s Sealed) AppendRest(dst []uint32, text []byte) []uint32 { return s.Append(dst, text) }

// NextCut is like Tokenizer.NextCut. The cuts are the ends of the seals.
func (Sealed) NextCut(text []byte, from int) int {
	_, _, after := cutSeal(text[from:])
	return len(text) - len(after)
}

// Specials returns nothing: the text has a seal for every special token.
func (Sealed) Specials() (before, after []uint32) { return nil, nil }

func cutSeal(text []byte) (before []byte, id uint32, after []byte) {
	at := bytes.Index(text, sealMark)
	if at < 0 || at+sealBytes > len(text) {
		return text, noToken, nil
	}
	return text[:at], binary.LittleEndian.Uint32(text[at+sealMarkBytes:]), text[at+sealBytes:]
}
