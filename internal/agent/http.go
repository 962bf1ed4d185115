package agent

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/util/httpjson"
)

func (a *Agent) routes() http.Handler {
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(a.bus, collector{a})
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /live", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("GET /health", a.serveHealth)
	mux.HandleFunc("GET /load", func(w http.ResponseWriter, _ *http.Request) {
		httpjson.Write(w, http.StatusOK, map[string]any{"loads": append([]gauge.Load{}, a.loads()...)})
	})
	pushes := new(intake)
	mux.Handle("POST /events", pushes.route(a.pushEvents))
	mux.Handle("POST /load", pushes.route(a.pushLoad))
	return mux
}

func (a *Agent) serveHealth(w http.ResponseWriter, _ *http.Request) {
	var serving bool
	var unsendable error
	a.publisher.Read(func(r *Reporter) {
		serving, unsendable = a.registered() && a.health.Fault == gauge.NoFault, r.Unsendable()
	})
	switch {
	case !serving:
		httpjson.Error(w, http.StatusServiceUnavailable, errors.New("the engine is not ready, or is draining"))
	case unsendable != nil:
		httpjson.Error(w, http.StatusServiceUnavailable, unsendable)
	case !a.bus.Connected():
		httpjson.Error(w, http.StatusServiceUnavailable, errors.New("the bus is unreachable"))
	}
}

func (a *Agent) pushEvents(body []byte) error {
	p, err := parsePush(body, a.config.Worker.Repeats)
	if err != nil {
		return err
	}
	if len(a.monitor.Streams()) > 0 {
		return errors.New("the engine's events are read from its socket; add events=off to --worker to push them instead")
	}
	a.publisher.Update(func(r *Reporter) {
		if err = a.checkRank(p.rank); err != nil {
			return
		}
		if p.blockSize != 0 && p.blockSize != a.pushedBlockSize {
			for rank := range uint32(len(r.ranks)) {
				if a.pushedBlockSize != 0 { // Routers may hold what was pushed to an earlier agent.
					r.Reset(rank)
				}
			}
			a.pushedBlockSize = p.blockSize
			a.register(r)
		}
		r.Apply(p.events)
	})
	return err
}

func (a *Agent) pushLoad(body []byte) error {
	load, err := parseLoad(body)
	if err != nil {
		return err
	}
	a.publisher.Update(func(r *Reporter) {
		if err = a.checkRank(load.Rank); err == nil {
			a.pushesLoad = true
			r.SetLoad(a.complete(load))
		}
	})
	return err
}

// checkRank lets any rank pass until the engine has said how many it has.
func (a *Agent) checkRank(rank uint32) error {
	ranks := a.registration.Ranks
	if ranks == 0 {
		ranks = gauge.MaxRanks
	}
	if int(rank) >= ranks {
		return fmt.Errorf("the rank is %d, and the engine's last is %d", rank, ranks-1)
	}
	return nil
}
