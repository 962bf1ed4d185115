package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// Version is the protocol's.
	Version = 1
	// MaxBody bounds a frame's body, and MaxGreeting that of a connection's first.
	MaxBody     = 4 << 20
	MaxGreeting = 64 << 10

	// DefaultDrainGrace leaves a store time to sync its disk within the 30 s that Kubernetes gives a pod.
	DefaultDrainGrace = 15 * time.Second

	headerSize = 9
)

// A Type says what a frame holds.
type Type uint8

// The types of frame.
const (
	Error Type = iota
	Hello
	Join
	Lookup
	Load
	Reserve
	Commit
	Release
	Watch
	Changes
	Speeds
	Await
	Prefetch
	Earlier
)

// ErrTooLong means that a frame's body is over its bound.
var ErrTooLong = errors.New("a frame is too long")

var le = binary.LittleEndian

// A Frame is one request or reply.
type Frame struct {
	ID   uint32
	Type Type
	Body []byte
}

// Read replaces f with the next frame, reusing the memory of its body.
func (f *Frame) Read(r io.Reader, limit int) error {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return err
	}
	length := int(le.Uint32(header[:]))
	f.ID, f.Type = le.Uint32(header[4:]), Type(header[8])
	if length > limit {
		return fmt.Errorf("%w: %d bytes, where the limit is %d", ErrTooLong, length, limit)
	}
	f.Body = slices.Grow(f.Body[:0], length)[:length]
	_, err := io.ReadFull(r, f.Body)
	return err
}

// Encode returns the frame's bytes.
func (f Frame) Encode() []byte {
	b := le.AppendUint32(make([]byte, 0, headerSize+len(f.Body)), uint32(len(f.Body)))
	return append(append(le.AppendUint32(b, f.ID), byte(f.Type)), f.Body...)
}

// An Engine is one data-parallel rank, as it describes itself in Hello.
type Engine struct {
	Worker      string `json:"worker"`
	URL         string `json:"url"`
	Model       string `json:"model"`
	Rank        uint32 `json:"rank"`
	BlockTokens int    `json:"block_tokens"`
	BlockBytes  int    `json:"block_bytes"`
	Namespace   string `json:"namespace"`
	// AlsoNamespace and AlsoBlockBytes name another kind of block that the engine can load.
	AlsoNamespace  string `json:"also_namespace,omitempty"`
	AlsoBlockBytes int    `json:"also_block_bytes,omitempty"`
	// Earlier names several such kinds, and a store that knows the field then ignores those two.
	Earlier []Kind `json:"earlier,omitempty"`
	// Awaits says that the connector sends Await where the Welcome offers it.
	Awaits bool `json:"awaits,omitempty"`
	// Traits names what went into the Namespace.
	Traits []gauge.Trait `json:"traits,omitempty"`
}

// A Kind is the blocks of one namespace and size.
type Kind struct {
	Namespace  string `json:"namespace"`
	BlockBytes int    `json:"block_bytes"`
}

// A Greeting is the body of Hello, Join or Watch. Watch gives Worker, URL and Model alone.
type Greeting struct {
	Version int    `json:"version"`
	Session string `json:"session,omitempty"`
	Engine
}

// A Welcome answers Hello and Join.
type Welcome struct {
	Version     int    `json:"version"`
	Session     string `json:"session"`
	MemoryBytes int    `json:"memory_bytes"`
	// Earlier says, for each of the engine's earlier kinds of block, whether a lookup may find some. Also repeats its first.
	Earlier []bool `json:"earlier,omitempty"`
	Also    bool   `json:"also,omitempty"`
	// Await says that the store fetches blocks from elsewhere, and takes Await in place of Lookup.
	Await bool `json:"await,omitempty"`
}

// A View answers Watch, and again whenever the watcher must start over. The
// changes that follow it begin from an empty store, and hold for each of Ranks.
type View struct {
	Ranks []uint32 `json:"ranks"`
}

// ChangeSize is the length of an encoded Change.
const ChangeSize = 27

// A Change is one block's arrival in a tier, or its removal.
type Change struct {
	Removed, HasParent bool
	Tier               kv.Tier
	Local              kv.LocalHash
	Sequence, Parent   kv.SequenceHash
}

// Append appends the change's bytes to b.
func (c Change) Append(b []byte) []byte {
	flag := func(set bool) byte {
		if set {
			return 1
		}
		return 0
	}
	b = append(b, flag(c.Removed), flag(c.HasParent), byte(c.Tier))
	return le.AppendUint64(le.AppendUint64(le.AppendUint64(b, uint64(c.Local)), uint64(c.Sequence)), uint64(c.Parent))
}

// DecodeChange reads what Append wrote.
func DecodeChange(b []byte) (Change, error) {
	if len(b) != ChangeSize || b[0] > 1 || b[1] > 1 || kv.Tier(b[2]) != kv.Host && kv.Tier(b[2]) != kv.Disk {
		return Change{}, errors.New("a change is malformed")
	}
	return Change{
		Removed: b[0] == 1, HasParent: b[1] == 1, Tier: kv.Tier(b[2]),
		Local: kv.LocalHash(le.Uint64(b[3:])), Sequence: kv.SequenceHash(le.Uint64(b[11:])), Parent: kv.SequenceHash(le.Uint64(b[19:])),
	}, nil
}
