package sim

import (
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/store/wire"
)

// A hint is on its way from a router to a worker's store.
type hint struct {
	to *worker
	gauge.Prefetch
}

func (h hint) deliver() {
	if h.to.store != nil {
		h.to.store.Prefetch(h.Prefetch)
	}
}

// openStore puts the store of an engine that has started on the network, if it has one.
func (s *simulation) openStore(w *worker) {
	w.store = w.engine.Store()
	if w.store == nil {
		return
	}
	w.store.Changed = func() {
		s.publishStore(w)
		if !w.frozen() {
			w.engine.Wake(w.time(s.now))
			s.reschedule(w)
		}
	}
	s.network.Join(w.store)
	w.store.Warm()
	s.reportStore(w)
}

func (s *simulation) closeStore(w *worker) {
	if store := w.store; store != nil {
		w.store = nil
		s.network.Leave(store)
		for _, v := range w.views {
			v.route.ReportStore(s.clock(), gauge.Store{})
		}
	}
}

// drainStore keeps a worker from leaving until its store has given its blocks away.
func (s *simulation) drainStore(w *worker) {
	if w.store != nil && !w.givingAway {
		w.givingAway = true
		w.store.Drain(wire.DefaultDrainGrace, func() {
			w.givingAway = false
			for _, v := range w.views {
				v.upkeepBy(s.now)
			}
		})
	}
}

func (s *simulation) reportStore(w *worker) {
	if w.store != nil {
		for _, v := range w.views {
			v.route.ReportStore(s.clock(), w.store.Report())
		}
	}
}

// publishStore sends the store's changes to the routers, which hear of them even if the engine publishes nothing.
func (s *simulation) publishStore(w *worker) {
	if w.store != nil {
		if events := w.store.Events(); len(events) > 0 {
			s.batches.push(s.now+s.EventLag, s.copyEvents(w, events))
		}
	}
}
