package peer

import (
	"cmp"
	"context"
	"math"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

// A probe moves bytes as a fetch does, with no allocation and over as many connections. One that
// read low would be self-fulfilling: routers would ask for no fetch, and so none would correct it.
const (
	// It grows from minProbe bytes to maxProbe, or until a round takes probeTime, which a busy machine alone seldom causes.
	minProbe  = 16 << 10
	probeTime = 100 * time.Millisecond
	// A round that is quicker than that is tried probeTries times in all.
	probeTries = 3
)

// zeros is what a probe carries. Nothing writes to it.
var zeros [groupBytes]byte

// probe measures the link afresh. A node probes one link at a time, so that they do not slow each other.
func (l *link) probe() error {
	n := l.node
	if !acquire(n.life, n.probing) {
		return n.life.Err()
	}
	defer func() { <-n.probing }()
	ctx, cancel := context.WithTimeout(n.life, n.config.Patience)
	defer cancel()
	var size int
	var latency, took time.Duration
	err := l.use(ctx, func(c *conn) (err error) {
		if latency, err = c.quickest(0, probeTries); err == nil {
			size, took, err = c.grow(cmp.Or(n.config.ProbeBytes, maxProbe))
		}
		return err
	})
	if err != nil {
		return err
	}
	seconds := max(took-latency, took/4).Seconds()
	speed := float64(size) / seconds
	if lanes := lanesFor(speed); lanes > 1 {
		speed = max(speed, l.probeLanes(ctx, lanes, size))
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	l.problem, l.doubted, l.latency = "", false, latency
	l.bytes, l.seconds, l.measuredAt = speed*seconds, seconds, time.Now()
	l.best = max(0.9*l.best, speed)
	return nil
}

// probeLanes returns the bytes a second of several connections together, or 0 if one fails. The first round opens them.
func (l *link) probeLanes(ctx context.Context, lanes, size int) (speed float64) {
	for range probeTries {
		var round errgroup.Group
		start := time.Now()
		for range lanes {
			round.Go(func() error { return l.use(ctx, func(c *conn) error { return c.probe(size) }) })
		}
		if round.Wait() != nil {
			return 0
		}
		speed = max(speed, float64(lanes*size)/max(time.Since(start), time.Microsecond).Seconds())
	}
	return speed
}

// grow returns the size of a probe's last round, and the shortest time of a few tries at it.
func (c *conn) grow(limit int) (size int, took time.Duration, err error) {
	for size = minProbe; ; size *= 4 {
		if took, err = c.quickest(size, 1); err != nil {
			return 0, 0, err
		}
		if took >= probeTime || size >= limit {
			tries := probeTries - 1
			if took >= probeTime {
				tries = 1
			}
			again, err := c.quickest(size, tries)
			return size, min(took, again), err
		}
	}
}

func (c *conn) quickest(size, tries int) (time.Duration, error) {
	least := time.Duration(math.MaxInt64)
	for range tries {
		start := time.Now()
		if err := c.probe(size); err != nil {
			return 0, err
		}
		least = min(least, max(time.Since(start), time.Microsecond))
	}
	return least, nil
}

// probe asks for so many bytes, and reads them.
func (c *conn) probe(size int) error {
	if _, err := c.call(kindProbe, le.AppendUint32(nil, uint32(size)), 0); err != nil {
		return err
	}
	sink := sinks.Get().(*[groupBytes]byte)
	defer sinks.Put(sink)
	for ; size > 0; size -= groupBytes {
		if _, err := c.fill([][]byte{sink[:min(size, groupBytes)]}); err != nil {
			return err
		}
	}
	return nil
}

var sinks = sync.Pool{New: func() any { return new([groupBytes]byte) }}

// answerProbe sends an empty reply, and then the bytes.
func (c *conn) answerProbe(size int) error {
	err := c.send(kindProbe, nil)
	for ; size > 0 && err == nil; size -= groupBytes {
		_, err = c.Write(zeros[:min(size, groupBytes)])
	}
	return err
}
