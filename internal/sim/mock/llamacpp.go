package mock

import (
	"strings"
	"time"
)

// llamaSlots is how many slots llama.cpp has by default. They share its cache.
const llamaSlots = 4

func (s *Server) addLlamaCppRoutes(routes map[string]func(*call) error) {
	delete(routes, "POST /tokenize") // Its own takes another body.
	routes["GET /slots"] = s.slots
	for pattern, handle := range routes {
		if strings.HasPrefix(pattern, "POST ") || pattern == "GET /slots" {
			routes[pattern] = func(c *call) error { s.wake(); return handle(c) }
		}
	}
	routes["GET /props"] = func(c *call) error {
		return c.reply(object{
			"build_info": s.config.Version, "total_slots": llamaSlots, "is_sleeping": s.Asleep(),
			"default_generation_settings": object{"n_ctx": s.config.MaxContext},
		})
	}
}

func (s *Server) slots(c *call) error {
	slots, running := make([]object, llamaSlots), s.Stats().Running
	for i := range slots {
		slots[i] = object{"id": i, "n_ctx": s.config.MaxContext, "is_processing": i < running}
	}
	return c.reply(slots)
}

// Asleep reports whether SleepAfter has passed with no request, nor any reading of the load.
func (s *Server) Asleep() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.config.SleepAfter > 0 && time.Since(s.worked) > s.config.SleepAfter
}

// wake notes that there is work. A sleep has emptied the cache.
func (s *Server) wake() {
	if s.Asleep() {
		s.ranks[0].reset()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.worked = time.Now()
}
