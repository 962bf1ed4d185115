package engine

import (
	"encoding/hex"
	"os"
	"strings"
	"testing"

	"github.com/tinylib/msgp/msgp"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// An object is a MessagePack map, as keys and values in turn. A list is an array.
type (
	object []any
	list   []any
)

func encode(dst []byte, value any) []byte {
	switch value := value.(type) {
	case object:
		dst = msgp.AppendMapHeader(dst, uint32(len(value)/2))
		for _, v := range value {
			dst = encode(dst, v)
		}
		return dst
	case list:
		dst = msgp.AppendArrayHeader(dst, uint32(len(value)))
		for _, v := range value {
			dst = encode(dst, v)
		}
		return dst
	}
	return must(msgp.AppendIntf(dst, value))
}

func payload(events ...any) []byte { return encode(nil, list{1.5, list(events), 0}) }

// span returns n consecutive tokens.
func span(first, n int) []uint32 {
	tokens := make([]uint32, n)
	for i := range tokens {
		tokens[i] = uint32(first + i)
	}
	return tokens
}

// id returns an engine's hash that needs all 64 bits, as real ones do.
func id(n int) uint64 { return 1<<63 | uint64(n) }

// stored returns a store as vLLM sends it. Its blocks are id(first) and on, and
// a parent of 0 is none. Further fields replace the usual ones.
func stored(parent, first int, tokens []uint32, blockSize int, fields ...any) object {
	var hashes list
	for i := range len(tokens) / blockSize {
		hashes = append(hashes, id(first+i))
	}
	var parentHash any
	if parent != 0 {
		parentHash = id(parent)
	}
	return with(object{
		"type", "BlockStored", "block_hashes", hashes, "parent_block_hash", parentHash, "token_ids", tokens,
		"block_size", blockSize, "lora_id", nil, "medium", "GPU", "lora_name", nil,
	}, fields)
}

func removed(block int, fields ...any) object {
	return with(object{"type", "BlockRemoved", "block_hashes", list{id(block)}, "medium", "GPU"}, fields)
}

var cleared = object{"type", "AllBlocksCleared"}

func with(event object, fields []any) object {
next:
	for ; len(fields) > 0; fields = fields[2:] {
		for i := 0; i < len(event); i += 2 {
			if event[i] == fields[0] {
				event[i+1] = fields[1]
				continue next
			}
		}
		event = append(event, fields[:2]...)
	}
	return event
}

func inGroup(index int, kind string) []any {
	return []any{"group_idx", index, "kv_cache_spec_kind", kind}
}

// captured returns the payloads in testdata/vllm.txt by name.
func captured(tb testing.TB) map[string][]byte {
	tb.Helper()
	payloads := map[string][]byte{}
	for line := range strings.Lines(string(must(os.ReadFile("testdata/vllm.txt")))) {
		if name, data, _ := strings.Cut(strings.TrimSpace(line), " "); name != "#" {
			payloads[name] = must(hex.DecodeString(data))
		}
	}
	return payloads
}
