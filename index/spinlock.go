package index

import "sync"

// A spinLock is a sync.RWMutex that retries for some microseconds before it
// sleeps. It is held for far less time than it takes to wake a thread.
type spinLock struct{ sync.RWMutex }

const spins = 4096

func (l *spinLock) Lock() {
	for range spins {
		if l.TryLock() {
			return
		}
	}
	l.RWMutex.Lock()
}

func (l *spinLock) RLock() {
	for range spins {
		if l.TryRLock() {
			return
		}
	}
	l.RWMutex.RLock()
}
