package kube

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
)

// usualPort is vLLM's.
const usualPort, maxPort = 8000, 65535

// llmdRoles has llm-d's values. Its encoders serve no request alone, and "both" is from its earlier releases.
var llmdRoles = map[string]gauge.Role{
	"prefill": gauge.Prefill, "encode-prefill": gauge.Prefill, "decode": gauge.Decode,
	"prefill-decode": gauge.Both, "encode-prefill-decode": gauge.Both, "both": gauge.Both,
}

// portsOf returns the ports on which a pod has engines.
func (s *survey) portsOf(r *record) []int {
	ports := slices.Clone(s.pool.ports)
	switch {
	case r.llmdRole == "encode" && r.ownRole == "":
		return nil
	case len(ports) > 0:
	case r.httpPort != 0:
		ports = []int{r.httpPort}
	case len(r.declared) == 0 || slices.Contains(r.declared, usualPort):
		ports = []int{usualPort}
	case len(r.declared) == 1:
		ports = []int{r.declared[0]}
	case !r.follows && !s.leftToAgent(r):
		s.note(noPort(r))
	}
	// Routers that took each other for engines would pass a request round for ever.
	if own := s.records[s.ownName]; own != nil && own.workload == r.workload && slices.Contains(ports, s.ownPort) {
		s.note(s.selectsRouters(r))
		return nil
	}
	return slices.DeleteFunc(ports, func(port int) bool {
		// Most followers only compute for their leader, but those of a data-parallel engine serve.
		return r.follows && !slices.Contains(r.declared, port) || s.pools != nil && r.activePorts != nil && !slices.Contains(r.activePorts, port)
	})
}

// giveRoles reads the engines' labels. llm-d also calls its pods decoders where no request is
// split, and they then have no means to split one. So its label counts only beside a prefiller.
func (s *survey) giveRoles() {
	split := false
	for _, r := range s.engines {
		var err error
		r.role, err = gauge.ParseRole(r.ownRole)
		if err != nil && r.ownRole != "" {
			s.note(badRole(r))
		}
		split = split || cmp.Or(r.role, llmdRoles[r.llmdRole]) == gauge.Prefill
	}
	for _, r := range s.engines {
		if split {
			r.role = cmp.Or(r.role, llmdRoles[r.llmdRole])
		}
		r.role = cmp.Or(r.role, s.pattern.Role)
	}
}

// specOf returns the worker on one of a pod's ports. Its id is the pod's name and not its
// address, which may pass to another pod while this one still drains.
func (s *survey) specOf(r *record, port int) engine.Spec {
	spec := s.pattern
	scheme, _, _ := strings.Cut(spec.URL, "://")
	spec.URL = scheme + "://" + netip.AddrPortFrom(r.addresses[0], uint16(port)).String()
	spec.ID, spec.Advertise, spec.Role = r.name, spec.URL, r.role
	if len(s.pool.ports) > 1 {
		spec.ID += ":" + strconv.Itoa(port)
		rank := slices.Index(s.pool.ports, port)
		spec.Events, spec.Replay = forRank(spec.Events, rank), forRank(spec.Replay, rank)
	}
	return spec
}

// forRank returns the socket of a data-parallel rank, which engines put that far after the first.
func forRank(socket string, rank int) string {
	port, err := strconv.Atoi(strings.TrimPrefix(socket, ownHost))
	if err != nil {
		return socket
	}
	return ownHost + strconv.Itoa(port+rank)
}
