package proxy

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/upstream"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/prompt"
	"github.com/stoker-llm/stoker/internal/route"
)

// lookUpWidth is how many workers' names one request resolves at once.
const lookUpWidth = 32

// describeOther gives a request of an unknown route to the model that it names, or else to any that the gateway allows.
func (x *exchange) describeOther() (f *failure) {
	req, models := &route.Request{Light: true}, x.proxy.Fleet.Catalog
	x.call.Describe(req)
	if parsed, err := prompt.Parse(prompt.Other, x.body.buffer.data); err == nil {
		if parsed, f = x.unalias(parsed); f != nil {
			return f
		}
		if models.Serves(parsed.Model) {
			req.Model = parsed.Model
			return nil
		} else if alias := x.call.Origin.Alias; alias != "" {
			return routingFailure(catalog.BehindAlias(route.ErrUnknownModel, alias, parsed.Model), req)
		}
	}
	for _, model := range models.Models() {
		if eligible, _ := x.eligible(model.ID); len(eligible) > 0 {
			req.Model = model.ID
			break
		}
	}
	return nil
}

// place finds the one worker that is to serve the whole request, and its address.
func (x *exchange) place() (*dispatch.Attempt, netip.AddrPort, *failure) {
	req, subset := x.call.Request(), x.gateway.Subset()
	req.Whole = true
	if req.Model == "" {
		return nil, netip.AddrPort{}, x.referralFailure(route.ErrNoWorker)
	}
	// A request with a list is not shared with other routers while it waits, so one that leaves out nobody is not given.
	if subset != nil {
		if eligible, all := x.eligible(req.Model); !all {
			req.Only = eligible
		}
	}
	for narrowed := false; ; {
		attempt, err := x.proxy.Dispatcher.Reserve(x.r.Context(), &x.call.Leg)
		if err != nil {
			return nil, netip.AddrPort{}, x.referralFailure(err)
		}
		to, err := attempt.Worker.(*fleet.Worker).Conns.Address()
		switch {
		case err != nil:
			fault := dispatch.Hopeless
			if errors.Is(err, upstream.ErrUnreachable) {
				fault = dispatch.Unreachable
			}
			if attempt.Fail(time.Now(), dispatch.Failure{Fault: fault, Cause: err}) && x.call.Retry() {
				continue
			}
		case attempt.Prefill == nil && subset.has(to):
			return attempt, to, nil
		case !narrowed: // It is one of a pair, or has joined while the request waited.
			eligible, _ := x.eligible(req.Model)
			x.call.Narrow(time.Now(), eligible)
			narrowed = true
			continue
		}
		return nil, netip.AddrPort{}, x.referralFailure(route.ErrNoWorker)
	}
}

// referralFailure is placementFailure, with the causes that only a gateway's request has.
func (x *exchange) referralFailure(err error) *failure {
	if errors.Is(err, dispatch.ErrNoRetry) {
		err = route.ErrNoWorker
	}
	f := x.placementFailure(err)
	routable, _ := x.proxy.Fleet.Router.Usable(x.call.Request().Model)
	switch {
	case f.code != "no_worker" || len(routable) == 0:
	case !slices.ContainsFunc(routable, func(w *route.Worker) bool { return !needsPair(w.Owner().(*fleet.Worker)) }):
		f.message = "the model's workers serve requests only in pairs, which a picker cannot arrange; send them to the router's front door"
	case x.gateway.Subset() != nil:
		f.message = "no worker in the gateway's subset of endpoints can take the request now"
	}
	return f
}

func needsPair(w *fleet.Worker) bool { return hasRole(w) && w.Pairing().AtOnce }

// eligible returns the ids of a model's workers that are in the gateway's subset and can serve a
// request alone. It is never nil. All says that there are some, and that no routable worker is left out.
func (x *exchange) eligible(model string) (ids []string, all bool) {
	routable, standby := x.proxy.Fleet.Router.Usable(model)
	workers, subset := slices.Concat(routable, standby), x.gateway.Subset()
	if subset != nil {
		findAddresses(workers)
	}
	ids, all = make([]string, 0, len(workers)), len(routable) > 0
	for i, w := range workers {
		worker := w.Owner().(*fleet.Worker)
		if !needsPair(worker) && (subset == nil || subset.has(worker.Conns.LastAddress())) {
			ids = append(ids, worker.ID)
		} else if i < len(routable) {
			all = false
		}
	}
	return ids, all
}

// fallbacks returns the next best endpoints that could take the request as it is sent to the relay's worker.
func (x *exchange) fallbacks(r *relay) (endpoints []netip.AddrPort) {
	if x.proxy.Fallbacks == 0 || r.request.Pin != "" {
		return nil
	}
	seen, err := x.proxy.Fleet.Router.Peek(time.Now(), r.request)
	if err != nil {
		return nil
	}
	slices.SortStableFunc(seen.Workers, func(a, b route.Candidate) int { return cmp.Compare(a.CostMS, b.CostMS) })
	rank := r.reservation.Rank
	for _, c := range seen.Workers {
		if len(endpoints) == x.proxy.Fallbacks {
			break
		}
		w := x.proxy.Fleet.Worker(c.ID)
		if w == nil || w == r.worker || c.Rank != rank || w.HeaderRank(rank) != r.worker.HeaderRank(rank) ||
			c.Role == gauge.Prefill || needsPair(w) || hasRole(w) != hasRole(r.worker) {
			continue
		}
		if address, err := w.Conns.Address(); err == nil && x.gateway.Subset().has(address) {
			endpoints = append(endpoints, address)
		}
	}
	return endpoints
}

// workerAt returns the id of the model's worker at an address, or "".
func (p *Proxy) workerAt(model string, address netip.AddrPort) string {
	routable, standby := p.Fleet.Router.Usable(model)
	workers := slices.Concat(routable, standby)
	findAddresses(workers)
	for _, w := range workers {
		if w.Owner().(*fleet.Worker).Conns.LastAddress() == address {
			return w.ID()
		}
	}
	return ""
}

// findAddresses brings the LastAddress of workers that go by names up to date.
func findAddresses(workers []*route.Worker) {
	var names errgroup.Group
	names.SetLimit(lookUpWidth)
	for _, w := range workers {
		if conns := w.Owner().(*fleet.Worker).Conns; !conns.KnowsAddress() {
			names.Go(func() error { _, err := conns.Address(); return err })
		}
	}
	_ = names.Wait() // A worker that cannot be reached has no address.
}
