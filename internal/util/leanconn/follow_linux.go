package leanconn

import (
	"fmt"
	"net"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"
)

// maxReads bounds the reads of one step. A connection that has more to give goes back to its own goroutine.
const maxReads = 16

// Follow calls step once, and again whenever bytes arrive on from. The later calls run on a goroutine that serves
// many connections, so step must be brief. It reads until it gets ErrNotReady, and writes never wait either:
// what a socket has no room for is kept, and no more is read.
//
// Follow returns, and the connections are ordinary again, when step returns false, or at until unless that is zero,
// or when anything happens that step could miss: a close at either end of from, a change or the passing of its read
// deadline, or a full socket. It may also return for no reason, so the caller goes on with reads that wait.
//
// Waited says that it had to wait for a full socket to take what was kept. If that fails, the socket is closed.
func Follow(from, to net.Conn, until time.Time, step func() bool) (waited bool, err error) {
	source, _ := from.(*conn)
	sink, _ := to.(*conn)
	if source == nil || sink == nil {
		return false, nil
	}
	f := &follower{step: step, recalled: make(chan struct{})}
	source.watcher.Store(f)
	source.reading.forbidWaits(f)
	source.writing.forbidWaits(f) // TLS may write in order to read.
	sink.writing.forbidWaits(f)

	f.serve()
	f.await(source, until)

	source.watcher.Store(nil)
	source.reading.forbidWaits(nil)
	_, _ = source.flush() // If it fails, so does the next read.
	waited, err = sink.flush()
	if f.panicked != "" {
		panic(f.panicked)
	}
	return waited, err
}

func (c *call) forbidWaits(f *follower) {
	c.Lock()
	defer c.Unlock()
	c.follower = f
}

// flush lets writes wait again, and sends the backlog.
func (c *conn) flush() (waited bool, err error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	backlog := c.backlog
	c.writing.follower, c.backlog = nil, nil
	if backlog == nil {
		return false, nil
	}
	if _, err = c.write(backlog); err != nil {
		c.Close() // The writer was told that these bytes had gone, so none may follow the gap.
	}
	return true, err
}

// A follower is one call of Follow.
type follower struct {
	over     atomic.Bool
	recalled chan struct{} // Closed once it is over.

	// mu is held during a step.
	mu    sync.Mutex
	step  func() bool
	reads int
	// drained says that the last read left the socket empty, so that whatever comes later brings another step.
	drained  bool
	panicked string
}

// recall ends Follow, after the step that is under way. It never waits.
func (f *follower) recall() {
	if !f.over.Swap(true) {
		close(f.recalled)
	}
}

func (f *follower) mayRead() bool {
	f.reads++
	if f.reads > maxReads && !f.drained {
		f.recall()
	}
	return !f.drained && !f.over.Load()
}

// serve takes a step. A panic belongs to the caller of Follow, and not to the other connections.
func (f *follower) serve() {
	f.mu.Lock()
	defer func() {
		if cause := recover(); cause != nil {
			f.panicked = fmt.Sprintf("%v\n%s", cause, debug.Stack())
			f.recall()
		}
		f.mu.Unlock()
	}()
	f.reads, f.drained = 0, false
	if !f.over.Load() && !f.step() {
		f.recall()
	}
}

// await has a loop serve the follower until it is over.
func (f *follower) await(source *conn, until time.Time) {
	source.mu.Lock()
	if deadline := source.readDeadline; !deadline.IsZero() && (until.IsZero() || deadline.Before(until)) {
		until = deadline
	}
	source.mu.Unlock()
	if f.over.Load() {
		return
	}
	if !until.IsZero() {
		defer time.AfterFunc(time.Until(until), f.recall).Stop()
	}
	leave, err := join(source.raw, f)
	if err != nil {
		return
	}
	<-f.recalled
	leave()
	f.mu.Lock() // The last step has ended once this is free.
	defer f.mu.Unlock()
}
