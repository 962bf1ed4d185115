// Command fleet measures a router that follows simulated agents over a real
// bus. The agents and the bus run in a second process, so the CPU time is the
// router's alone.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/traces"
	"github.com/stoker-llm/stoker/internal/fleet"
	"github.com/stoker-llm/stoker/internal/fleet/health"
	"github.com/stoker-llm/stoker/internal/server"
)

const (
	window  = 3 * time.Second
	timeout = time.Minute
	// framing is what NATS adds to each report that it delivers.
	framing = len("MSG stoker.default.report 2 100\r\n\r\n")
	// bytesTarget is for each block that an engine stores, its later removal included.
	bytesTarget = 20
)

type scenario struct {
	agents, blockSize int
	// recoveryTarget is in seconds, and 0 if there is none.
	recoveryTarget float64
	// extrapolates says that the router is busy enough for a profile to show its parts.
	extrapolates bool
}

var scenarios = []scenario{{64, 16, 2, false}, {1000, 64, 0, true}}

func main() {
	folder := flag.String("traces", "", "folder with Mooncake's conversation trace; by default a chat workload is generated")
	profile := flag.String("cpuprofile", filepath.Join("bench", "out", "fleet.pprof"), "write the router's CPU profile, while it follows the last scenario, to this file")
	agents := flag.Int("agents", 0, "run only the scenario with this many agents: 64 or 1000")
	child := flag.Int("play", -1, "be the second process, for the scenario with this number")
	flag.Parse()
	if err := run(*folder, *profile, *agents, *child); err != nil {
		fmt.Fprintln(os.Stderr, "fleet:", err)
		os.Exit(1)
	}
}

func run(folder, profile string, agents, child int) error {
	if child >= 0 {
		_, requests, err := traces.Conversation(folder)
		if err != nil {
			return err
		}
		return runAgents(requests, scenarios[child])
	}
	if err := errors.Join(checkParts(), os.MkdirAll(filepath.Dir(profile), 0o755)); err != nil {
		return err
	}
	fmt.Fprintln(os.Stderr, "The engines are simulated. The agents' code, the bus and the router are real.")
	var rows []measure.Row
	for i, s := range scenarios {
		if agents != 0 && agents != s.agents {
			continue
		}
		more, err := s.run(exec.Command(os.Args[0], "-traces", folder, "-play", strconv.Itoa(i)), profile)
		if err != nil {
			return errors.Join(fmt.Errorf("%d agents: %w", s.agents, err), measure.Report("fleet", rows))
		}
		for _, row := range more {
			row.Name = fmt.Sprintf("%d agents, %d-token blocks: %s", s.agents, s.blockSize, row.Name)
			rows = append(rows, row)
		}
	}
	return measure.Report("fleet", rows)
}

// A link is the second process, as the first sees it.
type link struct {
	in     io.Writer
	out    io.Reader
	url    string
	digest uint64
}

func (l *link) read() error {
	_, err := fmt.Fscanln(l.out, &l.url, &l.digest)
	return err
}

func (s scenario) run(child *exec.Cmd, profile string) (rows []measure.Row, err error) {
	child.Stderr = os.Stderr
	in, inErr := child.StdinPipe()
	out, outErr := child.StdoutPipe()
	if err := errors.Join(inErr, outErr, child.Start()); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, in.Close(), child.Wait()) }()
	agents := &link{in: in, out: out}
	if err := agents.read(); err != nil {
		return nil, err
	}

	var router *server.Server
	var seconds, cpu, bytes, blocks measure.Samples
	for i := range measure.Runs {
		runtime.GC()
		began, used := time.Now(), measure.CPU()
		config := server.DefaultConfig().OnFreePorts()
		config.Bus.URL, config.Log = agents.url, slog.New(slog.DiscardHandler)
		router, err = server.Start(config)
		if err != nil {
			return nil, err
		}
		if err = s.awaitExact(router, agents.digest); err != nil {
			return nil, err
		}
		n := read(router)
		seconds, cpu = append(seconds, time.Since(began).Seconds()), append(cpu, (n.cpu-used).Seconds())
		bytes, blocks = append(bytes, n.bytes/n.held), append(blocks, n.held)
		if i < measure.Runs-1 {
			router.Close()
		}
	}
	defer router.Close()
	recovery := measure.Alone("recovery of a new router", "s", seconds)
	if s.recoveryTarget > 0 {
		recovery = measure.Cost(recovery.Name, "s", seconds, measure.Samples{s.recoveryTarget}, 1)
	}
	steady, err := s.follow(router, agents, profile)
	return append([]measure.Row{
		measure.Alone("index", "blocks", blocks), recovery,
		measure.Alone("router CPU for the recovery", "s", cpu), measure.Alone("bus traffic for the recovery", "B/block", bytes),
	}, steady...), err
}

// follow measures the router while the engines work.
func (s scenario) follow(router *server.Server, agents *link, profile string) ([]measure.Row, error) {
	fmt.Fprintln(agents.in)
	time.Sleep(time.Second)
	stopProfile, err := measure.Profile(profile)
	if err != nil {
		return nil, err
	}
	var cores, messages, stored, perStored, perChanged measure.Samples
	for range measure.Runs {
		a := read(router)
		time.Sleep(window)
		b := read(router)
		span := b.at.Sub(a.at).Seconds()
		cores, messages = append(cores, (b.cpu-a.cpu).Seconds()/span), append(messages, (b.messages-a.messages)/span)
		stored, perStored = append(stored, (b.stored-a.stored)/span), append(perStored, (b.bytes-a.bytes)/(b.stored-a.stored))
		perChanged = append(perChanged, (b.bytes-a.bytes)/(b.stored+b.removed-a.stored-a.removed))
	}
	stopProfile()
	fmt.Fprintln(agents.in)
	if err := agents.read(); err != nil {
		return nil, err
	}
	if err := s.awaitExact(router, agents.digest); err != nil {
		return nil, err
	}
	stats := router.Roster.Stats()
	rows := []measure.Row{
		measure.Alone("blocks stored", "1/s", stored), measure.Alone("messages", "1/s", messages), measure.Alone("router CPU", "cores", cores),
		measure.Cost("bus traffic for a block stored", "B", perStored, measure.Samples{bytesTarget}, 1),
		measure.Alone("bus traffic for a block stored or removed", "B", perChanged),
		measure.Alone("index memory", "B/block", measure.Samples{read(router).memory / read(router).held}),
		measure.Alone("repairs needed", "", measure.Samples{float64(stats.Gaps + stats.Divergences)}),
	}
	if !s.extrapolates {
		return rows, nil
	}
	more, err := extrapolate(profile, s.agents, cores.Median())
	return append(rows, more...), err
}

// awaitExact waits until every worker is ready, and the index has the agents' digests.
func (s scenario) awaitExact(router *server.Server, want uint64) error {
	for began := time.Now(); time.Since(began) < timeout; time.Sleep(5 * time.Millisecond) {
		if stats := router.Roster.Stats(); stats.Workers < s.agents || stats.Recovering > 0 {
			continue
		}
		var sum uint64
		waiting := slices.ContainsFunc(router.Fleet.Workers(), func(w *fleet.Worker) bool {
			digest, _ := w.Route().Digest(0)
			sum += digest
			return w.Status().State != health.Ready
		})
		if !waiting && sum == want {
			return nil
		}
	}
	return fmt.Errorf("the router's index never equalled the agents': %+v", router.Roster.Stats())
}

type reading struct {
	at                                             time.Time
	cpu                                            time.Duration
	messages, bytes, stored, removed, held, memory float64
}

func read(router *server.Server) reading {
	traffic, index := router.Bus.Conn().Stats(), router.Fleet.Router.Stats().Spaces[0].Index
	return reading{
		at: time.Now(), cpu: measure.CPU(), messages: float64(traffic.InMsgs), bytes: float64(traffic.InBytes + uint64(framing)*traffic.InMsgs),
		stored: float64(index.Stored), removed: float64(index.Removed), held: float64(index.Blocks), memory: float64(index.Bytes),
	}
}
