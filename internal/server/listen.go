package server

import (
	"context"
	"crypto/tls"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/proxy/picker"
)

// Security guards the two ports.
type Security struct {
	// TLS, if not nil, makes the front door an https port.
	TLS *tls.Config
	// MaxConnections bounds the front door's. Zero means the default of access.PortConfig.
	MaxConnections int
	AdminAccess    access.Admin
	// Files, if not nil, are read again for as long as the server runs.
	Files *access.Files
	// EngineKeyFile, if set, is followed with Files for changes of Config.EngineKey.
	EngineKeyFile string
}

func (s *Server) listenFront(cfg *Config, handler http.Handler, registry prometheus.Registerer) error {
	port, err := access.Listen(access.PortConfig{
		Address: cfg.Listen, TLS: cfg.TLS, MaxConnections: cfg.MaxConnections, LimitFlag: "--max-connections", Log: cfg.Log,
	})
	if err != nil {
		return err
	}
	s.front, s.URL = port.Server, port.URL
	s.serving.Go(func() { port.Serve(handler) })
	if files, log := cfg.Files, cfg.Log; files != nil {
		registry.MustRegister(files)
		ctx, cancel := context.WithCancel(context.Background())
		s.closers = append(s.closers, cancel)
		go files.Run(ctx, log)
	}
	return nil
}

func (s *Server) listenPicker(cfg *Config) (err error) {
	if cfg.Picker.Address != "" {
		s.Picker, err = picker.Start(cfg.Picker, s.proxy)
	}
	return err
}

func (s *Server) listenAdmin(cfg *Config, handler http.Handler) error {
	port, err := cfg.AdminAccess.Listen(cfg.Admin, cfg.Log)
	if err != nil {
		return err
	}
	s.admin, s.AdminURL = port.Server, port.URL
	s.serving.Go(func() { port.Serve(handler) })
	return nil
}
