package sim

import (
	"math"
	"slices"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/observe/scale"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
)

// Kubernetes' autoscaler reads its metric every hpaPeriod, and ignores a change within hpaTolerance.
const hpaPeriod, hpaTolerance = 15 * time.Second, 0.1

// A fleet stops scaling so long after its trace has ended, so that a run with a request that never ends does.
const maxOverrun = 24 * time.Hour

// A rule is asked, every scale.Interval, for the size of each deployment.
type rule func(s *simulation, deployments []*deployment)

var rules = []struct {
	name  string
	start func(*simulation) rule
}{
	{"stoker", stokerRule},
	{"llm-d-tokens", tokensRule},
	{"llm-d-latency", latencyRule},
	{"dynamo", dynamoRule},
}

// AutoscaleRules lists the values of Config.Autoscale.
func AutoscaleRules() (names []string) {
	for _, r := range rules {
		names = append(names, r.name)
	}
	return names
}

// A deployment is the workers of one role that are not draining.
type deployment struct {
	role    gauge.Role
	workers []*worker // The oldest first.
	// leaving names those to remove before any other that has started.
	leaving []string
	polls   []poll // The latest last.
}

// ready returns the workers that have started.
func (d *deployment) ready() []*worker {
	return slices.DeleteFunc(slices.Clone(d.workers), func(w *worker) bool { return w.engine == nil || w.views == nil })
}

// autoscale has the rule size the fleet from now on.
func (s *simulation) autoscale() {
	var deployments []*deployment
	for _, w := range s.workers {
		if last := len(deployments) - 1; last < 0 || deployments[last].role != w.pairing.Role {
			deployments = append(deployments, &deployment{role: w.pairing.Role})
		}
		d := deployments[len(deployments)-1]
		d.workers = append(d.workers, w)
	}
	size := rules[slices.Index(AutoscaleRules(), s.Autoscale)].start(s)
	var tick func()
	tick = func() {
		size(s, deployments)
		now := report.Size{Seconds: s.now.Seconds()}
		for _, d := range deployments {
			d.workers = slices.DeleteFunc(d.workers, func(w *worker) bool { return w.leftAt != model.Never })
			now.Workers += len(d.workers)
		}
		if len(s.sizes) == 0 || s.sizes[len(s.sizes)-1].Workers != now.Workers {
			s.sizes = append(s.sizes, now)
		}
		if s.now < s.trace.Duration()+maxOverrun {
			s.after(scale.Interval, tick)
		}
	}
	tick()
}

// A behavior is how Kubernetes' autoscaler is set to move in each direction.
type behavior struct{ up, down pace }

// A pace limits one direction. A size must have been asked for throughout the window.
// In a period the size changes by pods, or by a share of itself if that is more.
type pace struct {
	window, period time.Duration
	pods           int
	share          float64
}

// chartBehavior is Kubernetes' default, with the window that the Helm chart sets.
var chartBehavior = behavior{up: pace{period: hpaPeriod, pods: 4, share: 1}, down: pace{window: 30 * time.Second, period: hpaPeriod, share: 1}}

// A poll is one reading of the metric: what it asked for, and the size just before.
type poll struct {
	at          time.Duration
	asked, size int
}

// limit returns how far the size may go now in a direction, which is 1 or -1. The last poll is the present one.
func (p pace) limit(polls []poll, direction int) int {
	last := polls[len(polls)-1]
	change, from := direction*(last.asked-last.size), last.size
	for _, old := range slices.Backward(polls) {
		if last.at-old.at < p.window {
			change = min(change, direction*(old.asked-last.size))
		}
		if last.at-old.at < p.period && direction*old.size < direction*from {
			from = old.size
		}
	}
	allowed := max(p.pods, int(math.Ceil(p.share*float64(from)))) - direction*(last.size-from)
	return direction * max(min(change, allowed), 0)
}

// follow does what Kubernetes' autoscaler would with a metric that asks for so many workers.
func (s *simulation) follow(deployments []*deployment, d *deployment, wanted float64, b behavior) {
	if s.now%hpaPeriod != 0 {
		return
	}
	size := len(d.workers)
	if len(d.polls) == 0 {
		d.polls = []poll{{s.now, size, size}}
	}
	asked := int(math.Ceil(wanted))
	if math.Abs(wanted/float64(size)-1) <= hpaTolerance+1e-9 {
		asked = size
	}
	longest := max(b.up.window, b.up.period, b.down.window, b.down.period)
	d.polls = append(slices.DeleteFunc(d.polls, func(old poll) bool { return s.now-old.at >= longest }), poll{s.now, asked, size})
	s.resize(deployments, d, size+b.up.limit(d.polls, 1)+b.down.limit(d.polls, -1))
}

// resize starts or removes workers as a Deployment does. It keeps at least one, and the fleet within MaxWorkers.
func (s *simulation) resize(deployments []*deployment, d *deployment, size int) {
	room := s.maxWorkers()
	for _, other := range deployments {
		room -= len(other.workers)
	}
	for size = min(max(size, 1), len(d.workers)+max(room, 0)); len(d.workers) < size; {
		places := slices.DeleteFunc(numbers(s.Workers), func(place int) bool { return s.pairing(place).Role != d.role })
		d.workers = append(d.workers, s.join(places[len(d.workers)%len(places)], func() {}))
	}
	for len(d.workers) > size {
		i := len(d.workers) - 1
		if chosen := slices.IndexFunc(d.workers, func(w *worker) bool { return slices.Contains(d.leaving, w.id) }); chosen >= 0 && d.workers[i].views != nil {
			i = chosen
		}
		if w := d.workers[i]; w.views == nil {
			w.engine, w.leftAt = nil, s.now
		} else {
			s.drain(w, 0)
		}
		d.workers = slices.Delete(d.workers, i, i+1)
	}
}

func numbers(n int) (all []int) {
	for i := range n {
		all = append(all, i)
	}
	return all
}

// stokerRule follows the first router's advice, as the routers on a bus all do.
func stokerRule(s *simulation) rule {
	scaler := scale.New(s.routers[0].Router)
	return func(s *simulation, deployments []*deployment) {
		of := func(g scale.Group) *deployment {
			return deployments[slices.IndexFunc(deployments, func(d *deployment) bool { return d.role == g.Role })]
		}
		var leaving []string
		for _, advice := range scaler.Advise(s.clock(), func(g scale.Group) scale.Supply {
			return scale.Supply{Starting: len(of(g).workers) - len(of(g).ready()), Startup: max(s.Startup, time.Second)}
		}) {
			d := of(advice.Group)
			d.leaving, leaving = advice.Leaving, append(leaving, advice.Leaving...)
			s.follow(deployments, d, float64(advice.Wanted), chartBehavior)
		}
		for _, r := range s.routers {
			r.Cordon(leaving)
		}
	}
}
