package mock

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/tinylib/msgp/msgp"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/kv"
)

const sglangReasoningParser = "qwen3"

func (s *Server) addSGLangRoutes(routes map[string]func(*call) error) {
	routes["POST /v1/tokenize"], routes["GET /server_info"], routes["GET /v1/loads"] = s.tokenize, s.serverInfo, s.sglangLoads
	routes["POST /generate"] = s.sglangGenerate
	routes["GET /health_generate"] = s.healthByGenerating
	if s.config.atOnce() {
		routes["GET /health"] = s.healthByGenerating
	}
}

// mode returns SGLang's disaggregation mode.
func (c *Config) mode() string { return cmp.Or(c.Role.String(), "null") }

// servedName returns the model or adapter that a request gets. SGLang takes an adapter
// after a colon or else in lora_path, and serves the base model under any other name.
func (c *Config) servedName(model, loraPath string) string {
	if c.Engine != SGLang {
		return model
	}
	_, adapter, _ := strings.Cut(strings.TrimPrefix(model, c.Model), ":")
	return cmp.Or(adapter, loraPath, c.Model)
}

// serverInfo names the first rank's sockets alone, so the others' must be on the next ports.
func (s *Server) serverInfo(c *call) error {
	config, memory := &s.config, object{"token_capacity_swa": nil}
	if config.Window > 0 {
		memory = object{"token_capacity_swa": config.CacheTokens, "token_capacity_window": object{fmt.Sprint("window_", config.Window-1): config.CacheTokens}}
	}
	info := object{
		"version": config.Version, "tokenizer_path": config.Tokenizer, "chat_template": orNull(config.ChatTemplate), "reasoning_parser": sglangReasoningParser,
		"page_size": config.BlockSize, "max_total_num_tokens": config.CacheTokens, "disable_radix_cache": config.NoPrefixCache,
		"dp_size": config.Ranks, "nnodes": max(len(config.Hosts), 1), "internal_states": []object{{"memory_usage": memory}},
		"disaggregation_mode": config.mode(), "disaggregation_transfer_backend": "mooncake", "disaggregation_bootstrap_port": 8998,
	}
	if config.Role == gauge.Prefill {
		info["disaggregation_bootstrap_port"] = c.ownAddress().Port()
	}
	if !config.NoEvents {
		events := object{"publisher": "zmq", "endpoint": config.Events[0]}
		if !config.NoReplay {
			events["replay_endpoint"] = config.Replay[0]
		}
		info["kv_events_config"] = string(appendJSON(nil, events))
	}
	return c.reply(info)
}

var awaitingQueues = [...]string{gauge.Prefill: "prefill_bootstrap_queue_reqs", gauge.Decode: "decode_transfer_queue_reqs"}

// sglangLoads gives the start of whichever HTTP process answers.
func (s *Server) sglangLoads(c *call) error {
	s.mu.Lock()
	s.answers++
	started := s.started.Add(-time.Duration(s.answers%max(s.config.Processes, 1)) * time.Second)
	s.mu.Unlock()
	var loads []object
	for i, r := range s.ranks {
		stats, _, _ := r.stats()
		loads = append(loads, object{
			"dp_rank": i, "num_running_reqs": stats.Running, "num_waiting_reqs": stats.Waiting,
			"num_used_tokens": int(stats.KVUsage * float64(s.config.CacheTokens)), "max_total_num_tokens": s.config.CacheTokens,
		})
		if s.config.atOnce() {
			queues := object{"mode": s.config.mode(), "prefill_bootstrap_queue_reqs": 0, "prefill_inflight_queue_reqs": 0, "decode_prealloc_queue_reqs": 0, "decode_transfer_queue_reqs": 0}
			queues[awaitingQueues[s.config.Role]], loads[i]["disaggregation"] = r.handovers().Awaiting, queues
		}
	}
	return c.reply(object{"timestamp": time.Now().Format(time.RFC3339Nano), "process_start_time": float64(started.UnixMilli()) / 1000, "loads": loads})
}

var sglangMedia = [...]string{kv.Device: "GPU", kv.Host: "CPU_PINNED"}

// encodeSGLangBatch writes events with no groups and no extra keys. SGLang says nothing of states.
func encodeSGLangBatch(now time.Time, rank, blockSize int, events []kv.Event, origins []model.Origin) []byte {
	var b []byte
	var count uint32
	for i := range events {
		event, origin := &events[i], model.Origin{}
		if event.Kind == kv.Stored {
			origin, origins = origins[0], origins[1:]
		}
		switch {
		case event.Tier == kv.State:
			continue
		case event.Kind == kv.Stored:
			q := origin.Request.Owner.(*sequence)
			b = appendChain(appendStrings(msgp.AppendMapHeader(b, 8), "type", "BlockStored"), event, origin, blockSize)
			b = appendStrings(b, "medium", sglangMedia[event.Tier], "lora_name", q.adapter.name, "cache_salt", q.salt)
		case event.Kind == kv.Removed:
			b = appendHashes(appendStrings(msgp.AppendMapHeader(b, 3), "type", "BlockRemoved", "medium", sglangMedia[event.Tier]), event.Blocks)
		default:
			b = appendStrings(msgp.AppendMapHeader(b, 1), "type", "AllBlocksCleared")
		}
		count++
	}
	head := msgp.AppendArrayHeader(msgp.AppendFloat64(msgp.AppendArrayHeader(nil, 3), float64(now.UnixMicro())/1e6), count)
	return msgp.AppendInt(append(head, b...), rank)
}
