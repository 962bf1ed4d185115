package mock

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tinylib/msgp/msgp"

	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/kv"
)

// A subscriber that falls further behind than the log reaches loses batches, as
// at ZMQ's high-water mark.
const (
	logBatches = 10_000
	logBytes   = 32 << 20
)

type eventBatch struct {
	seq     uint64
	payload []byte
	dropped bool // for replay only
}

// An eventLog numbers a rank's batches and keeps the latest for its readers.
type eventLog struct {
	lag         time.Duration
	replayable  uint64
	subscribers atomic.Int64

	mu        sync.Mutex
	batches   []eventBatch
	bytes     int
	next      uint64
	published uint64        // batches before this one have waited out the lag
	changed   chan struct{} // closed when published grows
	toDrop    int
}

func newEventLog(lag time.Duration, replayable int) *eventLog {
	return &eventLog{lag: lag, replayable: uint64(replayable), changed: make(chan struct{})}
}

func (l *eventLog) add(payload []byte) {
	l.mu.Lock()
	l.batches = append(l.batches, eventBatch{l.next, payload, l.toDrop > 0})
	l.next, l.bytes, l.toDrop = l.next+1, l.bytes+cap(payload), max(l.toDrop-1, 0)
	for len(l.batches) > logBatches || l.bytes > logBytes {
		l.bytes -= cap(l.batches[0].payload)
		l.batches[0], l.batches = eventBatch{}, l.batches[1:]
	}
	next := l.next
	l.mu.Unlock()
	if l.lag > 0 {
		time.AfterFunc(l.lag, func() { l.publish(next) })
	} else {
		l.publish(next)
	}
}

func (l *eventLog) publish(until uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.published = max(l.published, until)
	close(l.changed)
	l.changed = make(chan struct{})
}

func (l *eventLog) drop(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.toDrop = n
}

// head returns the number of the next batch to be published.
func (l *eventLog) head() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.published
}

// since returns what is left of the published batches from seq on, and a channel
// that is closed when there are more.
func (l *eventLog) since(seq uint64) ([]eventBatch, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	oldest := l.next - uint64(len(l.batches))
	if seq = max(seq, oldest); seq >= l.published {
		return nil, l.changed
	}
	return slices.Clone(l.batches[seq-oldest : l.published-oldest]), l.changed
}

var media = [...]string{kv.Device: "GPU", kv.Host: "CPU", kv.State: "GPU"}

// group returns the index and kind of the cache group that has a tier's blocks.
func (c *Config) group(tier kv.Tier) (index int, kind string) {
	switch {
	case tier != kv.State:
		return min(c.stateWindow(), 1), "full_attention"
	case c.Linear:
		return 0, "mamba"
	}
	return 0, "sliding_window"
}

// encodeBatch writes events as vLLM has since 0.24: msgpack maps in an array.
func encodeBatch(now time.Time, rank int, config *Config, events []kv.Event, origins []model.Origin) []byte {
	if config.Engine == SGLang {
		return encodeSGLangBatch(now, rank, config.BlockSize, events, origins)
	}
	size := 32 + 72*len(events)
	for i := range events {
		if events[i].Kind == kv.Stored {
			size += 128 + len(events[i].Blocks)*(10+3*config.BlockSize)
		}
	}
	b := msgp.AppendArrayHeader(make([]byte, 0, size), 3)
	b = msgp.AppendFloat64(b, float64(now.UnixMicro())/1e6)
	b = msgp.AppendArrayHeader(b, uint32(len(events)))
	for i := range events {
		switch event := &events[i]; event.Kind {
		case kv.Stored:
			b = appendStored(b, event, origins[0], config)
			origins = origins[1:]
		case kv.Removed:
			b = appendStrings(msgp.AppendMapHeader(b, 4), "type", "BlockRemoved")
			b = appendHashes(b, event.Blocks)
			group, _ := config.group(event.Tier)
			b = msgp.AppendInt(appendStrings(b, "medium", media[event.Tier], "group_idx"), group)
		case kv.Cleared:
			b = appendStrings(msgp.AppendMapHeader(b, 1), "type", "AllBlocksCleared")
		}
	}
	return msgp.AppendInt(b, rank)
}

func appendStored(b []byte, event *kv.Event, origin model.Origin, config *Config) []byte {
	q := origin.Request.Owner.(*sequence)
	group, kind := config.group(event.Tier)
	if kind == "sliding_window" {
		b = msgp.AppendInt(appendStrings(msgp.AppendMapHeader(b, 12), "type", "BlockStored", "kv_cache_spec_sliding_window"), config.Window)
	} else {
		b = appendStrings(msgp.AppendMapHeader(b, 11), "type", "BlockStored")
	}
	b = appendChain(b, event, origin, config.BlockSize)
	if q.adapter.name == "" {
		b = msgp.AppendNil(appendStrings(b, "lora_id"))
		b = msgp.AppendNil(appendStrings(b, "medium", media[event.Tier], "lora_name"))
	} else {
		b = msgp.AppendUint(appendStrings(b, "lora_id"), q.adapter.id)
		b = appendStrings(b, "medium", media[event.Tier], "lora_name", q.adapter.name)
	}
	b = msgp.AppendArrayHeader(appendStrings(b, "extra_keys"), uint32(len(event.Blocks)))
	for i := range event.Blocks {
		keys := make([]string, 0, 2)
		if q.adapter.name != "" {
			keys = append(keys, q.adapter.name)
		}
		if q.salt != "" && origin.Block+i == 0 {
			keys = append(keys, q.salt)
		}
		if len(keys) == 0 {
			b = msgp.AppendNil(b)
		} else {
			b = appendStrings(msgp.AppendArrayHeader(b, uint32(len(keys))), keys...)
		}
	}
	b = msgp.AppendInt(appendStrings(b, "group_idx"), group)
	return appendStrings(b, "kv_cache_spec_kind", kind)
}

// appendChain appends the four fields that every engine gives a store.
func appendChain(b []byte, event *kv.Event, origin model.Origin, blockSize int) []byte {
	b = appendStrings(appendHashes(b, event.Blocks), "parent_block_hash")
	if event.HasParent {
		b = msgp.AppendUint64(b, uint64(event.Parent))
	} else {
		b = msgp.AppendNil(b)
	}
	tokens := origin.Request.Owner.(*sequence).tokens[origin.Block*blockSize : origin.End*blockSize]
	b = msgp.AppendArrayHeader(appendStrings(b, "token_ids"), uint32(len(tokens)))
	for _, token := range tokens {
		b = msgp.AppendUint32(b, token)
	}
	return msgp.AppendUint(appendStrings(b, "block_size"), uint(blockSize))
}

func appendHashes(b []byte, hashes []kv.EngineHash) []byte {
	b = msgp.AppendArrayHeader(appendStrings(b, "block_hashes"), uint32(len(hashes)))
	for _, hash := range hashes {
		b = msgp.AppendUint64(b, uint64(hash))
	}
	return b
}

func appendStrings(b []byte, texts ...string) []byte {
	for _, text := range texts {
		b = msgp.AppendString(b, text)
	}
	return b
}
