package control

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"net/url"

	"github.com/stoker-llm/stoker/internal/store/object"
	"github.com/stoker-llm/stoker/internal/store/peer"
	"github.com/stoker-llm/stoker/kv"
)

// The operations.
const (
	OpStatus = "status"
	OpReset  = "reset"
)

// A Request is one operation, as it comes over HTTP or the bus. With no Tier it
// is for every pool, and with no SequenceHashes for the whole of a pool.
type Request struct {
	Operation      string `json:"operation"`
	Tier           string `json:"tier,omitzero"`
	Worker         string `json:"worker,omitzero"`
	SequenceHashes Hashes `json:"sequence_hashes,omitzero"`
}

// HTTP returns the request as the admin port takes it.
func (r Request) HTTP() (method, path string, body []byte) {
	method, path = http.MethodGet, "/pools"
	if r.Tier != "" {
		path += "/" + url.PathEscape(r.Tier)
	}
	if r.Operation == OpReset {
		method, path = http.MethodPost, path+"/reset"
	}
	if r.Worker != "" {
		path += "?worker=" + url.QueryEscape(r.Worker)
	}
	if r.SequenceHashes != nil {
		body = encode(map[string][]Hash{"sequence_hashes": r.SequenceHashes})
	}
	return method, path, body
}

// A PoolList is the status of every pool.
type PoolList struct {
	Pools []Pool `json:"pools"`
	// Peers is nil unless the store shares its blocks.
	Peers []peer.Peer      `json:"peers,omitzero"`
	S3    *object.S3Status `json:"s3,omitzero"`
}

// Do returns a PoolList, a Pool, a PoolsReset or a BlocksReset.
func (c *Controller) Do(ctx context.Context, r Request) (any, error) {
	switch {
	case r.Operation != OpStatus && r.Operation != OpReset:
		return nil, refuse(http.StatusBadRequest, "there is no operation %.40q: want status or reset", r.Operation)
	case r.Tier == "" && (r.SequenceHashes != nil || r.Worker != ""):
		return nil, refuse(http.StatusBadRequest, "sequence hashes and a worker need a tier")
	case r.Tier == "" && r.Operation == OpStatus:
		list := PoolList{Pools: c.Pools(ctx), S3: c.s3Status()}
		if c.Peers != nil {
			list.Peers = c.Peers.Status()
		}
		return list, nil
	case r.Tier == "":
		return c.ResetAll(ctx)
	}
	tier, err := ParseTier(r.Tier)
	switch {
	case err != nil:
		return nil, err
	case r.Operation == OpStatus:
		return c.Status(ctx, tier, r.Worker)
	case r.Worker != "" && tier != kv.Device:
		return nil, refuse(http.StatusBadRequest, "all engines share the %s pool, so it cannot be reset for one worker", tier)
	case r.SequenceHashes == nil:
		return c.Reset(ctx, tier, r.Worker)
	}
	return c.ResetBlocks(ctx, tier, r.Worker, r.SequenceHashes)
}

// encode gives a request or a reply one form for HTTP and the bus, in which a nil list is [].
func encode(value any) []byte {
	text, _ := json.Marshal(value, jsontext.AllowInvalidUTF8(true)) // They hold nothing else that could fail.
	return append(text, '\n')
}
