package engine

// A FeedHealth says what is wrong with an engine's events. The zero value is a
// sound feed, or none where none is expected. Agents send it to routers.
type FeedHealth struct {
	// Off is set for an engine that could publish events and was not asked to.
	Off bool `json:"off,omitzero"`
	// Unreachable lists the ranks whose events cannot be read, and Cause says why for one of them.
	Unreachable []uint32 `json:"unreachable,omitempty"`
	Cause       string   `json:"cause,omitzero"`
	// Elsewhere is set when that is because they run on machines that the engine does not name.
	Elsewhere bool `json:"elsewhere,omitzero"`
	// NoReplay is set when a rank's events can be read but not replayed.
	NoReplay bool `json:"no_replay,omitzero"`
	// Undecodable and Lost are set when batches have lately been skipped, or missed for good.
	Undecodable bool `json:"undecodable,omitzero"`
	Lost        bool `json:"lost,omitzero"`
	// StatedBlockSize is the one that the engine or its spec gave, if the events have another.
	StatedBlockSize int `json:"stated_block_size,omitzero"`
}
