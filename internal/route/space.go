package route

import (
	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/route/speed"
)

// A space holds what the workers of one Space share.
type space struct {
	key         Space
	workers     []*Worker
	index       *index.Index
	predictions *index.Predictions
	// running holds the prompts of the requests in flight, to count the blocks
	// that they pin only once.
	running   *index.Predictions
	speed     speed.Model
	traffic   traffic
	batchCost batchCost
	// overloadedUntil is when the overload of a pool with workers here will end.
	overloadedUntil float64

	prompt Prompt // Scratch: the prompt being placed.
}

func newSpace(key Space, config Config) *space {
	return &space{
		key:         key,
		index:       index.New(index.Config{MaxBlocks: config.MaxIndexBlocks}),
		predictions: index.NewPredictions(index.Config{MaxBlocks: config.MaxPredictedBlocks}),
		running:     index.NewPredictions(index.Config{MaxBlocks: config.MaxPredictedBlocks}),
		speed:       speed.NewModel(),
		traffic:     traffic{outputTokens: 256, seconds: 4, price: 1 + basePrice},
	}
}
