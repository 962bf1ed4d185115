package engine

import (
	"errors"

	"github.com/tinylib/msgp/msgp"

	"github.com/stoker-llm/stoker/kv"
)

// A record is one event as an engine sent it. It refers to the batch's bytes.
// Its block hashes and tokens are in the decoder.
type record struct {
	tag       []byte
	hasBlocks bool
	blocks    int // How many hashes it added to decoder.blocks.
	parent    kv.EngineHash
	hasParent bool
	pairs     bool // The tokens came as EAGLE pairs.
	blockSize int
	medium    []byte
	owned     bool // It is of a storage back end that names itself.

	adapter   []byte
	adapterID int // -1 for none.
	salt      []byte
	saltFinal bool   // salt came from request_cache_salt, which wins.
	extraKeys []byte // Still encoded; nil if no block has any.

	group     int // -1 for none.
	groupKind []byte
	window    int // In tokens, if the group is a sliding window's.
}

// Up to vLLM 0.23 an event is an array of its tag and these fields, of which
// older releases send fewer. Later it is a map, with the tag under "type".
var (
	storedFields = []string{
		"block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium",
		"lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window",
	}
	removedFields = []string{"block_hashes", "medium", "group_idx"}
)

const (
	tagStored  = "BlockStored"
	tagRemoved = "BlockRemoved"
	tagCleared = "AllBlocksCleared"
)

var errNoTag = errors.New("an event has no type")

// readRecord reads the next event into r.
func (d *decoder) readRecord(c *cursor, r *record) {
	*r = record{adapterID: -1, group: -1}
	d.tokens = d.tokens[:0]
	if c.peek() == msgp.MapType {
		d.readMap(c, r)
	} else if n := c.array(); n > 0 {
		r.tag = c.text()
		d.readArray(c, r, n-1)
	}
	if r.tag == nil {
		c.fail(errNoTag)
	}
}

func (d *decoder) readMap(c *cursor, r *record) {
	for n := c.object(); n > 0 && c.err == nil; n-- {
		d.readField(c, r, view(c.text()))
	}
}

func (d *decoder) readArray(c *cursor, r *record, n int) {
	var fields []string
	switch string(r.tag) {
	case tagStored:
		fields = storedFields
	case tagRemoved:
		fields = removedFields
	}
	for i := 0; i < n && c.err == nil; i++ {
		switch {
		case i >= len(fields):
			c.skip()
		case fields[i] == "lora_name" && c.peek() == msgp.MapType: // SGLang's place for {"cache_salt": ...}.
			d.readMap(c, r)
		default:
			d.readField(c, r, fields[i])
		}
	}
}

func (d *decoder) readField(c *cursor, r *record, name string) {
	if c.null() {
		if name == "request_cache_salt" {
			r.salt, r.saltFinal = nil, true
		}
		return
	}
	switch name {
	case "type":
		r.tag = c.text()
	case "block_hashes":
		d.blocks = d.blocks[:len(d.blocks)-r.blocks]
		n := c.array()
		for r.blocks, r.hasBlocks = 0, true; r.blocks < n && c.err == nil; r.blocks++ {
			d.blocks = append(d.blocks, c.hash())
		}
	case "parent_block_hash":
		r.parent, r.hasParent = c.hash(), true
	case "token_ids":
		d.tokens, r.pairs = c.tokens(d.tokens)
	case "block_size":
		r.blockSize = c.count()
	case "medium":
		r.medium = c.text()
	case "ownership":
		r.owned = len(c.text()) > 0
	case "lora_id":
		r.adapterID = c.count()
	case "lora_name":
		r.adapter = c.text()
	case "cache_salt":
		if salt := c.text(); !r.saltFinal {
			r.salt = salt
		}
	case "request_cache_salt":
		r.salt, r.saltFinal = c.text(), true
	case "extra_keys":
		r.extraKeys = readExtraKeys(c)
	case "group_idx":
		r.group = c.count()
	case "kv_cache_spec_kind":
		r.groupKind = c.text()
	case "kv_cache_spec_sliding_window":
		r.window = c.count()
	default:
		c.skip()
	}
}

// readExtraKeys returns the encoded list, or nil if all its entries are nil.
func readExtraKeys(c *cursor) []byte {
	all, found := c.data, false
	for n := c.array(); n > 0 && c.err == nil; n-- {
		if !c.null() {
			c.skip()
			found = true
		}
	}
	if !found || c.err != nil {
		return nil
	}
	return all[:len(all)-len(c.data)]
}
