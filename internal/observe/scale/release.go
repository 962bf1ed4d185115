package scale

import (
	"math/rand/v2"

	"github.com/stoker-llm/stoker/internal/route"
)

// Held requests reach the queue within releaseSeconds of each other, on all routers. They are taken to have come over spreadSeconds.
const releaseSeconds, spreadSeconds = 5, 60

// A release is the requests that were held while a group had no worker. They all arrive
// at once, and a fleet that was sized for such bunches would be several times too large.
type release struct {
	// awaited says that none of them has been served yet. Once one has, they are those that arrived before until.
	awaited bool
	until   float64
	random  rand.PCG
}

// spread moves the arrivals of the released jobs back, each to a time of its own.
func (r *release) spread(jobs []route.Job) {
	for i := range jobs {
		job := &jobs[i]
		if r.awaited {
			r.awaited, r.until = false, job.Arrived+releaseSeconds
		}
		if job.Arrived < r.until {
			job.Arrived -= spreadSeconds * rand.New(&r.random).Float64()
		}
	}
}
