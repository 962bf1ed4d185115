package diagnose

import (
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/fleet"
)

// A sharingFleet is the ready workers of one model, whose stores share until a test changes them.
type sharingFleet struct {
	doctor Doctor
	ready  []*workerView
}

func sharingWorker(id, version string) *workerView {
	c := &workerView{worker: &fleet.Worker{ID: id}}
	c.PrefillTokensPerSecond = 10_000
	c.Store = gauge.Store{
		ID: "run-" + id, Serves: true, Link: gauge.Link{Speed: 9000}, Namespace: version,
		Traits: []gauge.Trait{{Name: "weights", Value: "w"}, {Name: "vllm", Value: version}},
	}
	return c
}

func newSharingFleet() *sharingFleet {
	return &sharingFleet{
		doctor: Doctor{workers: map[string]*workerRecord{}, models: map[string]*modelRecord{}},
		ready:  []*workerView{sharingWorker("a", "1"), sharingWorker("b", "1"), sharingWorker("c", "1")},
	}
}

// poll polls n times, and returns the text of the last findings.
func (f *sharingFleet) poll(n int) (text string) {
	for range n {
		f.doctor.polls++
		m := modelCheck{Doctor: &f.doctor, modelRecord: f.doctor.modelRecord("m"), model: "m", ready: f.ready, faults: map[faultKey]Finding{}, found: map[string]bool{}}
		m.checkSharing()
		text = ""
		for key, finding := range m.faults {
			text += key.worker + ": " + finding.Problem + " " + finding.Cure + "\n"
		}
	}
	return text
}

func TestWhyAStoreCannotShare(t *testing.T) {
	failing := func(peer, problem string) func(*sharingFleet, *gauge.Store) {
		return func(_ *sharingFleet, s *gauge.Store) {
			s.Links = []gauge.Link{{Peer: peer, Problem: problem}, {Peer: "run-b", Speed: 9000}, {Peer: "run-c", Speed: 9000}}
		}
	}
	for name, c := range map[string]struct {
		edit func(f *sharingFleet, a *gauge.Store)
		want string // Empty for no finding.
	}{
		"all is well":  {func(*sharingFleet, *gauge.Store) {}, ""},
		"not serving":  {func(_ *sharingFleet, s *gauge.Store) { s.Serves = false }, "--peer-listen"},
		"an old store": {func(_ *sharingFleet, s *gauge.Store) { *s = gauge.Store{Host: 1} }, "upgrade it first"},
		"an old agent": {func(f *sharingFleet, s *gauge.Store) { *s, f.ready[0].HostBlocks = gauge.Store{}, 1 }, "its agent"},
		"a stranger":   {func(_ *sharingFleet, s *gauge.Store) { s.Links = []gauge.Link{{Peer: "run-b", Speed: 9000}} }, "that of c"},
		"no store":     {func(_ *sharingFleet, s *gauge.Store) { *s = gauge.Store{} }, ""},
		"an old connector": {func(_ *sharingFleet, s *gauge.Store) {
			s.Namespace, s.Traits, s.Link = "0", nil, gauge.Link{Problem: "upgrade the connector"}
		}, "stoker-vllm"},
		"another namespace": {func(_ *sharingFleet, s *gauge.Store) { *s = sharingWorker("a", "2").Store }, `from that of b in vllm ("2" against "1"), so`},
		"no traits":         {func(_ *sharingFleet, s *gauge.Store) { s.Namespace, s.Traits = "0", nil }, "of another kind"},
		"a wrong secret":    {failing("run-b", "wrong secret"), "from that of b (wrong secret)"},
		"a closed port":     {failing("gpu2:7000", "refused"), "from gpu2:7000 (refused)"},
		"a peer that left":  {failing("run-z", "refused"), ""},
		"no peers":          {func(_ *sharingFleet, s *gauge.Store) { s.Link = gauge.Link{Problem: "none known"} }, "its peers (none known)"},
		"a slow link":       {func(_ *sharingFleet, s *gauge.Store) { s.Link.Speed = 400 }, "fetches 400 tokens a second and its engine computes 10000"},
		"nothing arrives": {func(f *sharingFleet, _ *gauge.Store) {
			for range 12 {
				f.doctor.workerRecord("a").unfetched.observe(unfetched, 90, 100)
			}
		}, "computed 90% of"},
		"nobody asked": {func(f *sharingFleet, s *gauge.Store) {
			s.Namespace, s.Link.Problem = "0", "upgrade the connector"
			for _, c := range f.ready {
				c.Store.Serves = false
			}
		}, ""},
	} {
		f := newSharingFleet()
		c.edit(f, &f.ready[0].Store)
		if early := f.poll(sharingPolls - 1); early != "" {
			t.Errorf("%s is named too soon: %s", name, early)
		}
		got := f.poll(1)
		if c.want == "" && got != "" || c.want != "" && (!strings.HasPrefix(got, "a: ") || strings.Count(got, "\n") != 1 || !strings.Contains(got, c.want)) {
			t.Errorf("%s: got %q, want %q of a alone", name, got, c.want)
		}
	}
}

func TestWeightsMayTakeLongToHash(t *testing.T) {
	f := newSharingFleet()
	f.ready[0].Store.Namespace, f.ready[0].Store.Traits[0].Value = "local", "not hashed, and known only on its machine"
	if early, late := f.poll(hashingPolls-1), f.poll(1); early != "" || !strings.HasPrefix(late, "a: The connector of a has not hashed") {
		t.Errorf("got %q, and then %q", early, late)
	}
}

func TestARolloutIsNoFindingUntilItStalls(t *testing.T) {
	f := newSharingFleet()
	quiet := func(polls int) {
		t.Helper()
		for range polls {
			if got := f.poll(1); got != "" {
				t.Fatalf("at poll %d: %s", f.doctor.polls, got)
			}
		}
	}
	quiet(2 * stepPolls)
	for _, id := range []string{"d", "e"} { // Each new worker is ready a little before an old one leaves.
		f.ready = append(f.ready, sharingWorker(id, "2"))
		quiet(5)
		f.ready = f.ready[1:]
		quiet(stepPolls - 60)
	}
	if got := f.poll(61); !strings.HasPrefix(got, "c: ") {
		t.Errorf("the rollout has stalled: %q", got)
	}
	f.ready[0].Store.ID = "again"
	if got := f.poll(1); !strings.HasPrefix(got, "c: ") {
		t.Errorf("a restart has cured nothing: %q", got)
	}
	f.ready[0] = sharingWorker("f", "2")
	quiet(stepPolls)
}

func TestAFleetThatAlwaysChangesIsNamedInTheEnd(t *testing.T) {
	f, got := newSharingFleet(), ""
	f.poll(1)
	f.ready[0].Store.Serves = false
	for got == "" && f.doctor.polls < 2*rolloutPolls {
		f.ready[1].Store.ID += "+"
		got = f.poll(100)
	}
	if got == "" || f.doctor.polls < rolloutPolls {
		t.Errorf("at poll %d: %q", f.doctor.polls, got)
	}
}
