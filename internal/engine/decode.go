package engine

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/tinylib/msgp/msgp"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

// A layout is how an engine cuts prompts into blocks.
type layout struct {
	blockSize int
	eagle     bool
}

// A shape is what has been learned of one publisher from its batches so far.
type shape struct {
	layout
	probed    layout
	confirmed bool // The layout is from an event, not from probing.
	// A hybrid model has several cache groups, which announce the same hashes.
	// The one that says most about prefix hits gives the blocks, and another the states.
	group, groupWorth int
	states            stateGroup
	probedHybrid      gauge.Hybrid
	// hostClears is set once the host tier is known to be SGLang's, which a reset
	// empties too. vLLM's offloaded blocks outlive a reset.
	hostClears bool
}

// A batch is the meaning of one message. It refers to its decoder's memory.
type batch struct {
	events  []kv.Event // With no Source or ID yet.
	rank    int        // -1 if the batch names none.
	ignored int        // Events that say nothing that the index can use.
	shape   shape
	// void is set when the layout or the group has changed, so that the events
	// of earlier batches no longer fit.
	void bool
}

// A decoder turns messages into events. It keeps only scratch memory between
// batches, so streams can share it, and allocates nothing once that has grown.
type decoder struct {
	batch
	blocks []kv.EngineHash
	hashes []kv.LocalHash
	tokens []uint32
	block  []uint32 // One block's tokens and images.
	images []kv.ImageHash
	name   []byte

	states        []kv.EngineHash // Those that the batch stores or supersedes,
	announced     int             // and how many of them are in its events.
	statesSettled bool            // An earlier batch chose their group.
}

var (
	errShortBatch = errors.New("a batch has fewer than two elements")
	errTrailing   = errors.New("bytes follow the batch")
	errNoBlocks   = errors.New("an event has no block_hashes")
	errBlockSize  = errors.New("a store has tokens and no block_size")
	errExtraKeys  = errors.New("extra_keys does not have one entry for each block")
)

// decode reads a payload, [timestamp, [events], rank], from a publisher of the
// given shape. The result is valid until the next call. No error quotes the payload.
func (d *decoder) decode(payload []byte, known shape) (*batch, error) {
	d.batch = batch{events: d.events[:0], rank: -1, shape: known}
	d.blocks, d.hashes = d.blocks[:0], d.hashes[:0]
	d.states, d.announced, d.statesSettled = d.states[:0], 0, known.states.hybrid.Layers != ""
	c := cursor{data: payload}
	elements := c.array()
	if elements < 2 {
		c.fail(errShortBatch)
	}
	c.skip()
	var r record
	for left := c.array(); left > 0 && c.err == nil; left-- {
		start, states := c.data, len(d.states)
		if d.readRecord(&c, &r); c.err != nil {
			break
		}
		used, err := d.convert(&r)
		switch {
		case err != nil:
			c.fail(err)
		case !used:
			d.blocks = d.blocks[:len(d.blocks)-r.blocks]
			if len(d.states) == states {
				d.ignored++
			}
		case r.blocks == 1 && string(r.tag) == tagRemoved && !d.infersStates(&r, kv.Device):
			left -= d.moreRemovals(&c, start[:len(start)-len(c.data)], left-1)
		}
	}
	d.announceStates()
	if elements > 2 {
		d.rank = c.count()
	}
	for ; elements > 3 && c.err == nil; elements-- {
		c.skip()
	}
	if len(c.data) > 0 {
		c.fail(errTrailing)
	}
	return &d.batch, c.err
}

// moreRemovals reads up to limit events that differ from the one-block removal
// just read only in their hash, and returns how many. vLLM sends an event for
// each evicted block, so this spares parsing the same keys thousands of times.
func (d *decoder) moreRemovals(c *cursor, first []byte, limit int) (n int) {
	at := hashOffset(first)
	if at < 0 {
		return 0
	}
	data, size := c.data, len(first)
	head, tail := first[:at], first[at+8:]
	for ; n < limit && len(data) >= size && bytes.Equal(data[:at], head) && bytes.Equal(data[at+8:size], tail); n++ {
		d.blocks = append(d.blocks, kv.EngineHash(binary.BigEndian.Uint64(data[at:])))
		data = data[size:]
	}
	c.data = data
	last := &d.events[len(d.events)-1]
	last.Blocks = lastN(d.blocks, len(last.Blocks)+n)
	return n
}

// The ways in which engines begin the removal of one block, up to its hash's tag.
var removalHeads = [][]byte{
	[]byte("\xa4type\xac" + tagRemoved + "\xacblock_hashes\x91"),
	[]byte("\xac" + tagRemoved + "\x91"),
}

// hashOffset returns where the 64-bit hash of an encoded one-block removal
// starts, or -1 if it is not of a usual form.
func hashOffset(event []byte) int {
	for _, head := range removalHeads {
		rest, ok := bytes.CutPrefix(event[1:], head)
		if ok && len(rest) > 8 && (rest[0] == tagUint64 || rest[0] == tagInt64) && !bytes.Contains(rest[9:], []byte("block_hashes")) {
			return 1 + len(head) + 1
		}
	}
	return -1
}

// convert adds the events that r stands for, and reports whether there are any.
func (d *decoder) convert(r *record) (used bool, err error) {
	switch string(r.tag) {
	case tagCleared:
		d.blocks = d.blocks[:len(d.blocks)-r.blocks]
		d.events, d.announced = append(d.events, kv.Event{Kind: kv.Cleared, Tier: kv.Device}), len(d.states)
		if d.shape.hostClears {
			d.events = append(d.events, kv.Event{Kind: kv.Cleared, Tier: kv.Host})
		}
		return true, nil
	case tagStored, tagRemoved:
		if !r.hasBlocks {
			return false, errNoBlocks
		}
	default:
		return false, nil
	}
	tier, known := tierOf(view(r.medium))
	if known && tier == kv.Device && string(r.tag) == tagStored {
		d.learnStates(r)
	}
	if !known || r.blocks == 0 {
		return false, nil
	}
	// SGLang's back ends report a memory of their own under its media. vLLM's owners are its own lower tiers.
	if r.owned && string(r.medium) != "CPU" && string(r.medium) != "STORAGE" {
		return false, nil
	}
	if string(r.medium) == "CPU_PINNED" {
		d.shape.hostClears = true
	}
	if string(r.tag) == tagStored && d.ofStates(r, tier) {
		d.states = append(d.states, lastN(d.blocks, r.blocks)...)
	}
	if string(r.tag) == tagStored && len(d.tokens) > 0 {
		return d.store(r, tier)
	}
	event := kv.Event{Kind: kv.Removed, Tier: tier, Blocks: lastN(d.blocks, r.blocks)}
	if string(r.tag) == tagRemoved && d.shape.hybrid().Layers != "" && (d.ofStates(r, tier) || d.infersStates(r, tier)) {
		d.announceStates()
		if d.add(kv.Event{Kind: kv.Removed, Tier: kv.State, Blocks: event.Blocks}); r.group >= 0 {
			return true, nil
		}
	}
	if !d.follows(r) {
		return false, nil
	}
	if string(r.tag) == tagStored { // An offloaded copy, named by its hashes alone.
		event.Kind = kv.Stored
	}
	d.add(event)
	return true, nil
}

// store adds the event for a store that has tokens.
func (d *decoder) store(r *record, tier kv.Tier) (used bool, err error) {
	if r.blockSize <= 0 {
		return false, errBlockSize
	}
	if tier == kv.Device {
		d.learnGroup(r)
	}
	seen, tokens := layout{r.blockSize, r.pairs}, len(d.tokens)
	if r.pairs {
		tokens--
	}
	// A group that skips blocks still sends every token, and does not say which it skipped.
	if !d.follows(r) || worthOf(r.groupKind) == 0 || tokens != r.blocks*r.blockSize {
		return false, nil
	}
	if tier == kv.Device {
		d.learnLayout(r, seen)
	}
	if seen != d.shape.layout {
		return false, nil
	}
	if err := d.hashBlocks(r); err != nil {
		return false, err
	}
	if d.infersStates(r, tier) {
		d.inferState(r)
	}
	d.add(kv.Event{
		Kind: kv.Stored, Tier: tier, HasParent: r.hasParent, Parent: r.parent,
		Blocks: lastN(d.blocks, r.blocks), Hashes: lastN(d.hashes, r.blocks),
	})
	if r.group >= 0 {
		d.announceStates()
	}
	return true, nil
}

// add appends an event, or joins it to the last if that means the same.
func (d *decoder) add(event kv.Event) {
	if n := len(d.events); n > 0 && d.events[n-1].Kind == event.Kind && d.events[n-1].Tier == event.Tier {
		last := &d.events[n-1]
		continues := len(last.Hashes) > 0 && event.HasParent && event.Parent == last.Blocks[len(last.Blocks)-1]
		if continues || event.Kind == kv.Removed {
			last.Blocks = lastN(d.blocks, len(last.Blocks)+len(event.Blocks))
			last.Hashes = lastN(d.hashes, len(last.Hashes)+len(event.Hashes))
			return
		}
	}
	d.events = append(d.events, event)
}

func (d *decoder) follows(r *record) bool {
	return r.group < 0 || d.shape.groupWorth == 0 || r.group == d.shape.group
}

func (d *decoder) learnGroup(r *record) {
	if worth := worthOf(r.groupKind); r.group >= 0 && worth > d.shape.groupWorth {
		if d.shape.groupWorth > 0 && r.group != d.shape.group {
			d.startOver()
			d.shape.layout, d.shape.confirmed = d.shape.probed, false
		}
		d.shape.group, d.shape.groupWorth = r.group, worth
	}
}

func (d *decoder) learnLayout(r *record, seen layout) {
	// One short block is a partial block, not a new layout. Engines that name
	// groups report their block size truly, so there probing is evidence enough.
	if r.blocks == 1 && seen.blockSize < d.shape.blockSize && (d.shape.confirmed || r.group >= 0) {
		return
	}
	if seen != d.shape.layout && d.shape.blockSize > 0 {
		d.startOver()
	}
	d.shape.layout, d.shape.confirmed = seen, true
}

func (d *decoder) startOver() {
	d.events, d.void = d.events[:0], true
}

// worthOf ranks a kind of cache group by how well its blocks predict a prefix
// hit. A group of worth 0 is never followed.
func worthOf(kind []byte) int {
	switch string(kind) {
	case "full_attention", "mla_attention", "sink_full_attention":
		return 3
	case "":
		return 2
	case "mamba", "encoder_only_attention", "cross_attention":
		return 0
	}
	return windowWorth
}

// windowWorth is that of sliding windows and their like, which serve only if the model has nothing better.
const windowWorth = 1

var media = [...][]string{
	kv.Device: {"GPU", "", "DEVICE", "NPU", "XPU", "TPU"},
	kv.Host:   {"CPU", "CPU_PINNED", "CPU_TIER1", "HOST"},
	kv.Disk:   {"STORAGE", "DISK", "FS", "OBJ", "NVME", "CPU_TIER2", "EXTERNAL"},
}

func tierOf(medium string) (_ kv.Tier, known bool) {
	for tier, names := range media {
		for _, name := range names {
			if name == medium || strings.EqualFold(name, medium) {
				return kv.Tier(tier), true
			}
		}
	}
	return 0, false
}

// hashBlocks appends the hash of each block of a store to d.hashes.
func (d *decoder) hashBlocks(r *record) error {
	hasher := kv.Hasher{BlockSize: r.blockSize, Eagle: r.pairs, Adapter: view(r.adapter)}
	if len(r.adapter) == 0 && r.adapterID > 0 {
		// Old engines give only a number, which no request names. These blocks
		// must still be kept apart from the base model's.
		d.name = strconv.AppendInt(append(d.name[:0], 0), int64(r.adapterID), 10)
		hasher.Adapter = view(d.name)
	}
	if !r.hasParent {
		hasher.Salt = view(r.salt)
	}
	if r.extraKeys == nil {
		d.hashes = hasher.AppendSaltedOnce(d.hashes, d.tokens)
		return nil
	}

	keys := cursor{data: r.extraKeys}
	if keys.array() != r.blocks {
		return errExtraKeys
	}
	window := len(d.tokens) - (r.blocks-1)*r.blockSize
	for i := range r.blocks {
		if salt := d.readKeys(&keys, r, i == 0 && !r.hasParent); salt != nil {
			hasher.Salt = view(salt)
		}
		// This is hasher.Block without its allocations: images follow the tokens.
		d.block = append(d.block[:0], d.tokens[i*r.blockSize:][:window]...)
		slices.Sort(d.images)
		for _, image := range d.images {
			d.block = append(d.block, uint32(image), uint32(image>>32))
		}
		whole := kv.Hasher{BlockSize: len(d.block), Adapter: hasher.Adapter, Salt: hasher.Salt}
		d.hashes = whole.Append(d.hashes, d.block)
		hasher.Salt = ""
	}
	return keys.err
}

// readKeys reads one block's extra keys into d.images, and returns its salt.
// The keys have no labels, only an order: the adapter's name, images, the salt
// (in a prompt's first block), and the digest of any prompt embeddings.
func (d *decoder) readKeys(keys *cursor, r *record, first bool) (salt []byte) {
	d.images = d.images[:0]
	if keys.null() {
		return nil
	}
	for i := range keys.array() {
		var id []byte
		switch keys.peek() {
		case msgp.StrType:
			if id = keys.text(); i == 0 && len(r.adapter) > 0 && bytes.Equal(id, r.adapter) {
				continue
			}
			if first { // The last string is the salt. Any before it was an image.
				if id, salt = salt, id; id == nil {
					continue
				}
			}
		case msgp.ArrayType: // An image's identifier and its offset.
			id = keys.skip()
			if pair := (cursor{data: id}); pair.array() == 2 && pair.peek() == msgp.StrType {
				id = pair.text()
			}
		default:
			id = keys.skip()
		}
		d.images = append(d.images, kv.HashImage(view(id)))
	}
	return salt
}

func lastN[T any](s []T, n int) []T { return s[len(s)-n:] }

// view returns b as a string without copying. The string must not outlive b's contents.
func view(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }
