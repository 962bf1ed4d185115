package live

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/util/pause"
)

// The reasons why Replicas has no number. An autoscaler that gets none leaves the workers as they are.
var (
	ErrNoModels  = errors.New("the router has seen no worker yet, so it cannot say how many are wanted")
	ErrUnknown   = errors.New("no worker has been seen")
	ErrAmbiguous = errors.New("there are several groups of workers; name one with model= and role=, as GET /scale lists them")
)

// Replicas returns the pods that one group should have. The model may be any of its names, and either may
// be empty if that leaves no doubt. Asking about a model keeps it known, or makes it known, to requests that would wake it.
func (s *Service) Replicas(name, role string) (int, error) {
	now, family := time.Now(), name
	if name != "" {
		family = s.fleet.Catalog.FamilyOf(name)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	rows := slices.DeleteFunc(slices.Clone(s.rows), func(r row) bool { return name != "" && r.Model != family || role != "" && r.Role != role })
	if len(rows) > 1 && rows[0].Role == "" && rows[0].Model == rows[len(rows)-1].Model { // Those with no role can be named in no other way.
		rows = rows[:1]
	}
	switch {
	case len(rows) > 1:
		return 0, ErrAmbiguous
	case len(rows) == 1:
		if m := s.models[rows[0].Model]; m != nil {
			m.keptAt = now
		}
		perPod := max(rows[0].WorkersPerPod, 1)
		return (rows[0].Wanted + perPod - 1) / perPod, nil
	}
	if name != "" && s.models[family] == nil {
		if st := s.stranger(family); st != nil {
			if st.askedAt.IsZero() {
				pause.Wake(s.wake)
			}
			st.askedAt = now
		}
	}
	blind := name == "" && len(s.models) == 0
	switch sizes := s.strangerSizes(now); {
	case s.called(now, family), s.called(now, anyModel):
		return 1, nil
	case blind && len(sizes) > 0:
		return sizes[0].Wanted, nil
	case blind:
		return 0, ErrNoModels
	case role == "":
		return 0, fmt.Errorf("%w to serve the model %.200q", ErrUnknown, name)
	case name == "":
		return 0, fmt.Errorf("%w with the role %s", ErrUnknown, role)
	}
	return 0, fmt.Errorf("%w to serve the model %.200q with the role %s", ErrUnknown, name, role)
}
