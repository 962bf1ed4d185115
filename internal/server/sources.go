package server

import (
	"github.com/stoker-llm/stoker/internal/fleet/discovery"
	"github.com/stoker-llm/stoker/internal/fleet/kube"
)

// openSources returns the sources of workers that the configuration names. The front door must be bound.
func (s *Server) openSources(cfg *Config) (sources []discovery.Source, err error) {
	if cfg.Discovery.Enabled() {
		written, err := discovery.Open(cfg.Discovery, cfg.Log)
		if err != nil {
			return nil, err
		}
		sources = append(sources, written)
	}
	if cfg.Kube.Enabled() {
		s.Pods, err = kube.Open(cfg.Kube, kube.Router{Fleet: s.Fleet, URL: s.URL, HearsAgents: s.Bus != nil, Log: cfg.Log})
		if err != nil {
			return nil, err
		}
		s.Doctor.WatchPods(s.Pods.Problems)
		sources = append(sources, s.Pods)
	}
	return sources, nil
}
