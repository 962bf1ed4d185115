package mock

import (
	"net/http"
	"strconv"
)

// trouble is what keeps an engine from serving while it passes its health checks.
type trouble struct {
	// paused and asleep are states that the engine admits to.
	hung, paused, asleep bool
	status               int // What every request for a model gets, or 0.
}

func (s *Server) troubled() trouble {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.trouble
}

func (s *Server) changeTrouble(edit func(*trouble)) {
	s.mu.Lock()
	edit(&s.trouble)
	stopped := s.trouble.hung || s.trouble.paused || s.trouble.asleep
	s.mu.Unlock()
	for _, r := range s.ranks {
		r.setPaused(stopped)
	}
}

// PauseRank is Pause for one rank, which Resume undoes.
func (s *Server) PauseRank(rank int) { s.ranks[rank].setPaused(true) }

// FailAll has every POST under /v1 answered at once with an error under this status, which may be 200. A status of 0 mends it.
func (s *Server) FailAll(status int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trouble.status = status
}

func (c *call) failWith(status int) error {
	code := status
	if status == http.StatusOK {
		code = http.StatusInternalServerError
	}
	return c.replyWith(status, object{"error": object{"message": "The engine was told to fail.", "type": "Error", "code": code}})
}

// addTroubleRoutes adds the engine's own routes for sleep and pause, which keep its requests waiting, and /mock/fault.
func (s *Server) addTroubleRoutes(routes map[string]func(*call) error) {
	set := func(edit func(*trouble)) func(*call) error {
		return func(*call) error { s.changeTrouble(edit); return nil }
	}
	pause, resume := set(func(t *trouble) { t.paused = true }), set(func(t *trouble) { t.paused = false })
	routes["POST /mock/fault"] = s.setFault
	switch s.config.Engine {
	case VLLM:
		routes["POST /pause"], routes["POST /resume"] = pause, resume
		routes["POST /sleep"], routes["POST /wake_up"] = set(func(t *trouble) { t.asleep = true }), set(func(t *trouble) { t.asleep = false })
		for _, field := range []string{"is_paused", "is_sleeping"} {
			routes["GET /"+field] = func(c *call) error {
				t := s.troubled()
				return c.reply(object{field: t.paused || t.asleep})
			}
		}
	case SGLang:
		routes["POST /pause_generation"], routes["POST /continue_generation"] = pause, resume
		routes["GET /ready"] = func(c *call) error {
			if s.troubled().paused {
				c.w.WriteHeader(http.StatusServiceUnavailable)
			}
			return nil
		}
	}
}

// setFault takes ?hang to stop the engine's clock, ?status=N as FailAll does, and no query to mend both.
func (s *Server) setFault(c *call) error {
	query, status := c.URL.Query(), 0
	if query.Has("status") {
		var err error
		if status, err = strconv.Atoi(query.Get("status")); err != nil || status < 200 || status > 599 {
			return badRequest("status", "status must be from 200 to 599, got %.40q.", query.Get("status"))
		}
	}
	s.changeTrouble(func(t *trouble) { t.hung, t.status = query.Has("hang"), status })
	return nil
}
