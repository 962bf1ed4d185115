package store

import "time"

const (
	// speedLife is how long a measurement counts. A tier that seems slow gets no
	// loads, and so would otherwise never be found to have recovered.
	speedLife = time.Minute
	// speedDecay is the weight that earlier samples keep at each new one.
	speedDecay = 0.8
)

// A speed is a moving average of bytes a second.
type speed struct {
	bytes, seconds float64
	at             time.Time
}

func (s *speed) add(bytes float64, took time.Duration) {
	if bytes <= 0 || took <= 0 {
		return
	}
	if s.value() == 0 {
		*s = speed{}
	}
	*s = speed{speedDecay*s.bytes + bytes, speedDecay*s.seconds + took.Seconds(), time.Now()}
}

// value is 0 if there is no recent sample.
func (s *speed) value() float64 {
	if time.Since(s.at) > speedLife {
		return 0
	}
	return s.bytes / s.seconds
}
