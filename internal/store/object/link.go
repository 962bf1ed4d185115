package object

import (
	"math"
	"time"
)

const (
	// decay is the weight that earlier reads keep at each new one.
	decay = 0.8
	// A lookup that is declined starts a probe, since only a read can show that the bucket has become
	// quicker. The pause between two probes doubles from the first of these to the last, until a lookup is served.
	firstProbePause, lastProbePause = time.Second, time.Minute
)

// A link is what has been measured of the way to the bucket.
type link struct {
	// latency is that of a small request.
	latency time.Duration
	// bytes and seconds are moving sums over single reads, less their latency. S3 is slow for one, and quick for many at once.
	bytes, seconds float64
	// pending counts the objects that lookups wait for.
	pending int

	probePause time.Duration
	probeDue   time.Time
	probing    bool
}

// answered believes a quicker answer at once, since a new connection or a busy moment only ever adds time.
func (l *link) answered(took time.Duration) {
	if took = max(took, 1); l.latency == 0 || took < l.latency {
		l.latency = took
	} else {
		l.latency += (took - l.latency) / 4
	}
}

// read notes a read, which may have been given up.
func (l *link) read(bytes int64, took time.Duration) {
	if bytes == 0 && took <= 2*l.latency {
		return // It was given up too soon to tell anything.
	}
	l.bytes, l.seconds = decay*l.bytes+float64(bytes), decay*l.seconds+max(took-l.latency, took/4).Seconds()
}

func (l *link) measured() bool { return l.seconds > 0 }

func (l *link) speed() float64 {
	if !l.measured() {
		return 0
	}
	return l.bytes / l.seconds
}

// estimate returns how long so many objects would take, behind those that are pending. With no read measured, it has only the latency.
func (l *link) estimate(objects int, largest int64) time.Duration {
	each := l.latency.Seconds()
	if l.measured() {
		each += float64(largest) / max(l.speed(), 1)
	}
	waves := math.Ceil(float64(l.pending+objects) / parallelReads)
	return time.Duration(min(waves*each, 1e9) * float64(time.Second))
}

// startProbe reports whether one is due.
func (l *link) startProbe() bool {
	if l.probing || time.Now().Before(l.probeDue) {
		return false
	}
	l.probing = true
	return true
}

// endProbe replaces what was measured, if the probe got an answer or ran out of time.
func (l *link) endProbe(bytes int64, took time.Duration, counts bool) {
	l.probePause = min(max(2*l.probePause, firstProbePause), lastProbePause)
	l.probing, l.probeDue = false, time.Now().Add(l.probePause)
	if counts {
		l.bytes, l.seconds = 0, 0
		l.read(bytes, took)
	}
}

func (l *link) served() { l.probePause, l.probeDue = 0, time.Time{} }
