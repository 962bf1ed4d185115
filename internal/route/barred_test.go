package route

import (
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

func TestAMoveThatLoadDidNotCauseHasItsReason(t *testing.T) {
	for by, c := range map[Bar]struct {
		bar       func(*fleet, *Request)
		elsewhere int
	}{
		BarDown:     {func(f *fleet, _ *Request) { f.w[0].SetRoutable(false) }, 0},
		BarEjected:  {func(f *fleet, _ *Request) { f.w[0].SetStanding(Standing{Standby: true, Out: BarEjected}) }, 0},
		BarDraining: {func(f *fleet, _ *Request) { f.w[0].SetStanding(Standing{Out: BarDraining}) }, 0},
		BarSilent:   {func(f *fleet, _ *Request) { f.w[0].SetStanding(Standing{Routable: true, Silent: true}) }, 0},
		BarAvoided:  {func(_ *fleet, req *Request) { avoiding(req, "w0") }, 8000},
		BarUnsuited: {func(_ *fleet, req *Request) { req.Only = []string{"w1", "w2"} }, 8000},
		BarRecovering: {func(f *fleet, _ *Request) {
			f.w[0].StartSlowly(f.clock, time.Hour)
			f.run(pinned("w0", ask(text(2, 100))))
		}, 8000},
	} {
		f, req := newFleet(t, "predictive", 3), ask(text(1, 8000))
		f.store(f.w[0], text(1, 8000))
		c.bar(f, req)
		res := f.run(req)
		equal(t, "barred", res.Barred, Barred{Worker: "w0", Tokens: 8000, By: by})
		equal(t, "elsewhere", res.ElsewhereTokens, c.elsewhere)
	}
}

func TestNothingIsBarredWhereACandidateHoldsAsMuch(t *testing.T) {
	f := newFleet(t, "predictive", 3)
	f.store(f.w[0], text(1, 8000))
	f.store(f.w[1], text(1, 8000))
	equal(t, "barred", f.run(avoiding(ask(text(1, 8000)), "w0")).Barred, Barred{})
}

func TestADrainingWorkersStoreStillCountsAsCached(t *testing.T) {
	for serves, want := range map[bool]int{true: 8000, false: 0} {
		f := newSharingFleet(t, "predictive", 2, 100_000)
		f.keep(f.w[0], kv.Host, text(1, 8000))
		f.report(f.w[0], func(s *gauge.Store) { s.Serves = serves })
		f.w[0].SetStanding(Standing{Out: BarDraining})
		equal(t, "elsewhere", f.run(ask(text(1, 8000))).ElsewhereTokens, want)
	}
}
