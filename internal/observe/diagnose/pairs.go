package diagnose

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// checkPairs names the workers that do not take the part in split requests that they were given.
func (m *modelCheck) checkPairs(ready []*workerView) {
	// One worker of each role and build stands for all, but a second may be the first one's partner.
	var examples []*workerView
	counts := map[gauge.Pairing]int{}
	var distant *workerView // A decoder that needs a bootstrap address, and is not on loopback.
	for _, c := range ready {
		p := c.Info.Pairing
		if counts[p]++; p.Role != gauge.NoRole && counts[p] <= 2 {
			examples = append(examples, c)
		}
		if distant == nil && c.Info.OnlyDecodes() && !onLoopback(c) {
			distant = c
		}
	}
	for _, c := range ready {
		if c.Info.RoleRefused != "" {
			m.name(c, roleRefused(c.worker.ID, c.Info.RoleRefused))
		}
		if f, lone := findPartner(c, examples); lone {
			m.name(c, f)
		} else if distant != nil && c.Info.BootstrapPort != 0 && onLoopback(c) {
			m.name(c, bootstrapOnLoopback(c.worker.ID, distant.worker.ID))
		} else if len(c.Unpaired) > 0 {
			m.name(c, handoversFail(c, c.Unpaired))
		}
	}
}

// findPartner returns a finding if a worker has a role and can be paired with none of the others.
func findPartner(c *workerView, others []*workerView) (_ Finding, lone bool) {
	own := &c.Info.Pairing
	var unlike *workerView
	for _, other := range others {
		theirs := &other.Info.Pairing
		if fits := own.Role.Prefills() && theirs.Role.Decodes() || own.Role.Decodes() && theirs.Role.Prefills(); !fits || other == c {
			continue
		}
		if own.Conflict(&theirs.Build) == "" {
			return Finding{}, false
		}
		unlike = other
	}
	if unlike != nil {
		return buildsDiffer(c, unlike), true
	}
	return noCounterpart(c), own.Role == gauge.Prefill || own.Role == gauge.Decode // One that does both needs no other.
}

func onLoopback(c *workerView) bool {
	host, _ := c.worker.Bootstrap()
	address, _ := netip.ParseAddr(host) // A name gives the zero address, which is neither.
	return host == "localhost" || address.IsLoopback() || address.IsUnspecified()
}

func roleRefused(worker, why string) Finding {
	return Finding{
		Kind:    RoleRefused,
		Problem: fmt.Sprintf("On %s, %.400s.", worker, why),
		Cure:    "Take role= out of the worker's spec, or restart the engine so that it has that role.",
	}
}

// unpairedCost says what follows for a worker that has no partner.
func unpairedCost(c *workerView) string {
	if c.Info.NeedsPair() {
		return "it can serve nothing"
	}
	return "none of its requests is split"
}

func noCounterpart(c *workerView) Finding {
	role, wanted := c.Info.Pairing.Role, gauge.Prefill
	if role == gauge.Prefill {
		wanted = gauge.Decode
	}
	f := Finding{
		Kind:    NoPair,
		Problem: fmt.Sprintf("%s has the role %s, and the model has no ready %s worker, so %s.", c.worker.ID, role, wanted, unpairedCost(c)),
		Cure:    fmt.Sprintf("Add a worker with role=%s or role=both, or bring back the one that is down.", wanted),
	}
	if c.Info.NeedsPair() {
		f.Cure = fmt.Sprintf("Add an engine that runs with --disaggregation-mode %s, or bring back the one that is down.", wanted)
	}
	return f
}

func buildsDiffer(c, other *workerView) Finding {
	a, b := &c.Info.Pairing.Build, &other.Info.Pairing.Build
	what := a.Conflict(b)
	value := func(b *gauge.Build) string {
		return map[string]string{"engine": b.Engine, "release": b.Release, "model": b.Model, "transfer mode": b.Transfer}[what]
	}
	return Finding{
		Kind: NoPair,
		Problem: fmt.Sprintf("%s can be paired with no worker, so %s: its %s is %.200q, and that of %s is %.200q.",
			c.worker.ID, unpairedCost(c), what, value(a), other.worker.ID, value(b)),
		Cure: fmt.Sprintf("Give the model's prefill and decode workers the same %s.", what),
	}
}

func bootstrapOnLoopback(prefiller, decoder string) Finding {
	return Finding{
		Kind:    HandoverFails,
		Problem: fmt.Sprintf("Decoders are told to find %s at a loopback address, which fails if they are on another machine, as %s seems to be.", prefiller, decoder),
		Cure:    "Add advertise=URL to the prefiller's spec, with a host that its decoders can reach.",
	}
}

func handoversFail(c *workerView, unreached []string) Finding {
	const mostNamed = 4
	decoders := slices.Clone(unreached[:min(len(unreached), mostNamed)])
	if more := len(unreached) - mostNamed; more > 0 {
		decoders = append(decoders, fmt.Sprintf("and %d more", more))
	}
	f := Finding{
		Kind:    HandoverFails,
		Problem: fmt.Sprintf("The prompts that %s computes keep failing to reach %s, so requests are sent again, or fail.", c.worker.ID, strings.Join(decoders, ", ")),
		Cure: "Start the prefiller with VLLM_NIXL_SIDE_CHANNEL_HOST set to an address that decoders can reach, since its default is localhost, " +
			"and see that both engines have the same connector, dtypes and attention back end. A link that is far slower than prefill has the same effect.",
	}
	if c.Info.NeedsPair() {
		f.Cure = "Open the prefiller's --disaggregation-bootstrap-port to its decoders, on the host of its advertise= or its URL, and look for the transfer's error in their logs."
	}
	return f
}
