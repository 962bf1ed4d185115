package tokenizer

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/zeebo/xxh3"
)

// metaspace stands for a space in a SentencePiece vocabulary.
const metaspace = "▁"

// A vocab maps ids to tokens and back. Tokens are as tokenizer.json writes
// them until spell turns them into the bytes they stand for.
type vocab struct {
	text    []byte
	tokens  []extent // by id; empty where the ids have a gap
	index   []uint32 // open-addressed; each slot is zero, or hash bits above an id
	count   int      // of tokens in tokenizer.json
	longest int      // no indexed token has more bytes
}

type extent struct{ start, end uint32 }

func (v *vocab) size() int { return len(v.tokens) }

func (v *vocab) token(id uint32) []byte { return v.text[v.tokens[id].start:v.tokens[id].end] }

func (v *vocab) set(id uint32, token []byte) {
	if missing := int(id) + 1 - len(v.tokens); missing > 0 {
		v.tokens = append(v.tokens, make([]extent, missing)...)
	}
	v.tokens[id] = extent{uint32(len(v.text)), uint32(len(v.text) + len(token))}
	v.text = append(v.text, token...)
}

// reindex makes find know the tokens for which keep is true.
func (v *vocab) reindex(keep func(id uint32) bool) {
	var ids []uint32
	for id := range uint32(len(v.tokens)) {
		if len(v.token(id)) > 0 && keep(id) {
			ids = append(ids, id)
		}
	}
	v.index, v.longest = make([]uint32, 3*len(ids)+1), 0
	for _, id := range ids {
		token := v.token(id)
		slot, tag := v.slot(token)
		*slot = tag | id
		v.longest = max(v.longest, len(token))
	}
}

func (v *vocab) slot(token []byte) (slot *uint32, tag uint32) {
	hash := xxh3.Hash(token)
	tag = (uint32(hash) | 1) << idBits
	for i := reduce(hash, len(v.index)); ; i++ {
		if i == len(v.index) {
			i = 0
		}
		if s := v.index[i]; s == 0 || s&^idMask == tag && bytes.Equal(v.token(s&idMask), token) {
			return &v.index[i], tag
		}
	}
}

func (v *vocab) find(token []byte) (uint32, bool) {
	if len(token) > v.longest {
		return 0, false
	}
	slot, _ := v.slot(token)
	return *slot & idMask, *slot != 0
}

// A rule merges two tokens into a third. Its place in the list is its rank.
type rule struct{ left, right, merged uint32 }

func (v *vocab) resolve(list *mergeList) ([]rule, error) {
	rules := make([]rule, len(list.ends))
	start := uint32(0)
	for i, ends := range list.ends {
		left, right := list.text[start:ends[0]], list.text[ends[0]:ends[1]]
		leftID, hasLeft := v.find(left)
		rightID, hasRight := v.find(right)
		mergedID, hasMerged := v.find(list.text[start:ends[1]])
		if !hasLeft || !hasRight || !hasMerged {
			return nil, fmt.Errorf("the merge of %.40q and %.40q needs a token that is not in the vocabulary", left, right)
		}
		rules[i], start = rule{leftID, rightID, mergedID}, ends[1]
	}
	return rules, nil
}

// spell rewrites each token as the bytes it stands for. It reports which are
// spelled, meaning that a word of those bytes is that token, and makes find
// know only those.
func (v *vocab) spell(byteLevel bool) (spelled []bool) {
	spell := spellSentencePiece
	if byteLevel {
		spell = spellByteLevel
	}
	spelled = make([]bool, len(v.tokens))
	old := v.text
	v.text = make([]byte, 0, len(old))
	for id, at := range v.tokens {
		start := len(v.text)
		if at.end > at.start {
			v.text, spelled[id] = spell(v.text, old[at.start:at.end])
		}
		v.tokens[id] = extent{uint32(start), uint32(len(v.text))}
	}
	v.reindex(func(id uint32) bool { return spelled[id] })
	return spelled
}

// setAdded gives the added tokens that are not in the vocabulary their text, and frees spare room.
func (v *vocab) setAdded(added []addedToken) {
	for _, token := range added {
		if int(token.id) >= v.size() || len(v.token(token.id)) == 0 {
			v.set(token.id, []byte(token.Content))
		}
	}
	v.text, v.tokens = slices.Clone(v.text), slices.Clone(v.tokens)
}

// A byte-level vocabulary writes each byte as a visible character: itself if
// it is one, else the next unused character from U+0100 on.
var runeOfByte, byteOfRune = func() (runes [256]rune, values [0x144]byte) {
	unused := rune(0x100)
	for b := range rune(256) {
		runes[b] = b
		if b <= ' ' || 0x7f <= b && b <= 0xa0 || b == 0xad {
			runes[b] = unused
			unused++
		}
		values[runes[b]] = byte(b)
	}
	return runes, values
}()

func spellByteLevel(dst, token []byte) ([]byte, bool) {
	start := len(dst)
	for _, r := range string(token) {
		if int(r) >= len(byteOfRune) || runeOfByte[byteOfRune[r]] != r {
			return append(dst[:start], token...), false
		}
		dst = append(dst, byteOfRune[r])
	}
	return dst, true
}

func spellSentencePiece(dst, token []byte) ([]byte, bool) {
	if len(token) == len("<0x00>") && string(token[:3]) == "<0x" && token[5] == '>' {
		if b, err := strconv.ParseUint(string(token[3:5]), 16, 8); err == nil {
			return append(dst, byte(b)), false
		}
	}
	return appendSpaced(dst, token), bytes.IndexByte(token, ' ') < 0
}

// noToken stands for a byte that the vocabulary lacks. Such bytes are dropped.
const noToken = ^uint32(0)

// An alphabet holds the token of each single byte.
type alphabet struct {
	ids [256]uint32
	// byteLevel means that merging starts from bytes. Otherwise it starts from
	// characters, and bytes stand in for those that the vocabulary lacks.
	byteLevel bool
}

// newAlphabet reads a vocabulary that is not yet spelled.
func newAlphabet(v *vocab, model modelOptions, byteLevel bool) (alphabet, error) {
	a := alphabet{byteLevel: byteLevel}
	for b := range a.ids {
		var names []string
		switch {
		case byteLevel:
			names = []string{string(runeOfByte[b])}
		case b == ' ':
			names = []string{metaspace}
		case b < utf8.RuneSelf:
			names = []string{string(rune(b))}
		}
		if !byteLevel && b != ' ' {
			names = append(names, fmt.Sprintf("<0x%02X>", b))
		}
		if model.UnkToken != "" && byteLevel && !model.FuseUnk && !model.ByteFallback {
			names = append(names, model.UnkToken)
		}
		a.ids[b] = noToken
		for _, name := range names {
			if id, ok := v.find([]byte(name)); ok {
				a.ids[b] = id
				break
			}
		}
		inUTF8 := b < 0xf5 && b != 0xc0 && b != 0xc1
		if a.ids[b] == noToken && inUTF8 && (!byteLevel || model.UnkToken != "" || model.ByteFallback) {
			return a, fmt.Errorf("the vocabulary has no token for byte %#02x", b)
		}
	}
	return a, nil
}
