package roster

import (
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// A store can outlast its worker's place in the roster: peers fetch from it while the engine
// drains or restarts. So a member that leaves is still followed for its store's reports, until
// its worker has gone, another member has the worker, or its agent falls silent.

// takeStore takes a store's report, unless a later one has been heard. A repeat is passed over, as it would make old speeds seem new.
func (m *member) takeStore(report *wire.Report) {
	if m == nil || report.Serial <= m.storeSerial {
		return
	}
	m.store, m.storeSerial = report.Store, report.Serial
	m.reportStore()
}

func (m *member) reportStore() {
	store := m.store
	if m.orphaned { // Peers can still fetch from it, but no hint reaches it.
		store.Link, store.Links = gauge.Link{}, nil
	}
	if m.worker != nil {
		m.worker.ReportStore(store)
	}
}

// tickWithdrawn stops following the stores of which nothing more will be heard. Their last
// reports stand while their workers are parked, since a peer's own link shows whether a store is still there.
func (r *Roster) tickWithdrawn(cutOff bool) {
	for instance, m := range r.withdrawn {
		if cutOff {
			m.heard = r.now
		}
		if m.worker.Gone() || r.now.Sub(m.heard) > Lease {
			delete(r.withdrawn, instance)
		}
	}
}
