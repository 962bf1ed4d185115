// Package diagnose names the silent faults that lower a fleet's hit rate.
package diagnose

import (
	"log/slog"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/proxy"
)

// A Doctor is safe for concurrent use.
type Doctor struct{}

// Start follows the fleet until Close.
func Start(*fleet.Fleet, prometheus.Registerer, *slog.Logger) *Doctor { return &Doctor{} }

// Observe takes a finished request.
func (*Doctor) Observe(*proxy.Report) {}

// Close stops the background work.
func (*Doctor) Close() {}
