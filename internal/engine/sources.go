package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/zmtp"
)

// firstEphemeralPort is the lowest port that a kernel picks for "tcp://*:0".
// vLLM reports such a socket by its real address, as it does one that it connects to.
const firstEphemeralPort = 32768

// An EventSource says where one rank publishes its cache events. It is comparable.
type EventSource struct {
	// Rank counts from 0 among the worker's Ranks.
	Rank, Ranks uint32
	// FirstRank is the number that the engine's batches give the worker's rank 0.
	FirstRank uint32
	Events    zmtp.Endpoint
	// Mode says whether we connect to Events or bind it.
	Mode zmtp.Mode
	// Replay is zero if the engine has no replay socket.
	Replay zmtp.Endpoint
	// BlockSize, Eagle and Hybrid are what probing found. The events have the last word.
	BlockSize int
	Eagle     bool
	Hybrid    gauge.Hybrid
}

// A publisher is a rank's sockets as its engine describes them.
type publisher struct {
	firstRank      int
	events, replay string // Empty for none.
	binds          bool   // The engine binds events. It always binds replay.
	elsewhere      bool   // The rank runs on another machine than the HTTP server.
}

// bindsByName is the rule by which engines choose to bind an address.
func bindsByName(address string) bool {
	return strings.Contains(address, "*") || strings.Contains(address, "::") || !strings.HasPrefix(address, "tcp://")
}

func tcpAddress(host string, port int) string {
	return zmtp.Endpoint{Host: strings.Trim(host, "[]"), Port: port}.String()
}

// forRank returns a rank's address given the first rank's: the port plus the
// rank, or the path with SGLang's suffix.
func forRank(address string, rank int) string {
	if rank == 0 {
		return address
	}
	endpoint, err := zmtp.ParseEndpoint(address)
	switch {
	case err != nil:
		return ""
	case endpoint.Path != "":
		return fmt.Sprintf("%s_dp%d", address, rank)
	}
	return tcpAddress(endpoint.Host, endpoint.Port+rank)
}

// findSources sets info.Sources from the spec and from what the engine
// described, by rank, and warns of each socket that cannot be read from here.
func (c *Client) findSources(ctx context.Context, info *Info, publishers []publisher) {
	switch {
	case c.Spec().Events == Off:
		return
	case c.Spec().Events == "" && !slices.ContainsFunc(publishers, func(p publisher) bool { return p.events != "" }):
		unknown := slices.ContainsFunc([]string{vllmSourcesPage, sglangInfoPage, oldSGLangInfoPage}, info.isBroken)
		if info.Kind.Traits().EventsFlag != "" && !info.NoPrefixCache && !info.OnlyDecodes() && !unknown {
			info.Feed.Off = true
			info.warnf("the engine names no event socket, so its cache is predicted: start it with --kv-events-config, or give the socket as events=")
		}
		return
	}
	host, _, _ := net.SplitHostPort(hostPort(c.Spec().URL))
	hosts := strings.Split(cmp.Or(c.Spec().Hosts, host), hostSeparator)
	for rank := range info.Ranks {
		var described publisher
		if rank < len(publishers) {
			described = publishers[rank]
		}
		place := locator{ctx: ctx, rankHost: hosts[rank*len(hosts)/info.Ranks]}
		if described.elsewhere && c.Spec().Hosts == "" {
			place.rankHost = ""
		}
		source := EventSource{
			Rank: uint32(rank), Ranks: uint32(info.Ranks), FirstRank: uint32(described.firstRank),
			BlockSize: info.BlockSize, Eagle: info.Eagle, Hybrid: info.Hybrid,
		}
		var err error
		source.Events, source.Mode, err = place.events(c.Spec().Events, rank, described)
		if err != nil {
			info.warnf("the events of rank %d cannot be read: %v", rank, err)
			info.Feed.Unreachable, info.Feed.Cause = append(info.Feed.Unreachable, uint32(rank)), err.Error()
			info.Feed.Elsewhere = info.Feed.Elsewhere || errors.Is(err, errElsewhere)
			continue
		}
		source.Replay, err = place.replay(c.Spec().Replay, rank, described)
		if err != nil {
			info.warnf("lost events cannot be recovered: %v", err)
		}
		info.Feed.NoReplay = info.Feed.NoReplay || source.Replay.IsZero()
		info.Sources = append(info.Sources, source)
	}
}

// A locator turns addresses as an engine sees them into addresses that work from here.
type locator struct {
	ctx      context.Context
	rankHost string // The machine of the rank, or empty if that is unknown.
}

var errElsewhere = errors.New("it runs on another machine, which the engine does not name: list the engine's machines as hosts= in the worker's spec")

func (l locator) events(override string, rank int, described publisher) (zmtp.Endpoint, zmtp.Mode, error) {
	address, bind := strings.CutPrefix(override, bindPrefix)
	address = forRank(address, rank)
	// An override that repeats the address to which the engine connects asks us to be there.
	if override != "" && (bind || described.binds || address != described.events) {
		if bind {
			endpoint, err := parseDescribed(address)
			return endpoint, zmtp.Bind, err
		}
		endpoint, err := l.given(address)
		return endpoint, zmtp.Connect, err
	}
	if described.binds {
		endpoint, err := l.bound(described.events)
		return endpoint, zmtp.Connect, err
	}

	endpoint, err := parseDescribed(described.events)
	if err != nil {
		return endpoint, zmtp.Connect, err
	}
	mayBeBound := endpoint.Port >= firstEphemeralPort
	if isWildcard(endpoint.Host) { // To connect to 0.0.0.0 is to connect to loopback.
		endpoint.Host, mayBeBound = "127.0.0.1", true
	}
	ours := l.isOurs(endpoint.Host)
	switch {
	case isPrivate(endpoint) && !l.isOurs(l.rankHost):
		return endpoint, zmtp.Connect, fmt.Errorf("the engine connects to %s on its own machine: set its endpoint to tcp://*:%d", described.events, endpoint.Port)
	case ours && mayBeBound:
		return endpoint, zmtp.BindOrConnect, nil
	case ours:
		return endpoint, zmtp.Bind, nil
	case mayBeBound:
		return endpoint, zmtp.Connect, nil
	}
	return endpoint, zmtp.Connect, fmt.Errorf("the engine connects to %s, which is not an address of this machine: "+
		"set its endpoint to tcp://*:%d, or give events=bind:ADDRESS if that address leads here", endpoint, endpoint.Port)
}

func (l locator) replay(override string, rank int, described publisher) (zmtp.Endpoint, error) {
	switch {
	case override == Off:
		return zmtp.Endpoint{}, nil
	case override != "":
		return l.given(forRank(override, rank))
	case described.replay == "":
		return zmtp.Endpoint{}, errors.New("the engine names no replay socket: add a replay_endpoint to its --kv-events-config, or give the socket as replay=")
	}
	return l.bound(described.replay)
}

// bound returns where to reach an address that the engine has bound.
func (l locator) bound(address string) (zmtp.Endpoint, error) {
	endpoint, err := parseDescribed(address)
	if err == nil && isPrivate(endpoint) && !l.isOurs(l.rankHost) {
		return zmtp.Endpoint{}, fmt.Errorf("only the engine's own machine can reach %s: make it tcp://*:PORT", endpoint)
	}
	return l.given(address)
}

// given returns an address with the rank's machine in place of a wildcard host.
func (l locator) given(address string) (zmtp.Endpoint, error) {
	endpoint, err := parseDescribed(address)
	if err != nil || !isWildcard(endpoint.Host) {
		return endpoint, err
	}
	if l.rankHost == "" { // On the worker's own machine that port may be another engine's.
		return zmtp.Endpoint{}, errElsewhere
	}
	endpoint.Host = l.rankHost
	return endpoint, nil
}

// isOurs reports whether host names this machine.
func (l locator) isOurs(host string) bool {
	if host == "" {
		return false
	}
	ctx, cancel := context.WithTimeout(l.ctx, getTimeout)
	defer cancel()
	// A name that does not resolve is not ours, and with no list of interfaces only loopback is.
	addresses, _ := net.DefaultResolver.LookupIPAddr(ctx, host)
	interfaces, _ := net.InterfaceAddrs()
	return slices.ContainsFunc(addresses, func(address net.IPAddr) bool {
		return address.IP.IsLoopback() || address.IP.IsUnspecified() || slices.ContainsFunc(interfaces, func(own net.Addr) bool {
			network, ok := own.(*net.IPNet)
			return ok && network.IP.Equal(address.IP)
		})
	})
}

func parseDescribed(address string) (zmtp.Endpoint, error) {
	if address == "" {
		return zmtp.Endpoint{}, errors.New("it has no socket of its own")
	}
	endpoint, err := zmtp.ParseEndpoint(address)
	if err != nil {
		return endpoint, fmt.Errorf("the socket is %.80q: %w", address, err)
	}
	return endpoint, nil
}

func isWildcard(host string) bool { return host == "*" || host == "0.0.0.0" || host == "::" }

// isPrivate reports whether an endpoint can be reached only from its own machine.
func isPrivate(endpoint zmtp.Endpoint) bool {
	address, _ := netip.ParseAddr(endpoint.Host) // A name gives the zero address, which is not loopback.
	return endpoint.Path != "" || endpoint.Host == "localhost" || address.IsLoopback()
}
