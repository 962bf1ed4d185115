package sim

import (
	"math"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/sim/workload"
)

func near(t *testing.T, what string, got, want, tolerance float64) {
	t.Helper()
	if math.Abs(got-want) > tolerance {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func finish(t *testing.T, config Config, trace workload.Trace) *simulation {
	t.Helper()
	s, err := newSimulation(config, trace)
	if err != nil {
		t.Fatal(err)
	}
	for !s.done() && s.advance() {
	}
	return s
}

func turn(arrival time.Duration, output int, ids ...uint64) workload.Request {
	return workload.Request{Arrival: arrival, InputTokens: 512 * len(ids), OutputTokens: output, IDs: ids, TokensPerID: 512}
}

func TestLaterTurnsSlipWithASlowReply(t *testing.T) {
	trace := workload.Trace{turn(0, 1000, 1), turn(time.Second, 1, 1, 2), turn(2*time.Second, 1, 7), turn(time.Minute, 1, 1, 2, 3)}
	config := fleet("predictive", 2)
	for n, sample := range finish(t, config, trace).samples {
		if sample.Arrival != trace[n].Arrival {
			t.Errorf("in an open loop, request %d was sent at %v", n, sample.Arrival)
		}
	}
	config.ClosedLoop = true
	samples := finish(t, config, trace).samples
	firstEnded := samples[0].E2E
	if firstEnded < 5*time.Second {
		t.Fatalf("the first reply took only %v", firstEnded)
	}
	for n, want := range []time.Duration{0, firstEnded, 2 * time.Second, time.Minute + firstEnded - time.Second} {
		if samples[n].Arrival != want || samples[n].TTFT > time.Second {
			t.Errorf("request %d was sent at %v, want %v, and waited %v", n, samples[n].Arrival, want, samples[n].TTFT)
		}
	}
}

func TestHoursAndTurns(t *testing.T) {
	run := mustRun(t, fleet("predictive", 3), workload.Trace{lone(0, 1, 100, 1), lone(time.Minute, 2, 1<<21, 1), lone(30*time.Minute, 3, 100, 1)})
	near(t, "worker hours", run.WorkerHours, 1.5, 1e-4)
	near(t, "turns an hour, less the one that failed", run.TurnsPerHour, 4, 1e-3)
}

func TestARollReplacesEveryWorkerAndLosesOnlyTheCache(t *testing.T) {
	var trace workload.Trace
	for minute := range 61 {
		trace = append(trace, lone(time.Duration(minute)*time.Minute, 1, 4096, 1))
	}
	config := fleet("predictive", 2)
	config.HostTokens, config.Startup = 1<<20, 5*time.Minute+time.Second
	calm := mustRun(t, config, trace)
	config.Roll = true
	s := finish(t, config, trace)
	rolled := s.summary()
	if rolled.Errors != 0 || rolled.Replaced != 2 || !(rolled.HitRate < calm.HitRate) {
		t.Errorf("%d errors, %d replaced, and a hit rate of %v against %v", rolled.Errors, rolled.Replaced, rolled.HitRate, calm.HitRate)
	}
	near(t, "the first start", s.workers[2].joinedAt.Minutes(), 15, 0)
	near(t, "the first leave", s.workers[0].leftAt.Seconds(), 20*60+1, 0.1)
	near(t, "the second leave", s.workers[1].leftAt.Seconds(), 25*60+2, 0.1)
	near(t, "the hours that the roll adds", rolled.WorkerHours-calm.WorkerHours, 2*config.Startup.Hours(), 1e-3)

	config.Startup = time.Hour
	late := mustRun(t, config, trace)
	if late.Replaced != 0 || late.HitRate != calm.HitRate {
		t.Errorf("a worker that never started replaced %d, and the hit rate is %v", late.Replaced, late.HitRate)
	}
	near(t, "the hours of a worker that never started", late.WorkerHours-calm.WorkerHours, 0.75, 1e-3)
}

func TestADrainingWorkerIsPaidForUntilItsLastReplyEnds(t *testing.T) {
	config := fleet("predictive", 1)
	config.Startup, config.Script = time.Second, []Event{{Action: Join}, {At: 2 * time.Second, Action: Drain}}
	s := finish(t, config, workload.Trace{lone(0, 1, 100, 5000), lone(time.Hour, 2, 100, 1)})
	if run := s.summary(); run.Errors != 0 {
		t.Errorf("%d errors", run.Errors)
	}
	near(t, "the leave", s.workers[0].leftAt.Seconds(), s.samples[0].E2E.Seconds(), 0.03)
}
