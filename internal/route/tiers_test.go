package route

import (
	"math"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/kv"
)

const tierPrompt = 9000 // tokens: 0.9 s of prefill

// tierFleet has two workers whose prefill speed is known to be about 10,000 tokens a second.
func tierFleet(t *testing.T) *fleet {
	f := newFleet(t, "", 2)
	for i := range 60 {
		f.run(pinned(f.w[i%2].id, ask(text(1000+i, 1000*(1+i%9)))))
	}
	return f
}

// savedShare returns how much of a new prompt's prefill is credited to a copy in a worker's tier.
func (f *fleet) savedShare(w *Worker, tier kv.Tier) float64 {
	prompt := text(int(f.clock.UnixNano()%1e9)+int(tier)+1e6, tierPrompt)
	f.publish(w, 0, kv.Stored, tier, prompt)
	f.candidate(w.id, ask(prompt))
	return w.ranks[0].credit / tierPrompt
}

// serveFrom serves a prompt that w0 has in a tier, and that takes it so long.
func (f *fleet) serveFrom(id int, tier kv.Tier, took time.Duration) {
	f.publish(f.w[0], 0, kv.Stored, tier, text(id, tierPrompt))
	res := f.mustReserve(pinned("w0", ask(text(id, tierPrompt))))
	f.pass(took)
	f.store(f.w[0], text(id, tierPrompt))
	res.FirstToken(f.clock)
	res.Release(f.clock, served)
}

func within(t *testing.T, what string, got, want, margin float64) {
	t.Helper()
	if !(math.Abs(got-want) <= margin) {
		t.Errorf("%s: got %.3f, want %.3f", what, got, want)
	}
}

func TestFaultCPUCopyEarnsLess(t *testing.T) {
	f := tierFleet(t)
	f.w[0].ReportStore(f.clock, gauge.Store{Host: 100_000, Disk: 25_000})
	within(t, "device", f.savedShare(f.w[0], kv.Device), 1, 0.01)
	within(t, "host", f.savedShare(f.w[0], kv.Host), 0.9, 0.02)
	within(t, "disk", f.savedShare(f.w[0], kv.Disk), 0.5, 0.05)

	f.publish(f.w[0], 0, kv.Stored, kv.Host, text(1, tierPrompt))
	equal(t, "host or nothing", f.chosen(ask(text(1, tierPrompt))), "w0")
	f.store(f.w[1], text(1, tierPrompt))
	equal(t, "host or device", f.chosen(ask(text(1, tierPrompt))), "w1")
}

func TestFaultTierCostAsReported(t *testing.T) {
	f := tierFleet(t)
	f.publish(f.w[0], 0, kv.Stored, kv.Disk, text(1, tierPrompt))
	f.store(f.w[1], text(1, 1600))
	f.w[0].ReportStore(f.clock, gauge.Store{Host: 200_000, Disk: 50_000})
	equal(t, "with a fast disk", f.chosen(ask(text(1, tierPrompt))), "w0")
	f.w[0].ReportStore(f.clock, gauge.Store{Host: 200_000, Disk: tierPrompt / 40})
	equal(t, "with a slow disk", f.chosen(ask(text(1, tierPrompt))), "w1")
	within(t, "a slow disk", f.savedShare(f.w[0], kv.Disk), 0, 0)
	within(t, "the host above it", f.savedShare(f.w[0], kv.Host), 0.95, 0.02)

	before := f.w[0].Status().PrefillTokensPerSecond
	for i := range 20 {
		f.serveFrom(2+i, kv.Disk, 910*time.Millisecond) // The engine recomputes.
	}
	within(t, "prefill speed after skipped loads", f.w[0].Status().PrefillTokensPerSecond/before, 1, 0.1)
	f.pass(2 * time.Minute)
	within(t, "once the report is old", f.savedShare(f.w[0], kv.Disk), 0.25, 0.05)
}

func TestFaultTierCostAsRepliesShow(t *testing.T) {
	f := tierFleet(t)
	before := f.w[0].Status().PrefillTokensPerSecond
	f.serveFrom(1, kv.Disk, 40*time.Second)
	within(t, "after one slow load", f.savedShare(f.w[0], kv.Disk), 0, 0)
	within(t, "another worker's disk", f.savedShare(f.w[1], kv.Disk), 0.25, 0.05)
	for i := range 20 {
		f.serveFrom(100+i, kv.Disk, 40*time.Second)
		f.serveFrom(200+i, kv.Host, 100*time.Millisecond)
	}
	within(t, "a fast host", f.savedShare(f.w[0], kv.Host), 0.9, 0.03)
	within(t, "prefill speed after slow loads", f.w[0].Status().PrefillTokensPerSecond/before, 1, 0.1)
	for i := range 20 {
		f.serveFrom(300+i, kv.Disk, 370*time.Millisecond)
	}
	within(t, "a disk that has recovered", f.savedShare(f.w[0], kv.Disk), 0.6, 0.1)
	within(t, "prefill speed after that", f.w[0].Status().PrefillTokensPerSecond/before, 1, 0.1)
}
