package fleet

import (
	"time"

	"github.com/stoker-llm/stoker/internal/route"
)

// A waiter is a request in the router's queue, or on its way there over the bus.
type waiter interface{ Cancel() bool }

// enqueue is the router's Submit, by way of the other routers if there are any.
func (f *Fleet) enqueue(req *route.Request, ready func(*route.Reservation, error)) (*route.Reservation, waiter, error) {
	now := time.Now()
	if f.Replica != nil {
		if held := f.Replica.Hold(now, req, ready); held != nil {
			return nil, held, nil
		}
	}
	reservation, queued, err := f.Router.Submit(now, req, ready)
	if queued == nil {
		return reservation, nil, err
	}
	return nil, queued, nil
}

func (f *Fleet) tick() (next time.Time) {
	if f.Replica != nil {
		return f.Replica.Tick(time.Now())
	}
	return f.Router.Tick(time.Now())
}
