package sim

import (
	"math"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/observe/profile"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/report"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

func finished(t *testing.T, config Config, requests workload.Trace) (*simulation, report.Run) {
	t.Helper()
	s, err := newSimulation(config, requests)
	if err != nil {
		t.Fatal(err)
	}
	for !s.done() && s.advance() {
	}
	return s, s.summary()
}

func TestALearnedProfileRepeatsItsRun(t *testing.T) {
	slow := model.Learned("slow", model.Timing{Request: 150, PrefillToken: 0.4, PrefillPair: 2e-5, Step: 30, StepToken: 3e-4})
	for _, c := range []struct {
		truth model.Profile
		rate  float64
	}{{model.Reference, 4}, {model.DynamoMocker, 6}, {slow, 0.5}} {
		config, requests := fleet("predictive", 2), generate(t, "chat", 400, c.rate)
		config.Profile, config.Speeds, config.CacheTokens = c.truth, []float64{1, 0.6}, []int{200_000}
		s, first := finished(t, config, requests)
		p, err := profile.Of(s.routers[0].Learned(), "")
		if err != nil {
			t.Fatal(err)
		}
		config = fleet("predictive", len(p.Workers))
		config.Profile, config.Engines = Describe("learned", p)
		_, second := finished(t, config, requests)
		if math.Abs(second.HitRate-first.HitRate) > 0.03 || math.Abs(second.TTFT.Mean/first.TTFT.Mean-1) > 0.2 || math.Abs(second.ITL.Mean/first.ITL.Mean-1) > 0.2 {
			t.Errorf("%v gave %+v\nhit rate %.3f, then %.3f; TTFT %.0f, then %.0f; ITL %.1f, then %.1f",
				c.truth, p, first.HitRate, second.HitRate, first.TTFT.Mean, second.TTFT.Mean, first.ITL.Mean, second.ITL.Mean)
		}
	}
}

func TestEnginesAreDealtByRole(t *testing.T) {
	config := Config{Workers: 5, PrefillWorkers: 2, Engines: []Engine{{Role: gauge.Decode, Slots: 1}, {Role: gauge.Prefill, Slots: 2}, {Role: gauge.Decode, Slots: 3}}}
	for place, want := range []int{2, 2, 1, 3, 1} {
		if got := config.engine(place).Slots; got != want {
			t.Errorf("place %d has %d slots, want %d", place, got, want)
		}
	}
}

func TestATurnFindsTheReplyBeforeItAndWaitsAfterThat(t *testing.T) {
	ids := []uint64{1, 2, 3, 4}
	config := fleet("predictive", 2)
	config.ClosedLoop = true
	s, _ := finished(t, config, workload.Trace{
		{InputTokens: 300, OutputTokens: 500, IDs: ids[:2], Reply: ids[:3], TokensPerID: 256, Conversation: 1},
		{InputTokens: 1000, OutputTokens: 1, IDs: ids, TokensPerID: 256, Conversation: 1, Think: time.Second},
	})
	if first, next := s.samples[0], s.samples[1]; next.CachedTokens != 768 || next.Arrival != first.E2E+time.Second {
		t.Errorf("%+v was followed by %+v", first, next)
	}
}
