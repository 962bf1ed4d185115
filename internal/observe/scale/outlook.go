package scale

import (
	"fmt"
	"slices"
	"time"
)

const (
	// A worker is asked for about askSeconds after it is needed, by the intervals of the router and of an autoscaler.
	askSeconds = 15
	// A burst is a rate of burstFactor times what was expected, early enough to start a worker for it. The fleet
	// stays able to bear burstShare of it for burstStartups start-up times: the longer a start, the worse a surprise.
	burstFactor, burstShare, burstStartups = 1.7, 0.8, 30
)

// An outlook is what a group expects of its model's requests, in requests a second.
type outlook struct {
	// rate is now, and expected is after startup seconds.
	rate, expected, startup float64
	// burst is the highest that is remembered, which came burstAge seconds ago.
	burst, burstAge float64

	past []reading // The oldest first.
}

type reading struct{ at, expected, burst float64 }

func (o *outlook) update(now, startup float64, a arrivals) {
	o.startup = startup
	o.rate, o.expected = a.forecast(startup + askSeconds)
	latest := reading{at: now, expected: o.expected}
	if i := slices.IndexFunc(o.past, func(r reading) bool { return r.at >= now-startup-leastWindow }); i > 0 && o.rate > burstFactor*o.past[i].expected {
		latest.burst = o.rate
	}
	o.past, o.burst = append(slices.DeleteFunc(o.past, func(r reading) bool { return now-r.at > memory }), latest), 0
	for _, r := range o.past {
		if r.burst > o.burst && now-r.at <= burstStartups*startup {
			o.burst, o.burstAge = r.burst, now-r.at
		}
	}
}

func (o *outlook) surge() float64 { return max(headroom*o.expected, burstShare*o.burst) }

func (o *outlook) explainSurge() string {
	round := func(s float64) time.Duration { return seconds(s).Round(time.Second) }
	switch {
	case o.surge() > headroom*o.expected:
		return fmt.Sprintf("With fewer, the fleet could not bear another burst like that of %s %v ago, since a worker takes %v to start.", perSecond(o.burst), round(o.burstAge), round(o.startup))
	case o.expected > 1.05*o.rate:
		return fmt.Sprintf("The load is rising, to about %s in the %v that a worker takes to start.", perSecond(o.expected), round(o.startup))
	}
	return fmt.Sprintf("With fewer, there would be no room for %.0f%% more.", 100*(headroom-1))
}
