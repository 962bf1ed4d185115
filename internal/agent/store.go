package agent

import (
	"math"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

const (
	// storeRepeat is the longest between two sendings of a store's report. It mends losses, and carries the changes that can wait.
	storeRepeat = 5 * time.Second
	// speedChange is the share by which a speed or a latency must differ from the one last sent, to be sent at once.
	speedChange = 0.25
	// minLatencyChange, in seconds, keeps the noise of a fast link off the bus.
	minLatencyChange = 0.002
	// loadSpeedsLife is how long routers believe a store's Host and Disk, so a new router is not told of older ones.
	loadSpeedsLife = time.Minute
)

// A storeNews decides when routers hear of the engine's store.
type storeNews struct {
	latest, sent gauge.Store
	serial       uint64    // Counts the store's reports. An agent that has had none sends none.
	since        time.Time // When Due first saw the latest.
	next         time.Time
}

// SetStore takes in a store's report, and keeps its slices.
func (r *Reporter) SetStore(store gauge.Store) {
	n := &r.store
	n.latest, n.since = store, time.Time{}
	n.serial++
	if !alike(store, n.sent) {
		n.next = time.Time{}
	}
}

// due returns the report to send now, if there is one. Beats have it called at least once a second.
func (n *storeNews) due(now time.Time) (store gauge.Store, ok bool) {
	if n.since.IsZero() {
		n.since = now
	}
	if n.serial == 0 || now.Before(n.next) {
		return gauge.Store{}, false
	}
	n.sent, n.next = n.latest, now.Add(storeRepeat)
	if now.Sub(n.since) > loadSpeedsLife {
		n.sent.Host, n.sent.Disk = 0, 0
	}
	return n.sent, true
}

// alike reports whether a router would choose much the same with either report.
func alike(a, b gauge.Store) bool {
	return a.ID == b.ID && a.Namespace == b.Namespace && a.Serves == b.Serves && slices.Equal(a.Traits, b.Traits) &&
		near(a.Host, b.Host) && near(a.Disk, b.Disk) && alikeLinks(a.Link, b.Link) && coversLinks(a, b) && coversLinks(b, a)
}

// coversLinks reports whether b says much the same of each peer that a lists.
func coversLinks(a, b gauge.Store) bool {
	for _, link := range a.Links {
		other := b.Link
		if i := slices.IndexFunc(b.Links, func(l gauge.Link) bool { return l.Peer == link.Peer }); i >= 0 {
			other = b.Links[i]
		}
		if !alikeLinks(link, other) {
			return false
		}
	}
	return true
}

// alikeLinks passes over the text of a problem, which may differ at each try.
func alikeLinks(a, b gauge.Link) bool {
	return near(a.Speed, b.Speed) && (near(a.Latency, b.Latency) || math.Abs(a.Latency-b.Latency) < minLatencyChange) && (a.Problem == "") == (b.Problem == "")
}

func near(a, b float64) bool { return math.Abs(a-b) <= speedChange*max(a, b) }
