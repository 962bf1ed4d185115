package route

import (
	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route/speed"
)

// A space holds what the workers of one Space share.
type space struct {
	key         Space
	workers     []*Worker
	index       *index.Index
	predictions *index.Predictions
	// states holds a prompt for each position at which a hybrid model's engine is expected to keep a state.
	states *index.Predictions
	// running holds the prompts of the requests in flight, to count the blocks
	// that they pin only once.
	running   *index.Predictions
	speeds    [gauge.Roles]speed.Model
	transfers transfers
	traffic   traffic
	batchCost batchCost

	conversations conversations
	demand        demand
}

// A surveyed is scratch that the workers of one space and Dialect share: the prompt being placed.
type surveyed struct {
	Prompt
	space   *space
	dialect Dialect
	sources []source
}

// scratchFor returns what a worker of the space shares with the others of its Dialect.
func (s *space) scratchFor(dialect Dialect) *surveyed {
	for _, w := range s.workers {
		if w.prompt != nil && w.prompt.space == s && w.prompt.dialect == dialect {
			return w.prompt
		}
	}
	return &surveyed{space: s, dialect: dialect}
}

// lend has the other roles go by what one has learned, where they have learned little themselves.
func (s *space) lend(learned *speed.Model) {
	for role := range s.speeds {
		s.speeds[role].Borrow(learned)
	}
}

func newSpace(key Space, config Config) *space {
	s := &space{
		key:         key,
		index:       index.New(index.Config{MaxBlocks: config.MaxIndexBlocks}),
		predictions: index.NewPredictions(index.Config{MaxBlocks: config.MaxPredictedBlocks}),
		states:      index.NewPredictions(index.Config{MaxBlocks: config.MaxPredictedBlocks}),
		running:     index.NewPredictions(index.Config{MaxBlocks: config.MaxPredictedBlocks}),
		traffic:     traffic{outputTokens: typicalOutput, seconds: 4, capacity: assumedCapacityTokens},
	}
	for role := range s.speeds {
		s.speeds[role] = speed.NewModel()
	}
	return s
}
