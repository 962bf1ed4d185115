package server

import (
	"errors"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/stoker-llm/stoker/internal/leanconn"
)

const (
	maxHeaderBytes = 64 << 10
	headerTimeout  = 30 * time.Second
	idleTimeout    = 5 * time.Minute
)

// Security guards the two ports.
type Security struct{}

func (s *Server) listenFront(cfg *Config, handler http.Handler) (err error) {
	s.front, s.URL, err = s.listen(cfg.Listen, handler, cfg.Log)
	return err
}

func (s *Server) listenAdmin(cfg *Config, handler http.Handler) (err error) {
	s.admin, s.AdminURL, err = s.listen(cfg.Admin, http.NewCrossOriginProtection().Handler(handler), cfg.Log)
	return err
}

func (s *Server) listen(address string, handler http.Handler, log *slog.Logger) (*http.Server, string, error) {
	if address == "" { // It would mean every interface.
		return nil, "", errors.New("the address is empty")
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, "", err
	}
	server := &http.Server{
		Handler: handler, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
	}
	s.serving.Go(func() {
		if err := server.Serve(leanconn.Listener{Listener: listener}); err != http.ErrServerClosed {
			log.Error("stopped listening", "address", address, "error", err)
		}
	})
	return server, "http://" + listener.Addr().String(), nil
}
