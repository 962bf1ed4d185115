package gauge

// Layers is a kind of layer that does not attend to the whole prompt.
type Layers string

// The kinds of Layers.
const (
	Windowed Layers = "window"
	Linear   Layers = "linear"
)

// A Hybrid describes the cache of a model that has such layers beside those of full attention.
// Its engine can resume a prompt only where it has kept their state: at the end of an earlier
// prompt, or where one left the blocks that were cached. The zero value is any other cache.
// Lengths are in tokens, and 0 when they are unknown or do not apply.
type Hybrid struct {
	Layers Layers `json:"layers"`
	// Window is how far Windowed layers look back.
	Window int `json:"window,omitzero"`
	// Grain divides every position that has a state.
	Grain int `json:"grain,omitzero"`
	// Interval is the distance between further states, which the engine keeps all along a prompt.
	Interval int `json:"interval,omitzero"`
	// Latest says that a state goes when blocks are stored after it, unless prompts part at that very block.
	Latest bool `json:"latest,omitzero"`
	// Reported says that events tell of every state. Otherwise they show at most where stored blocks end.
	Reported bool `json:"reported,omitzero"`
}
