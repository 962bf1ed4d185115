package peer

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// Names are resolved every resolveBeats, and a store is announced on the bus every announceBeats.
const resolveBeats, announceBeats = 2, 5

var hostPattern = regexp.MustCompile(`^[A-Za-z0-9_.:%-]{0,253}$`)

// splitAddress takes HOST:PORT, where the host may be empty.
func splitAddress(address string) (host string, port uint16, err error) {
	host, digits, err := net.SplitHostPort(address)
	number, bad := strconv.ParseUint(digits, 10, 16)
	if err != nil || bad != nil || number == 0 || !hostPattern.MatchString(host) {
		return "", 0, fmt.Errorf("%.80q is not HOST:PORT", address)
	}
	return host, uint16(number), nil
}

func joinAddress(host string, port uint16) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

func isLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && ip.IsLoopback()
}

func isWildcard(host string) bool {
	ip, err := netip.ParseAddr(host)
	return host == "" || err == nil && ip.IsUnspecified()
}

// CheckPeer refuses what cannot be an entry of Config.Peers, and reports whether it is on this machine.
func CheckPeer(address string) (loopback bool, err error) {
	host, _, err := splitAddress(address)
	if err == nil && isWildcard(host) {
		err = fmt.Errorf("%q names no machine", address)
	}
	return isLoopback(host), err
}

// CheckAdvertise refuses what cannot be Config.Advertise.
func CheckAdvertise(advertise string) error {
	_, err := advertised(":1", advertise)
	return err
}

// advertised returns the address of a hello.
func advertised(bound, advertise string) (string, error) {
	host, port, err := splitAddress(bound)
	if err != nil {
		return "", err
	}
	if advertise == "" && isWildcard(host) {
		host = ""
	}
	if advertise == "" {
		return joinAddress(host, port), nil
	}
	typed, bare := advertise, strings.Trim(advertise, "[]")
	if _, err := netip.ParseAddr(bare); err == nil || !strings.Contains(bare, ":") {
		advertise = joinAddress(bare, port)
	}
	if _, err := CheckPeer(advertise); err != nil {
		return "", fmt.Errorf("%.80q is not the HOST or HOST:PORT of a machine", typed)
	}
	return advertise, nil
}

// resolve keeps a link to each address of an entry of Config.Peers. One that
// leaves the name stays while it answers, as a pod that drains does.
func (n *Node) resolve(name string) {
	var links []*link
	for {
		addresses, err := n.addressesOf(name)
		n.mu.Lock()
		before := n.unresolved[name]
		delete(n.unresolved, name)
		if err == nil {
			for _, l := range links {
				l.listings--
			}
			links = nil
		} else if len(links) == 0 {
			n.unresolved[name] = "the name gives no address: " + printable(err.Error())
		}
		for _, address := range addresses {
			if l := n.know(address, listed, ""); l != nil {
				l.listings++
				links = append(links, l)
			}
		}
		changed := before != n.unresolved[name]
		n.mu.Unlock()
		if changed {
			n.store.LinksChanged(false)
		}
		if err != nil && n.life.Err() == nil {
			n.warn("cannot resolve the name of a peer; still trying", "peer", name, "error", err)
		}
		if !pause.For(n.life, n.beats(resolveBeats)) {
			return
		}
	}
}

// addressesOf leaves out those of IPv6 if there are others, since they lead to the same machines.
func (n *Node) addressesOf(name string) (addresses []string, err error) {
	host, port, err := splitAddress(name)
	if err != nil {
		return nil, err
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return []string{joinAddress(ip.Unmap().String(), port)}, nil
	}
	ctx, cancel := context.WithTimeout(n.life, n.config.Patience)
	defer cancel()
	ips, err := n.config.LookUp(ctx, "ip", host)
	if failure, ok := errors.AsType[*net.DNSError](err); ok {
		return nil, errors.New(failure.Err)
	}
	four := slices.ContainsFunc(ips, func(ip netip.Addr) bool { return ip.Unmap().Is4() })
	for _, ip := range ips {
		if ip = ip.Unmap(); ip.Is4() == four {
			addresses = append(addresses, joinAddress(ip.String(), port))
		}
	}
	return addresses, err
}

// meet notes a store that has introduced itself. Its address may lack a host, which is then that of seenAt.
func (n *Node) meet(h hello, from origin, seenAt string) {
	host, port, err := splitAddress(h.Address)
	if isWildcard(host) {
		host, _, _ = net.SplitHostPort(seenAt)
	}
	if err != nil || host == "" || h.ID == n.hello.ID {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if l := n.linkTo(h.ID); l == nil || l.origin <= from && (!l.up() || l.address == joinAddress(host, port)) {
		n.know(joinAddress(host, port), from, h.ID)
	}
}

// sign puts a proof before a hello, so that the right to publish on the bus is not enough to have stores dial an address.
func (n *Node) sign(text []byte) []byte {
	return append(prove(n.config.Secret(), "stoker bus", text), text...)
}

// Join finds peers on a bus, and announces this store there, until the node or the bus is closed.
// A message with no address asks the others to announce themselves.
func (n *Node) Join(b *bus.Bus) error {
	subject, asked := b.Subject("peers"), make(chan struct{}, 1)
	_, err := b.Subscribe(subject, func(m bus.Message) error {
		text := m.Payload[min(sha256.Size, len(m.Payload)):]
		if !hmac.Equal(m.Payload, n.sign(text)) {
			n.warn("a store on the bus has another secret, and is no peer")
			return nil
		}
		h, err := parseHello(text)
		if err == nil && h.Address == "" && h.ID != n.hello.ID {
			pause.Wake(asked)
		}
		n.meet(h, onBus, "")
		return err
	})
	if err != nil {
		return err
	}
	connected := make(chan struct{}, 1)
	b.OnConnect(func() {
		pause.Wake(connected)
		pause.Wake(asked)
	})
	n.tasks.Go(func() {
		// The bus counts what it cannot send, and the next announcement mends it.
		for pause.OrWake(n.life, n.beats(announceBeats), asked); n.life.Err() == nil; pause.OrWake(n.life, n.beats(announceBeats), asked) {
			select {
			case <-connected:
				_ = b.Publish(subject, n.sign(hello{ID: n.hello.ID}.encode()))
			default:
			}
			host, port, err := splitAddress(n.hello.Address)
			local, _, _ := net.SplitHostPort(b.Conn().LocalAddr())
			if host = cmp.Or(host, local); err == nil && host != "" {
				_ = b.Publish(subject, n.sign(hello{n.hello.ID, joinAddress(host, port)}.encode()))
			}
			pause.For(n.life, n.config.Heartbeat/4)
		}
	})
	return nil
}
