package mock

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"strconv"

	"github.com/stoker-llm/stoker/kv"
)

// deviceStatus and resetDevice are the device routes of the store's controller. They cover every rank.
func (s *Server) deviceStatus(c *call) error {
	var active, inactive, empty int
	for _, r := range s.ranks {
		r.do(func() {
			a, i, e := r.engine.Blocks()
			active, inactive, empty = active+a, inactive+i, empty+e
		})
	}
	return c.reply(object{"tier": kv.Device.String(), "active_blocks": active, "inactive_blocks": inactive, "empty_blocks": empty})
}

func (s *Server) resetDevice(c *call) error {
	if len(c.body) > 0 {
		return s.resetBlocks(c)
	}
	stats := s.Stats()
	ok := stats.Running+stats.Waiting == 0
	for _, r := range s.ranks {
		ok = ok && r.reset()
	}
	if !ok {
		return c.replyWith(http.StatusConflict, object{"error": object{"message": "the device pool has active blocks"}})
	}
	return c.reply(object{"reset": []string{kv.Device.String()}})
}

func (s *Server) resetBlocks(c *call) error {
	hashes, err := readHashes(c.body)
	if err != nil {
		return err
	}
	// A block is reported as reset only if no rank still has it.
	inUse := map[kv.SequenceHash]bool{}
	for _, r := range s.ranks {
		r.do(func() {
			found, events := r.engine.ResetBlocks(r.now, hashes)
			r.publish(events, nil)
			for hash, held := range found {
				inUse[hash] = inUse[hash] || held
			}
		})
	}
	var reset, notFound, notReset []string
	for _, hash := range hashes {
		switch held, found := inUse[hash]; {
		case held:
			notReset = append(notReset, strconv.FormatUint(uint64(hash), 10))
		case found:
			reset = append(reset, strconv.FormatUint(uint64(hash), 10))
		default:
			notFound = append(notFound, strconv.FormatUint(uint64(hash), 10))
		}
	}
	return c.reply(object{"reset_blocks": reset, "not_found": notFound, "not_reset": notReset})
}

// readHashes returns each hash of a body once, in order.
func readHashes(body []byte) (hashes []kv.SequenceHash, err error) {
	var request struct {
		Hashes []jsontext.Value `json:"sequence_hashes"`
	}
	if err := json.Unmarshal(body, &request); err != nil || request.Hashes == nil {
		return nil, badRequest("sequence_hashes", `Send no body, or {"sequence_hashes": [...]}.`)
	}
	seen := map[uint64]bool{}
	for _, text := range request.Hashes {
		if unquoted, err := jsontext.AppendUnquote(nil, text); err == nil {
			text = unquoted
		}
		hash, err := strconv.ParseUint(string(text), 10, 64)
		if err != nil {
			return nil, badRequest("sequence_hashes", "%.40q is not an unsigned 64-bit decimal hash.", string(text))
		}
		if !seen[hash] {
			seen[hash], hashes = true, append(hashes, kv.SequenceHash(hash))
		}
	}
	return hashes, nil
}
