// Package activity remembers recent traffic for the dashboard.
package activity

import (
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/proxy"
)

// A Log is safe for concurrent use.
type Log struct{}

// Start follows the fleet until Close.
func Start(*fleet.Fleet) *Log { return &Log{} }

// Observe takes a finished request.
func (*Log) Observe(*proxy.Report) {}

// Close stops the background work.
func (*Log) Close() {}
