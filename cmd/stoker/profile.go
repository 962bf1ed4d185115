package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/observe/profile"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/workload"
)

// hardware is what --profile names.
type hardware struct {
	typical model.Profile
	// These are empty for a built-in profile.
	file  profile.Profile
	ranks []sim.Engine
}

func openHardware(nameOrFile string) (h hardware, err error) {
	if h.typical.UnmarshalText([]byte(nameOrFile)) == nil {
		return h, nil
	}
	file, err := profile.Open(nameOrFile)
	if errors.Is(err, fs.ErrNotExist) {
		return h, fmt.Errorf("--profile %q is neither a file nor a built-in profile: use reference, dynamo-mocker or a file from GET /profile", nameOrFile)
	} else if err != nil {
		return h, fmt.Errorf("--profile: %w", err)
	}
	h.file = *file
	h.typical, h.ranks = sim.Describe(filepath.Base(nameOrFile), file)
	return h, nil
}

// chosenFlags reports whether the user has set a flag, in any way and even to its default.
type chosenFlags func(name string) bool

// fill sets a flag that the user has left alone, unless the value is unknown.
func fill[T comparable](chosen chosenFlags, name string, flag *T, value T) {
	if !chosen(name) {
		*flag = cmp.Or(value, *flag)
	}
}

// adopt gives the flags that the user has left alone the values of the profile, or else those of the recording. It returns notes for the report.
func (c *simCommand) adopt(h *hardware, source *workload.Source) (notes []string) {
	file, engines := &h.file, h.ranks
	fill(c.given, "block-size", &c.BlockSize, cmp.Or(file.BlockSize, source.BlockSize))
	fill(c.given, "workers", &c.Workers, cmp.Or(len(engines), source.Ranks))
	fill(c.given, "closed-loop", &c.ClosedLoop, source.ClosedLoop)
	fill(c.given, "link-speed", &c.Host.LinkSpeed, tokenCount(file.TransferSpeed))
	if file.NoEvents && !c.given("events") {
		c.Events = false
	}
	switch {
	case c.given("cache-tokens"):
	case slices.ContainsFunc(engines, func(e sim.Engine) bool { return e.CacheTokens > 0 }):
		c.CacheTokens = nil
	case source.CacheTokens > 0:
		c.CacheTokens = []tokenCount{tokenCount(source.CacheTokens)}
	}

	var roles [gauge.Roles]int
	for _, e := range engines {
		roles[e.Role]++
	}
	switch prefillers := roles[gauge.Prefill]; {
	case c.given("prefill-workers") || c.Split.Disaggregate == route.SplitNever || c.Workers < 2:
	case prefillers > 0:
		c.Split.PrefillWorkers = sameShare(prefillers, len(engines), c.Workers)
	case roles[gauge.Both] > 0:
		c.Split.Disaggregate = cmp.Or(c.Split.Disaggregate, route.SplitAuto)
	}
	if c.Split.PrefillWorkers > 0 {
		fill(c.given, "split-flow", &c.Split.SplitFlow, file.SplitFlow)
	}

	note := func(when bool, format string, args ...any) {
		if when {
			notes = append(notes, fmt.Sprintf(format, args...))
		}
	}
	note(len(engines) > len(file.Workers), "Each rank of the profile's workers is simulated as a worker.")
	note(len(engines) > 0 && max(roles[gauge.NoRole], roles[gauge.Both], roles[gauge.Prefill]+roles[gauge.Decode]) < len(engines),
		"The profile mixes roles as the simulator cannot: beside prefillers all others decode, and otherwise all have the role both.")
	note(file.Model != "" && source.Model != "" && file.Model != source.Model, "The profile is of the model %q, but the trace of %q.", file.Model, source.Model)
	for _, text := range file.Notes {
		note(true, "Profile: %s", text)
	}
	return notes
}

// adopt gives the flags that the user has left alone the values that the profile's workers have in common.
func (c *mockCommand) adopt(h *hardware) {
	file := &h.file
	fill(c.given, "model", &c.Model, file.Model)
	fill(c.given, "count", &c.Count, len(file.Workers))
	fill(c.given, "block-size", &c.BlockSize, file.BlockSize)
	fill(c.given, "link-speed", &c.Host.LinkSpeed, tokenCount(file.TransferSpeed))
	if file.NoEvents && !c.given("events") {
		c.Events = false
	}
	if len(file.Workers) == 0 || c.given("prefill-workers") || c.given("role") {
		return
	}
	prefillers := len(slices.DeleteFunc(slices.Clone(file.Workers), func(w profile.Member) bool { return w.Role != gauge.Prefill.String() }))
	if prefillers > 0 && c.Count > 1 {
		c.Split.PrefillWorkers = sameShare(prefillers, len(file.Workers), c.Count)
		fill(c.given, "split-flow", &c.Split.SplitFlow, file.SplitFlow)
	} else if slices.ContainsFunc(file.Workers, func(w profile.Member) bool { return w.Role == gauge.Both.String() }) {
		c.Split.Role = gauge.Both.String()
	}
}

// fit gives the nth engine, which has its role, the timing and sizes of the profile's worker that is dealt to it.
func (c *mockCommand) fit(config *mock.Config, h *hardware, n int) {
	workers := h.file.Workers
	if like := slices.DeleteFunc(slices.Clone(workers), func(w profile.Member) bool { return w.Role != config.Role.String() }); len(like) > 0 {
		workers = like
	}
	if len(workers) == 0 {
		return
	}
	if config.Role == gauge.Decode {
		n -= c.Split.PrefillWorkers
	}
	w := workers[n%len(workers)]
	config.Profile, config.Slots = sim.Paced(h.typical.String(), h.file.Timing, w), w.Slots
	config.Ranks, config.CacheTokens, config.MaxContext = c.Ranks, int(c.CacheTokens), c.MaxContext
	fill(c.given, "ranks", &config.Ranks, w.Ranks)
	fill(c.given, "cache-tokens", &config.CacheTokens, w.CacheTokens)
	fill(c.given, "max-context", &config.MaxContext, min(w.MaxContext, config.CacheTokens/c.BlockSize*c.BlockSize))
}

// sameShare returns how many prefillers a fleet of another size needs to keep their share. It leaves one of each role.
func sameShare(prefillers, of, size int) int { return min(max((prefillers*size+of/2)/of, 1), size-1) }
