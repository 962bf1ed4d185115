package scale

import (
	"math"

	"github.com/stoker-llm/stoker/internal/route"
)

const (
	// A sample has the latest mostJobs, and beyond leastJobs only those of its last sampleSeconds. A group is sized from firstJobs on.
	mostJobs, leastJobs, firstJobs, sampleSeconds = 2000, 32, 8, 1800
	// The traffic has changed if the mean of the latest changeJobs is changeErrors standard errors from that of the rest.
	changeJobs, changeErrors = 100, 6
)

// A sample is what a group's requests are like. It says nothing of their rate.
type sample struct {
	jobs []route.Job // In the order in which they ended.
	// added counts all that it has ever had, and a change of traffic as a whole sample more.
	added int
}

func (s *sample) add(jobs []route.Job) {
	if len(jobs) == 0 {
		return
	}
	s.jobs, s.added = append(s.jobs, jobs...), s.added+len(jobs)
	s.jobs = s.jobs[max(len(s.jobs)-mostJobs, 0):]
	for len(s.jobs) > leastJobs && s.jobs[0].Arrived < jobs[len(jobs)-1].Arrived-sampleSeconds {
		s.jobs = s.jobs[1:]
	}
	computed := func(j *route.Job) float64 { return float64(j.Prompt) - max(j.Held, j.History) }
	decoded := func(j *route.Job) float64 { return float64(j.Output*j.Choices) * float64(j.Prompt) }
	if rest := len(s.jobs) - changeJobs; rest >= changeJobs && (differ(s.jobs[:rest], s.jobs[rest:], computed) || differ(s.jobs[:rest], s.jobs[rest:], decoded)) {
		s.jobs, s.added = s.jobs[rest:], s.added+mostJobs
	}
}

// differ reports whether a measure of jobs has changed by a quarter or more, and by more than chance.
func differ(before, after []route.Job, measure func(*route.Job) float64) bool {
	moments := func(jobs []route.Job) (mean, variance float64) {
		n := float64(len(jobs))
		for i := range jobs {
			x := measure(&jobs[i])
			mean, variance = mean+x/n, variance+x*x/n
		}
		return mean, max(variance-mean*mean, 0)
	}
	a, varianceA := moments(before)
	b, varianceB := moments(after)
	return math.Abs(a-b) > max(changeErrors*math.Sqrt(max(varianceA, varianceB)/float64(len(after))), min(a, b)/4)
}
