package sim

import (
	"flag"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/sim/workload"
)

var allOverloads = flag.Bool("all-overloads", false, "try every workload, also unstreamed and with two routers")

// A load is a workload, with about the rate that two reference engines can serve.
// One with a prompt length has every request alike, so that none is cheaper to pick.
type load struct {
	name, workload        string
	capacity              float64
	prompt, output, cache int
}

var quickLoads, slowLoads = []load{
	{name: "bound by the time between tokens", workload: "no-reuse", capacity: 15, prompt: 2000, output: 100},
	{name: "bound by prefill", workload: "no-reuse", capacity: 9, prompt: 4000, output: 1},
	{name: "bound by KV memory", workload: "no-reuse", capacity: 7, prompt: 1000, output: 1000, cache: 100_000},
}, []load{
	{name: "bound by the batch", workload: "no-reuse", capacity: 40, prompt: 100, output: 500},
	{name: "chat", workload: "chat", capacity: 16},
	{name: "rag", workload: "rag", capacity: 5},
	{name: "hot prefix", workload: "hot-prefix", capacity: 14},
}

const overloadFor = 2 * time.Minute

// offer returns the requests a second that met the objective at a multiple of capacity, and the refusals.
func (l load) offer(t *testing.T, config Config, times float64) (goodput float64, refused []outcome) {
	rate := times * l.capacity
	requests := generate(t, l.workload, int(rate*overloadFor.Seconds()), rate)
	for i := range requests {
		if l.prompt > 0 {
			requests[i] = lone(requests[i].Arrival, uint64(i), l.prompt, l.output)
		}
	}
	if l.cache > 0 {
		config.CacheTokens = []int{l.cache}
	}
	run, ended := outcomes(t, config, requests)
	return run.Goodput * run.Rate, ended[statusOverloaded]
}

func TestGoodputHoldsAtThreeTimesCapacity(t *testing.T) {
	loads := quickLoads
	if *allOverloads {
		loads = append(loads, slowLoads...)
	}
	for _, l := range loads {
		config := fleet("predictive", 2)
		config.Shed, config.StrictTTFT = true, true
		if _, refused := l.offer(t, config, 0.6); len(refused) > 0 {
			t.Errorf("%s: %d were refused well below capacity", l.name, len(refused))
		}
		at, _ := l.offer(t, config, 1)
		above, _ := l.offer(t, config, 1.25)
		beyond, _ := l.offer(t, config, 1.75)
		peak, configs := max(at, above, beyond), map[string]Config{"streamed": config}
		t.Logf("%s: %.1f/s at capacity, %.1f/s at 1.25 times that, and %.1f/s at 1.75", l.name, at, above, beyond)
		if peak < 0.8*l.capacity {
			t.Errorf("%s: the peak is only %.1f/s", l.name, peak)
		}
		if *allOverloads || l == loads[0] {
			unstreamed, shared := config, config
			unstreamed.NoStream, shared.Routers, shared.RouterLag = true, 2, time.Millisecond
			adapters := config
			adapters.Adapters = 200
			configs["unstreamed"], configs["two routers"], configs["200 adapters"] = unstreamed, shared, adapters
			if collapsed, _ := l.offer(t, fleet("predictive", 2), 1.5); collapsed > peak/2 {
				t.Errorf("%s: with no shedding, %.1f/s are left at 1.5 times capacity, so that is no overload", l.name, collapsed)
			}
		}
		for name, config := range configs {
			goodput, refused := l.offer(t, config, 3)
			t.Logf("%s, %s: %.1f/s of %.1f/s; p90 of refusals %v", l.name, name, goodput, peak, p90(refused))
			if goodput < 0.9*peak || p90(refused) > 500*time.Millisecond {
				t.Fail()
			}
		}
	}
}

// thrice is three times capacity from one time to another, after a lone request at 0.
func (l load) thrice(t *testing.T, from, to time.Duration) (config Config, requests workload.Trace) {
	config, rate := fleet("predictive", 2), 3*l.capacity
	config.Shed, config.StrictTTFT = true, true
	requests = workload.Trace{lone(0, 0, l.prompt, l.output)}
	for i, r := range generate(t, l.workload, int(rate*(to-from).Seconds()), rate) {
		requests = append(requests, lone(from+r.Arrival, uint64(i+1), l.prompt, l.output))
	}
	return config, requests
}

// Pauses in refusals go by the wall clock, and the longest comes every 256 s.
func TestGoodputHoldsWheneverAnOverloadBegins(t *testing.T) {
	t.Parallel()
	l := quickLoads[1]
	for _, from := range []time.Duration{13 * time.Second, 156 * time.Second, 221 * time.Second} {
		config, requests := l.thrice(t, from, from+overloadFor)
		if goodput := 3 * l.capacity * mustRun(t, config, requests).Goodput; goodput < l.capacity {
			t.Errorf("from %v on, goodput is %.1f/s", from, goodput)
		}
	}
}

// Prompts wait for room in a full batch in waves, which must not lead the learned speeds astray.
func TestGoodputHoldsThroughALongOverload(t *testing.T) {
	t.Parallel()
	l := slowLoads[0]
	config, requests := l.thrice(t, 0, 5*time.Minute)
	config.Script = []Event{{At: 5*time.Minute + 5*time.Second, Action: Join}} // It gets no request, and shows the fleet's speed.
	s, err := newSimulation(config, requests)
	if err != nil {
		t.Fatal(err)
	}
	for !s.done() && s.advance() {
	}
	if goodput := 3 * l.capacity * s.summary().Goodput; goodput < 0.95*l.capacity {
		t.Errorf("goodput is %.1f/s", goodput)
	}
	views := s.routers[0].views
	if old, joined := views[0].route.Status().PrefillTokensPerSecond, views[2].route.Status().PrefillTokensPerSecond; joined < old/2 || joined > 2*old {
		t.Errorf("a worker is taken to compute %.0f tokens a second, and a new one like it %.0f", old, joined)
	}
}

func TestAPolicyWithNoQueueShedsToo(t *testing.T) {
	config, l := fleet("round-robin", 2), quickLoads[0]
	config.Shed, config.StrictTTFT = true, true
	if goodput, _ := l.offer(t, config, 3); goodput < 0.8*l.capacity {
		t.Errorf("goodput is %.1f/s, and capacity %v/s", goodput, l.capacity)
	}
}

func TestASlowEngineIsNotRefusedForBeingSlow(t *testing.T) {
	config := fleet("predictive", 1)
	config.Speeds, config.Shed = []float64{0.01}, true // 5 s to the first token, and 600 ms between tokens.
	var requests workload.Trace
	for i := range 200 {
		requests = append(requests, lone(time.Duration(i/5)*40*time.Second+time.Duration(i%5)*time.Second, uint64(i), 1000, 20))
	}
	if run := mustRun(t, config, requests); run.Errors > 0 || run.Goodput > 0 {
		t.Errorf("%d were refused, and %.2f met the objective", run.Errors, run.Goodput)
	}
}
