package route

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/route/speed"
	"github.com/stoker-llm/stoker/kv"
)

// load gives a worker so many requests that are past their prefill.
func (f *fleet) load(id string, requests, tokens int) {
	for range requests {
		f.mustReserve(pinned(id, ask(text(1e6+f.workers[id].inFlight, tokens)))).FirstToken(f.clock)
	}
}

func (f *fleet) chosen(req *Request) string {
	f.Helper()
	e, err := f.Peek(f.clock, req)
	if err != nil {
		f.Fatal(err)
	}
	return e.Chosen
}

func TestPlainPolicies(t *testing.T) {
	for policy, tolerance := range map[string]int{"round-robin": 0, "least-loaded": 0, "power-of-two": 4, "random": 60} {
		f := newFleet(t, policy, 4)
		f.store(f.w[0], text(1, 1600))
		for range 1000 {
			f.mustReserve(ask(text(1, 1600)))
		}
		for _, w := range f.w {
			if n := w.Status().InFlight; n < 250-tolerance || n > 250+tolerance {
				t.Errorf("%s gave %s %d of 1,000", policy, w.ID(), n)
			}
		}
	}
}

// Each case sits on one side of a threshold in the peer's published rule. w0
// holds 1,600 tokens of the prompt and has the load; the others are idle.
func TestBaselinesFollowTheirFormulas(t *testing.T) {
	for _, c := range []struct {
		policy                            string
		tokens, queued, requests, decoded int
		staysOnW0                         bool
	}{
		{"dynamo", 3200, 0, 1, 1584, true}, {"dynamo", 3200, 0, 1, 1616, false},
		{"dynamo", 3200, 784, 0, 0, true}, {"dynamo", 3200, 816, 0, 0, false},
		{"llm-d", 1984, 286_000, 0, 0, true}, {"llm-d", 1984, 287_000, 0, 0, false},
		{"llm-d", 2016, 1584, 0, 0, true}, {"llm-d", 2016, 1616, 0, 0, false},
		{"sglang", 5312, 0, 1, 0, true}, {"sglang", 5344, 0, 1, 0, false},
		{"sglang", 3200, 0, 85, 0, true}, {"sglang", 3200, 0, 86, 0, false},
		{"lmetric", 2000, 0, 3, 0, true}, {"lmetric", 2000, 0, 4, 0, false},
	} {
		f := newFleet(t, c.policy, 4)
		f.store(f.w[0], text(1, 1600))
		f.load("w0", c.requests, c.decoded)
		if c.queued > 0 {
			f.mustReserve(pinned("w0", ask(text(2, c.queued))))
		}
		equal(t, fmt.Sprintf("%+v", c), f.chosen(ask(text(1, c.tokens))) == "w0", c.staysOnW0)
	}
}

func TestBaselinesPredictAsTheirOwnersDo(t *testing.T) {
	for policy, want := range map[string]int{"dynamo": 0, "sglang": 0, "lmetric": 0, "llm-d": 1600} {
		f, req := newFleet(t, policy, 1), ask(text(1, 1600))
		f.add(noEvents)
		f.mustReserve(pinned("w0", ask(text(1, 1600))))
		f.run(pinned("w1", ask(text(1, 1600))))
		equal(t, policy+" at first", f.candidate("w0", req).Predicted, want)
		f.pass(2 * time.Second)
		equal(t, policy+" after 2 s", f.candidate("w0", req).Predicted, 0)
		equal(t, policy+" without events", f.candidate("w1", req).Predicted, 1600)
	}
}

func TestFaultHerdingOnASystemPrompt(t *testing.T) {
	for _, together := range []int{1, 8} {
		for _, events := range []bool{true, false} {
			f, system := newFleet(t, "", 4, func(c *WorkerConfig) { c.Events = events }), text(1, 4096)
			homes, counts := make([]*Worker, 64), map[*Worker]int{}
			for turn := range 3 {
				var flying []*Reservation
				for session := range homes {
					res := f.mustReserve(ask(system, text(10+session, 320*(turn+1))))
					if f.prefill(res, 10_000); turn == 0 {
						homes[session] = res.Worker
						counts[res.Worker]++
					} else if res.Worker != homes[session] {
						t.Errorf("%d together: session %d moved in turn %d", together, session, turn)
					}
					if flying = append(flying, res); len(flying) == together {
						for _, res := range flying {
							res.Release(f.clock, served)
						}
						flying = nil
					}
				}
			}
			for w, n := range counts {
				if n > 64*35/100 {
					t.Errorf("%d together: %s has %d of 64 sessions", together, w.ID(), n)
				}
			}
		}
	}
}

func TestRepeatedPromptIsNotCopiedOnAnIdleFleet(t *testing.T) {
	f := newFleet(t, "", 4)
	home := f.run(ask(text(1, 4096))).Worker
	for range 100 {
		equal(t, "worker", f.run(ask(text(1, 4096))).Worker.ID(), home.ID())
	}
}

func TestFaultLoadAccountingSpreadsOnePrefix(t *testing.T) {
	for _, light := range []bool{false, true} {
		f := newFleet(t, "", 8)
		for range 200 {
			req := ask(text(1, 2048))
			req.Light = light
			if res := f.mustReserve(req); !light {
				f.prefill(res, 10_000)
			}
		}
		for _, w := range f.w {
			if n := w.Status().InFlight; n < 15 || n > 35 {
				t.Errorf("light %v: %s has %d of 200", light, w.ID(), n)
			}
		}
	}
}

// Conversations share only a template's first blocks, and overlap in time.
func TestConversationsStickAndSpreadAtAnySpeed(t *testing.T) {
	for _, speed := range []float64{200, 50_000} {
		for _, events := range []bool{true, false} {
			for _, stream := range []bool{true, false} {
				t.Run(fmt.Sprintf("speed=%v,events=%v,stream=%v", speed, events, stream), func(t *testing.T) {
					f := newFleet(t, "", 2, func(c *WorkerConfig) { c.Events, c.Slots = events, 4 })
					homes := make([]string, 6)
					var last *Reservation
					for turn := range 4 {
						for i := range homes {
							req := ask(text(1, 32), text(10+i, 400+96*turn))
							req.Stream = stream
							res := f.submit(req).res
							if res == nil {
								t.Fatalf("turn %d of conversation %d had to wait", turn, i)
							}
							if turn == 0 {
								homes[i] = res.Worker.ID()
							}
							equal(t, fmt.Sprintf("turn %d of conversation %d", turn, i), res.Worker.ID(), homes[i])
							f.prefill(res, speed)
							f.pass(time.Duration(200 / speed * float64(time.Second)))
							last.Release(f.clock, Outcome{Served: true, OutputTokens: 30})
							last = res
						}
					}
					if slices.Sort(homes); homes[2] == homes[3] {
						t.Errorf("homes: %v", homes)
					}
				})
			}
		}
	}
}

func TestUnrelatedConversationsSpreadOnAnIdleFleet(t *testing.T) {
	f, counts := newFleet(t, "", 4), map[*Worker]int{}
	for i := range 8 {
		counts[f.run(ask(text(1, 32), text(10+i, 480))).Worker]++
	}
	for _, w := range f.w {
		equal(t, "conversations on "+w.ID(), counts[w], 2)
	}
}

func TestBurstSpreadsOverSlowEnginesBeforeAnythingIsLearned(t *testing.T) {
	f := newFleet(t, "", 2)
	f.submit(ask(text(1, 2000)))
	f.pass(time.Second)
	f.submit(ask(text(2, 2000)))
	f.pass(8 * time.Second)
	for i := range 10 {
		f.submit(ask(text(10+i, 2000)))
	}
	if n := f.w[0].Status().InFlight; n < 5 || n > 7 {
		t.Errorf("w0 has %d of 12", n)
	}
}

func TestConversationLeavesOnlyWhenLoadForbids(t *testing.T) {
	for backlog, want := range map[int]string{2000: "w0", 100_000: "w1"} {
		f := newFleet(t, "", 2)
		f.run(pinned("w0", ask(text(1, 8000))))
		f.mustReserve(pinned("w0", ask(text(2, backlog))))
		equal(t, fmt.Sprint("behind ", backlog, " tokens"), f.chosen(ask(text(1, 8320))), want)
	}
}

func TestLowerTiersEarnLess(t *testing.T) {
	f, req := newFleet(t, "", 4), ask(text(1, 3200))
	for i, tier := range []kv.Tier{kv.Device, kv.Host, kv.Disk} {
		f.publish(f.w[i], 0, kv.Stored, tier, text(1, 3200))
	}
	e, _ := f.Peek(f.clock, req)
	for i := range 3 {
		if e.Workers[i].CostMS >= e.Workers[i+1].CostMS {
			t.Errorf("costs do not rise from device to nothing: %+v", e.Workers)
		}
	}
	equal(t, "tokens", e.Workers[1].Host+e.Workers[2].Disk, 6400)
}

func TestFullCacheRepelsWork(t *testing.T) {
	f := newFleet(t, "", 2, func(c *WorkerConfig) { c.CapacityTokens = 20_000 })
	f.store(f.w[0], text(1, 1600))
	f.load("w0", 1, 12_000)
	f.load("w1", 1, 12_000)
	req := ask(text(1, 16_000))
	equal(t, "with equal caches", f.chosen(req), "w0")
	f.w[1].Update(workerConfig("w1"))
	equal(t, "when only w1 has room", f.chosen(req), "w1")
}

func TestLoadReportsCountOnlyForeignTraffic(t *testing.T) {
	for _, policy := range []string{"predictive", "least-loaded"} {
		f := newFleet(t, policy, 2)
		own := f.mustReserve(pinned("w1", ask(text(1, 64))))
		own.Release(f.clock, served)
		f.w[1].ReportLoad(f.clock, gauge.Load{Running: 1, KVUsage: -1})
		equal(t, "our own request, just ended", f.w[1].Status().Foreign, 0)

		f.load("w1", 2, 64)
		f.w[0].ReportLoad(f.clock, gauge.Load{Running: 20, Waiting: 5, KVUsage: 0.5})
		equal(t, "foreign requests", f.w[0].Status().Foreign, 25)
		equal(t, policy, f.chosen(ask(text(2, 1600))), "w1")
		f.pass(time.Minute)
		equal(t, policy+" once the report is old", f.chosen(ask(text(2, 1600))), "w0")
	}
}

func near(t *testing.T, what string, got, want float64) {
	t.Helper()
	if math.Abs(got/want-1) > 0.15 {
		t.Errorf("%s: got %.4g, want about %.4g", what, got, want)
	}
}

// teach serves requests of varied lengths on an engine with these speeds, in tokens a second.
func (f *fleet) teach(w *Worker, requests int, stream bool, prefill, decode float64) {
	for range requests {
		i := w.space.traffic.admitted
		req := pinned(w.ID(), ask(text(5000+i, 320+i*7919%4000)))
		req.Stream = stream
		res, output := f.mustReserve(req), 20+i*31%200
		f.prefill(res, prefill)
		f.pass(time.Duration(float64(output-1) / decode * float64(time.Second)))
		res.Progress(output)
		res.Release(f.clock, Outcome{Served: true})
	}
}

func TestLearnsSpeedsFromEveryKindOfReply(t *testing.T) {
	for _, speeds := range [][2]float64{{200, 20}, {50_000, 150}} {
		for _, events := range []bool{true, false} {
			for _, stream := range []bool{true, false} {
				f := newFleet(t, "", 1, func(c *WorkerConfig) { c.Events = events })
				f.teach(f.w[0], 200, stream, speeds[0], speeds[1])
				status, what := f.w[0].Status(), fmt.Sprintf("events %v, stream %v", events, stream)
				near(t, what+": decode", status.DecodeTokensPerSecond, speeds[1])
				if events || stream || speeds[0] < 1000 { // Otherwise prefill is too small a part of any time seen.
					near(t, what+": prefill", status.PrefillTokensPerSecond, speeds[0])
				}
			}
		}
	}
}

func TestLearnsUnequalWorkersAndFollowsChange(t *testing.T) {
	f := newFleet(t, "", 2)
	check := func(speeds [2]float64, want string) {
		for range 40 {
			f.teach(f.w[0], 1, true, speeds[0], 50)
			f.teach(f.w[1], 1, true, speeds[1], 50)
		}
		for i, w := range f.w {
			near(t, w.ID(), w.Status().PrefillTokensPerSecond, speeds[i])
		}
		equal(t, "the choice", f.chosen(ask(text(1, 8000))), want)
	}
	check([2]float64{20_000, 5000}, "w0")
	check([2]float64{500, 5000}, "w1")
}

func TestWorkerThatWarmedUpSlowlyIsTriedAgain(t *testing.T) {
	f := newFleet(t, "", 2)
	f.teach(f.w[0], 5, true, 10_000, 50)
	f.teach(f.w[1], 1, true, 100, 50)
	tried := 0
	for i := range 600 {
		if f.run(ask(text(i, 1600))).Worker == f.w[1] {
			tried++
		}
		f.pass(10 * time.Second)
	}
	if tried < 200 {
		t.Errorf("w1 got %d of 600 requests", tried)
	}
}

func TestFloorNeverExceedsCost(t *testing.T) {
	f, random := newFleet(t, "", 6), rand.New(rand.NewPCG(3, 3))
	for i := range 500 {
		req := ask(text(random.IntN(3), 1600), text(10+random.IntN(60), 16*random.IntN(300)))
		res := f.mustReserve(req)
		if i%20 > 0 {
			f.prefill(res, float64(2000*(1+uint32(res.Worker.IndexID()))))
		}
		if i%4 > 0 {
			res.Release(f.clock, Outcome{Served: true, OutputTokens: 100})
		}
		c, _ := f.survey(ask(text(random.IntN(3), 1600), text(10+random.IntN(60), 3200)))
		for _, target := range c.targets {
			prompt, reply, _ := c.cost(target)
			floor := c.floorLike(target)
			if cost := prompt + reply; floor.of(target) > cost*(1+1e-9) {
				t.Fatalf("step %d: the floor is %v and the cost %v", i, floor.of(target), cost)
			}
		}
	}
}

func TestChoicesAtOnePaceTeachTheSame(t *testing.T) {
	type lesson struct {
		seconds   speed.Usage
		batchCost batchCost
		output    float64
	}
	for _, stream := range []bool{true, false} {
		for _, usage := range []bool{true, false} {
			teach := func(choices int) lesson {
				f := newFleetWith(t, Config{Objective: Objective{ITL: time.Second}}, 1, noEvents)
				for i := range 50 {
					req := ask(text(i, 1600))
					req.Stream, req.Choices = stream, choices
					res, outcome := f.mustReserve(req), Outcome{Served: true}
					f.prefill(res, 10_000)
					f.pass(2 * time.Second)
					if tokens := 61 * max(choices, 1); usage {
						outcome.OutputTokens = tokens
					} else {
						res.Progress(tokens)
					}
					res.Release(f.clock, outcome)
				}
				near(t, "decode", f.w[0].Status().DecodeTokensPerSecond, 30)
				s := f.w[0].space
				return lesson{s.speeds[0].Seconds, s.batchCost, s.traffic.outputTokens}
			}
			for _, choices := range []int{0, 8} {
				equal(t, fmt.Sprintf("%d choices, stream %v, usage %v", choices, stream, usage), teach(choices), teach(1))
			}
		}
	}
}
