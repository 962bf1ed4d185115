package peer

import (
	"math"
	"time"
)

const (
	// A measurement is stale after staleBeats, or longer with over stalePeers peers, so that probes cost no more in a
	// large fleet. If it is under half of the link's best, or has cost a fetch, it is stale after doubtBeats.
	staleBeats, doubtBeats, stalePeers = 30, 5, 8
	// speedMemory is the time of transfers over which earlier ones lose most of their weight.
	speedMemory = 500 * time.Millisecond
)

// A meter measures a link. Only the time during which a live fetch is owed bytes counts.
type meter struct {
	bytes, seconds float64
	measuredAt     time.Time
	// best is the highest speed that a probe has found, less a tenth for each probe since.
	best    float64
	doubted bool
	latency time.Duration

	// promised counts the bytes that live fetches have yet to receive.
	promised int64
	// reads counts their Reads that are unanswered, and mark is the time up to which those are accounted for.
	reads int
	mark  time.Time
}

// speed is in bytes a second, and 0 if it is not known.
func (m *meter) speed() float64 {
	if m.bytes == 0 {
		return 0
	}
	return m.bytes / m.seconds
}

func (m *meter) forgetSpeed() { m.bytes, m.seconds = 0, 0 }

// addLatency follows a fall at once and a rise slowly, since a busy machine only ever adds to a round trip.
func (m *meter) addLatency(took time.Duration) {
	if m.latency == 0 || took < m.latency {
		m.latency = took
	} else {
		m.latency += (min(took, 4*m.latency) - m.latency) / 4
	}
}

// estimate returns how long a fetch of so many more bytes would take.
func (m *meter) estimate(bytes int64) time.Duration {
	return m.latency + time.Duration(min(float64(m.promised+bytes)/m.speed(), time.Hour.Seconds())*float64(time.Second))
}

func (m *meter) asked() {
	if m.reads == 0 {
		m.mark = time.Now().Add(m.latency)
	}
	m.reads++
}

// answered ends a Read, of which so many bytes came.
func (m *meter) answered(bytes int) {
	m.reads--
	now := time.Now()
	took := now.Sub(m.mark)
	if took <= 0 || m.bytes == 0 {
		return
	}
	keep := max(math.Exp(-took.Seconds()/speedMemory.Seconds()), 0.01)
	m.bytes, m.seconds, m.mark = keep*m.bytes+float64(bytes), keep*m.seconds+took.Seconds(), now
	if bytes >= maxProbe/4 {
		m.measuredAt = now
	}
}

func (l *link) probeDue() bool {
	beats := staleBeats * max(len(l.node.links)/stalePeers, 1)
	if l.doubted || l.speed() < l.best/2 {
		beats = doubtBeats
	}
	return !l.up() || l.promised == 0 && time.Since(l.measuredAt) > l.node.beats(beats)
}
