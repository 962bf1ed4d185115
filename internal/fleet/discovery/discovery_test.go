package discovery

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/goleak"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/catalog"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/route"
	"github.com/stoker-llm/stoker/internal/sim/mock"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type states = map[string]health.State

// A rig is a watcher and its fleet.
type rig struct {
	*Watcher
	source  *written
	t       *testing.T
	logPath string
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, config Config) *rig {
	t.Helper()
	output, err := os.Create(filepath.Join(t.TempDir(), "log"))
	must(t, err)
	log := slog.New(slog.NewTextHandler(output, nil))
	router, err := route.New(route.Config{})
	must(t, err)
	workers := fleet.New(fleet.Config{}, router, log)
	config.FileInterval, config.DNSInterval = 10*time.Millisecond, 10*time.Millisecond
	source, err := Open(config, log)
	must(t, err)
	watcher := Start([]Source{source}, workers, log)
	t.Cleanup(func() { watcher.Close(); workers.Close(); output.Close() })
	r := &rig{watcher, source.(*written), t, output.Name()}
	t.Cleanup(func() {
		if t.Failed() {
			text, _ := os.ReadFile(r.logPath)
			t.Logf("the fleet is %v\n%s", r.states(), text)
		}
	})
	return r
}

// startMock returns an engine's address, which is also its id.
func startMock(t *testing.T, config mock.Config) string {
	t.Helper()
	engine, err := mock.Start(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(engine.Close)
	return engine.Config().Listen
}

func (r *rig) logged(text string) int {
	log, _ := os.ReadFile(r.logPath)
	return strings.Count(string(log), text)
}

func (r *rig) states() states {
	got := states{}
	for _, w := range r.fleet.Workers() {
		got[w.ID] = w.Status().State
	}
	return got
}

func (r *rig) await(what string, done func() bool) {
	r.t.Helper()
	testenv.Await(r.t, what, done)
}

func (r *rig) awaitStates(want states) {
	r.t.Helper()
	r.await(fmt.Sprint(want), func() bool { return maps.Equal(r.states(), want) })
}

// awaitMore waits until a counter has grown by n.
func (r *rig) awaitMore(counter *atomic.Int64, n int64) {
	r.t.Helper()
	goal := counter.Load() + n
	r.await("more polls", func() bool { return counter.Load() >= goal })
}

// awaitFailure waits for a failing source, whose tries are counted, and checks that it changes nothing and is logged once.
func (r *rig) awaitFailure(tries *atomic.Int64, cause string, want states) {
	r.t.Helper()
	r.await(cause, func() bool { return r.logged(cause) > 0 && testutil.ToFloat64(r.Metrics()) == 1 })
	r.awaitMore(tries, 10)
	r.awaitMore(&r.source.readings, 2) // The fleet is reconciled between them.
	if got := r.states(); !maps.Equal(got, want) || r.logged(cause) != 1 {
		r.t.Errorf("after %q, logged %d times, the fleet is %v, want %v", cause, r.logged(cause), got, want)
	}
}

// occupy puts a request in flight on a worker, and returns what ends it.
func (r *rig) occupy(id string) func() {
	r.t.Helper()
	res, err := r.fleet.Router.Reserve(time.Now(), &route.Request{Model: builtin.Model, Pin: id})
	if err != nil {
		r.t.Fatal(err)
	}
	return func() { res.Release(time.Now(), route.Outcome{}) }
}

func replace(t *testing.T, path, text string) {
	t.Helper()
	if err := os.Rename(write(t, path+".new", text), path); err != nil {
		t.Fatal(err)
	}
}

func TestTheFleetFollowsTheFile(t *testing.T) {
	a, b := startMock(t, mock.Config{}), startMock(t, mock.Config{})
	path := write(t, filepath.Join(t.TempDir(), "workers"), a)
	r := start(t, Config{File: path})
	r.awaitStates(states{a: health.Ready})
	replace(t, path, a+"\n"+b)
	both := states{a: health.Ready, b: health.Ready}
	r.awaitStates(both)

	replace(t, path, a+"\n"+b+",evnts=1")
	r.awaitFailure(&r.source.readings, "workers:2: ", both)
	os.Remove(path)
	r.awaitFailure(&r.source.readings, "no such file", both)

	release, before := r.occupy(b), r.fleet.Worker(b)
	replace(t, path, a)
	r.awaitStates(states{a: health.Ready, b: health.Draining})
	replace(t, path, a+"\n"+b)
	r.awaitStates(both)
	release()
	// A drain that starts later runs its course, as the first would have by then.
	release = r.occupy(a)
	replace(t, path, b)
	r.awaitStates(states{a: health.Draining, b: health.Ready})
	release()
	r.awaitStates(states{b: health.Ready})
	replace(t, path, a+"\n"+b)
	r.awaitStates(both)
	if r.fleet.Worker(b) != before || testutil.ToFloat64(r.Metrics()) != 0 {
		t.Error("the worker that returned was removed, or the file still counts as failing")
	}

	release = r.occupy(b)
	replace(t, path, b+",events=off")
	r.await("the changed line", func() bool { return !before.Status().Events })
	r.awaitStates(states{b: health.Ready})
	if release(); r.fleet.Worker(b) != before {
		t.Error("the worker whose line changed was replaced")
	}
}

func TestAConfigMapSwapIsFollowed(t *testing.T) {
	a, b, dir := startMock(t, mock.Config{}), startMock(t, mock.Config{}), t.TempDir()
	// As the kubelet does: workers -> ..data/workers, and ..data -> the current version.
	publish := func(text string) string {
		version := t.TempDir()
		write(t, filepath.Join(version, "workers"), text)
		must(t, os.Symlink(version, filepath.Join(dir, "..data_tmp")))
		must(t, os.Rename(filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "..data")))
		return version
	}
	first := publish(a)
	must(t, os.Symlink("..data/workers", filepath.Join(dir, "workers")))
	r := start(t, Config{File: filepath.Join(dir, "workers")})
	r.awaitStates(states{a: health.Ready})
	publish(b)
	os.RemoveAll(first)
	r.awaitStates(states{b: health.Ready})
}

func TestTheOperatorsChoicesStand(t *testing.T) {
	a, b := startMock(t, mock.Config{}), startMock(t, mock.Config{})
	path := write(t, filepath.Join(t.TempDir(), "workers"), a)
	r := start(t, Config{File: path})
	<-r.fleet.Worker(a).Drain()
	byHand, _ := ParseEntry(b)
	if _, err := r.fleet.Add(byHand.Spec); err != nil {
		t.Fatal(err)
	}
	replace(t, path, a+"\n"+b)
	r.await("the clash", func() bool { return r.logged("two workers have one id") == 1 })
	r.awaitStates(states{b: health.Ready})
	replace(t, path, "# nobody")
	r.await("the empty list", func() bool { return r.logged("entries=0") == 1 })
	replace(t, path, a)
	r.awaitStates(states{a: health.Ready, b: health.Ready})
}

// A zone is a DNS server on loopback that gives every name the same answer.
type zone struct{ answer atomic.Pointer[answer] }

type answer struct {
	code      dnsmessage.RCode
	addresses []string
}

func (z *zone) set(code dnsmessage.RCode, addresses ...string) {
	z.answer.Store(&answer{code, addresses})
}

func startZone(t *testing.T) (*zone, *net.Resolver) {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	z := &zone{}
	z.set(dnsmessage.RCodeNameError)
	go func() {
		for packet := make([]byte, 1500); ; {
			n, from, err := conn.ReadFrom(packet)
			if err != nil {
				return
			}
			_, _ = conn.WriteTo(z.reply(packet[:n]), from)
		}
	}()
	return z, &net.Resolver{PreferGo: true, StrictErrors: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("udp", conn.LocalAddr().String())
	}}
}

func (z *zone) reply(query []byte) []byte {
	var m dnsmessage.Message
	if m.Unpack(query) != nil {
		return nil
	}
	answer, question := z.answer.Load(), m.Questions[0]
	m.Response, m.Authoritative, m.RCode = true, true, answer.code
	for _, text := range answer.addresses {
		header := dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class}
		switch address := netip.MustParseAddr(text); {
		case address.Is4() && question.Type == dnsmessage.TypeA:
			m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: address.As4()}})
		case address.Is6() && question.Type == dnsmessage.TypeAAAA:
			m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: address.As16()}})
		}
	}
	packet, _ := m.Pack()
	return packet
}

func TestTheFleetFollowsAName(t *testing.T) {
	probe, err := net.Listen("tcp", "127.0.0.2:0")
	if err != nil {
		t.Skip("loopback has one address here")
	}
	probe.Close()
	port := testenv.Port(t)
	a := startMock(t, mock.Config{APIKey: "key", Listen: "127.0.0.1:" + port})
	b := startMock(t, mock.Config{APIKey: "key", Listen: "127.0.0.2:" + port})
	zone, resolver := startZone(t)
	path := write(t, filepath.Join(t.TempDir(), "workers"), "dns+engines.test.:"+port+",api-key=key")
	r := start(t, Config{File: path, Resolver: resolver})
	r.awaitFailure(&r.source.lookups, "no such host", states{})
	now, absent := time.Now(), new(catalog.AbsentError)
	if !errors.As(r.fleet.Catalog.Missing(now, "m"), &absent) || errors.As(r.fleet.Catalog.Missing(now.Add(catalog.MaxAbsence), "m"), &absent) {
		t.Error("the name's models are not awaited, or are for ever")
	}

	zone.set(dnsmessage.RCodeSuccess, "127.0.0.2", "127.0.0.1")
	both := states{a: health.Ready, b: health.Ready}
	r.awaitStates(both)
	before := r.fleet.Worker(a)
	replace(t, path, "dns+renamed.test.:"+port+",api-key=key,cache-tokens=4000")
	r.await("the new settings", func() bool { return before.Status().Info.CapacityTokens == 4000 })
	if err := r.fleet.Catalog.Missing(now, "typo"); r.fleet.Worker(a) != before || !errors.Is(err, route.ErrUnknownModel) {
		t.Errorf("the worker was replaced, or a wrong name gets %v", err)
	}
	zone.set(dnsmessage.RCodeServerFailure)
	r.awaitFailure(&r.source.lookups, "server misbehaving", both)
	zone.set(dnsmessage.RCodeSuccess, "127.0.0.2")
	r.awaitStates(states{b: health.Ready})
	replace(t, path, "# nobody")
	r.awaitStates(states{})
}

func TestAnEngineWithTwoFamiliesOfAddressIsOneWorker(t *testing.T) {
	zone, resolver := startZone(t)
	for want, addresses := range map[string][]string{"127.0.0.1": {"::1", "127.0.0.1", "127.0.0.1"}, "::1": {"::1"}} {
		zone.set(dnsmessage.RCodeSuccess, addresses...)
		if got, err := lookup(t.Context(), resolver, "engines.test."); err != nil || len(got) != 1 || got[0].String() != want {
			t.Errorf("%v gave %v, %v", addresses, got, err)
		}
	}
}
