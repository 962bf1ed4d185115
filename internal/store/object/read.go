package object

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
)

const (
	// parallelReads bounds the objects that are read at once, for all lookups.
	parallelReads = 32
	// A read must take at most this share of the time that it saves, since its blocks have yet to be copied to the device.
	readShare = 0.8
	// blindWorth is what blocks are worth to an engine that does not know how fast it computes. Await waits no longer.
	blindWorth = time.Second
	// firstRead is the most that a read is expected to take beyond what is known, while no speed has been measured.
	firstRead = 500 * time.Millisecond
	// keepTime is how long blocks that have come stay held for their lookup.
	keepTime = time.Second
	// A lookup that comes this soon after its space's first engine may wait for the first listing, for at most listingWait.
	firstMoments, listingWait = 2 * time.Second, 250 * time.Millisecond
	// probeTimeout and probeBytes bound a probe.
	probeTimeout = 5 * time.Second
	probeBytes   = objectBytes
)

// A fetch brings the objects that one lookup lacks.
type fetch struct {
	*Tier
	folder  *folder
	miss    store.Miss
	started time.Time
	spans   []span
	// expected is how long they should take.
	expected time.Duration
	// pending is its part of the link's. The tier's mu guards it.
	pending int
}

// Missed implements store.Source.
func (t *Tier) Missed(miss store.Miss) {
	t.mu.Lock()
	f := &fetch{Tier: t, folder: t.folders[miss.Space], miss: miss, started: time.Now()}
	usable := f.folder != nil && t.problems[reaching].text == ""
	early := usable && !f.folder.listed && t.problems[listing].text == "" && time.Since(f.folder.opened) < firstMoments
	planned := usable && !early && f.plan()
	t.mu.Unlock()
	if !planned && !early {
		return
	}
	worth := f.worth(len(miss.Keys))
	ctx, cancel := context.WithTimeout(t.ctx, worth)
	arrival, err := t.store.Expect(ctx, store.Want{Space: miss.Space, Live: true, Keep: time.Now().Add(worth + keepTime)})
	if err != nil {
		cancel()
		f.ended(false)
		return
	}
	if planned {
		f.announce(arrival)
	}
	t.tasks.Go(func() {
		defer cancel()
		if planned || f.planOnceListed(arrival) {
			f.bring(arrival)
		}
		_, whole := arrival.End()
		f.ended(whole)
	})
}

// worth returns how long the engine would take over the blocks that it lacks, of the prompt's first so many.
func (f *fetch) worth(blocks int) time.Duration {
	lacking := blocks - max(f.miss.Stored, f.miss.OnDevice)
	if lacking > 0 && f.miss.PerBlock == 0 {
		return blindWorth
	}
	return time.Duration(max(lacking, 0)) * f.miss.PerBlock
}

// plan chooses the longest run of objects that beats computing, and reports whether there is one. The caller holds mu.
func (f *fetch) plan() bool {
	spans := cover(f.miss.Space, f.miss.Keys, f.miss.Stored, f.folder.readable)
	if len(spans) == 0 || f.worth(spans[len(spans)-1].end) == 0 {
		return false
	}
	largest := objectSize(f.miss.Space, spans[0].blocks())
	for n := len(spans); n > 0; n-- {
		worth, expected := f.worth(spans[n-1].end), f.link.estimate(n, largest)
		if expected < time.Duration(readShare*float64(worth)) {
			if !f.link.measured() {
				expected = max(expected, min(worth/2, firstRead)) // This read is the measurement.
			}
			f.spans, f.expected, f.pending = spans[:n], expected, n
			f.link.pending += n
			return true
		}
	}
	f.counts.Declined++
	if f.link.pending == 0 && f.link.measured() && f.link.startProbe() {
		f.tasks.Go(func() { f.probe(spans[0]) })
	}
	return false
}

func (f *fetch) planOnceListed(arrival *store.Arrival) bool {
	select {
	case <-f.folder.tried:
	case <-time.After(min(listingWait, f.worth(len(f.miss.Keys))/4)):
	case <-arrival.Context().Done():
		return false
	}
	f.mu.Lock()
	planned := f.plan()
	f.mu.Unlock()
	if planned {
		f.announce(arrival)
	}
	return planned
}

func (f *fetch) announce(arrival *store.Arrival) {
	arrival.Promise(f.expected)
	arrival.Name(f.miss.Keys[:f.spans[len(f.spans)-1].end], 0)
}

func (f *fetch) ended(whole bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.link.pending -= f.pending
	switch {
	case whole:
		f.counts.Complete++
		f.link.served()
	case len(f.spans) > 0:
		f.counts.Incomplete++
	}
}

// bring reads the objects in parallel. Each block is a batch of its own, so that it is committed as soon as those
// before it are. An object gets its reader before any memory, so no memory waits for a reader that waits for memory.
func (f *fetch) bring(arrival *store.Arrival) {
	var readers sync.WaitGroup
	defer readers.Wait()
	var batch *store.Batch
	defer func() {
		if batch != nil {
			batch.Done(nil)
		}
	}()
	for _, s := range f.spans {
		select {
		case f.readers <- struct{}{}:
		case <-arrival.Context().Done():
			return
		}
		batches := make(chan *store.Batch, s.blocks())
		readers.Go(func() {
			defer func() { <-f.readers }()
			f.read(arrival.Context(), s, batches)
		})
		for at := s.first; at < s.end; {
			if batch == nil {
				batch, _ = arrival.Reserve(1) // Whatever stops it, the blocks so far are kept.
			}
			if batch == nil || batch.First < at { // The first objects' blocks may have been evicted since the plan.
				close(batches)
				return
			}
			if at = batch.First + 1; at <= s.end {
				batches <- batch
				batch = nil
			}
		}
		close(batches)
	}
}

// read fills the batches of one object, and is done with each.
func (f *fetch) read(ctx context.Context, s span, batches <-chan *store.Batch) {
	var (
		body    meter
		object  *decoder
		blocks  int64
		failure error
		overdue bool
	)
	for batch := range batches {
		if failure != nil {
			batch.Done(nil)
			continue
		}
		if object == nil {
			if failure = body.open(ctx, f.bucket, f.name(s)); failure == nil {
				object, failure = decode(&body, body.size, f.miss.Space, s, f.miss.Keys)
			}
		}
		var entry store.Entry
		if failure == nil {
			entry, failure = object.read(batch.First, batch.Buffers[0])
		}
		if failure == nil {
			blocks++
			batch.Done([]store.Entry{entry})
			continue
		}
		// A read that another object's fault has stopped says nothing of the speed.
		overdue = ctx.Err() != nil && !errors.Is(context.Cause(ctx), store.ErrIncomplete)
		f.judge(ctx, s, failure)
		batch.Done(nil)
	}
	if body.ReadCloser != nil {
		body.Close()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pending, f.link.pending = f.pending-1, f.link.pending-1
	f.counts.ReadBlocks, f.counts.ReadBytes = f.counts.ReadBlocks+blocks, f.counts.ReadBytes+body.bytes
	if body.took > 0 && (failure == nil || overdue) {
		f.link.read(body.bytes, body.took)
	}
}

func (f *fetch) name(s span) string { return nameOf(f.miss.Space, f.miss.Keys[s.end-1]) }

// judge keeps a failed read from being repeated. A shunned object counts as absent, and so is written anew once its blocks are reused.
func (f *fetch) judge(ctx context.Context, s span, failure error) {
	key := f.miss.Keys[s.end-1]
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case errors.Is(failure, errGone):
		f.folder.forget(key)
	case errors.Is(failure, errVersion):
		f.folder.strike(key, maxStrikes, true)
		f.damaged(s, failure)
	case errors.Is(failure, errDamaged):
		f.folder.strike(key, maxStrikes, false)
		f.damaged(s, failure)
		f.tasks.Go(func() { _ = f.bucket.remove(f.ctx, f.name(s)) }) // It spares other stores, but we may lack the right.
	case ctx.Err() == nil:
		f.folder.strike(key, 1, false)
		f.report(reaching, failure)
	}
}

func (f *fetch) damaged(s span, failure error) {
	f.counts.Damaged++
	if time.Since(f.warnedOfDamage) > time.Minute {
		f.warnedOfDamage = time.Now()
		f.log.Warn("an object of the S3 tier cannot be used, and its blocks are computed again", "object", f.name(s), "error", failure)
	}
}

// probe measures the bucket with an object that no one waits for.
func (f *fetch) probe(s span) {
	ctx, cancel := context.WithTimeout(f.ctx, probeTimeout)
	defer cancel()
	var body meter
	err := body.open(ctx, f.bucket, f.name(s))
	if err == nil {
		defer body.Close()
		_, err = io.Copy(io.Discard, io.LimitReader(&body, probeBytes))
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.counts.ReadBytes += body.bytes
	f.link.endProbe(body.bytes, body.took, err == nil || ctx.Err() != nil)
}

// A meter is a download that counts its bytes, and the time spent waiting for them.
type meter struct {
	download
	bytes int64
	took  time.Duration
}

// open tries twice, since S3 fails a request now and then, and one gap ends a prefix.
func (m *meter) open(ctx context.Context, b *bucket, name string) (err error) {
	start := time.Now()
	m.download, err = b.get(ctx, name, "")
	if err != nil && !errors.Is(err, errGone) && ctx.Err() == nil {
		m.download, err = b.get(ctx, name, "")
	}
	m.took = time.Since(start)
	return err
}

func (m *meter) Read(p []byte) (int, error) {
	start := time.Now()
	n, err := m.download.Read(p)
	m.bytes, m.took = m.bytes+int64(n), m.took+time.Since(start)
	if err != nil && !errors.Is(err, io.EOF) {
		err = errCutOff
	}
	return n, err
}
