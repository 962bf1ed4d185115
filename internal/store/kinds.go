package store

import (
	"encoding/hex"
	"errors"
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/store/wire"
)

// maxEarlier bounds the earlier kinds of one session. A connector needs one for each change to its keys.
const maxEarlier = 8

// kinds are the spaces whose blocks an engine loads. It stores only in the first.
type kinds struct {
	space spaceID
	// earlier is in the order of the Hello. Where the store had no such blocks, it repeats space.
	earlier [maxEarlier]spaceID
}

func (k kinds) include(id spaceID) bool { return id == k.space || slices.Contains(k.earlier[:], id) }

// earlierKinds lists what an engine loads and never writes, in whichever fields its connector named them.
func earlierKinds(engine wire.Engine) []wire.Kind {
	if len(engine.Earlier) == 0 && (engine.AlsoNamespace != "" || engine.AlsoBlockBytes != 0) {
		return []wire.Kind{{Namespace: engine.AlsoNamespace, BlockBytes: engine.AlsoBlockBytes}}
	}
	return engine.Earlier
}

// spacesOf returns the space of an engine, and then those of its earlier kinds.
func spacesOf(engine wire.Engine) (spaces []space, err error) {
	earlier := earlierKinds(engine)
	if len(earlier) > maxEarlier {
		return nil, fmt.Errorf("earlier names %d kinds of block, where the limit is %d", len(earlier), maxEarlier)
	}
	for i, kind := range append([]wire.Kind{{Namespace: engine.Namespace, BlockBytes: engine.BlockBytes}}, earlier...) {
		sp, err := spaceOf(kind)
		if err != nil && i > 0 {
			err = fmt.Errorf("in also_namespace and also_block_bytes, or earlier: %w", err)
		}
		if err != nil {
			return nil, err
		}
		spaces = append(spaces, sp)
	}
	return spaces, nil
}

func spaceOf(kind wire.Kind) (space, error) {
	namespace, err := hex.DecodeString(kind.Namespace)
	switch {
	case err != nil || len(namespace) != 16:
		return space{}, errors.New("namespace must be 32 hexadecimal digits")
	case kind.BlockBytes < 1 || kind.BlockBytes > maxBlockBytes:
		return space{}, fmt.Errorf("block_bytes must be from 1 to %d", maxBlockBytes)
	}
	return space{xxh3.Hash(namespace), uint32(kind.BlockBytes)}, nil
}

// kindsOf takes what spacesOf returned.
func (s *Store) kindsOf(spaces []space) (k kinds, err error) {
	k.space, err = s.spaceID(spaces[0])
	for i := range k.earlier {
		k.earlier[i] = k.space
	}
	for i, sp := range spaces[1:] {
		if id, met := s.spaceIDs[sp]; met && s.inUse(id) {
			k.earlier[i] = id
		}
	}
	return k, err
}

// inUse reports whether the store has blocks of a space, or an engine that may write some.
func (s *Store) inUse(id spaceID) bool {
	return s.copies[id] > 0 || slices.ContainsFunc(s.sessions, func(c *Session) bool { return c.space == id })
}

// Earlier reports, for each earlier kind that the engine named, whether a lookup may still find any.
func (c *Session) Earlier() []bool {
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	held := make([]bool, len(earlierKinds(c.engine)))
	for i := range held {
		held[i] = c.earlier[i] != c.space && c.store.inUse(c.earlier[i])
	}
	return held
}
