package tokenizer

import (
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"
)

// maxRankedBytes is several times the longest token in use. Finding a token's merge takes time by the square of its length.
const maxRankedBytes = 1024

// addRanked reads a token of a tiktoken vocabulary, which is in base64 and has its rank for an id.
func (v *vocab) addRanked(id int, encoded []byte) error {
	var buffer [64]byte
	token, err := base64.StdEncoding.AppendDecode(buffer[:0], encoded)
	switch {
	case err != nil || len(token) == 0:
		return errors.New("the token is not in base64")
	case len(token) > maxRankedBytes:
		return fmt.Errorf("the token is longer than %d bytes", maxRankedBytes)
	case id < 0 || id >= idMask:
		return fmt.Errorf("the rank is not from 0 to %d", idMask-1)
	case id < v.size() && len(v.token(uint32(id))) > 0:
		return fmt.Errorf("another token has the rank %d", id)
	}
	v.set(uint32(id), token)
	v.count++
	return nil
}

// rankedSpec returns the tokenizer.json that gives the same ids as tiktoken, whose
// tokens have the ids from first on. It has no list of merges: it joins the two
// neighbours that make the token of lowest rank. A token is only ever made of
// the pair that its bytes end in when merged alone, so that pair is its one merge.
func rankedSpec(ranked *vocab, first int, pattern string) (*spec, error) {
	ranked.reindex(func(uint32) bool { return true })
	for b := range 256 {
		if _, ok := ranked.find([]byte{byte(b)}); !ok {
			return nil, fmt.Errorf("the vocabulary has no token for byte %#02x", b)
		}
	}
	s := &spec{
		preTokenizer: &step{Type: "Sequence", PreTokenizers: []*step{
			splitStep(pattern), {Type: "ByteLevel", AddPrefixSpace: new(false), UseRegex: new(false)},
		}},
		model: modelOptions{IgnoreMerges: true}, vocab: &vocab{count: ranked.count}, merges: &mergeList{}, numbered: true,
	}
	var visible []byte
	for rank := range uint32(ranked.size()) {
		token := ranked.token(rank)
		if len(token) == 0 {
			return nil, fmt.Errorf("no token has the rank %d", rank)
		}
		if found, _ := ranked.find(token); found != rank {
			return nil, fmt.Errorf("the ranks %d and %d have the same token", rank, found)
		}
		visible = appendVisible(visible[:0], token)
		s.vocab.set(uint32(first)+rank, visible)
		if at := ranked.lastJoin(token); at > 0 {
			s.merges.text = appendVisible(s.merges.text, token[:at])
			middle := len(s.merges.text)
			s.merges.text = appendVisible(s.merges.text, token[at:])
			s.merges.ends = append(s.merges.ends, [2]uint32{uint32(middle), uint32(len(s.merges.text))})
		}
	}
	s.vocab.reindex(func(uint32) bool { return true })
	return s, nil
}

// appendVisible writes bytes as a byte-level tokenizer.json does.
func appendVisible(dst, token []byte) []byte {
	for _, b := range token {
		dst = utf8.AppendRune(dst, runeOfByte[b])
	}
	return dst
}

// lastJoin merges the bytes of a token by rank until two parts are left, and
// returns where they meet. It returns 0 if merging stops sooner.
func (v *vocab) lastJoin(token []byte) int {
	var startsBuffer [32]int
	var ranksBuffer [32]uint32
	starts, ranks := startsBuffer[:0], ranksBuffer[:0] // ranks[i] is that of parts i and i+1 together
	rankAt := func(i int) uint32 {
		if rank, ok := v.find(token[starts[i]:starts[i+2]]); ok {
			return rank
		}
		return noRank
	}
	for i := range len(token) + 1 {
		if starts = append(starts, i); i >= 2 {
			ranks = append(ranks, rankAt(i-2))
		}
	}
	for len(ranks) > 1 {
		i := slices.Index(ranks, slices.Min(ranks))
		if ranks[i] == noRank {
			return 0
		}
		starts, ranks = slices.Delete(starts, i+1, i+2), slices.Delete(ranks, i, i+1)
		for j := max(i-1, 0); j <= i && j < len(ranks); j++ {
			ranks[j] = rankAt(j)
		}
	}
	if len(ranks) == 0 {
		return 0
	}
	return starts[1]
}
