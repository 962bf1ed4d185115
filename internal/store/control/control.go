// Package control is the store's controller: it reports on the device, host and
// disk pools, and resets them.
package control

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/object"
	"github.com/stoker-llm/stoker/internal/store/peer"
	"github.com/stoker-llm/stoker/kv"
)

// A Controller is safe for concurrent use.
type Controller struct {
	Store *store.Store
	// Peers is nil for a store that has none.
	Peers *peer.Node
	// S3 is nil for a store with no such tier.
	S3 *object.Tier
	// Workers have a device pool, as has every engine with a session.
	Workers []engine.Spec
}

// An Error is a refusal, with the HTTP status that stands for its kind.
type Error struct {
	Status  int    `json:"code,omitzero"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

func refuse(status int, format string, args ...any) error {
	return &Error{status, fmt.Sprintf(format, args...)}
}

func absent(tier kv.Tier) error { return refuse(http.StatusNotFound, "%s pool not found", tier) }

// statusOf returns the HTTP status for an error of the controller or the store.
func statusOf(err error) int {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Status
	}
	if errors.Is(err, store.ErrInUse) {
		return http.StatusConflict
	}
	return http.StatusInternalServerError
}

// A Hash is a sequence hash. JSON has it as a decimal string, or on input as a number.
type Hash kv.SequenceHash

// MarshalText implements encoding.TextMarshaler.
func (h Hash) MarshalText() ([]byte, error) { return strconv.AppendUint(nil, uint64(h), 10), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (h *Hash) UnmarshalText(text []byte) error {
	n, err := strconv.ParseUint(string(text), 10, 64)
	if err != nil {
		return fmt.Errorf("%.40q is not an unsigned 64-bit decimal hash", text)
	}
	*h = Hash(n)
	return nil
}

// UnmarshalJSON implements json.Unmarshaler.
func (h *Hash) UnmarshalJSON(text []byte) error {
	if unquoted, err := jsontext.AppendUnquote(nil, text); err == nil {
		text = unquoted
	}
	return h.UnmarshalText(text)
}

// Hashes refuses JSON's null, which must not pass for no list and so empty a whole pool.
type Hashes []Hash

// UnmarshalJSON implements json.Unmarshaler.
func (h *Hashes) UnmarshalJSON(text []byte) error {
	if string(text) == "null" {
		return errors.New("want a list of hashes, not null")
	}
	return json.Unmarshal(text, (*[]Hash)(h))
}

// A Pool is the status of a tier. A count is nil if the engine does not give it.
type Pool struct {
	Tier           string `json:"tier"`
	Worker         string `json:"worker,omitzero"`
	ActiveBlocks   *int   `json:"active_blocks"`
	InactiveBlocks *int   `json:"inactive_blocks"`
	EmptyBlocks    *int   `json:"empty_blocks"`
	// BlockBytes is the size of block that EmptyBlocks counts.
	BlockBytes    int   `json:"block_bytes,omitzero"`
	UsedBytes     int64 `json:"used_bytes,omitzero"`
	CapacityBytes int64 `json:"capacity_bytes,omitzero"`
	// NotDone says what could not be found out.
	NotDone string `json:"not_done,omitzero"`
}

// BlocksReset says what became of each hash of a request.
type BlocksReset struct {
	ResetBlocks []Hash `json:"reset_blocks"`
	NotFound    []Hash `json:"not_found"`
	NotReset    []Hash `json:"not_reset"`
	// NotDone is set if the engine cannot reset single blocks.
	NotDone string `json:"not_done,omitzero"`
}

// PoolsReset names the pools that were emptied.
type PoolsReset struct {
	Reset []string `json:"reset"`
	// NotDone has a line for each engine that cannot reset its cache.
	NotDone []string `json:"not_done,omitzero"`
}

// ParseTier reads device, host or disk, or G1, G2 or G3.
func ParseTier(name string) (kv.Tier, error) {
	for tier := kv.Device; tier <= kv.Disk; tier++ {
		if strings.EqualFold(name, tier.String()) || strings.EqualFold(name, fmt.Sprint("G", int(tier)+1)) {
			return tier, nil
		}
	}
	return 0, refuse(http.StatusNotFound, "there is no tier %.40q: want device, host or disk (G1, G2 or G3)", name)
}

// Status describes one pool. Worker chooses among device pools, and may be empty if there is one.
func (c *Controller) Status(ctx context.Context, tier kv.Tier, worker string) (Pool, error) {
	if tier == kv.Device {
		d, err := c.device(worker)
		if err != nil {
			return Pool{}, err
		}
		return d.status(ctx)
	}
	s, ok := c.Store.Status(tier)
	if !ok {
		return Pool{}, absent(tier)
	}
	return Pool{
		Tier: tier.String(), ActiveBlocks: &s.ActiveBlocks, InactiveBlocks: &s.InactiveBlocks, EmptyBlocks: &s.EmptyBlocks,
		BlockBytes: s.BlockBytes, UsedBytes: s.UsedBytes, CapacityBytes: s.CapacityBytes,
	}, nil
}

// Pools describes every pool. An engine that fails gets a line in NotDone.
func (c *Controller) Pools(ctx context.Context) (pools []Pool) {
	for _, d := range c.devices() {
		pool, err := d.status(ctx)
		if err != nil {
			pool = Pool{Tier: kv.Device.String(), Worker: d.spec.ID, NotDone: err.Error()}
		}
		pools = append(pools, pool)
	}
	for _, tier := range []kv.Tier{kv.Host, kv.Disk} {
		if pool, err := c.Status(ctx, tier, ""); err == nil {
			pools = append(pools, pool)
		}
	}
	return pools
}

// Reset empties a pool, unless it has active blocks.
func (c *Controller) Reset(ctx context.Context, tier kv.Tier, worker string) (PoolsReset, error) {
	if tier == kv.Device {
		d, err := c.device(worker)
		if err != nil {
			return PoolsReset{}, err
		}
		return PoolsReset{Reset: []string{d.name()}}, d.reset(ctx)
	}
	if _, ok := c.Store.Status(tier); !ok {
		return PoolsReset{}, absent(tier)
	}
	return PoolsReset{Reset: []string{tier.String()}}, c.Store.Reset(ctx, tier)
}

// ResetBlocks takes blocks out of a pool, with those that follow them.
func (c *Controller) ResetBlocks(ctx context.Context, tier kv.Tier, worker string, hashes []Hash) (result BlocksReset, err error) {
	if tier == kv.Device {
		d, err := c.device(worker)
		if err != nil {
			return result, err
		}
		return d.resetBlocks(ctx, hashes)
	}
	if _, ok := c.Store.Status(tier); !ok {
		return result, absent(tier)
	}
	wanted := make([]kv.SequenceHash, len(hashes))
	for i, hash := range hashes {
		wanted[i] = kv.SequenceHash(hash)
	}
	outcomes, err := c.Store.ResetBlocks(ctx, tier, wanted)
	lists := map[store.Outcome]*[]Hash{store.WasReset: &result.ResetBlocks, store.NotFound: &result.NotFound, store.InUse: &result.NotReset}
	for _, hash := range wanted {
		if outcome, first := outcomes[hash]; first {
			*lists[outcome] = append(*lists[outcome], Hash(hash))
			delete(outcomes, hash)
		}
	}
	return result, err
}

// ResetAll empties every pool that exists, device first, and stops at the first
// error. An engine that has no way to reset is noted and passed over.
func (c *Controller) ResetAll(ctx context.Context) (result PoolsReset, err error) {
	for _, d := range c.devices() {
		switch err := d.reset(ctx); {
		case err == nil:
			result.Reset = append(result.Reset, d.name())
		case statusOf(err) == http.StatusNotImplemented:
			result.NotDone = append(result.NotDone, err.Error())
		default:
			return result, err
		}
	}
	for _, tier := range []kv.Tier{kv.Host, kv.Disk} {
		if _, ok := c.Store.Status(tier); !ok {
			continue
		}
		if err := c.Store.Reset(ctx, tier); err != nil {
			return result, err
		}
		result.Reset = append(result.Reset, tier.String())
	}
	return result, nil
}

// devices lists the engines that can be reached, each once, in order of id.
func (c *Controller) devices() (all []device) {
	specs := slices.Clone(c.Workers)
	for _, e := range c.Store.Engines() {
		if spec, err := engine.ParseSpec(e.URL); err == nil {
			if e.Worker != "" {
				spec.ID = e.Worker
			}
			specs = append(specs, spec)
		}
	}
	for _, spec := range specs {
		if !slices.ContainsFunc(all, func(d device) bool { return d.spec.ID == spec.ID || d.spec.URL == spec.URL }) {
			all = append(all, device{spec})
		}
	}
	slices.SortFunc(all, func(a, b device) int { return strings.Compare(a.spec.ID, b.spec.ID) })
	return all
}

func (c *Controller) device(worker string) (device, error) {
	all := c.devices()
	var ids []string
	for _, d := range all {
		if d.spec.ID == worker || worker == "" && len(all) == 1 {
			return d, nil
		}
		ids = append(ids, d.spec.ID)
	}
	switch {
	case len(all) == 0:
		return device{}, absent(kv.Device)
	case worker == "":
		return device{}, refuse(http.StatusBadRequest, "several engines share this store: name one worker of %q", ids)
	}
	return device{}, refuse(http.StatusNotFound, "device pool not found for worker %.200q: the workers are %q", worker, ids)
}
