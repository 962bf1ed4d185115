package activity

import (
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/misses"
)

// Start is Watch with no miss account.
func Start(f *fleet.Fleet) *Log {
	return Watch(Config{Stats: f.Router.Stats, Tokens: func() misses.Account { return misses.Account{} }})
}
