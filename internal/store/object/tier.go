// Package object is the store's S3 tier. It writes reused and drained prefixes
// to a bucket, and reads them back for a lookup when that beats computing them.
package object

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/stoker-llm/stoker/internal/store"
)

// A Tier is a store.Source. It is safe for concurrent use.
type Tier struct {
	store  *store.Store
	bucket *bucket
	log    *slog.Logger
	lulls  []func(context.Context)
	// These two are the constants, except in tests.
	pollPause, listingShare time.Duration

	ctx   context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup

	readers chan struct{} // One token for each object being read.
	buffers *semaphore.Weighted
	queue   chan store.Prefix
	// copying ends when a drain takes over from the writing of reused prefixes.
	copying     context.Context
	stopCopying context.CancelFunc

	// mu guards the rest, and the folders. It is never held during a call of the store.
	mu       sync.Mutex
	folders  map[store.Space]*folder
	queued   map[store.Prefix]bool
	link     link
	problems [activities]problem
	counts   Counts

	warnedOfDamage time.Time
}

// New returns a tier that makes no request until Start.
func New(location Location, log *slog.Logger) (*Tier, error) {
	ctx, stop := context.WithCancel(context.Background())
	b, err := openBucket(ctx, location)
	if err != nil {
		stop()
		return nil, err
	}
	t := &Tier{
		ctx: ctx, stop: stop, bucket: b, log: log.With("s3", location.String()), pollPause: pollPause, listingShare: listingShare,
		readers: make(chan struct{}, parallelReads), buffers: semaphore.NewWeighted(bufferBytes), queue: make(chan store.Prefix, maxQueued),
		folders: map[store.Space]*folder{}, queued: map[store.Prefix]bool{},
	}
	t.copying, t.stopCopying = context.WithCancel(t.ctx)
	return t, nil
}

// Start makes the tier a source of a store that does not serve yet. It does not wait for the bucket.
// Writes yield to the store's live arrivals, and to other live work: each of lulls returns when it has none, or its context ends.
func (t *Tier) Start(s *store.Store, lulls ...func(context.Context)) {
	t.store, t.lulls = s, append(lulls, s.AwaitLull)
	s.AddSource(t)
	t.tasks.Go(t.check)
	t.tasks.Go(t.copyReused)
}

// Close must come after the store's Serve and Drain have returned, and before its Close.
func (t *Tier) Close() {
	t.stop()
	t.tasks.Wait()
	t.bucket.transport.CloseIdleConnections()
}

// An activity is something that can fail while the others work.
type activity int

const (
	reaching activity = iota // While this fails, nothing is read.
	listing
	writing
	activities
)

var failures = [activities]string{
	reaching: "cannot use the S3 tier; the store goes on without it, and keeps trying",
	listing:  "cannot list the S3 tier, so what others have written is not found",
	writing:  "cannot write to the S3 tier",
}

type problem struct {
	text   string
	warned time.Time
	logged bool // The log has told of this one, and not yet of its end.
}

// report notes how an activity went, and logs a failure at most once a minute. The caller holds mu.
func (t *Tier) report(a activity, err error) {
	p := &t.problems[a]
	switch {
	case t.ctx.Err() != nil:
	case err == nil:
		if p.logged {
			t.log.Info("the S3 tier has recovered", "from", p.text)
		}
		p.text, p.logged = "", false
	default:
		p.text = err.Error()
		t.counts.Errors++
		if time.Since(p.warned) > time.Minute && (a == reaching || t.problems[reaching].text == "") {
			p.warned, p.logged = time.Now(), true
			t.log.Warn(failures[a], "error", err)
		}
	}
}

// Counts only grow.
type Counts struct {
	// ReadBlocks have passed their checks. ReadBytes also has those of probes and of failed reads.
	ReadBlocks, ReadBytes        int64
	WrittenObjects, WrittenBytes int64
	// These count lookups for which the bucket had blocks: all came, some did not, or computing was quicker.
	Complete, Incomplete, Declined int64
	// Errors counts failed requests, Damaged the objects that failed a check, and Dropped the prefixes that found the queue full.
	Errors, Damaged, Dropped int64
}

// An S3Status describes the tier.
type S3Status struct {
	URL string `json:"url"`
	// State is starting, ready or failing, and Problem says why it is failing.
	State   string `json:"state"`
	Problem string `json:"problem,omitzero"`
	// Objects counts those that are known, in the namespaces of the store's engines.
	Objects int `json:"objects"`
	// Queued counts the reused prefixes that wait to be written.
	Queued int `json:"queued_prefixes"`
	// Latency and Speed are those of one request, and 0 until measured.
	Latency float64 `json:"latency_seconds"`
	Speed   float64 `json:"bytes_per_second"`
}

// Status returns the tier's state and counts as they are now.
func (t *Tier) Status() (S3Status, Counts) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := S3Status{URL: t.bucket.String(), State: "ready", Queued: len(t.queued), Latency: t.link.latency.Seconds(), Speed: t.link.speed()}
	for _, f := range t.folders {
		s.Objects += len(f.known)
		if !f.listed {
			s.State = "starting"
		}
	}
	for _, p := range t.problems {
		s.Problem = cmp.Or(s.Problem, p.text)
	}
	if s.Problem != "" {
		s.State = "failing"
	} else if s.Latency == 0 {
		s.State = "starting"
	}
	return s, t.counts
}
