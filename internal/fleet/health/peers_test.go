package health

import (
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

func newRigWithRoles(t *testing.T, atOnce bool, roles ...gauge.Role) *rig {
	r := newRig(t, len(roles))
	for i, role := range roles {
		r.workers[i].SetPairing(gauge.Pairing{Role: role, Build: gauge.Build{AtOnce: atOnce}})
	}
	return r
}

func TestAPrefillerThatNeedsAPairStandsInForNoDecoder(t *testing.T) {
	for name, c := range map[string]struct {
		*rig
		replaced bool
	}{
		"in turn":        {newRigWithRoles(t, false, gauge.Decode, gauge.Prefill), true},
		"at once":        {newRigWithRoles(t, true, gauge.Decode, gauge.Prefill), false},
		"at once, spare": {newRigWithRoles(t, true, gauge.Decode, gauge.Prefill, gauge.Decode), true},
	} {
		c.w.Report(c.now, gauge.Health{Fault: gauge.Asleep})
		if c.w.Leaving() != c.replaced || c.w.Usable() == c.replaced {
			t.Errorf("%s: the sleeper is leaving: %v, and usable: %v", name, c.w.Leaving(), c.w.Usable())
		}
	}
}

func TestBadRequestsThatEndOnDecodersHoldNoneBack(t *testing.T) {
	r := newRigWithRoles(t, false, gauge.Decode, gauge.Decode, gauge.Prefill, gauge.Prefill)
	for range remembered {
		r.w.Missed(r.now, 0)
		r.workers[1].Missed(r.now, 0)
		r.workers[2].Succeeded(r.now)
		r.pass(10 * time.Millisecond)
	}
	r.want(Ready, 25)
}

func TestTheOnlyWorkerOfARoleIsJudgedByTheOthers(t *testing.T) {
	r := newRigWithRoles(t, false, gauge.Prefill, gauge.Decode)
	if r.missUntilEjected(true); r.w.State() != Ejected {
		t.Errorf("it is %s", r.w.State())
	}
}
