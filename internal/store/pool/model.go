package pool

import (
	"math"
	"math/bits"
)

// Ages are grouped, four groups to a doubling.
const ageCount = 4 * 31

func ageOf(t ticks) int {
	shift := max(bits.Len32(uint32(t))-3, 0)
	return 4*shift + int(t>>shift)
}

// span returns the ticks in a group of ages.
func span(age int) float64 { return float64(uint32(1) << max(age/4-1, 0)) }

const (
	// halfLife is how long an observation keeps half its weight, in turnovers of all the watched blocks.
	halfLife = 4.0
	// trust is how many requests a class needs at an age to count as much as the wider group that it is in.
	trust = 30.0
)

// A table has a number for each class and age.
type table [classCount][ageCount]float32

// A model is a life table: for each class and age, the chance that a block which
// has gone unused so long is used now. Blocks that left the history, or still
// wait, count for the ages that they reached.
type model struct {
	hits, ended, open table
	requests, blocks  [classCount]float64
	// worth is the most hits a tick that keeping a block can earn, over any length of stay.
	worth table
}

func (m *model) entered(c class, blocks int) {
	if blocks > 0 {
		m.requests[c]++
		m.blocks[c] += float64(blocks)
	}
}

func (m *model) reused(c class, age ticks) {
	m.hits[c][ageOf(age)]++
	m.lost(c, age)
}

func (m *model) lost(c class, age ticks) { m.ended[c][ageOf(age)]++ }

// waiting counts blocks for the next fit only.
func (m *model) waiting(c class, age ticks, blocks int) { m.open[c][ageOf(age)] += float32(blocks) }

// A sample counts, in requests, those that reached each age and those that were used at it.
type sample struct{ hits, reached [ageCount]float64 }

// add counts a class. The blocks of one request share their fate, so together they are one observation.
func (s *sample) add(m *model, c class) {
	weight, reached := (m.requests[c]+1)/(m.blocks[c]+1), 0.0
	for age := ageCount - 1; age >= 0; age-- {
		hits, stopped := float64(m.hits[c][age]), float64(m.ended[c][age]+m.open[c][age])
		s.hits[age] += weight * hits
		s.reached[age] += weight * (reached + (stopped+hits)/2)
		reached += stopped
	}
}

// hazard returns the chance of a use at each age, leaning on a prior where the sample is small.
func (s *sample) hazard(prior [ageCount]float64) [ageCount]float64 {
	for age := range prior {
		prior[age] = (s.hits[age] + trust*prior[age]) / (s.reached[age] + trust)
	}
	return prior
}

// fit works out worth, and then fades what has been seen by so many turnovers.
func (m *model) fit(turnovers float64) {
	var all sample
	var turns [turnClasses + 1]sample
	for c := range shared {
		all.add(m, c)
		turns[c.turn()].add(m, c)
	}
	// With nothing seen, each doubling of age is as likely to bring a use: that is LRU.
	var flat [ageCount]float64
	for age := range flat {
		flat[age] = 0.02
	}
	overall := all.hazard(flat)
	for c := range classCount {
		var own sample
		own.add(m, c)
		m.value(c, own.hazard(turns[c.turn()].hazard(overall)))
	}

	fade := float32(math.Exp2(-turnovers / halfLife))
	for c := range classCount {
		m.requests[c] *= float64(fade)
		m.blocks[c] *= float64(fade)
		for age := range ageCount {
			m.hits[c][age] *= fade
			m.ended[c][age] *= fade
		}
	}
	m.open = table{}
}

// value sets a class's worth. Going from old to young, it joins each age to the
// stretches after it for as long as they earn at a higher rate.
func (m *model) value(c class, hazard [ageCount]float64) {
	// For a block that enters a stretch: its hits, its time there, and its chance of coming out unused.
	type stretch struct{ hits, time, unused float64 }
	later := make([]stretch, 0, ageCount)
	for age := ageCount - 1; age >= 0; age-- {
		h := hazard[age]
		s := stretch{h, span(age) * (1 - h/2), 1 - h}
		for ; len(later) > 0; later = later[:len(later)-1] {
			next := later[len(later)-1]
			if next.hits*s.time <= s.hits*next.time {
				break
			}
			s = stretch{s.hits + s.unused*next.hits, s.time + s.unused*next.time, s.unused * next.unused}
		}
		later = append(later, s)
		m.worth[c][age] = float32(s.hits / s.time)
	}
}
