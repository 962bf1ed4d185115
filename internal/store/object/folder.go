package object

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

const (
	// maxFolders bounds the spaces that the tier serves at once.
	maxFolders = 16
	// folderLife is how long a space is kept after its last engine has left, for a drain that follows.
	folderLife = time.Hour
	// pollPause is the time between two looks at the news, which also show whether the bucket answers, and how soon.
	pollPause = time.Second
	// A folder is listed again after so many polls, or so many times as long as its listing took if that is longer.
	listingPolls = 15
	listingShare = 200
	// maxListing bounds one listing, and maxListingPause the time between two.
	maxListing, maxListingPause = 30 * time.Minute, time.Hour
	// newsName is the object in which a draining store names what it has written, so that others need not wait for a listing.
	newsName = "news"
	maxNews  = 1 << 16
)

// A folder is the part of the bucket that holds one space.
type folder struct {
	space  store.Space
	opened time.Time
	close  context.CancelFunc
	// tried is closed when the first listing has ended, well or not.
	tried chan struct{}

	// The tier's mu guards the rest.
	names
	listed  bool
	used    time.Time // When it last had an engine.
	writing map[store.Key]bool
	// news has the keys of the objects that a drain has written, of which so many bytes are published.
	news      []byte
	published int
}

// Connected implements store.Greeter.
func (t *Tier) Connected(space store.Space) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f := t.folders[space]; f != nil {
		f.used = time.Now()
		return
	}
	if len(t.folders) == maxFolders {
		var idlest *folder
		for _, f := range t.folders {
			if idlest == nil || f.used.Before(idlest.used) {
				idlest = f
			}
		}
		t.drop(idlest)
	}
	ctx, cancel := context.WithCancel(t.ctx)
	f := &folder{space: space, opened: time.Now(), close: cancel, tried: make(chan struct{}), names: newNames(maxNames), used: time.Now(), writing: map[store.Key]bool{}}
	t.folders[space] = f
	t.tasks.Go(func() { t.keepListing(ctx, f) })
	t.tasks.Go(func() { t.keepPolling(ctx, f) })
}

func (t *Tier) drop(f *folder) {
	if f.close(); t.folders[f.space] == f {
		delete(t.folders, f.space)
	}
}

// check tries the bucket until it answers or an engine comes, so that a mistake shows at the start.
func (t *Tier) check() {
	for waiting := true; waiting; waiting = waiting && pause.For(t.ctx, t.pollPause) {
		var err error
		start := time.Now()
		for _, err = range t.bucket.list(t.ctx, fmt.Sprintf("v%d/", version), 1) {
			break
		}
		t.mu.Lock()
		waiting = len(t.folders) == 0
		if waiting {
			t.reached(time.Since(start), err)
		}
		t.mu.Unlock()
		if err == nil {
			t.log.Info("using the S3 tier")
			return
		}
	}
}

// reached notes how a small request went. The caller holds mu.
func (t *Tier) reached(took time.Duration, err error) {
	if t.report(reaching, err); err == nil {
		t.link.answered(took)
	}
}

func (t *Tier) keepListing(ctx context.Context, f *folder) {
	for first, next := true, time.Duration(0); pause.For(ctx, next); first = false {
		if next = t.pollPause; !first && !t.store.HasEngine(f.space) {
			continue
		}
		start := time.Now()
		err := t.list(ctx, f)
		if ctx.Err() != nil {
			return
		}
		t.mu.Lock()
		t.report(listing, err)
		f.listed = f.listed || err == nil
		t.mu.Unlock()
		if first {
			close(f.tried)
		}
		if err == nil {
			next = min(max(listingPolls*t.pollPause, t.listingShare*time.Since(start)), maxListingPause)
		} else {
			next = max(next, time.Since(start))
		}
	}
}

// list adds a folder's names as they come, and at the end forgets those that have gone.
func (t *Tier) list(ctx context.Context, f *folder) error {
	ctx, cancel := context.WithTimeout(ctx, maxListing)
	defer cancel()
	t.mu.Lock()
	f.round++
	t.mu.Unlock()
	for object, err := range t.bucket.list(ctx, folderOf(f.space), 1000) {
		if err != nil {
			return err
		}
		if key, err := hex.DecodeString(object.name); err == nil && len(key) == len(store.Key{}) {
			t.mu.Lock()
			f.add(store.Key(key), object.modified)
			t.mu.Unlock()
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	f.sweep()
	return nil
}

func (t *Tier) keepPolling(ctx context.Context, f *folder) {
	for tag, next := "", time.Duration(0); pause.For(ctx, next); next = t.pollPause {
		connected := t.store.HasEngine(f.space)
		t.mu.Lock()
		if connected {
			f.used = time.Now()
		} else if time.Since(f.used) > folderLife {
			t.drop(f)
		}
		t.mu.Unlock()
		if connected {
			tag = t.poll(ctx, f, tag)
		}
	}
}

// poll reads the news unless it has a tag, and returns its tag. News is only a
// hint, and so has no checksum: a wrong key matches no prompt, or costs one read.
func (t *Tier) poll(parent context.Context, f *folder, tag string) string {
	ctx, cancel := context.WithTimeout(parent, requestTimeout)
	defer cancel()
	start := time.Now()
	news, err := t.bucket.get(ctx, folderOf(f.space)+newsName, tag)
	took := time.Since(start)
	var keys []byte
	if err == nil {
		defer news.Close()
		if keys, err = io.ReadAll(io.LimitReader(news, maxNews*int64(len(store.Key{})))); err == nil {
			tag = news.tag
		}
		err = t.bucket.explain(err)
	} else if errors.Is(err, errGone) || errors.Is(err, errUnchanged) {
		err = nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if parent.Err() == nil {
		t.reached(took, err)
	}
	for key := range slices.Chunk(keys, len(store.Key{})) {
		if len(key) == len(store.Key{}) {
			f.add(store.Key(key), start)
		}
	}
	return tag
}
