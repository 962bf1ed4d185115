package diagnose

import (
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/kv"
)

// All are in tokens.
const (
	// maxValue is the longest changing value that is looked for.
	maxValue = 64
	// A probe covers at least probeWidth, so that none matches by chance.
	probeWidth = 16
	// minRepeat is the least repeated text after the value that is worth a word.
	minRepeat = 128
)

const probeBits = 15

// A drift finds prompts that leave every cached prefix for a few tokens and then
// go on as an earlier prompt did, as those with a timestamp do. It keeps no text.
//
// A block's own hash does not depend on the blocks before it. So each prompt
// leaves probes: the hashes of a few blocks at growing distances after the place
// where it left the cache. A later prompt that leaves the same text by other
// tokens, and has the same probes, could have reused all that they span.
//
// A value of another length shifts the tokens, and then no block is the same. But
// values have few lengths, and a prompt needs only one forerunner with its own.
// Documents in another order are no such case: they differ for longer than a value.
type drift struct {
	indicator
	probes *[1 << probeBits]probe // Nil until a prompt is long enough.
	at     int                    // The token near which the latest such prompt differed.
}

type probe struct {
	tag   uint32
	value uint32 // The hash of the tokens by which its prompt left the cache.
}

// observe takes a request of which some worker held, or was about to, the first cached tokens.
func (d *drift) observe(r *misses.Request, cached int) {
	repeated := 0
	if size := r.BlockSize; size > 0 {
		width := (probeWidth + size - 1) / size
		start := min(cached/size/width*width, len(r.Hashes))
		if repeated = size * d.repeatedBlocks(r.Hashes, start, width, size); repeated >= minRepeat {
			d.at = start * size
		} else {
			repeated = 0
		}
	}
	d.indicator.observe(promptsDrift, float64(repeated), float64(r.Tokens))
}

// repeatedBlocks leaves a prompt's probes. It returns how many blocks they show
// to equal those of an earlier prompt with another value at start.
func (d *drift) repeatedBlocks(hashes []kv.LocalHash, start, width, size int) (repeated int) {
	// The value may begin anywhere in the first probe's width.
	after := start + width + (maxValue+size-1)/size
	if (len(hashes)-after)*size < minRepeat {
		return 0
	}
	if d.probes == nil {
		d.probes = new([1 << probeBits]probe)
	}
	value, same := uint32(digest(0, hashes[start:after])), true
	place := digest(uint64(start), hashes[max(start-width, 0):start])
	for offset := 0; after+offset+width <= len(hashes); offset += max(width, offset/2) {
		key := digest(place+uint64(offset), hashes[after+offset:][:width])
		p := &d.probes[key>>(64-probeBits)]
		if same = same && p.tag == uint32(key) && p.value != value; same {
			repeated = offset + width
		}
		*p = probe{uint32(key), value}
	}
	return repeated
}

func digest(seed uint64, hashes []kv.LocalHash) uint64 {
	sum := kv.SequenceHash(seed)
	for _, hash := range hashes {
		sum = sum.Next(hash)
	}
	return uint64(sum)
}
