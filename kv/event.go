package kv

import "strconv"

// A WorkerID names one engine. Its value is the caller's choice.
type WorkerID uint64

// A Source is one KV cache: a data-parallel rank of a worker.
type Source struct {
	Worker WorkerID
	Rank   uint32
}

// A Tier is the kind of memory that holds a block. Lower tiers are faster.
type Tier uint8

// The tiers, fastest first.
const (
	Device Tier = iota
	Host
	Disk
)

// State stands in an event's Tier for what a hybrid model's sliding-window or linear
// layers keep on the device at the end of a block. It is no copy of the block. A state is
// stored by Blocks alone, after its block, and is cleared with the device.
const State = Disk + 1

// String returns "device", "host", "disk" or "state".
func (t Tier) String() string {
	return name(int(t), "tier", "device", "host", "disk", "state")
}

// An EventKind says what happened to a cache.
type EventKind uint8

const (
	// Stored adds one copy of each of a run of consecutive blocks to a tier.
	Stored EventKind = iota
	// Removed takes one copy of each listed block out of a tier.
	Removed
	// Cleared empties one tier of the source.
	Cleared
)

// String returns "stored", "removed" or "cleared".
func (k EventKind) String() string {
	return name(int(k), "kind", "stored", "removed", "cleared")
}

// An Event is one change to the cache of one source.
type Event struct {
	Source
	// ID counts up by one for each event of a source.
	ID   uint64
	Kind EventKind
	Tier Tier

	// Repeat marks a Stored event that may announce blocks again: it adds no
	// copy to a block that the tier already holds.
	Repeat bool
	// HasParent is false when a Stored run starts a prompt. Otherwise Parent
	// is the block before the run.
	HasParent bool
	Parent    EngineHash

	// Blocks lists the stored blocks, parent before child, or the removed
	// blocks in any order.
	Blocks []EngineHash
	// Hashes holds the contents of each stored block. It is empty when an
	// engine copies blocks to another tier and names them by Blocks alone.
	Hashes []LocalHash
}

func name(i int, noun string, names ...string) string {
	if i < len(names) {
		return names[i]
	}
	return noun + "(" + strconv.Itoa(i) + ")"
}
