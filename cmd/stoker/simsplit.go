package main

import (
	"errors"

	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim"
)

// splitFlags give a simulated fleet its roles.
type splitFlags struct {
	PrefillWorkers int        `placeholder:"N" help:"Give this many of the workers the role prefill, and the rest decode. With 0, all have the role both, unless --disaggregate is never."`
	Disaggregate   string     `enum:",auto,always,never,threshold" default:"" placeholder:"auto|always|never|threshold" help:"When a request is split between two workers; threshold is llm-d's rule. The default is auto with --prefill-workers, and otherwise never. Transfers take --link-speed."`
	SplitThreshold tokenCount `default:"2048" help:"Uncached tokens from which the rule threshold splits a request."`
	SplitFlow      string     `enum:"vllm,sglang" default:"vllm" help:"Whose protocol the pairs use: vllm or sglang. SGLang's engines split every request."`
}

func (f *splitFlags) apply(config *sim.Config, linkSpeed float64) error {
	config.PrefillWorkers, config.Disaggregate, config.SplitTokens = f.PrefillWorkers, f.Disaggregate, int(f.SplitThreshold)
	config.AtOnce, config.TransferSpeed = f.SplitFlow == "sglang", linkSpeed
	switch {
	case f.Disaggregate == "" && f.PrefillWorkers > 0:
		config.Disaggregate = route.SplitAuto
	case f.Disaggregate == "":
		config.Disaggregate = route.SplitNever
	case config.AtOnce && (f.Disaggregate == route.SplitNever || f.Disaggregate == route.SplitThreshold):
		return errors.New("--split-flow sglang splits every request, so --disaggregate must be auto or always")
	}
	return nil
}
