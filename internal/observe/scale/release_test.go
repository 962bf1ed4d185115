package scale_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/observe/scale"
	"github.com/stoker-llm/stoker/internal/route"
)

// mostWantedAfterAWake plays two requests a second, of which the first minute's come at once, on a worker that could serve eight.
func mostWantedAfterAWake(t *testing.T, woken bool) (most int) {
	const prefill, decode = 120 * time.Millisecond, 50 * time.Millisecond
	router, err := route.New(route.Config{})
	if err != nil {
		t.Fatal(err)
	}
	space := route.Space{Model: "m", BlockSize: 16}
	worker, err := router.Add(route.WorkerConfig{ID: "w", Models: []string{"m"}, Space: space})
	if err != nil {
		t.Fatal(err)
	}
	worker.SetStanding(route.Standing{Routable: true})

	type event struct {
		at time.Time
		do func(now time.Time)
	}
	var events []event
	start := time.Unix(1e9, 0)
	free := start
	for i := range 480 {
		arrived := start.Add(time.Second + time.Duration(max(i-120, 0))*time.Second/2)
		free = slices.MaxFunc([]time.Time{free, arrived}, time.Time.Compare).Add(prefill)
		var res *route.Reservation
		events = append(events, event{arrived, func(now time.Time) {
			res, err = router.Reserve(now, &route.Request{Model: "m", Stream: true, Prompts: []route.Prompt{{Space: space, Tokens: 2000}}})
			if err != nil {
				t.Fatal(err)
			}
		}},
			event{free, func(now time.Time) { res.FirstToken(now) }},
			event{free.Add(decode), func(now time.Time) { res.Release(now, route.Outcome{Served: true, OutputTokens: 8}) }})
	}
	scaler := scale.New(router)
	for i := range 36 {
		events = append(events, event{start.Add(time.Duration(i) * scale.Interval), func(now time.Time) {
			most = max(most, scaler.Advise(now, func(scale.Group) scale.Supply { return scale.Supply{Woken: woken && i < 2} })[0].Wanted)
		}})
	}
	slices.SortStableFunc(events, func(a, b event) int { return a.at.Compare(b.at) })
	for _, e := range events {
		e.do(e.at)
	}
	return most
}

func TestReleasedRequestsAreNotTakenForABurst(t *testing.T) {
	if released, burst := mostWantedAfterAWake(t, true), mostWantedAfterAWake(t, false); released != 1 || burst <= 1 {
		t.Errorf("%d workers are wanted after a wake, and %d after a true burst", released, burst)
	}
}
