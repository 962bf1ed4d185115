package sim

import (
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

const historyTokens = 64 << 10

func sharing(workers int, linkSpeed float64) Config {
	config := fleet("predictive", workers)
	config.HostTokens, config.LinkSpeed, config.Startup = 1<<20, linkSpeed, time.Second
	return config
}

// taught begins a trace with prompts from which the router learns the engines' speed.
func taught(requests ...workload.Request) (trace workload.Trace) {
	for i := range 20 {
		trace = append(trace, lone(time.Duration(i)*2*time.Second, uint64(100+i), 1024*(1+i), 1))
	}
	return append(trace, requests...)
}

func TestARolledFleetKeepsItsConversations(t *testing.T) {
	trace := taught(lone(time.Minute, 1, historyTokens, 1), lone(10*time.Minute, 1, historyTokens+1, 1))
	for linkSpeed, want := range map[float64]int{0: 0, model.DefaultLinkSpeed: historyTokens} {
		config := sharing(2, linkSpeed)
		config.Roll = true
		s := finish(t, config, trace)
		if got := s.samples[len(trace)-1].CachedTokens; got != want || s.replaced != 2 {
			t.Errorf("at a link speed of %v, %d tokens were cached after %d workers were replaced; want %d", linkSpeed, got, s.replaced, want)
		}
	}
}

func TestAFetchTakesItsShareOfTheLink(t *testing.T) {
	const linkSpeed, loadSeconds = 100_000, historyTokens / float64(model.DefaultHostSpeed)
	for turns := 1; turns <= 2; turns++ {
		// The holder takes no requests by then, and its store stays.
		config, trace := sharing(1, linkSpeed), taught(lone(time.Minute, 1, historyTokens, 1), lone(80*time.Second, 2, historyTokens, 1))
		config.Script = []Event{{At: 100 * time.Second, Action: Join}, {At: 100 * time.Second, Action: Join}, {At: 110 * time.Second, Action: Sleep}}
		for i := range turns {
			trace = append(trace, lone(3*time.Minute, uint64(1+i), historyTokens+1, 1))
		}
		last := finish(t, config, trace).samples[len(trace)-1]
		near(t, "cached tokens", float64(last.CachedTokens), historyTokens, 0)
		near(t, "TTFT", last.TTFT.Seconds(), float64(turns)*historyTokens/linkSpeed+loadSeconds, 0.05)
	}
}

func TestADiskHitIsReadWhileTheRequestWaits(t *testing.T) {
	config := sharing(1, 0)
	config.CacheTokens, config.HostTokens, config.DiskTokens = []int{2 * historyTokens}, 2*historyTokens, 1<<20
	trace := taught(lone(time.Minute, 1, historyTokens, 1), lone(2*time.Minute, 2, 2*historyTokens-1, 1))
	const loadSeconds = historyTokens / float64(model.DefaultHostSpeed)
	alone := finish(t, config, append(trace, lone(3*time.Minute, 1, historyTokens+1, 1))).samples[len(trace)]
	near(t, "the TTFT on an idle engine", alone.TTFT.Seconds(), historyTokens/float64(model.DefaultDiskSpeed)+loadSeconds, 0.05)

	samples := finish(t, config, append(trace, lone(3*time.Minute, 3, 40_000, 1), lone(3*time.Minute+time.Millisecond, 1, historyTokens+1, 1))).samples[len(trace):]
	near(t, "cached tokens", float64(samples[1].CachedTokens), historyTokens, 0)
	near(t, "the TTFT behind a long prefill", samples[1].TTFT.Seconds(), samples[0].TTFT.Seconds()+loadSeconds, 0.05)
}

func TestANewStorePullsTheHottestPrefix(t *testing.T) {
	var trace workload.Trace
	for i := range 4 {
		r := lone(time.Duration(i)*time.Second, 1, 4096+512, 1)
		r.IDs, r.TokensPerID = []uint64{1, uint64(10 + i)}, 4096
		trace = append(trace, r)
	}
	config := sharing(1, model.DefaultLinkSpeed)
	config.Script = []Event{{At: 10 * time.Second, Action: Join}}
	s := finish(t, config, append(trace, lone(time.Minute, 2, 1, 1)))
	near(t, "its tokens", float64(len(s.workers[1].store.Listing())*config.BlockSize), 4096, 0)
}

func TestALinkThatIsTooSlowChangesNothing(t *testing.T) {
	trace, err := workload.Generate("agents", workload.Params{Requests: 200, Seed: 1})
	if err != nil {
		t.Fatal(err)
	}
	apart, slow, fast := mustRun(t, sharing(3, 0), trace), mustRun(t, sharing(3, 10), trace), mustRun(t, sharing(3, model.DefaultLinkSpeed), trace)
	if slow.TTFT != apart.TTFT || fast.TTFT.Mean >= apart.TTFT.Mean {
		t.Errorf("TTFT is %v with no link, %v with a slow one and %v with a fast one", apart.TTFT, slow.TTFT, fast.TTFT)
	}
}
