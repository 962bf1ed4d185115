package server

import "context"

// Drain says how the router shuts down.
type Drain struct{}

// Shutdown stops taking requests, lets those that have begun finish until ctx
// ends, and then closes everything. It reports whether all did finish.
func (s *Server) Shutdown(ctx context.Context) bool {
	defer s.Close()
	return s.front.Shutdown(ctx) == nil
}
