package sim

import "testing"

func TestHoldingServesMoreTurnsOnlyWhereCachesThrash(t *testing.T) {
	t.Parallel()
	requests := generate(t, "agents", 1000, 1.5)
	compare := func(cache int) (gain float64, same bool) {
		config := fleet("predictive", 2)
		config.ClosedLoop, config.CacheTokens, config.BlockSize = true, []int{cache}, 1024
		held := mustRun(t, config, requests)
		config.MaxHold = 0
		free := mustRun(t, config, requests)
		return held.TurnsPerHour / free.TurnsPerHour, held.TTFT == free.TTFT
	}
	if gain, _ := compare(512 << 10); gain < 1.15 {
		t.Errorf("small caches serve %.2f times the turns with holding, want at least 1.15", gain)
	}
	if _, same := compare(2 << 20); !same {
		t.Error("holding changed the TTFT of a fleet with room")
	}
}
