package store

import (
	"bytes"
	"encoding/json"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// reportInterval is the least time between two reports that differ only in speeds.
const reportInterval = time.Second

// reporting is the state of a watcher's reports.
type reporting struct {
	// owed means that the report may have changed, and urgent that it must not wait.
	owed, urgent bool
	lastReport   []byte // Nil if the watcher has none for its view.
	reportedAt   time.Time
	reminder     *time.Timer
}

func (w *watcher) owe(urgent bool) {
	if !w.owed || urgent {
		signal(w.wake)
	}
	w.owed, w.urgent = true, w.urgent || urgent
}

func (s *Store) oweReports(urgent bool) {
	for _, w := range s.watchers {
		w.owe(urgent)
	}
}

// newReport returns the body of a Speeds frame, or nil if none is due.
func (w *watcher) newReport() ([]byte, error) {
	report, perByte, due := w.dueReport()
	if !due {
		return nil, nil
	}
	if perByte > 0 {
		report.Link, report.Links = w.store.sharing.peers.Links()
		report.Link.Speed *= perByte
		for i := range report.Links {
			report.Links[i].Speed *= perByte
		}
	}
	body, err := json.Marshal(report)
	if err != nil || bytes.Equal(body, w.lastReport) {
		return nil, err
	}
	w.lastReport, w.reportedAt = body, time.Now()
	return body, nil
}

// dueReport returns a report but for its links. PerByte is the engine's tokens in a byte if it should have them, and otherwise 0.
func (w *watcher) dueReport() (report gauge.Store, perByte float64, due bool) {
	s := w.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if !w.owed {
		return report, 0, false
	}
	if early := reportInterval - time.Since(w.reportedAt); early > 0 && !w.urgent {
		w.remind(early)
		return report, 0, false
	}
	w.owed, w.urgent = false, false
	c := w.session
	if c == nil {
		return report, 0, true
	}

	report.Namespace, report.Serves = c.engine.Namespace, s.sharing.serves
	report.Traits = c.engine.Traits[:min(len(c.engine.Traits), gauge.MaxTraits)]
	if s.disk != nil || s.sharing.peers != nil {
		report.ID = s.id
	}
	host := c.hostSpeed
	for _, other := range s.sessions {
		if other.space == c.space && other.hostSpeed.at.After(host.at) {
			host = other.hostSpeed
		}
	}
	perByte = float64(c.engine.BlockTokens) / float64(c.engine.BlockBytes)
	report.Host, report.Disk = host.value()*perByte, s.diskSpeed.value()*perByte
	switch futile := s.sharing.futile[c.space]; {
	case s.sharing.peers == nil || c.members == 0:
	case !c.engine.Awaits:
		report.Link.Problem = "the engine's connector cannot wait for blocks from other stores: upgrade it"
	case futile != nil && futile.pause != nil:
		report.Link.Problem = "the engine does not ask for the blocks that are fetched for it: its keys differ, as when two adapters have one name"
	default:
		return report, perByte, true
	}
	return report, 0, true
}

func (w *watcher) remind(after time.Duration) {
	if w.reminder == nil {
		w.reminder = time.AfterFunc(after, func() { signal(w.wake) })
	} else {
		w.reminder.Reset(after)
	}
}

// announceSpeeds tells the watchers of a session's namespace that it has measured a load.
func (c *Session) announceSpeeds() {
	for _, w := range c.store.watchers {
		if w.space == c.space && len(w.ranks) > 0 {
			w.owe(false)
		}
	}
}
