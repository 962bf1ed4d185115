// Package follow brings a store's host and disk blocks to a router's or an agent's index, and its
// reports with them. It takes hints to prefetch the other way.
package follow

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

const firstRetry, lastRetry = 20 * time.Millisecond, time.Second

// maxHints bounds the hints that wait for a store which does not read.
const maxHints = 256

// A Follower tells an index which of a store's blocks one engine can load.
// Every connection begins with all that the store holds, so nothing is ever
// replayed. It touches the host and disk tiers alone, and empties them while
// the store is away. A nil Follower does nothing.
type Follower struct {
	spec   engine.Spec
	worker kv.WorkerID
	apply  func([]kv.Event)
	log    *slog.Logger
	report func(gauge.Store)
	hints  Hints

	served  atomic.Pointer[served]
	restart atomic.Pointer[context.CancelFunc]
	conn    atomic.Pointer[net.Conn] // Nil while the store is away.

	reported bool     // The store has made a report since it was last away.
	ranks    []uint32 // Those that the index has been told about.
	events   []kv.Event
	blocks   []kv.EngineHash
	hashes   []kv.LocalHash
}

// served is what is known of the worker.
type served struct {
	model string
	ranks uint32
}

// New returns a follower of the store that spec names, or nil if it names none.
// Each call of apply has one rank's events, with no ids, in slices that are
// reused. The calls may overlap those of the engine's own stream.
func New(spec engine.Spec, worker kv.WorkerID, apply func([]kv.Event), log *slog.Logger) *Follower {
	if spec.Store == "" {
		return nil
	}
	log = cmp.Or(log, slog.New(slog.DiscardHandler)).With("store", spec.Store)
	f := &Follower{spec: spec, worker: worker, apply: apply, log: log, report: func(gauge.Store) {}, hints: NewHints(maxHints)}
	f.Describe("", 1)
	return f
}

// OnReport has report called with each of the store's reports, whose slices it may
// keep, and with the zero value when the store has gone. Call it before Run.
func (f *Follower) OnReport(report func(gauge.Store)) {
	if f != nil {
		f.report = report
	}
}

// Prefetch passes a hint to the store, as Hints.Put does. It is lost if the store is away.
func (f *Follower) Prefetch(hint gauge.Prefetch) (gone <-chan struct{}) {
	if f == nil {
		return nil
	}
	return f.hints.Put(hint, f.send)
}

// send blocks for as long as the store neither reads nor closes the connection.
func (f *Follower) send(hint gauge.Prefetch) {
	body, err := json.Marshal(hint)
	if conn := f.conn.Load(); conn != nil && err == nil {
		_, _ = (*conn).Write(wire.Frame{Type: wire.Prefetch, Body: body}.Encode()) // The reader finds any failure too.
	}
}

// Describe is Resync for a worker that now has this model and so many ranks.
func (f *Follower) Describe(model string, ranks int) {
	if f != nil {
		f.served.Store(&served{model, uint32(max(ranks, 1))})
		f.Resync()
	}
}

// Resync announces everything again. Call it after the index has forgotten any
// of the worker's blocks. It does not wait.
func (f *Follower) Resync() {
	if f == nil {
		return
	}
	if restart := f.restart.Load(); restart != nil {
		(*restart)()
	}
}

// Run follows the store, reconnecting as needed, until ctx ends. It is called once.
func (f *Follower) Run(ctx context.Context) {
	if f == nil {
		return
	}
	var sending sync.WaitGroup
	sending.Go(func() { f.hints.Run(ctx) })
	defer sending.Wait()
	defer f.retract()
	for delay, warned := firstRetry, false; ctx.Err() == nil; delay = min(2*delay, lastRetry) {
		attempt, stop := context.WithCancel(ctx)
		f.restart.Store(&stop)
		answered, err := f.follow(attempt)
		f.forget()
		if attempt.Err() == nil { // A Resync leaves the report standing.
			f.retract()
		}
		if answered {
			delay, warned = firstRetry, false
		}
		if attempt.Err() == nil && !warned {
			warned = true
			f.log.Warn("the store does not answer, so its blocks earn no credit in routing; still trying", "error", err)
		}
		select {
		case <-attempt.Done():
		case <-time.After(delay):
		}
		stop()
	}
}

// follow reads one connection until it fails.
func (f *Follower) follow(ctx context.Context) (answered bool, err error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", f.spec.Store)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	frame := wire.Frame{Type: wire.Watch}
	worker := wire.Engine{Worker: f.spec.ID, URL: f.spec.URL, Model: f.served.Load().model}
	frame.Body, err = json.Marshal(wire.Greeting{Version: wire.Version, Engine: worker})
	if err != nil {
		return false, err
	}
	if _, err := conn.Write(frame.Encode()); err != nil {
		return false, err
	}
	f.conn.Store(&conn)
	defer f.conn.Store(nil)
	for reader := bufio.NewReader(conn); ; answered = true {
		if err := frame.Read(reader, wire.MaxBody); err != nil {
			return answered, err
		}
		if err := f.handle(frame); err != nil {
			return answered, err
		}
	}
}

func (f *Follower) handle(frame wire.Frame) error {
	switch frame.Type {
	case wire.Error:
		return fmt.Errorf("the store refused: %.200q", frame.Body)
	case wire.Watch:
		var view wire.View
		if err := json.Unmarshal(frame.Body, &view); err != nil {
			return err
		}
		f.forget()
		// A server that has only some of a deployment's ranks numbers its own from 0.
		for _, rank := range view.Ranks {
			f.ranks = append(f.ranks, rank%f.served.Load().ranks)
		}
		f.ranks = slices.Compact(slices.Sorted(slices.Values(f.ranks)))
	case wire.Speeds:
		store, err := gauge.ParseStore(frame.Body)
		if err != nil {
			return err
		}
		f.reported = true
		f.report(store)
	case wire.Changes:
		if err := f.decode(frame.Body); err != nil {
			return err
		}
		f.publish(f.events)
	}
	return nil
}

// decode turns changes into f.events, with neighbours joined into runs. A
// block's sequence hash stands in for an engine's hash.
func (f *Follower) decode(body []byte) error {
	n := len(body) / wire.ChangeSize
	f.events, f.blocks, f.hashes = f.events[:0], slices.Grow(f.blocks[:0], n), slices.Grow(f.hashes[:0], n)
	start := 0
	for b := range slices.Chunk(body, wire.ChangeSize) {
		c, err := wire.DecodeChange(b)
		if err != nil {
			return err
		}
		e := kv.Event{Kind: kv.Stored, Tier: c.Tier, HasParent: c.HasParent, Parent: kv.EngineHash(c.Parent)}
		if c.Removed {
			e = kv.Event{Kind: kv.Removed, Tier: c.Tier}
		}
		if len(f.events) == 0 || !continues(&f.events[len(f.events)-1], &e) {
			f.events, start = append(f.events, e), len(f.blocks)
		}
		f.blocks, f.hashes = append(f.blocks, kv.EngineHash(c.Sequence)), append(f.hashes, c.Local)
		last := &f.events[len(f.events)-1]
		last.Blocks = f.blocks[start:]
		if !c.Removed {
			last.Hashes = f.hashes[start:]
		}
	}
	return nil
}

func continues(last, next *kv.Event) bool {
	return last.Kind == next.Kind && last.Tier == next.Tier &&
		(next.Kind == kv.Removed || next.HasParent && next.Parent == last.Blocks[len(last.Blocks)-1])
}

func (f *Follower) publish(events []kv.Event) {
	for _, rank := range f.ranks {
		for i := range events {
			events[i].Source = kv.Source{Worker: f.worker, Rank: rank}
		}
		f.apply(events)
	}
}

// retract says that the store has gone, if anything was said of it.
func (f *Follower) retract() {
	if f.reported {
		f.reported = false
		f.report(gauge.Store{})
	}
}

// forget takes back all that was announced.
func (f *Follower) forget() {
	f.publish([]kv.Event{{Kind: kv.Cleared, Tier: kv.Host}, {Kind: kv.Cleared, Tier: kv.Disk}})
	f.ranks = nil
}
