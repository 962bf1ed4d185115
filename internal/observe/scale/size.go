package scale

import (
	"fmt"
	"math"
	"sort"

	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// A fleet is enough if at most usualLoss of the requests miss the objective for want of a larger one, and at most surgeLoss in a surge.
	usualLoss, surgeLoss = 0.065, 0.12
	// A surge is at least headroom times the rate that is expected.
	headroom = 1.2
	// mostWorkers bounds an answer.
	mostWorkers = 4096
)

// A load is what a group must carry, in jobs a second.
type load struct {
	// usual is the rate now, and backlog the further rate that would clear the queue in time.
	usual, backlog float64
	// surge is the highest rate that may come before another worker could start.
	surge float64
}

// near reports whether two loads would need about the same.
func (l load) near(other load) bool {
	near := func(a, b float64) bool { return math.Abs(a-b) <= 0.05*b }
	return near(l.usual, other.usual) && near(l.usual+l.backlog, other.usual+other.backlog) && near(l.surge, other.surge)
}

// A shortfall is how a fleet is too small.
type shortfall uint8

const (
	enough shortfall = iota
	tooLate
	tooLittleCache
	tooLongQueue
	noRoomForSurge
)

// judge tries a load on so many workers.
func (r *replay) judge(workers int, l load) shortfall {
	ranks := workers * r.Ranks
	work := r.work(ranks)
	switch {
	case l.usual*work >= float64(ranks) || r.loss(ranks, l.usual) > usualLoss:
		if work > 1.25*r.work(mostWorkers*r.Ranks) {
			return tooLittleCache
		}
		return tooLate
	case (l.usual+l.backlog)*work >= float64(ranks):
		return tooLongQueue
	case r.loss(ranks, l.surge) > surgeLoss:
		return noRoomForSurge
	}
	return enough
}

// A need is the fewest workers that can carry a load.
type need struct {
	workers int
	// short is what is wrong with one fewer.
	short shortfall
	// hopeless is the share of jobs that no fleet would keep inside the objective.
	hopeless float64
}

// size finds the need, which is likely to be near a guess.
func (r *replay) size(l load, guess int) need {
	judged := map[int]shortfall{}
	serves := func(workers int) bool {
		if _, known := judged[workers]; !known {
			judged[workers] = r.judge(workers, l)
		}
		return judged[workers] == enough
	}
	low, high := max(guess-1, 0), max(guess, 1) // The first is too few, and the second enough.
	for stride := 1; high < mostWorkers && !serves(high); stride *= 2 {
		low, high = high, min(high+stride, mostWorkers)
	}
	for stride := 1; low > 0 && serves(low); stride *= 2 {
		low, high = max(low-stride, 0), low
	}
	workers := low + 1 + sort.Search(high-low-1, func(i int) bool { return serves(low + 1 + i) })
	return need{workers, judged[workers-1], r.mean(func(job *route.Job) float64 {
		if r.hopeless(job) {
			return 1
		}
		return 0
	})}
}

// explain gives the reason for a need in whole sentences.
func (n need) explain(o *outlook, waiting int) string {
	why := fmt.Sprintf("The load of %s needs %s.", perSecond(o.rate), count(n.workers, "worker"))
	switch n.short {
	case tooLate:
		why += fmt.Sprintf(" With fewer, over %.1f%% of the requests would miss the objective by waiting.", 100*usualLoss)
	case tooLittleCache:
		why += " With fewer, the caches would lose conversations between their turns."
	case tooLongQueue:
		why += fmt.Sprintf(" With fewer, the %s that wait would not be served soon.", count(waiting, "request"))
	case noRoomForSurge:
		why += " " + o.explainSurge()
	case enough:
	}
	if n.hopeless >= 0.01 {
		why += fmt.Sprintf(" No number of workers would bring %.0f%% of the requests inside the objective.", 100*n.hopeless)
	}
	return why
}

func perSecond(rate float64) string {
	if rate >= 10 {
		return fmt.Sprintf("%.0f requests/s", rate)
	}
	return fmt.Sprintf("%.2f requests/s", rate)
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
