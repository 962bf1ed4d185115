package scale

import (
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

const (
	// Interval is the time between two calls of Scaler.Advise.
	Interval = 5 * time.Second
	// DefaultStartup stands for a worker's start-up time until one has been seen to start.
	DefaultStartup = 2 * time.Minute
)

// A Group is the workers that are scaled together: those of one base model and role.
type Group struct {
	Model string
	Role  gauge.Role
}

// A Supply is what is known of a group's workers that do not serve yet.
type Supply struct {
	// Starting counts those that are on their way.
	Starting int
	// Startup is how long one takes from its creation until it serves, or 0 if that is unknown.
	Startup time.Duration
	// Woken says that the first worker came in the last two intervals, in which the requests that were held for it are let go.
	Woken bool
	// Slept says that no workers have been wanted at some time since the last advice.
	Slept bool
}

// An Advice is the size that a group should have.
type Advice struct {
	Group
	// Workers counts those that may be sent requests now.
	Workers int
	// Wanted includes the workers that are starting. It is at least 1.
	Wanted int
	Why    string
	// Leaving has the ids of the workers that should go first. They are named before Wanted falls.
	Leaving []string
	// Idle is how long the model has had no request, waiting or running, as far back as this router knows.
	Idle time.Duration
}
