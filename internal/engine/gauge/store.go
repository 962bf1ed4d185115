package gauge

import (
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/kv"
)

// A Store is what a store has measured for one engine. A speed is in that engine's tokens a second, and 0 if it is not known.
type Store struct {
	// Host is the speed from host to device, and Disk from disk to host.
	Host float64 `json:"host_tokens_per_second"`
	Disk float64 `json:"disk_tokens_per_second"`

	// ID names this run of the store to its peers. It is empty if the store takes no Prefetch.
	ID string `json:"id,omitzero"`
	// Namespace is the engine's. Only equal ones can use each other's blocks.
	Namespace string `json:"namespace,omitzero"`
	// Traits names what went into the Namespace, so that two which differ can be told apart.
	Traits []Trait `json:"traits,omitzero"`
	// Serves says that peers can fetch from it.
	Serves bool `json:"serves,omitzero"`
	// Link is how it fetches from a peer that is not in Links. With a Speed of 0 it fetches from none.
	Link Link `json:"link,omitzero"`
	// Links lists its peers, up to MaxLinks: those that fail, and then those of its latest fetches.
	Links []Link `json:"links,omitzero"`
}

// LinkFrom returns the link from the peer with an ID. Known is false if the store has no such peer.
func (s *Store) LinkFrom(id string) (link Link, known bool) {
	if i := slices.IndexFunc(s.Links, func(l Link) bool { return l.Peer == id }); i >= 0 {
		return s.Links[i], true
	}
	if n := len(s.Links); n > 0 && n < MaxLinks { // The list is whole.
		return Link{}, false
	}
	return s.Link, true
}

// MaxLinks bounds Store.Links, and MaxTraits Store.Traits.
const MaxLinks, MaxTraits = 64, 32

// A Trait is one part of a namespace, such as "weights", and a short text or digest of its value.
type Trait struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

// Unhashed reports whether traits are those of an engine whose namespace will change, once its connector has hashed the weights.
func Unhashed(traits []Trait) bool {
	return slices.ContainsFunc(traits, func(t Trait) bool { return t.Name == "weights" && strings.HasPrefix(t.Value, "not hashed") })
}

// A Link is the way from a peer to a store.
type Link struct {
	// Peer is the peer's ID, or its address if it has never given one.
	Peer string `json:"peer,omitzero"`
	// Speed is that of a fetch which has the link to itself, and Latency the seconds before its first byte.
	Speed   float64 `json:"tokens_per_second,omitzero"`
	Latency float64 `json:"latency_seconds,omitzero"`
	// Problem says why Speed is 0.
	Problem string `json:"problem,omitzero"`
}

// A Prefetch asks a store to bring a prefix into its host tier, for a request that is on its way to the engine.
type Prefetch struct {
	// From is the ID of the peer that holds the prefix. If it is empty, the store's own disk does.
	From string `json:"from,omitzero"`
	// Tip is the sequence hash of the prefix's last block.
	Tip kv.SequenceHash `json:"tip,string"`
	// OnDevice is how many of its first blocks the engine has, which need not be read from the store's own disk.
	OnDevice uint32 `json:"on_device,omitzero"`
	// Wait is the seconds until the engine is expected to start on the request, and Worth those
	// that it would take to compute what the store adds. After both, the fetch is of no more use.
	Wait  float64 `json:"wait_seconds"`
	Worth float64 `json:"worth_seconds"`
}
