package live

import (
	"maps"
	"slices"
	"time"
	"unicode/utf8"
)

// A router that starts while a model has no workers cannot know it. It takes an autoscaler's
// question about a name as a sign that the name can be woken, and while it knows no model at all, any name can.

const (
	// anyModel is the family of every request while no model is known.
	anyModel = ""
	// So many strangers are kept, with names of so many bytes.
	maxStrangers, maxName = 256, 256
)

// A stranger is a name whose workers have never been seen.
type stranger struct{ askedAt, calledAt time.Time }

// stranger returns nil if the name cannot be one, or there is no room.
func (s *Service) stranger(name string) *stranger {
	switch {
	case !s.mayIdle(), !utf8.ValidString(name), name == anyModel && len(s.models) > 0:
		return nil
	case s.strangers[name] == nil && len(name) <= maxName && (len(s.strangers) < maxStrangers || name == anyModel):
		s.strangers[name] = &stranger{}
	}
	return s.strangers[name]
}

// called reports whether a request asks for the workers of a name that was unknown when it came.
// That outlasts their arrival, since the model may have roles that have yet to be started.
func (s *Service) called(now time.Time, name string) bool {
	st := s.strangers[name]
	return st != nil && now.Sub(st.calledAt) < s.span(leastIdle)
}

// awaited reports whether a stranger has been called, and its workers have yet to come.
func (s *Service) awaited(now time.Time, name string) bool {
	return s.called(now, name) && s.models[name] == nil && (name != anyModel || len(s.models) == 0)
}

func (s *Service) forgetStrangers(now time.Time) {
	if len(s.models) > 0 && now.Sub(s.started) < s.span(2) { // Those workers were there already.
		delete(s.strangers, anyModel)
	}
	for name, st := range s.strangers {
		if s.awaited(now, name) && s.supply.unplaced.hopeful {
			st.calledAt = now
		}
		known := s.models[name] != nil || s.fleet.Catalog.Serves(name)
		if !s.called(now, name) && (known || now.Sub(st.askedAt) > s.span(absence)) {
			delete(s.strangers, name)
		}
	}
}

// strangerSizes has an entry for each stranger that has been called. While no model is known there is
// one for anyModel, but not before the router can tell an empty fleet from one that it has yet to find.
func (s *Service) strangerSizes(now time.Time) []Size {
	sizes, unplaced := []Size{}, &s.supply.unplaced
	for _, name := range slices.Sorted(maps.Keys(s.strangers)) {
		if s.awaited(now, name) {
			why := unplaced.explain("a request has come for a model whose workers have not been seen yet")
			sizes = append(sizes, Size{Model: name, Wanted: 1, Why: why, Starting: unplaced.starting})
		}
	}
	if s.mayIdle() && len(sizes)+len(s.models) == 0 && !unplaced.hopeful && now.Sub(s.started) >= s.span(leastIdle) {
		sizes = append(sizes, Size{Why: "no model is known, and no request has come; the next will wake the fleet"})
	}
	return sizes
}
