package scale

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// Any need is met for noticeSeconds more, in which the workers that will leave take no new conversations.
	noticeSeconds = 60
	// The mean need of about lastingSeconds fades slowly, because a worker that leaves takes conversations
	// with it. It halves in halfSeconds, but never keeps more than mostKept times the mean that there is now.
	lastingSeconds, halfSeconds, mostKept = 240, 1200, 2
	// Kubernetes' autoscaler ignores a change of up to this share, so no worker is named for one.
	tolerance = 0.1
	// What a worker's cache has saved counts for about worthSeconds.
	worthSeconds = 120
)

// A damper turns a need that comes and goes into a size that grows at once and shrinks slowly.
type damper struct {
	recent        []tally // The needs of the last noticeSeconds, the latest last.
	mean, lasting float64
}

// newDamper takes the size that a group has as its need so far.
func newDamper(now float64, size int) damper {
	return damper{recent: []tally{{now, float64(size)}}, mean: float64(size), lasting: float64(size)}
}

// faded returns the two slow needs after some seconds of this one.
func (d *damper) faded(elapsed, need float64) (mean, lasting float64) {
	mean = need + (d.mean-need)*decay(elapsed, lastingSeconds)
	return mean, max(mean, min(d.lasting*math.Exp2(-elapsed/halfSeconds), mostKept*mean))
}

func (d *damper) add(now float64, need int) {
	d.mean, d.lasting = d.faded(now-d.recent[len(d.recent)-1].at, float64(need))
	d.recent = append(slices.DeleteFunc(d.recent, func(t tally) bool { return now-t.at > noticeSeconds }), tally{now, float64(need)})
}

// size returns what it will be in so many seconds, if the need stays as it is.
func (d *damper) size(ahead float64) int {
	latest := d.recent[len(d.recent)-1]
	_, lasting := d.faded(ahead, latest.total)
	size := max(latest.total, math.Round(lasting))
	for _, t := range d.recent {
		if latest.at+ahead-t.at <= noticeSeconds {
			size = max(size, t.total)
		}
	}
	return int(size)
}

// worths has, for each worker, the tokens that recent requests found in its cache and would not have found in another.
type worths map[string]float64

// next returns the worths after some seconds, in which a crew has served its jobs.
func (old worths) next(elapsed float64, crew *route.Crew) worths {
	w := worths{}
	for _, id := range crew.Workers {
		w[id] = old[id] * decay(elapsed, worthSeconds)
	}
	for _, job := range crew.Jobs {
		if _, serves := w[job.Worker]; serves {
			w[job.Worker] += job.Held - job.Common
		}
	}
	return w
}

// leaving returns the workers to remove so that some number is left. Those that were named before go first.
func (w worths) leaving(left int, named []string) []string {
	if float64(len(w)-left) <= tolerance*float64(len(w))+1e-9 {
		return nil
	}
	worth := maps.Clone(w)
	for i, id := range named {
		if _, serves := w[id]; serves {
			worth[id] = float64(i - len(named))
		}
	}
	// Of equals the last goes, which is also a StatefulSet's choice.
	ids := slices.SortedFunc(maps.Keys(w), func(a, b string) int {
		return cmp.Or(cmp.Compare(worth[a], worth[b]), cmp.Compare(len(b), len(a)), cmp.Compare(b, a))
	})
	return ids[:len(w)-left]
}

// decay returns what is left after so many seconds of something that fades in so many.
func decay(elapsed, lasts float64) float64 { return math.Exp(-elapsed / lasts) }
