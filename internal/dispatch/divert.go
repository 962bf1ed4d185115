package dispatch

import "time"

// The methods here are for a caller whose requests a gateway delivers.

// Narrow gives up the attempt, which has not been sent, so that Reserve finds another among only these workers.
func (l *Leg) Narrow(now time.Time, only []string) {
	l.release(now)
	l.call.dropTry()
	req := *l.request
	req.Only, req.Resumed = only, true // It has waited once.
	l.attempt = nil
	l.Describe(&req)
}

// Divert says that the request has reached another worker than its attempt's, and returns an attempt there.
// That is nil if the router would not have sent it to such a worker, and the request is then counted against none.
func (l *Leg) Divert(now time.Time, worker string) *Attempt {
	from := l.attempt
	from.ended, l.attempt = true, nil
	l.call.endTry(now, Diverted)
	l.leave(now, nil, noStrike)
	reservation := from.Reservation.Divert(now, l.request, worker)
	if reservation == nil {
		return nil
	}
	l.enter(now, reservation) // It is too late to keep it away.
	l.begin(now, reservation).diverted = true
	return l.attempt
}
