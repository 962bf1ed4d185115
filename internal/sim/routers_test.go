package sim

import (
	"math"
	"testing"
	"time"
)

func TestThreeRoutersActAsOne(t *testing.T) {
	for _, workload := range []string{"chat", "rag"} {
		// Requests come in bursts, so that routers must choose before they hear of each other's choices.
		requests := generate(t, workload, 600, 12)
		for i := range requests {
			requests[i].Arrival = requests[i].Arrival.Truncate(time.Second)
		}
		config := fleet("predictive", 6)
		one := mustRun(t, config, requests)
		config.Routers, config.RouterLag = 3, time.Millisecond
		three := mustRun(t, config, requests)
		config.NoSharing = true
		apart := mustRun(t, config, requests)
		t.Logf("%s: hit rates %.3f, %.3f and apart %.3f; mean TTFT %.0f, %.0f and apart %.0f ms",
			workload, one.HitRate, three.HitRate, apart.HitRate, one.TTFT.Mean, three.TTFT.Mean, apart.TTFT.Mean)
		if three.Errors > 0 || math.Abs(three.HitRate/one.HitRate-1) > 0.05 || math.Abs(three.TTFT.Mean/one.TTFT.Mean-1) > 0.1 {
			t.Errorf("%s: three routers are not within 5%% of one's hit rate and 10%% of its TTFT", workload)
		}
		if apart.TTFT.Mean < 1.1*one.TTFT.Mean {
			t.Errorf("%s: routers that share nothing do as well, so the workload tests nothing", workload)
		}
	}
}
