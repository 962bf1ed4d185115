package catalog

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"github.com/tidwall/gjson"
	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

// A dialectKey is equal for workers that make the same tokens of every request, as far as can be told.
type dialectKey struct {
	base  string
	kind  engine.Kind
	rules prompt.Rules
	// files is zero for the operator's tokenizer, and variant is -1 with no tokenizer at all.
	files     prompt.Digest
	template  string
	variant   int
	signature prompt.Signature
}

// A dialect is one way in which a base model's workers read requests. A fleet has
// several during an upgrade, or when it mixes engines, and hashes a request for each.
type dialect struct {
	id     route.Dialect // The same on every router.
	hasher *prompt.Hasher
	// servers are the members that can be asked for tokens.
	servers atomic.Pointer[[]*Worker]

	// These are guarded by the catalog's lock.
	reading
	examined bool
}

// A reading is what is known of how a worker reads requests.
type reading struct {
	key dialectKey
	// source is the codec as it was loaded, and codec the same under the worker's rules. Both may be nil.
	source, codec *prompt.Codec
	// lack says why there is no codec.
	lack error
}

// A Dialect describes a group of a model's workers that make the same tokens.
type Dialect struct {
	Hasher *prompt.Hasher
	// Workers holds the ids of those that have been examined, in order.
	Workers []string
	// Lack says why they have no tokenizer here, if they have none.
	Lack error
}

// A baseModel is what the dialects of one set of weights share. All but its counters are guarded by the catalog's lock.
type baseModel struct {
	counters prompt.Counters
	latest   *dialect // That of the last exam, or nil.
	loaded   int      // How many dialects with a codec it has had.
}

// base returns a base model's record, which it adds if need be. The caller holds the lock.
func (c *Catalog) base(name string) *baseModel {
	if c.bases[name] == nil {
		c.bases[name] = new(baseModel)
	}
	return c.bases[name]
}

// dialectFor returns the dialect of a reading, which it adds if need be. The caller holds the lock.
func (c *Catalog) dialectFor(r reading) *dialect {
	if d := c.dialects[r.key]; d != nil {
		return d
	}
	d := &dialect{id: route.Dialect(xxh3.HashString(fmt.Sprint(r.key)) | 1), reading: r}
	d.servers.Store(new([]*Worker))
	d.hasher = prompt.NewHasher(prompt.HasherConfig{
		Model: r.key.base, Server: r.key.rules.Server, Codec: r.codec, Remote: r.key.kind.Remote(d.post, r.key.rules),
		Cache: c.cache, Counters: &c.base(r.key.base).counters, Log: c.config.Log,
	})
	c.dialects[r.key] = d
	return d
}

func (d *dialect) post(ctx context.Context, path string, body []byte) (int, []byte, error) {
	servers := *d.servers.Load()
	if len(servers) == 0 {
		return 0, nil, route.ErrNoWorker
	}
	// A worker that lacks an adapter answers as if it had no such route.
	model, start := gjson.GetBytes(body, "model").Str, rand.IntN(len(servers))
	servers = slices.Concat(servers[start:], servers[:start])
	holder := slices.IndexFunc(servers, func(w *Worker) bool { return slices.Contains(w.Config.Models, model) })
	return servers[max(holder, 0)].Post(ctx, path, body)
}

// A served is a member as one snapshot has it.
type served struct {
	*Worker
	dialect  *dialect
	examined bool
}

// group sorts a snapshot's members into their dialects, and drops whatever has none left. The caller holds the lock.
func (c *Catalog) group(s *snapshot) {
	members := map[*dialect][]served{}
	for base, all := range s.members {
		s.counters[base] = &c.base(base).counters
		for _, m := range all {
			members[m.dialect] = append(members[m.dialect], m)
		}
	}
	maps.DeleteFunc(c.bases, func(base string, _ *baseModel) bool { return s.members[base] == nil })
	for key, d := range c.dialects {
		if members[d] == nil {
			delete(c.dialects, key)
			c.tasks.Go(d.hasher.Close)
			if b := c.bases[key.base]; b != nil && b.latest == d {
				b.latest = nil
			}
			continue
		}
		view := Dialect{Hasher: d.hasher, Lack: d.lack}
		var sure, guessed []*Worker
		for _, m := range members[d] {
			if m.examined {
				view.Workers = append(view.Workers, m.Config.ID)
			}
			if m.Answers && m.examined {
				sure = append(sure, m.Worker)
			} else if m.Answers && m.Info.Kind == key.kind {
				guessed = append(guessed, m.Worker)
			}
		}
		if sure == nil {
			sure = guessed
		}
		d.servers.Store(&sure)
		s.dialects[key.base] = append(s.dialects[key.base], view)
	}
}
