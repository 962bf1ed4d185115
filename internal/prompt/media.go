package prompt

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// Only the engine's processor knows the tokens of an image, a sound or a video.
// We pass a marker with its digest through the template, and turn the marker
// into stand-in tokens, so that prompts match past it only if it is the same.
const (
	mediaMarker  = "\ufdd0media:" // U+FDD0 is set aside for a program's own use.
	digestDigits = 32
	// mediaTokens is the number of stand-ins, and the least that an image counts for.
	mediaTokens = 256
	// mediaBit sets stand-ins apart from any vocabulary.
	mediaBit = 1 << 30
)

// IsMedia reports whether a token from Codec.Tokens stands in for part of an
// image, a sound or a video.
func IsMedia(token uint32) bool { return token >= mediaBit }

// addMedia is addPart for a content part that is not text.
func (w *workspace) addMedia(parts []part, kind string, v jsonscan.Value) []part {
	var digest [digestDigits / 2]byte
	for key, member := range v.Members() {
		if key != "cache_control" { // Clients move it from turn to turn.
			digest = xxh3.HashString128Seed(member.Raw(), binary.LittleEndian.Uint64(digest[:])).Bytes()
		}
	}
	w.hasMedia = true
	return w.addPart(parts, kind, w.Text(mediaMarker+hex.EncodeToString(digest[:])))
}

// cutMedia returns the text before the first marker, its digest, and the text
// after it. The digest is nil if there is no marker.
func cutMedia(text []byte) (before, digest, after []byte) {
	before, after, found := bytes.Cut(text, []byte(mediaMarker))
	if !found || len(after) < digestDigits {
		return text, nil, nil
	}
	return before, after[:digestDigits], after[digestDigits:]
}

// appendStandIns appends tokens of which each depends on the whole digest.
func appendStandIns(dst []uint32, digest []byte) []uint32 {
	source := rand.NewChaCha8([digestDigits]byte(digest))
	for range mediaTokens {
		dst = append(dst, mediaBit|uint32(source.Uint64())%mediaBit)
	}
	return dst
}
