package index

import (
	"sync"
	"sync/atomic"
)

// A spinLock is a lock for many readers and one writer, which retries for some microseconds
// before it sleeps. It is held for far less time than it takes to wake a thread. Writers must
// exclude each other by other means, and a reader must not take it twice.
//
// A sync.RWMutex gives itself to readers that are still asleep. The writer's next turn then has
// to wait for them, and sleeps too, and the two go on waking each other for every turn. Here a
// reader takes the lock only when it runs.
type spinLock struct {
	state atomic.Int32 // the readers, less writing while the writer holds the lock or waits for it
	// spinners counts the readers that wait awake, and sleepers everyone who waits asleep.
	spinners, sleepers atomic.Int32

	mu    sync.Mutex
	freed sync.Cond
}

const (
	writing = 1 << 30
	spins   = 1 << 14
)

func (l *spinLock) Lock() {
	spin(func() bool { return l.spinners.Load() == 0 }) // They go first, or a busy writer would starve them.
	if l.state.Add(-writing) == -writing {
		return
	}
	if alone := func() bool { return l.state.Load() == -writing }; !spin(alone) {
		l.sleep(alone)
	}
}

func (l *spinLock) Unlock() {
	l.state.Add(writing)
	l.wake()
}

func (l *spinLock) RLock() {
	for !l.tryRLock() {
		l.spinners.Add(1)
		locked := spin(l.tryRLock)
		if l.spinners.Add(-1); locked {
			return
		}
		l.sleep(func() bool { return l.state.Load() >= 0 })
	}
}

func (l *spinLock) tryRLock() bool {
	readers := l.state.Load()
	return readers >= 0 && l.state.CompareAndSwap(readers, readers+1)
}

func (l *spinLock) RUnlock() {
	if l.state.Add(-1) == -writing {
		l.wake()
	}
}

// spin reports whether done comes true soon.
func spin(done func() bool) bool {
	for range spins {
		if done() {
			return true
		}
	}
	return false
}

// sleep returns once done is true. Whoever makes it so must call wake.
func (l *spinLock) sleep(done func() bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.freed.L == nil {
		l.freed.L = &l.mu
	}
	for l.sleepers.Add(1); !done(); {
		l.freed.Wait()
	}
	l.sleepers.Add(-1)
}

func (l *spinLock) wake() {
	if l.sleepers.Load() > 0 {
		l.mu.Lock()
		l.freed.Broadcast()
		l.mu.Unlock()
	}
}
