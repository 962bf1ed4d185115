package peer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/kv"
)

// A kind says what a frame holds. A reply has its request's, or is a refusal.
type kind uint8

const (
	kindRefusal kind = iota
	kindHello
	kindStanding
	kindProbe
	kindFind
	kindList
	kindRead
	kindTaken
	kindHottest
	kindOffer
)

const (
	headerSize = 5
	sumSize    = 8
	keySize    = len(store.Key{})
	spaceSize  = 12
	prefixSize = spaceSize + keySize
	entrySize  = keySize + 24
	// standingSize is the length of a Standing before its spaces.
	standingSize = 17

	// maxHello bounds a frame from a peer that has yet to prove itself, and a refusal.
	maxHello = 1024
	// maxReadBlocks bounds the keys of a Read, which is the longest request.
	maxReadBlocks = 2048
	maxRequest    = spaceSize + 1 + maxReadBlocks*keySize
	maxProbe      = 4 << 20
	maxSpaces     = 64
	maxHottest    = 64
)

var le = binary.LittleEndian

var (
	errDamaged   = errors.New("its data is damaged")
	errMalformed = errors.New("it breaks the protocol")
)

// A refusal is a peer's reason to end a connection.
type refusal string

func (r refusal) Error() string { return "it refuses: " + string(r) }

// printable makes a short line of a text that another machine chose.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, strings.ToValidUTF8(text[:min(len(text), 300)], ""))
}

func encodeFrame(k kind, body []byte) []byte {
	b := le.AppendUint32(make([]byte, 0, headerSize+len(body)+sumSize), uint32(len(body)))
	b = append(append(b, byte(k)), body...)
	return le.AppendUint64(b, xxh3.Hash(b))
}

// readFrame reads no further than the frame's end. A refusal is returned as the error.
func readFrame(r io.Reader, limit int) (kind, []byte, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return 0, nil, err
	}
	length, k := int(le.Uint32(header[:])), kind(header[4])
	if k == kindRefusal {
		limit = maxHello
	}
	if length > limit {
		return 0, nil, fmt.Errorf("%w: a frame has %d bytes, where the limit is %d", errMalformed, length, limit)
	}
	frame := make([]byte, headerSize+length+sumSize)
	copy(frame, header[:])
	if _, err := io.ReadFull(r, frame[headerSize:]); err != nil {
		return 0, nil, err
	}
	end := headerSize + length
	if xxh3.Hash(frame[:end]) != le.Uint64(frame[end:]) {
		return 0, nil, errDamaged
	}
	if k == kindRefusal {
		return 0, nil, refusal(printable(string(frame[headerSize:end])))
	}
	return k, frame[headerSize:end], nil
}

func appendSpace(b []byte, space store.Space) []byte {
	return le.AppendUint32(le.AppendUint64(b, space.Namespace), space.BlockBytes)
}

func parseSpace(b []byte) store.Space {
	return store.Space{Namespace: le.Uint64(b), BlockBytes: le.Uint32(b[8:])}
}

func encodePrefix(prefix store.Prefix) []byte {
	return append(appendSpace(nil, prefix.Space), prefix.Tip[:]...)
}

func parsePrefix(b []byte) store.Prefix {
	return store.Prefix{Space: parseSpace(b), Tip: store.Key(b[spaceSize:])}
}

func appendKeys(b []byte, keys []store.Key) []byte {
	for _, key := range keys {
		b = append(b, key[:]...)
	}
	return b
}

func parseKeys(b []byte) ([]store.Key, error) {
	if len(b)%keySize != 0 {
		return nil, fmt.Errorf("%w: %d bytes are no list of keys", errMalformed, len(b))
	}
	keys := make([]store.Key, 0, len(b)/keySize)
	for key := range slices.Chunk(b, keySize) {
		keys = append(keys, store.Key(key))
	}
	return keys, nil
}

func encodeChain(chain []store.Entry) []byte {
	b := make([]byte, 0, len(chain)*entrySize)
	for _, e := range chain {
		b = le.AppendUint64(le.AppendUint64(le.AppendUint64(append(b, e.Key[:]...), uint64(e.Local)), uint64(e.Sequence)), uint64(e.Past))
	}
	return b
}

func parseChain(b []byte) ([]store.Entry, error) {
	if len(b)%entrySize != 0 {
		return nil, fmt.Errorf("%w: %d bytes are no list of blocks", errMalformed, len(b))
	}
	chain := make([]store.Entry, 0, len(b)/entrySize)
	for e := range slices.Chunk(b, entrySize) {
		block := store.Block{Key: store.Key(e), Local: kv.LocalHash(le.Uint64(e[keySize:])), Sequence: kv.SequenceHash(le.Uint64(e[keySize+8:]))}
		chain = append(chain, store.Entry{Block: block, Past: pool.Past(le.Uint64(e[keySize+16:]))})
	}
	return chain, nil
}

func bit(set bool) byte {
	if set {
		return 1
	}
	return 0
}

func encodeStanding(s store.Standing) []byte {
	b := append(le.AppendUint64(le.AppendUint64(nil, uint64(s.FreeBytes)), uint64(s.HostBytes)), bit(s.Draining))
	for _, space := range s.Spaces[:min(len(s.Spaces), maxSpaces)] {
		b = appendSpace(b, space)
	}
	return b
}

func parseStanding(b []byte) (store.Standing, error) {
	if len(b) < standingSize || (len(b)-standingSize)%spaceSize != 0 {
		return store.Standing{}, fmt.Errorf("%w: %d bytes are no standing", errMalformed, len(b))
	}
	s := store.Standing{FreeBytes: max(int64(le.Uint64(b)), 0), HostBytes: max(int64(le.Uint64(b[8:])), 0), Draining: b[16] != 0}
	for space := range slices.Chunk(b[standingSize:], spaceSize) {
		s.Spaces = append(s.Spaces, parseSpace(space))
	}
	return s, nil
}
