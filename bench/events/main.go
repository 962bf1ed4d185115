// Command events measures the whole path of cache events, from a TCP socket to
// the index. Simulated engines make the batches and libzmq publishes them from
// another process, so the CPU time is the reading side's alone.
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/bench/internal/traces"
	"github.com/stoker-llm/stoker/index"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/engine/zmtp"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/kv"
)

const (
	engines = 8
	// fleetSpeed makes those engines publish as much as a fleet of 1,000 GPUs
	// with one engine on each. A real fleet spreads that over more sockets, so
	// fewer of its batches share a read.
	fleetSpeed = 1000 / engines
	// cacheTokens is small enough that the engines evict for most of a run.
	cacheTokens = 1 << 18
	// span is how much of the workload is played.
	span = 3 * time.Minute
)

func main() {
	folder := flag.String("traces", "", "folder with Mooncake's conversation trace; by default a chat workload is generated")
	profile := flag.String("cpuprofile", "", "write a CPU profile to this file")
	flag.Parse()
	if err := run(*folder, *profile); err != nil {
		fmt.Fprintln(os.Stderr, "events:", err)
		os.Exit(1)
	}
}

func run(folder, profile string) error {
	name, requests, err := traces.Conversation(folder)
	if err != nil {
		return err
	}
	requests = slices.DeleteFunc(requests, func(r workload.Request) bool { return r.Arrival > span })
	dir, err := os.MkdirTemp("", "stoker-events")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	recordings := map[int]recording{}
	blockSizes := []int{16, 64}
	for _, blockSize := range blockSizes {
		if recordings[blockSize], err = record(filepath.Join(dir, strconv.Itoa(blockSize)), requests, blockSize); err != nil {
			return err
		}
	}
	stopProfile, err := measure.Profile(profile)
	if err != nil {
		return err
	}
	defer stopProfile()
	fmt.Fprintf(os.Stderr, "The fleet is simulated: 1,000 reference engines, one a GPU, each with %.2f requests a second of %s, routed round-robin.\n",
		requests.Rate()/engines, name)
	var rows []measure.Row
	for _, blockSize := range blockSizes {
		more, err := measureRecording(fmt.Sprintf("%d-token blocks: ", blockSize), recordings[blockSize])
		if err != nil {
			return err
		}
		rows = append(rows, more...)
	}
	return measure.Report("events", rows)
}

// measureRecording reads a recording both flat out, when reads are full, and at
// the fleet's pace, when most batches cost a wake-up of their own.
func measureRecording(prefix string, r recording) ([]measure.Row, error) {
	p, err := startPublisher(r.path)
	if err != nil {
		return nil, err
	}
	defer p.stop()
	fleetRate := func(n uint64) float64 { return float64(n) * fleetSpeed / r.duration.Seconds() }
	var flatOut, paced, cores measure.Samples
	for range measure.Runs {
		for _, speed := range []int{0, fleetSpeed} {
			cpu, err := p.play(r, speed)
			if err != nil {
				return nil, err
			}
			if rate := float64(r.blocks) / cpu.Seconds(); speed == 0 {
				flatOut = append(flatOut, rate/1e6)
			} else {
				paced, cores = append(paced, rate/1e6), append(cores, fleetRate(r.blocks)/rate)
			}
		}
	}
	return []measure.Row{
		measure.Alone(prefix+"socket to index, flat out", "M blocks/CPU-s", flatOut),
		measure.Alone(prefix+"socket to index, at the fleet's pace", "M blocks/CPU-s", paced),
		measure.Alone(prefix+"1,000 GPUs emit (simulated)", "M blocks/s", measure.Samples{fleetRate(r.blocks) / 1e6}),
		measure.Alone(prefix+"1,000 GPUs emit, in messages (simulated)", "k batches/s", measure.Samples{fleetRate(r.batches) / 1e3}),
		measure.Alone(prefix+"CPU to follow them", "cores", cores),
	}, nil
}

// A publisher is a running publish.py.
type publisher struct {
	cmd     *exec.Cmd
	input   io.Writer
	sockets []zmtp.Endpoint
}

func startPublisher(path string) (*publisher, error) {
	cmd := exec.Command(".cache/events-publisher/bin/python", "bench/events/publish.py", path, strconv.Itoa(engines))
	cmd.Stderr = os.Stderr
	input, inErr := cmd.StdinPipe()
	output, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("%w (run bench/events/install.sh)", err)
	}
	p := &publisher{cmd: cmd, input: input}
	for lines := bufio.NewScanner(output); len(p.sockets) < engines; {
		lines.Scan()
		socket, err := zmtp.ParseEndpoint(lines.Text())
		if err != nil {
			p.stop()
			return nil, fmt.Errorf("the publisher printed %q: %w", lines.Text(), err)
		}
		p.sockets = append(p.sockets, socket)
	}
	return p, nil
}

func (p *publisher) stop() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
}

// play reads the recording into a new index, checks it, and returns the CPU time taken.
func (p *publisher) play(r recording, speed int) (time.Duration, error) {
	ctx, done := context.WithTimeout(context.Background(), 5*time.Minute)
	defer done()
	sink := &indexSink{Index: index.New(index.Config{}), done: done}
	sink.left.Store(int64(r.batches))
	threads := engine.NewThreads(0)
	runtime.GC()
	start := measure.CPU()
	var streams sync.WaitGroup
	for i, socket := range p.sockets {
		stream := engine.NewStream(engine.StreamConfig{Worker: kv.WorkerID(i), Source: engine.EventSource{Events: socket}, Sink: sink, Threads: threads})
		streams.Go(func() { stream.Run(ctx) })
	}
	if _, err := fmt.Fprintln(p.input, speed); err != nil {
		return 0, err
	}
	streams.Wait()
	cpu := measure.CPU() - start
	if stats := sink.Stats(); sink.left.Load() != 0 || stats.Blocks != r.held || stats.Stored+stats.Removed != r.blocks {
		return 0, fmt.Errorf("%d batches never came, and the index has %+v where the engines hold %d blocks", sink.left.Load(), stats, r.held)
	}
	return cpu, nil
}

// An indexSink feeds an index, and calls done after the last batch.
type indexSink struct {
	*index.Index
	left atomic.Int64
	done func()
}

func (s *indexSink) Apply(events []kv.Event) {
	if s.Index.Apply(events); s.left.Add(-1) == 0 {
		s.done()
	}
}

func (s *indexSink) Reset(uint32)                   { s.done() } // Batches were lost, which play reports.
func (s *indexSink) Layout(int, bool, gauge.Hybrid) {}
