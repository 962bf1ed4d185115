package server

import (
	"context"
	"time"

	"github.com/stoker-llm/stoker/internal/util/pause"
)

// farewell is how long clients get to take the last bytes of their replies.
const farewell = time.Second

// Drain says how the router shuts down.
type Drain struct {
	// ShutdownDelay is how long a load balancer may take to see /health fail.
	ShutdownDelay time.Duration
}

// Shutdown makes /health fail, and serves new requests for ShutdownDelay more.
// It then refuses them, lets the rest finish until ctx ends, gives those still
// running an error, and closes everything. It reports whether all did finish.
func (s *Server) Shutdown(ctx context.Context) (finished bool) {
	defer s.Close()
	s.proxy.Fleet.Router.StopHolding()
	// A router that has had no request for the delay is not being sent any. A gateway, though, would not try another picker.
	if time.Since(s.proxy.Unready()) < s.drain.ShutdownDelay || s.Picker != nil {
		pause.For(ctx, s.drain.ShutdownDelay)
	}
	s.Picker.GoAway()
	for (s.proxy.Refuse() > 0 || s.Picker.Busy()) && ctx.Err() == nil {
		pause.For(ctx, 10*time.Millisecond)
	}
	finished = s.proxy.Refuse() == 0
	s.proxy.Interrupt()
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewell)
	defer cancel()
	_ = s.front.Shutdown(last) // Close ends the connections that it gives up on.
	s.Picker.Wait(last)
	return finished
}
