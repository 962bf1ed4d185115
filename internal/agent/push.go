package agent

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

// A pushedEvent is an event as an engine with no ZMQ writes it.
type pushedEvent struct {
	Type        string   `json:"type"`
	Tier        string   `json:"tier"`
	BlockHashes []hash   `json:"block_hashes"`
	Parent      *hash    `json:"parent_block_hash"`
	TokenIDs    []uint32 `json:"token_ids"`
	Adapter     string   `json:"lora_name"`
	Salt        string   `json:"cache_salt"`
}

// A hash is a signed or unsigned 64-bit number, which may be in quotes.
type hash kv.EngineHash

func (h *hash) UnmarshalJSON(data []byte) error {
	text := strings.Trim(string(data), `"`)
	n, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		var signed int64
		if signed, err = strconv.ParseInt(text, 10, 64); err != nil {
			return errors.New("a hash must be a 64-bit integer")
		}
		n = uint64(signed)
	}
	*h = hash(n)
	return nil
}

// A push is a batch of events of one rank.
type push struct {
	rank      uint32
	blockSize int // 0 if no event shows it.
	events    []kv.Event
}

// maxPushEvents bounds the events of a push, each of which takes far more memory than its shortest text.
const maxPushEvents = 1 << 18

type eventList []pushedEvent

func (l *eventList) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	if d.PeekKind() != '[' {
		return errors.ErrUnsupported // The usual rules take null, and refuse the rest.
	}
	_, err := d.ReadToken()
	for err == nil && d.PeekKind() != ']' {
		if len(*l) == maxPushEvents {
			return fmt.Errorf("a push has at most %d events", maxPushEvents)
		}
		*l = append(*l, pushedEvent{})
		err = json.UnmarshalDecode(d, &(*l)[len(*l)-1])
	}
	if err == nil {
		_, err = d.ReadToken()
	}
	return err
}

func parsePush(body []byte, repeats bool) (push, error) {
	var batch struct {
		Rank   uint32    `json:"rank"`
		Events eventList `json:"events"`
	}
	if err := json.Unmarshal(body, &batch, json.RejectUnknownMembers(true)); err != nil {
		return push{}, err
	}
	p := push{rank: batch.Rank}
	for i, e := range batch.Events {
		if err := p.add(e, repeats); err != nil {
			return push{}, fmt.Errorf("event %d: %w", i, err)
		}
	}
	return p, nil
}

var (
	kinds     = map[string]kv.EventKind{"stored": kv.Stored, "removed": kv.Removed, "cleared": kv.Cleared}
	tierNames = map[string]kv.Tier{"device": kv.Device, "host": kv.Host, "disk": kv.Disk}
)

func (p *push) add(e pushedEvent, repeats bool) error {
	kind, knownKind := kinds[e.Type]
	tier, knownTier := tierNames[cmp.Or(e.Tier, "device")]
	switch {
	case !knownKind:
		return fmt.Errorf("the type is %.40q: want stored, removed or cleared", e.Type)
	case !knownTier:
		return fmt.Errorf("the tier is %.40q: want device, host or disk", e.Tier)
	case kind != kv.Cleared && len(e.BlockHashes) == 0:
		return errors.New("block_hashes is missing")
	case kind == kv.Stored && tier == kv.Device && len(e.TokenIDs) == 0:
		return errors.New("token_ids is missing")
	}
	event := kv.Event{Source: kv.Source{Rank: p.rank}, Kind: kind, Tier: tier, Repeat: repeats}
	for _, h := range e.BlockHashes {
		event.Blocks = append(event.Blocks, kv.EngineHash(h))
	}
	if kind == kv.Stored && len(e.TokenIDs) > 0 {
		size := len(e.TokenIDs) / len(e.BlockHashes)
		if size*len(e.BlockHashes) != len(e.TokenIDs) || size > engine.MaxBlockSize || size != cmp.Or(p.blockSize, size) {
			return fmt.Errorf("%d tokens do not fill %d blocks of the same size as the others", len(e.TokenIDs), len(e.BlockHashes))
		}
		hasher := kv.Hasher{BlockSize: size, Adapter: e.Adapter}
		event.HasParent = e.Parent != nil
		if event.HasParent {
			event.Parent = kv.EngineHash(*e.Parent)
		} else {
			hasher.Salt = e.Salt
		}
		p.blockSize, event.Hashes = size, hasher.AppendSaltedOnce(nil, e.TokenIDs)
	}
	p.events = append(p.events, event)
	return nil
}

func parseLoad(body []byte) (gauge.Load, error) {
	load := gauge.Load{KVUsage: -1}
	if err := json.Unmarshal(body, &load, json.RejectUnknownMembers(true)); err != nil {
		return load, err
	}
	for _, n := range []int{load.Running, load.Slots, load.ActiveBlocks, load.TotalBlocks, load.Waiting} {
		if n < 0 || n > math.MaxInt32 {
			return load, fmt.Errorf("the count %d is out of range", n)
		}
	}
	if load.HitRate < 0 || load.KVUsage < 0 && load.KVUsage != -1 || max(load.HitRate, load.KVUsage) > 1 {
		return load, errors.New("cache_usage and prefix_hit_rate run from 0 to 1")
	}
	return load, nil
}
