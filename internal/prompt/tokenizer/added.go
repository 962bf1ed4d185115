package tokenizer

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// An addedToken is matched in the text as a whole, before any splitting.
type addedToken struct {
	Content    string
	SingleWord bool // it must not touch a letter, a digit or an underscore
	LStrip     bool // it swallows the white space before it
	RStrip     bool // it swallows the white space after it
	Normalized bool // it is matched after normalizing
	id         uint32
	cuts       bool // its end is a cut
}

// numberAdded gives the tokens their ids as the tokenizers library does, which
// ignores the ids in the files. A repeated token keeps its id and takes the later options.
func numberAdded(tokens []addedToken, v *vocab) []addedToken {
	var out []addedToken
	seen := map[string]int{}
	next := uint32(v.count)
	for _, token := range tokens {
		if i, ok := seen[token.Content]; ok {
			token.id = out[i].id
			out[i] = token
			continue
		}
		if token.Content == "" {
			continue
		}
		var known bool
		token.id, known = v.find([]byte(token.Content))
		if !known {
			token.id = next
			next++
		}
		seen[token.Content] = len(out)
		out = append(out, token)
	}
	return out
}

// An addedSet finds added tokens in text: the leftmost, and of those the longest.
type addedSet struct {
	tokens []addedToken
	// The trie's root is node 0. A node's children are neighbours, and labels holds the byte that leads to each node.
	nodes  []trieNode
	labels []byte
	starts [256]bool // the bytes that start a token
}

type trieNode struct {
	first, end int32 // its children
	token      int32 // the token that ends here, or -1
}

// newAddedSets sorts the tokens into those matched before normalizing and those matched after.
func newAddedSets(tokens []addedToken, p *pipeline) (raw, normalized *addedSet, err error) {
	var early, late []addedToken
	hasOptions := false
	for _, token := range tokens {
		options := token.LStrip || token.RStrip || token.SingleWord
		hasOptions = hasOptions || options
		if !token.Normalized {
			early = append(early, token)
			continue
		}
		if (token.LStrip || token.RStrip) && !p.byteLevel && !p.metaspace {
			return nil, nil, fmt.Errorf("added token %.40q strips spaces that the normalizer replaces, which is not supported", token.Content)
		}
		token.Content = string(p.normalize(new([2][]byte), []byte(token.Content)))
		late = append(late, token)
	}
	raw, normalized = newAddedSet(early), newAddedSet(late)
	// One pass does the work of two if they cannot compete, and then all tokens can be cuts.
	if len(p.normalizers) == 0 && len(late) > 0 && !hasOptions && !raw.overlaps(normalized) && !normalized.overlaps(raw) {
		raw, normalized = newAddedSet(append(early, late...)), newAddedSet(nil)
	}
	raw.markCuts()
	return raw, normalized, nil
}

func newAddedSet(tokens []addedToken) *addedSet {
	slices.SortStableFunc(tokens, func(a, b addedToken) int { return strings.Compare(a.Content, b.Content) })
	s := &addedSet{tokens: tokens, nodes: make([]trieNode, 1), labels: make([]byte, 1)}
	// Node i stands for the tokens in groups[i], which share their first depth bytes.
	type group struct{ from, to, depth int }
	groups := []group{{0, len(tokens), 0}}
	for i := 0; i < len(groups); i++ {
		g, node := groups[i], trieNode{first: int32(len(groups)), token: -1}
		for ; g.from < g.to && len(tokens[g.from].Content) == g.depth; g.from++ {
			node.token = int32(g.from)
		}
		for g.from < g.to {
			label, to := tokens[g.from].Content[g.depth], g.from
			for to < g.to && tokens[to].Content[g.depth] == label {
				to++
			}
			groups = append(groups, group{g.from, to, g.depth + 1})
			s.nodes, s.labels = append(s.nodes, trieNode{}), append(s.labels, label)
			g.from = to
		}
		node.end = int32(len(groups))
		s.nodes[i] = node
	}
	for _, token := range tokens {
		s.starts[token.Content[0]] = true
	}
	return s
}

// walk follows text down the trie, calls found for each token that text starts
// with, shortest first, and reports whether all of text was followed.
func (s *addedSet) walk(text []byte, found func(*addedToken)) bool {
	node := s.nodes[0]
	for _, b := range text {
		child := node.first
		for child < node.end && s.labels[child] != b {
			child++
		}
		if child == node.end {
			return false
		}
		if node = s.nodes[child]; node.token >= 0 {
			found(&s.tokens[node.token])
		}
	}
	return true
}

// overlaps reports whether a token of s can start inside a token of other.
func (s *addedSet) overlaps(other *addedSet) bool {
	for _, token := range other.tokens {
		for text := []byte(token.Content); len(text) > 0; text = text[1:] {
			inside := false
			if s.walk(text, func(*addedToken) { inside = true }) || inside {
				return true
			}
		}
	}
	return false
}

// markCuts marks the tokens whose match neither depends on the text after them nor changes how it is read.
func (s *addedSet) markCuts() {
	singleWords := slices.ContainsFunc(s.tokens, func(t addedToken) bool { return t.SingleWord })
	for i, token := range s.tokens {
		last, _ := utf8.DecodeLastRuneInString(token.Content)
		s.tokens[i].cuts = !token.RStrip && !token.SingleWord && (!singleWords || !isWordRune(last))
	}
	// A token that lies inside another, short of its end, could turn out to be part of it.
	for _, token := range s.tokens {
		for text := []byte(token.Content[:len(token.Content)-1]); len(text) > 0; text = text[1:] {
			s.walk(text, func(inner *addedToken) { inner.cuts = false })
		}
	}
}

func isWordRune(r rune) bool {
	return unicode.In(r, unicode.L, unicode.M, unicode.Nd, unicode.Nl, unicode.Pc, unicode.Other_Alphabetic, unicode.Join_Control)
}

// An addedScan steps through the added tokens of one text.
type addedScan struct {
	set      *addedSet
	text     []byte
	at       int // where the search goes on
	done     int // the end of the last token, with the space that it swallowed
	spaceEnd int // the end of the last run of space that a token swallowed
	// ahead holds, for each of the first few bytes that start a token, one more than where it next occurs.
	ahead [4]int
}

func (s *addedSet) scan(text []byte) addedScan { return addedScan{set: s, text: text} }

// next returns the plain text before the next token, and that token. At the end it returns the remaining text and nil.
func (s *addedScan) next() (plain []byte, token *addedToken) {
	for s.seek(); s.at < len(s.text); s.seek() {
		start := s.at
		token = nil
		s.set.walk(s.text[start:], func(t *addedToken) { token = t })
		if token == nil {
			s.at++
			continue
		}
		s.at += len(token.Content)
		if token.SingleWord {
			before, _ := utf8.DecodeLastRune(s.text[:start])
			after, _ := utf8.DecodeRune(s.text[s.at:])
			if isWordRune(before) || isWordRune(after) {
				continue
			}
		}
		plain, s.done = s.text[min(s.done, start):start], s.at
		if token.LStrip {
			plain = bytes.TrimRightFunc(plain, unicode.IsSpace)
		}
		if token.RStrip {
			if s.spaceEnd < s.at {
				s.spaceEnd = len(s.text) - len(bytes.TrimLeftFunc(s.text[s.at:], unicode.IsSpace))
			}
			s.done = s.spaceEnd
		}
		return plain, token
	}
	return s.text[s.done:], nil
}

// seek moves to the next byte that starts some token, or to the end.
func (s *addedScan) seek() {
	firsts := s.set.labels[s.set.nodes[0].first:s.set.nodes[0].end]
	if len(firsts) > len(s.ahead) {
		for s.at < len(s.text) && !s.set.starts[s.text[s.at]] {
			s.at++
		}
		return
	}
	// Looking a bounded way ahead keeps NextCut from searching the whole text for a rare byte at each call.
	const reach = 1024
	for s.at < len(s.text) {
		nearest := len(s.text)
		for i, first := range firsts {
			if s.ahead[i] <= s.at {
				window := s.text[s.at:min(s.at+reach, len(s.text))]
				offset := bytes.IndexByte(window, first)
				if offset < 0 {
					offset = len(window)
				}
				s.ahead[i] = s.at + offset + 1
			}
			nearest = min(nearest, s.ahead[i]-1)
		}
		s.at = nearest
		if s.at == len(s.text) || s.set.starts[s.text[s.at]] {
			return
		}
		s.ahead = [len(s.ahead)]int{}
	}
}
