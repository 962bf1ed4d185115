package sim

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/dispatch"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

var wholeSweep = flag.Bool("whole-sweep", false, "try every load on every fleet, and not a sample")

// A tide gives a load at each time, as a share of what the fleet can serve.
type tide func(at time.Duration) float64

func steady(share float64) tide { return func(time.Duration) float64 { return share } }

// openLoad returns Poisson arrivals that follow a tide.
func openLoad(seed uint64, capacity float64, length time.Duration, load tide, size func(*rand.Rand) (input, output int)) (requests workload.Trace) {
	const most = 8
	random := rand.New(rand.NewPCG(seed, 1))
	for at := time.Duration(0); at < length; at += time.Duration(random.ExpFloat64() / (most * capacity) * float64(time.Second)) {
		if random.Float64()*most < load(at) {
			input, output := size(random)
			requests = append(requests, lone(at, random.Uint64(), input, output))
		}
	}
	return requests
}

// batchJob returns so many requests, of which the clients' first ones come evenly over the ramp.
func batchJob(clients, requests int, ramp time.Duration, size func(*rand.Rand) (input, output int)) (all workload.Trace) {
	random := rand.New(rand.NewPCG(uint64(clients), 2))
	for i := range requests {
		input, output := size(random)
		all = append(all, lone(ramp*time.Duration(min(i, clients))/time.Duration(clients), random.Uint64(), input, output))
	}
	return all
}

// A reference engine serves about these many requests a second, when it is never idle.
const alikeCapacity, mixedCapacity = 6, 4.2

func alike(*rand.Rand) (input, output int) { return 3000, 20 }

func mixed(random *rand.Rand) (input, output int) {
	if random.IntN(50) == 0 {
		return 100_000, 200
	}
	return 500, 200
}

// A harmless load is within its fleet's capacity, or limits itself.
type harmless struct {
	name string
	make func(*testing.T, *Config) workload.Trace
}

func open(name string, capacity float64, length time.Duration, load tide, size func(*rand.Rand) (int, int)) harmless {
	return harmless{name, func(_ *testing.T, c *Config) workload.Trace {
		return openLoad(c.Seed, capacity*float64(c.Workers), length, load, size)
	}}
}

func closed(name string, each int, ramp, think time.Duration, size func(*rand.Rand) (int, int)) harmless {
	return harmless{name, func(_ *testing.T, c *Config) workload.Trace {
		c.Clients = Clients{Batch: each * c.Workers, Think: think}
		return batchJob(c.Clients.Batch, (each+400)*c.Workers, ramp, size)
	}}
}

func generated(name string, rate float64, closedLoop bool) harmless {
	return harmless{name + map[bool]string{true: ", closed loop"}[closedLoop], func(t *testing.T, c *Config) workload.Trace {
		c.ClosedLoop = closedLoop
		return generate(t, name, int(120*rate)*c.Workers, rate*float64(c.Workers))
	}}
}

var harmlessLoads = []harmless{
	open("nine tenths", alikeCapacity, 90*time.Second, steady(0.9), alike),
	open("a ramp to nine tenths", alikeCapacity, 90*time.Second, func(at time.Duration) float64 { return min(at.Seconds()/60, 0.9) }, alike),
	open("bursts of 6 times for 5 s", alikeCapacity, 2*time.Minute, func(at time.Duration) float64 {
		return map[bool]float64{true: 6, false: 0.3}[at%time.Minute < 5*time.Second]
	}, alike),
	open("twice for 15 s", alikeCapacity, 90*time.Second, func(at time.Duration) float64 {
		return map[bool]float64{true: 2, false: 0.5}[at/(15*time.Second) == 1]
	}, alike),
	open("long prompts at a half", mixedCapacity, 5*time.Minute, steady(0.5), mixed),
	open("long prompts at three quarters", mixedCapacity, 5*time.Minute, steady(0.75), mixed),
	closed("a batch at once", 200, 0, 0, alike),
	closed("a batch over 8 s", 200, 8*time.Second, 0, alike),
	closed("a batch over 60 s", 100, time.Minute, 0, alike),
	closed("a batch that thinks", 100, 10*time.Second, 5*time.Second, alike),
	closed("a batch with long prompts", 64, 20*time.Second, 0, mixed),
	generated("chat", 5, false),
	generated("rag", 1.8, false),
	generated("agents", 0.6, true),
}

// With default flags, a router refuses next to nothing of such loads, and loses no goodput to one that never refuses.
func TestDefaultsDoNoHarm(t *testing.T) {
	t.Parallel()
	fleets := []struct{ workers, routers, adapters int }{{1, 1, 0}, {2, 2, 0}, {2, 1, 200}, {1, 3, 20}, {4, 3, 200}, {8, 2, 0}, {16, 1, 20}, {64, 1, 0}, {64, 3, 200}}
	for i, load := range harmlessLoads {
		for j, f := range fleets {
			if !*wholeSweep && j != i%4 {
				continue
			}
			t.Run(fmt.Sprintf("%s/%d workers, %d routers, %d adapters", load.name, f.workers, f.routers, f.adapters), func(t *testing.T) {
				t.Parallel()
				config := fleet("predictive", f.workers)
				config.Routers, config.RouterLag, config.RouterJitter = f.routers, time.Millisecond, 50*time.Millisecond
				config.Adapters, config.NoStream, config.Seed, config.BlockSize = f.adapters, (i+j)%3 == 0, uint64(i*100+j), 1024
				requests := load.make(t, &config)
				off := mustRun(t, config, requests)
				config.Shed = true
				on := mustRun(t, config, requests)
				t.Logf("%d of %d refused; goodput %.1f%%, and %.1f%% with no objective", on.Errors, on.Requests, 100*on.Goodput, 100*off.Goodput)
				if 1000*on.Errors >= on.Requests || on.Goodput < off.Goodput-0.01 {
					t.Fail()
				}
			})
		}
	}
}

// An outcome is how one try at a request ended.
type outcome struct {
	arrived, took time.Duration
	status        int
}

// outcomes runs a simulation, and also returns every try by its status.
func outcomes(t *testing.T, config Config, requests workload.Trace) (run report.Run, byStatus map[int][]outcome) {
	t.Helper()
	s, err := newSimulation(config, requests)
	if err != nil {
		t.Fatal(err)
	}
	byStatus = map[int][]outcome{}
	s.observe = func(r *dispatch.Report) {
		byStatus[r.Status] = append(byStatus[r.Status], outcome{r.Arrived.Sub(epoch), r.Ended.Sub(r.Arrived), r.Status})
	}
	for !s.done() && s.advance() {
	}
	return s.summary(), byStatus
}

func p90(all []outcome) time.Duration {
	if len(all) == 0 {
		return 0
	}
	return slices.SortedFunc(slices.Values(all), func(a, b outcome) int { return int(a.took - b.took) })[len(all)*9/10].took
}

// A batch that grows for long enough is an overload meanwhile. That must end when it stops growing.
func TestABatchIsNotRefusedOnceItsNumberIsSteady(t *testing.T) {
	t.Parallel()
	for i, c := range []struct {
		name            string
		ramp, think     time.Duration
		backoff, within time.Duration
	}{
		{"over 8 s", 8 * time.Second, 0, 0, 9 * time.Second},
		{"over 45 s", 45 * time.Second, 0, 0, 9 * time.Second},
		{"that thinks", 30 * time.Second, 3 * time.Second, 0, 20 * time.Second},
		{"that comes back after 500 ms", 30 * time.Second, 0, 500 * time.Millisecond, 20 * time.Second},
		{"that comes back after 1 s", 30 * time.Second, 0, time.Second, 20 * time.Second},
	} {
		for _, routers := range []int{1, 3} {
			for _, strict := range []bool{false, true} {
				if !*wholeSweep && (routers == 3) != (strict && i == 0 || !strict && i == 2) {
					continue
				}
				t.Run(fmt.Sprintf("%s/%d routers/strict %v", c.name, routers, strict), func(t *testing.T) {
					t.Parallel()
					config := fleet("predictive", 2)
					config.Shed, config.StrictTTFT, config.BlockSize = true, strict, 1024
					config.Routers, config.RouterLag, config.RouterJitter = routers, time.Millisecond, 50*time.Millisecond
					config.Clients = Clients{Batch: 400, Think: c.think, Backoff: c.backoff, Retries: 1 << 20}
					_, ended := outcomes(t, config, batchJob(400, 1800, c.ramp, alike))
					refused := ended[statusOverloaded]
					if len(refused) == 0 {
						if strict {
							t.Error("none was refused while the number grew")
						}
						return
					}
					last := refused[len(refused)-1]
					if t.Logf("%d refusals, the last at %v", len(refused), last.arrived+last.took); last.arrived+last.took > c.ramp+c.within {
						t.Fail()
					}
				})
			}
		}
	}
}

func TestALastingOverloadIsRefusedQuickly(t *testing.T) {
	t.Parallel()
	for name, edit := range map[string]func(*Config){
		"plain":                   func(*Config) {},
		"200 adapters":            func(c *Config) { c.Adapters = 200 },
		"3 routers":               func(c *Config) { c.Routers, c.RouterLag, c.RouterJitter = 3, time.Millisecond, 50*time.Millisecond },
		"clients that try again":  func(c *Config) { c.Clients.Retries = 2 },
		"clients that hang up":    func(c *Config) { c.Clients.Timeout = 8 * time.Second },
		"the same, with no queue": func(c *Config) { c.Clients.Timeout, c.Policy = 8*time.Second, "least-loaded" },
	} {
		for strict, sure := range map[bool]time.Duration{false: 30 * time.Second, true: 5 * time.Second} {
			t.Run(fmt.Sprintf("%s/strict %v", name, strict), func(t *testing.T) {
				t.Parallel()
				config := fleet("predictive", 2)
				config.Shed, config.StrictTTFT, config.BlockSize = true, strict, 1024
				edit(&config)
				const length = 2 * time.Minute
				surge := func(at time.Duration) float64 { return map[bool]float64{true: 3, false: 0.5}[at < length] }
				_, ended := outcomes(t, config, openLoad(1, 2*alikeCapacity, length+30*time.Second, surge, alike))
				refused := ended[statusOverloaded]
				if len(refused) == 0 {
					t.Fatal("none was refused")
				}
				late := slices.DeleteFunc(ended[statusServed], func(o outcome) bool { return o.arrived < length-30*time.Second || o.arrived > length })
				first, last := refused[0].arrived+refused[0].took, refused[len(refused)-1].arrived
				t.Logf("%d refusals from %v to %v, p90 %v; of the last 30 s, %d served, p90 %v", len(refused), first, last, p90(refused), len(late), p90(late))
				if first > sure || last > length+10*time.Second || p90(refused) > 500*time.Millisecond || len(late) < 30*2*alikeCapacity*8/10 || p90(late) > 4*time.Second {
					t.Fail()
				}
			})
		}
	}
}

// With a request or two a second, each of seconds of work, evidence comes slowly.
func TestAnOverloadOfFewLargeRequestsIsNotForgotten(t *testing.T) {
	t.Parallel()
	config := fleet("predictive", 2)
	config.Shed, config.BlockSize = true, 4096
	const length = 30 * time.Minute
	large := func(random *rand.Rand) (int, int) { return 10_000 + random.IntN(60_000), 20 }
	_, ended := outcomes(t, config, openLoad(1, 0.66, length, steady(1.6), large))
	late := slices.DeleteFunc(ended[statusServed], func(o outcome) bool { return o.arrived < length/3 })
	t.Logf("%d refusals, p90 %v; p90 of those served later on %v", len(ended[statusOverloaded]), p90(ended[statusOverloaded]), p90(late))
	if p90(ended[statusOverloaded]) > 500*time.Millisecond || p90(late) > time.Minute || len(late) < 700 {
		t.Fail()
	}
}

// Engines take every request and slow down until their clients give up, so that no queue is left to see.
func TestAnOverloadWhoseClientsTimeOutIsRefused(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		streams bool
		routers int
		timeout time.Duration
		itl     time.Duration // As set by the operator, whose clients cannot wait for replies at the default.
	}{{false, 1, time.Minute, 0}, {false, 3, time.Minute, 0}, {true, 1, time.Minute, 0}, {true, 3, time.Minute, 0}, {false, 1, 30 * time.Second, 30 * time.Millisecond}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			t.Parallel()
			config := fleet("predictive", 2)
			config.Shed, config.BlockSize, config.NoStream, config.Clients.Timeout = true, 1024, !c.streams, c.timeout
			config.Routers, config.RouterLag, config.RouterJitter = c.routers, time.Millisecond, 50*time.Millisecond
			if c.itl > 0 {
				config.Objective.ITL, config.StrictITL = c.itl, true
			}
			const calm, length = 30 * time.Second, 5 * time.Minute
			surge := func(at time.Duration) float64 { return map[bool]float64{true: 0.1, false: 1}[at < calm] }
			_, ended := outcomes(t, config, openLoad(1, 20, length, surge, func(*rand.Rand) (int, int) { return 2000, 600 }))
			refused := ended[statusOverloaded]
			late := slices.DeleteFunc(ended[statusServed], func(o outcome) bool { return o.arrived < length-3*time.Minute || o.arrived > length-time.Minute })
			if len(refused) == 0 {
				t.Fatalf("none was refused, and %d were served in two minutes", len(late))
			}
			t.Logf("refusals from %v, p90 %v; %d served in two minutes", refused[0].arrived-calm, p90(refused), len(late))
			if refused[0].arrived > calm+75*time.Second || p90(refused) > 500*time.Millisecond || len(late) < 600 {
				t.Fail()
			}
		})
	}
}

// A request that an engine turns down has had its answer, and is no sign that clients give up.
func TestABatchWithBadRequestsIsNotRefused(t *testing.T) {
	t.Parallel()
	for _, routers := range []int{1, 3} {
		for _, streams := range []bool{true, false} {
			t.Run(fmt.Sprintf("%d routers/streams %v", routers, streams), func(t *testing.T) {
				t.Parallel()
				config := fleet("predictive", 1)
				config.Shed, config.BlockSize, config.NoStream, config.Clients = true, 1024, !streams, Clients{Batch: 100}
				config.Routers, config.RouterLag, config.RouterJitter = routers, time.Millisecond, 50*time.Millisecond
				for at := time.Second; at < 10*time.Minute; at += time.Second {
					config.Script = append(config.Script, Event{At: at, Action: Reject}, Event{At: at + 10*time.Millisecond, Action: Recover})
				}
				_, ended := outcomes(t, config, batchJob(100, 3000, 0, alike))
				if bad, refused := len(ended[statusBadRequest]), len(ended[statusOverloaded]); bad < 100 || refused > 0 {
					t.Errorf("%d were refused, with %d bad requests", refused, bad)
				}
			})
		}
	}
}
