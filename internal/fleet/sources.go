package fleet

import (
	"slices"
	"time"
)

// A Source adds workers, and may know of some that it cannot add yet. Their models must not pass for unknown.
type Source struct {
	// Settled is when it will have added the workers that are up already. A request for an unknown model waits until then.
	Settled time.Time
	// Awaits names something for which it began to wait after a time, or returns "". No lock is held.
	Awaits func(after time.Time) string
	// Blind reports whether it has yet to reach the place where it finds workers. No lock is held.
	Blind func() bool
}

// AddSource has a source asked from now on.
func (f *Fleet) AddSource(source Source) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sources.Store(new(append(slices.Clip(*f.sources.Load()), source)))
}

func (f *Fleet) awaits(after time.Time) string {
	for _, source := range *f.sources.Load() {
		if what := source.Awaits(after); what != "" {
			return what
		}
	}
	return ""
}

func (f *Fleet) blind() bool {
	return slices.ContainsFunc(*f.sources.Load(), func(s Source) bool { return s.Blind() })
}

func (f *Fleet) settled(now time.Time) bool {
	return !slices.ContainsFunc(*f.sources.Load(), func(s Source) bool { return now.Before(s.Settled) })
}
