package main

import (
	"errors"
	"fmt"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/sim/mock"
)

// mockSplitFlags give mock engines their roles.
type mockSplitFlags struct {
	PrefillWorkers int    `placeholder:"N" help:"Give this many of the engines the role prefill, and the rest decode. Transfers take --link-speed."`
	Role           string `enum:",prefill,decode,both" default:"" placeholder:"prefill|decode|both" help:"Give every engine this role."`
	SplitFlow      string `enum:"vllm,vllm-push,sglang" default:"vllm" help:"Whose protocol engines with a role speak: vllm (NIXL), vllm-push (NIXL's push mode) or sglang."`
}

// apply sets what all of so many engines have in common.
func (f *mockSplitFlags) apply(config *mock.Config, count int, linkSpeed float64) error {
	switch {
	case f.PrefillWorkers < 0 || f.PrefillWorkers >= count:
		return fmt.Errorf("--prefill-workers must leave one of the %d engines of --count to decode, so it cannot be %d", count, f.PrefillWorkers)
	case f.PrefillWorkers > 0 && f.Role != "":
		return errors.New("give --prefill-workers or --role, not both")
	case f.SplitFlow != "vllm" && f.role(0) == gauge.NoRole:
		return fmt.Errorf("--split-flow %s needs --prefill-workers or --role", f.SplitFlow)
	}
	config.Push = f.SplitFlow == "vllm-push"
	if f.SplitFlow == "sglang" {
		config.Engine, config.Codec = mock.SGLang, nil // The engine loads one that has SGLang's rules.
	}
	if !config.NoDelay {
		config.LinkSpeed = linkSpeed
	}
	return nil
}

func (f *mockSplitFlags) role(engine int) gauge.Role {
	switch {
	case engine < f.PrefillWorkers:
		return gauge.Prefill
	case f.PrefillWorkers > 0:
		return gauge.Decode
	}
	role, _ := gauge.ParseRole(f.Role) // No name gives no role.
	return role
}
