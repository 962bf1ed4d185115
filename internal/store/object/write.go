package object

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

const (
	// maxQueued bounds the reused prefixes that wait. Beyond it, one is queued when it is next hit.
	maxQueued = 4096
	// parallelWrites bounds the objects that a drain writes at once, and backgroundWrites those of reused prefixes.
	parallelWrites, backgroundWrites = 16, 4
	// bufferBytes bounds the copies that are being written. A larger object goes alone.
	bufferBytes = 128 << 20
	// An object is tried so many times, with a pause that starts at firstWritePause and doubles.
	writeTries      = 3
	firstWritePause = 100 * time.Millisecond
	// lastWritePause bounds the pause after a prefix that could not be written.
	lastWritePause = 30 * time.Second
	// drainYield bounds the wait of each of a drain's objects for live fetches, which on a busy store never all end.
	drainYield = 50 * time.Millisecond
	// newsTime is kept back from a drain's grace for its last news, unless that is over a quarter of it.
	newsTime = time.Second
)

// Reused implements store.Source.
func (t *Tier) Reused(space store.Space, keys []store.Key) {
	prefix := store.Prefix{Space: space, Tip: keys[len(keys)-1]}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.folders[space] == nil || t.queued[prefix] || t.copying.Err() != nil {
		return
	}
	select {
	case t.queue <- prefix:
		t.queued[prefix] = true
	default:
		t.counts.Dropped++
	}
}

// copyReused writes the queued prefixes. They hold no blocks meanwhile, so one that is evicted first is not written.
func (t *Tier) copyReused() {
	for rest := time.Duration(0); pause.For(t.copying, rest); {
		var prefix store.Prefix
		select {
		case prefix = <-t.queue:
		case <-t.copying.Done():
			return
		}
		for !t.writable(prefix.Space) && pause.For(t.copying, firstWritePause) {
		}
		// Objects that are on their way outlast the start of a drain, which would only begin them again.
		w := t.newWriter(t.ctx, backgroundWrites, false)
		w.write(t.copying, prefix)
		if w.group.Wait() == nil {
			rest = 0
		} else {
			rest = min(max(2*rest, firstWritePause), lastWritePause)
		}
		t.mu.Lock()
		delete(t.queued, prefix)
		t.mu.Unlock()
	}
}

// writable reports whether the bucket answers, and it is known what a space has there, or cannot be.
func (t *Tier) writable(space store.Space) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.folders[space]
	return f == nil || t.problems[reaching].text == "" && (f.listed || t.problems[listing].text != "")
}

// Drain implements store.Source. It gives up once an object cannot be written, or the bucket does not answer.
func (t *Tier) Drain(ctx context.Context) {
	t.stopCopying()
	sending, cancel := context.WithCancel(ctx)
	defer cancel()
	if deadline, ok := ctx.Deadline(); ok {
		defer time.AfterFunc(time.Until(deadline)-min(newsTime, time.Until(deadline)/4), cancel).Stop()
	}
	// Conversations move to other machines while the drain goes on, so their stores hear of it as it does.
	var reporter errgroup.Group
	reporting, stopReports := context.WithCancel(sending)
	reporter.Go(func() error {
		for pause.For(reporting, t.pollPause) {
			t.mu.Lock()
			down := t.problems[reaching].text != ""
			t.mu.Unlock()
			if down {
				cancel()
			}
			t.publish(sending)
		}
		return nil
	})

	var written int64
	var err error
	// Engines may store more meanwhile, so it goes on until a round finds nothing to do.
	for busy := true; busy && err == nil && sending.Err() == nil; {
		w := t.newWriter(sending, parallelWrites, true)
		for _, prefix := range t.store.Sole() {
			if !w.write(sending, prefix) {
				break
			}
		}
		err = w.group.Wait()
		written += w.written.Load()
		busy = w.written.Load() > 0 || w.overtaken && pause.For(sending, drainYield)
	}
	complete := err == nil && sending.Err() == nil
	stopReports()
	_ = reporter.Wait() // A report that was cut off could still land, and replace the last.
	if status, _ := t.Status(); written == 0 && status.Problem != "" {
		t.log.Warn("nothing was written to the S3 tier before stopping", "problem", status.Problem)
		return
	}
	t.publish(ctx)
	if complete {
		t.log.Info("drained to the S3 tier", "objects", written)
	} else {
		t.log.Warn("not everything was written to the S3 tier before stopping", "objects", written, "error", cmp.Or(ctx.Err(), err))
	}
}

// publish writes the news of each folder that has more.
func (t *Tier) publish(ctx context.Context) {
	fresh := map[*folder][]byte{}
	t.mu.Lock()
	for _, f := range t.folders {
		if len(f.news) > f.published {
			fresh[f] = f.news // It is only appended to.
		}
	}
	t.mu.Unlock()
	for f, news := range fresh {
		if t.bucket.put(ctx, folderOf(f.space)+newsName, news) == nil { // If not, a listing finds the objects.
			t.mu.Lock()
			f.published = len(news)
			t.mu.Unlock()
		}
	}
}

// A writer writes objects in parallel, until one fails.
type writer struct {
	*Tier
	group    *errgroup.Group
	sending  context.Context
	draining bool
	written  atomic.Int64
	// overtaken says that it has passed over an object which was being written, and might yet fail.
	overtaken bool
}

func (t *Tier) newWriter(ctx context.Context, parallel int, draining bool) *writer {
	w := &writer{Tier: t, draining: draining}
	w.group, w.sending = errgroup.WithContext(ctx)
	w.group.SetLimit(parallel)
	return w
}

// write starts on those objects of a prefix that the bucket lacks, from its first, and reports whether to go on.
func (w *writer) write(ctx context.Context, prefix store.Prefix) bool {
	w.mu.Lock()
	f := w.folders[prefix.Space]
	w.mu.Unlock()
	if f == nil {
		return true // No engine of this run would look for it.
	}
	chain := w.store.Chain(prefix)
	for _, s := range cut(f.space, len(chain)) {
		if ctx.Err() != nil || w.sending.Err() != nil {
			return false
		}
		key := chain[s.end-1].Key
		if !w.claim(f, key) {
			continue
		}
		w.yield(ctx)
		w.group.Go(func() error {
			sent, err := w.send(f, s, chain[s.first:s.end])
			w.settle(f, key, sent, err)
			return err
		})
	}
	return ctx.Err() == nil && w.sending.Err() == nil
}

func (w *writer) claim(f *folder, key store.Key) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.overtaken = w.overtaken || f.writing[key]
	if f.writing[key] || !f.wanted(key) {
		return false
	}
	f.writing[key] = true
	return true
}

func (w *writer) yield(ctx context.Context) {
	if w.draining {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, drainYield)
		defer cancel()
	}
	for _, await := range w.lulls {
		await(ctx)
	}
}

// send returns the bytes that it wrote, which are none if a block has gone.
// It writes a copy, so that a slow bucket holds no block in the host tier.
func (w *writer) send(f *folder, s span, entries []store.Entry) (sent int, err error) {
	weight := min(objectSize(f.space, s.blocks()), bufferBytes)
	if err := w.buffers.Acquire(w.sending, weight); err != nil {
		return 0, err
	}
	defer w.buffers.Release(weight)
	keys := make([]store.Key, len(entries))
	for i, e := range entries {
		keys[i] = e.Key
	}
	var data []byte
	loan := w.store.Lend(f.space, keys)
	if len(loan.Blocks) == len(keys) {
		data = encode(f.space, s, entries, loan.Blocks)
	}
	if loan.Return(); data == nil {
		return 0, nil
	}
	for try := range writeTries {
		if try > 0 && !pause.For(w.sending, firstWritePause<<(try-1)) {
			break
		}
		if err = w.bucket.put(w.sending, nameOf(f.space, keys[len(keys)-1]), data); err == nil {
			return len(data), nil
		}
	}
	return 0, err
}

func (w *writer) settle(f *folder, key store.Key, sent int, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(f.writing, key)
	if errors.Is(err, errGone) {
		err = errors.New("the server answers HTTP 404")
	}
	if sent > 0 || err != nil && w.sending.Err() == nil {
		w.report(writing, err)
	}
	if sent == 0 {
		return
	}
	f.written(key)
	w.written.Add(1)
	w.counts.WrittenObjects++
	w.counts.WrittenBytes += int64(sent)
	if w.copying.Err() != nil && len(f.news) < maxNews*len(key) {
		f.news = append(f.news, key[:]...)
	}
}
