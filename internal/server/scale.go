package server

import (
	"cmp"

	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/observe/scale/live"
)

const (
	// defaultMaxHeld is the least that the queue holds by default, so all that are released fit in it.
	defaultMaxHeld = 4096
	// Held requests may have one part in heldShare of the memory for bodies, so that they cannot starve the models that are awake.
	heldShare = 4
)

func (c *Config) wake() catalog.Wake {
	return catalog.Wake{Timeout: c.WakeTimeout, MaxHeld: cmp.Or(c.Route.MaxQueue, defaultMaxHeld), MaxBytes: c.Proxy.MaxBodyMemory / heldShare}
}

func (s *Server) startScaler(cfg *Config) (err error) {
	if cfg.Scale.Pods == nil {
		cfg.Scale.Pods = s.Pods
	}
	cfg.Scale.Cordon = cfg.Scale.Cordon || cfg.Kube.DeletionCost
	s.scaler, err = live.Start(cfg.Scale, s.Fleet, s.Bus, cfg.Log)
	return err
}
