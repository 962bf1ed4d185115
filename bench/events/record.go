package main

import (
	"bufio"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"time"

	"github.com/tinylib/msgp/msgp"

	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/kv"
)

// A recording describes a file of the batches that simulated engines published.
type recording struct {
	path            string
	duration        time.Duration
	batches, blocks uint64
	// held is how many blocks the engines have at the end.
	held int
}

// record plays a trace on the engines, round-robin, which reuses least and so
// publishes most. It writes their batches up to the last arrival, as publish.py reads them.
func record(path string, requests workload.Trace, blockSize int) (recording, error) {
	file, err := os.Create(path)
	if err != nil {
		return recording{}, err
	}
	defer file.Close()
	var fleet [engines]*model.Engine
	for i := range fleet {
		config := model.Config{BlockSize: blockSize, CacheTokens: cacheTokens, Source: kv.Source{Worker: kv.WorkerID(i)}, Seed: uint64(i)}
		if fleet[i], err = model.New(config); err != nil {
			return recording{}, err
		}
	}
	result := recording{path: path, duration: requests.Duration()}
	out, expected := bufio.NewWriter(file), index.New(index.Config{})
	var sequences [engines]uint64
	for n, request := range requests {
		for i := earliest(fleet); fleet[i].Next() <= request.Arrival; i = earliest(fleet) {
			step := fleet[i].Step()
			if len(step.Events) == 0 {
				continue
			}
			payload := encodeBatch(step, blockSize)
			header := struct {
				Due      time.Duration
				Engine   uint32
				Sequence uint64
				Size     uint32
			}{step.End, uint32(i), sequences[i], uint32(len(payload))}
			_ = binary.Write(out, binary.BigEndian, header) // Flush reports any error.
			_, _ = out.Write(payload)
			sequences[i]++
			result.batches++
			for _, event := range step.Events {
				result.blocks += uint64(len(event.Blocks))
			}
			expected.Apply(step.Events)
		}
		err := fleet[n%engines].Add(request.Arrival, &model.Request{
			PromptTokens: request.InputTokens, OutputTokens: request.OutputTokens, Hashes: request.AppendHashes(nil, blockSize),
		})
		if err != nil {
			return recording{}, err
		}
	}
	result.held = expected.Stats().Blocks
	return result, out.Flush()
}

func earliest(fleet [engines]*model.Engine) (first int) {
	for i, engine := range fleet {
		if engine.Next() < fleet[first].Next() {
			first = i
		}
	}
	return first
}

// encodeBatch writes a step's events field for field as vLLM 0.32 does.
func encodeBatch(step *model.Step, blockSize int) []byte {
	b := msgp.AppendFloat64(msgp.AppendArrayHeader(nil, 3), step.End.Seconds())
	b = msgp.AppendArrayHeader(b, uint32(len(step.Events)))
	key := func(name string) []byte { return msgp.AppendString(b, name) }
	for _, event := range step.Events {
		fields, tag := uint32(11), "BlockStored"
		if event.Kind == kv.Removed {
			fields, tag = 4, "BlockRemoved"
		}
		b = msgp.AppendMapHeader(b, fields)
		b = msgp.AppendString(key("type"), tag)
		b = msgp.AppendArrayHeader(key("block_hashes"), uint32(len(event.Blocks)))
		for _, block := range event.Blocks {
			b = msgp.AppendUint64(b, uint64(block))
		}
		if event.Kind == kv.Removed {
			b = msgp.AppendString(key("medium"), "GPU")
			b = msgp.AppendInt(key("group_idx"), 0)
			continue
		}
		if b = key("parent_block_hash"); event.HasParent {
			b = msgp.AppendUint64(b, uint64(event.Parent))
		} else {
			b = msgp.AppendNil(b)
		}
		b = msgp.AppendArrayHeader(key("token_ids"), uint32(len(event.Hashes)*blockSize))
		for _, contents := range event.Hashes {
			b = appendTokens(b, contents, blockSize)
		}
		b = msgp.AppendUint(key("block_size"), uint(blockSize))
		b = msgp.AppendNil(key("lora_id"))
		b = msgp.AppendString(key("medium"), "GPU")
		b = msgp.AppendNil(key("lora_name"))
		b = msgp.AppendArrayHeader(key("extra_keys"), uint32(len(event.Blocks)))
		for range event.Blocks {
			b = msgp.AppendNil(b)
		}
		b = msgp.AppendInt(key("group_idx"), 0)
		b = msgp.AppendString(key("kv_cache_spec_kind"), "full_attention")
	}
	return msgp.AppendInt(b, 0)
}

// appendTokens makes up the tokens of a block, the same for the same contents.
// Their encoded widths are mixed as Qwen3's are in English and code.
func appendTokens(b []byte, contents kv.LocalHash, n int) []byte {
	random := rand.NewPCG(uint64(contents), 0)
	for range n {
		bits := random.Uint64()
		var low, high uint32
		switch percent := (bits >> 32) % 100; {
		case percent < 15:
			low, high = 0, 1<<7
		case percent < 20:
			low, high = 1<<7, 1<<8
		case percent < 98:
			low, high = 1<<8, 1<<16
		default:
			low, high = 1<<16, 150_000
		}
		b = msgp.AppendUint32(b, low+uint32(bits)%(high-low))
	}
	return b
}
