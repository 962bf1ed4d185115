package discovery

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strings"

	"github.com/stoker-llm/stoker/internal/engine"
)

// dnsPrefix before a worker's URL makes its host stand for all its addresses.
const dnsPrefix = "dns+"

// An Entry is one worker, or a DNS name that stands for many.
type Entry struct {
	// Spec is the worker, or the pattern for each of the name's addresses.
	Spec engine.Spec
	// Name is the DNS name, or empty.
	Name string
}

// ParseEntry reads a worker's spec, which may start with "dns+". An error is one
// line, and never holds credentials.
func ParseEntry(text string) (Entry, error) {
	text, many := strings.CutPrefix(strings.TrimSpace(text), dnsPrefix)
	spec, err := engine.ParseSpec(text)
	if err != nil || !many {
		return Entry{Spec: spec}, err
	}
	base, err := url.Parse(spec.URL)
	if err != nil {
		return Entry{}, err
	}
	e := Entry{Spec: spec, Name: base.Hostname()}
	if err := e.checkPattern(); err != nil {
		return Entry{}, fmt.Errorf("worker %.200q: %w", dnsPrefix+spec.URL, err)
	}
	return e, nil
}

// checkPattern refuses the overrides that could be right for only one address.
func (e Entry) checkPattern() error {
	plain, err := engine.ParseSpec(e.Spec.URL)
	if err != nil {
		return err
	}
	if e.Spec.ID != plain.ID || e.Spec.Advertise != plain.Advertise {
		return errors.New("id= and advertise= name one worker, so they cannot go with dns+")
	}
	for _, socket := range []string{e.Spec.Events, e.Spec.Replay} {
		if _, own := e.ownPort(socket); !own && socket != "" && socket != engine.Off {
			return errors.New("with dns+, write events= and replay= as a port, such as events=5557, which is then used at each address")
		}
	}
	return nil
}

// ownPort returns the port of a socket that is on the worker's own host.
func (e Entry) ownPort(socket string) (port string, own bool) {
	address, tcp := strings.CutPrefix(socket, "tcp://")
	host, port, err := net.SplitHostPort(address)
	return port, tcp && err == nil && (host == "*" || host == "0.0.0.0" || strings.EqualFold(host, e.Name))
}

// at returns the worker at one of the name's addresses.
func (e Entry) at(address netip.Addr) engine.Spec {
	spec := e.Spec
	base, _ := url.Parse(spec.URL) // ParseEntry has checked both.
	_, port, _ := net.SplitHostPort(spec.ID)
	base.Host = net.JoinHostPort(address.String(), port)
	spec.ID, spec.URL, spec.Advertise = base.Host, base.String(), base.String()
	for _, socket := range []*string{&spec.Events, &spec.Replay} {
		if port, own := e.ownPort(*socket); own {
			*socket = "tcp://" + net.JoinHostPort(address.String(), port)
		}
	}
	return spec
}
