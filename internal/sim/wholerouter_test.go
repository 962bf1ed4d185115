package sim

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/internal/store/wire"
)

var (
	seeds   = flag.Int("seeds", 200, "how many seeds TestWholeRouter tries")
	oneSeed = flag.Int("seed", -1, "the one seed that TestWholeRouter replays")
)

const (
	// Faults fall within faultsFor.
	faultsFor = 30 * time.Second
	// longestRun is far more than any scenario needs, so a request that is open then is lost.
	longestRun = time.Hour
	// longestEjection is how soon an engine that has recovered must be back in service.
	longestEjection = 30 * time.Second
)

// A scenario is a fleet, its load and its faults, all drawn from one seed. A new
// kind of fault needs only its Action, which is drawn with the rest.
type scenario struct {
	config Config
	trace  workload.Trace
	// oneFault says that just one worker of several suffers, once, so that no request need fail.
	oneFault bool
}

func drawScenario(t *testing.T, seed int) scenario {
	random := rand.New(rand.NewPCG(uint64(seed), 1))
	within := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d))) }
	oneIn := func(n int) bool { return random.IntN(n) == 0 }
	c := fleet("predictive", 1+random.IntN(5))
	if oneIn(3) {
		c.Policy = route.Policies()[random.IntN(len(route.Policies()))]
	}
	c.Seed, c.BlockSize, c.CacheTokens = uint64(seed), 64, []int{8192 << random.IntN(3)}
	speed := []float64{0.01, 0.03, 0.2}[random.IntN(3)] // The slow ones fill the queue.
	c.Speeds = []float64{speed, speed * (0.5 + random.Float64())}
	c.Routers, c.RouterLag, c.NoSharing = 1+random.IntN(3), within(20*time.Millisecond), oneIn(8)
	c.EventLag, c.NoEvents, c.NoStream, c.ClosedLoop = within(time.Second), oneIn(5), oneIn(4), oneIn(2)
	c.Startup, c.IdleTimeout = within(10*time.Second), time.Second+within(20*time.Second)

	s := scenario{oneFault: c.Workers > 1 && oneIn(3)}
	if s.oneFault {
		kinds := []Action{Drain, Kill, Restart, Freeze, ClosePort, Hang, Sleep, Err, Decline}
		c.Script = []Event{{At: within(faultsFor / 2), Action: kinds[random.IntN(len(kinds))], Grace: within(time.Second)}}
	} else {
		c.Shed, c.Roll = oneIn(2), oneIn(5)
		c.StrictTTFT = c.Shed // These runs are too short for the default to be sure of an overload.
		for range random.IntN(20) {
			c.Script = append(c.Script, Event{
				At: within(faultsFor), Action: Action(random.IntN(int(actions))), Worker: random.IntN(c.Workers + 1), Grace: within(2*time.Second) * time.Duration(random.IntN(2)),
			})
		}
	}
	for range random.IntN(10) {
		c.Script = append(c.Script, Event{At: within(faultsFor / 2), Action: HangUp, Worker: random.IntN(100)})
	}
	var err error
	name, rate := workload.Workloads()[random.IntN(len(workload.Workloads()))], 2+10*random.Float64()
	s.trace, err = workload.Generate(name, workload.Params{Requests: 80, Rate: rate, Scale: 0.05, Seed: uint64(seed)})
	if err != nil {
		t.Fatal(err)
	}
	if oneIn(2) {
		c.HostTokens, c.Eviction, c.DiskTokens = 4096<<random.IntN(3), pool.Eviction(random.IntN(2)), 32768*random.IntN(2)
		c.LinkSpeed, c.DiskSpeed = []float64{0, 100, 1000, 80_000}[random.IntN(4)], []float64{500, 40_000}[random.IntN(2)]
	}
	if c.Workers > 1 && oneIn(2) {
		c.Disaggregate, c.PrefillWorkers = []string{route.SplitAuto, route.SplitAlways, route.SplitThreshold}[random.IntN(3)], random.IntN(c.Workers)
		c.SplitTokens, c.TransferSpeed = 256, []float64{300, 5000, 80_000}[random.IntN(3)]
		// The fault befalls the first worker. An engine that cannot serve alone needs another of its role.
		c.AtOnce = c.PrefillWorkers > 0 && oneIn(2) && (!s.oneFault || c.PrefillWorkers > 1)
	}
	if oneIn(3) {
		c.Rules.Classes = map[string]route.Terms{"waits": {TTFT: new(time.Duration(0))}, "quick": {TTFT: new(time.Second), ITL: new(time.Second)}}
		c.Classify = func(r *workload.Request) (string, int) {
			if s.oneFault { // A strict objective would have requests refused.
				return []string{"", "waits"}[r.InputTokens%2], r.OutputTokens%3 - 1
			}
			return []string{"", "waits", "quick"}[r.InputTokens%3], r.OutputTokens%3 - 1
		}
	}
	s.config = c
	return s
}

// play runs a scenario, and returns its whole story and what is wrong with it. Seen counts what happened.
func (sc scenario) play(seen map[string]int) (story string, err error) {
	s, err := newSimulation(sc.config, sc.trace)
	if err != nil {
		return "", err
	}
	var log strings.Builder
	ends := map[string]int{}
	s.observe = func(r *dispatch.Report) {
		ends[r.ID]++
		fmt.Fprintln(&log, r.ID, r.Status, r.Worker, r.Placed.UnixNano(), r.FirstToken.UnixNano(), r.Ended.UnixNano(), r.Retries, r.Migrations)
		seen[fmt.Sprint("status ", r.Status)]++
		seen["retries"], seen["migrations"] = seen["retries"]+r.Retries, seen["migrations"]+r.Migrations
		if r.Reservation != nil && r.Reservation.FetchedTokens > 0 {
			seen["fetches"]++
		}
		if r.PrefillWorker != "" {
			seen[fmt.Sprint("split, at once ", sc.config.AtOnce)]++
		}
		if r.Status == statusHungUp && r.Worker == "" {
			seen["hang-ups in the queue"]++
		}
		var n int
		_, _ = fmt.Sscan(r.ID, &n)
		switch want := sc.trace[n].OutputTokens; {
		case r.Served != (r.Status == statusServed):
			err = fmt.Errorf("request %d has status %d, and served is %v", n, r.Status, r.Served)
		case r.Served && r.OutputTokens != want:
			err = fmt.Errorf("request %d got %d tokens of %d", n, r.OutputTokens, want)
		case !r.Served && r.Status != statusHungUp && sc.oneFault:
			err = fmt.Errorf("request %d failed with status %d, though other workers were sound", n, r.Status)
		}
	}
	// An engine that answers its checks is waited for while no other serves, as it may only be slow.
	s.at(3*faultsFor, func() {
		for number, w := range s.workers {
			if w.hung && !sc.oneFault {
				s.perform(Event{Action: Recover, Worker: number})
			}
		}
	})
	for !s.done() && s.now < longestRun && s.advance() {
		for _, r := range s.routers {
			for _, v := range r.views {
				seen[string(v.State())] = 1
			}
		}
	}
	for n := range sc.trace {
		if times := ends[fmt.Sprint(n)]; times != 1 {
			return "", fmt.Errorf("request %d ended %d times", n, times)
		}
	}
	// No request needed any other engine to be put right in order to end. Now all are.
	mendedAt := max(s.now, faultsFor)
	s.at(mendedAt, func() {
		for number, w := range s.workers {
			action := Recover
			if w.closed {
				action = Restart
			}
			s.perform(Event{Action: action, Worker: number})
		}
		for _, w := range s.agenda { // A slow engine may still be in a long step, for a request that has left.
			if w.next != model.Never {
				mendedAt = max(mendedAt, w.next)
			}
		}
		s.at(mendedAt+longestEjection, func() {})
	})
	for s.now < mendedAt+longestEjection && s.advance() {
	}
	// A roll may still be under way, with a store that uses its grace.
	for end := s.now + wire.DefaultDrainGrace + time.Second; slices.ContainsFunc(s.workers, func(w *worker) bool { return w.givingAway }); {
		for s.at(end, func() {}); s.now < end && s.advance(); {
		}
		if end += wire.DefaultDrainGrace; s.now > 2*longestRun {
			return "", errors.New("a store never ended its drain")
		}
	}
	if len(ends) != s.ended {
		return "", fmt.Errorf("%d requests ended %d times", len(ends), s.ended)
	}
	if err == nil {
		err = s.checkAtRest()
	}
	return log.String(), err
}

// checkAtRest reports anything that is left of requests or of faults.
func (s *simulation) checkAtRest() error {
	for i, r := range s.routers {
		if queued := r.Stats().Queued; queued != 0 {
			return fmt.Errorf("router %d has %d requests in its queue", i, queued)
		}
		for _, v := range r.views {
			if status := v.route.Status(); status.InFlight != 0 || status.Mirrored != 0 || len(v.attempts) != 0 {
				return fmt.Errorf("router %d has %d reservations, %d mirrors and %d connections on worker %s", i, status.InFlight, status.Mirrored, len(v.attempts), v.worker.id)
			}
			if status := v.Status(s.clock()); !v.left && (status.State != health.Ready || status.Silent || !v.route.Status().Routable) {
				return fmt.Errorf("router %d has the sound worker %s as %+v", i, v.worker.id, status)
			}
		}
	}
	if s.expiredLeases > 0 {
		return fmt.Errorf("%d leases expired, though their decoders were alive", s.expiredLeases)
	}
	for _, w := range s.workers {
		if w.sending != 0 || w.receiving != 0 {
			return fmt.Errorf("engine %s still has transfers", w.id)
		}
		if w.wronged {
			return fmt.Errorf("requests were moved off engine %s for a stall, while it was computing", w.id)
		}
	}
	for _, w := range s.agenda {
		if stats := w.engine.Stats(); stats.Running+stats.Waiting != 0 || stats.KVUsage > 0 && w.store == nil {
			return fmt.Errorf("engine %s still has requests: %+v", w.id, stats)
		}
	}
	return nil
}

func TestWholeRouter(t *testing.T) {
	first, last := 0, *seeds-1
	if *oneSeed >= 0 {
		first, last = *oneSeed, *oneSeed
	}
	seen := map[string]int{}
	for seed := first; seed <= last; seed++ {
		sc := drawScenario(t, seed)
		story, err := sc.play(seen)
		if again, _ := sc.play(map[string]int{}); err == nil && again != story {
			err = fmt.Errorf("two runs differ:\n%s\n%s", story, again)
		}
		if err != nil {
			t.Fatalf("replay with -seed %d: %v\n%+v", seed, err, sc.config)
		}
	}
	for _, what := range slices.Sorted(maps.Keys(seen)) {
		t.Log(what, seen[what])
	}
	if last-first < 100 {
		return
	}
	for _, what := range []string{"split, at once false", "split, at once true", "fetches", "retries", "migrations", "down", "ejected", "draining", "status 400", "status 429", "status 499", "hang-ups in the queue", "status 502", "status 503"} {
		if seen[what] == 0 {
			t.Errorf("no scenario led to %s, so the faults test less than they should", what)
		}
	}
}
