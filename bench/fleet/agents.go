package main

import (
	"bufio"
	"fmt"
	"log/slog"
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"time"

	"github.com/stoker-llm/stoker/internal/agent"
	"github.com/stoker-llm/stoker/internal/agent/wire"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/engine/gauge"
	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/sim/model"
	"github.com/stoker-llm/stoker/internal/sim/workload"
	"github.com/stoker-llm/stoker/kv"
)

const (
	// tapes is how many engines are simulated. Every agent plays one of their
	// recordings, from a moment and with block contents of its own.
	tapes       = 8
	cacheTokens = 1 << 18
	// warmUp fills the caches, and the agents' starts are spread over as long again.
	warmUp   = time.Minute
	tapeSpan = 2*warmUp + time.Minute
)

// A frame is what an engine published after one step.
type frame struct {
	at     time.Duration
	events []kv.Event
	stats  model.Stats
}

// record plays every eighth request on one engine.
func record(requests workload.Trace, first, blockSize int) (tape []frame, err error) {
	e, err := model.New(model.Config{BlockSize: blockSize, CacheTokens: cacheTokens, Seed: uint64(first)})
	for i := first; err == nil && i < len(requests) && requests[i].Arrival < tapeSpan; i += tapes {
		r := &requests[i]
		for e.Next() <= r.Arrival {
			if step := e.Step(); len(step.Events) > 0 {
				events := slices.Clone(step.Events)
				for i := range events {
					events[i].Blocks, events[i].Hashes = slices.Clone(events[i].Blocks), slices.Clone(events[i].Hashes)
				}
				tape = append(tape, frame{step.End, events, e.Stats()})
			}
		}
		err = e.Add(r.Arrival, &model.Request{PromptTokens: r.InputTokens, OutputTokens: r.OutputTokens, Hashes: r.AppendHashes(nil, blockSize)})
	}
	return tape, err
}

// A player is the product's agent with a recording in place of its engine.
type player struct {
	*agent.Publisher
	tape     []frame
	offset   time.Duration
	nextLoad time.Duration
	salt     kv.LocalHash
	hashes   []kv.LocalHash
}

// play applies the frames that are due, and reads the load once a second, as an agent does.
func (p *player) play(elapsed time.Duration) {
	now := p.offset + elapsed
	if len(p.tape) == 0 || p.tape[0].at > now {
		return
	}
	p.Update(func(r *agent.Reporter) {
		var stats model.Stats
		for ; len(p.tape) > 0 && p.tape[0].at <= now; p.tape = p.tape[1:] {
			for _, event := range p.tape[0].events {
				p.hashes = p.hashes[:0]
				for _, hash := range event.Hashes {
					p.hashes = append(p.hashes, hash^p.salt)
				}
				event.Hashes = p.hashes
				r.Apply([]kv.Event{event})
			}
			stats = p.tape[0].stats
		}
		if now >= p.nextLoad {
			p.nextLoad = now + time.Second
			r.SetLoad(gauge.Load{Running: stats.Running, Waiting: stats.Waiting, KVUsage: stats.KVUsage})
		}
	})
}

// runAgents is the second process: the bus and the agents. It prints the bus's
// URL and the sum of the agents' digests once the caches are full. Then each
// line of input starts or stops the engines; on stopping, it prints both again.
func runAgents(requests workload.Trace, s scenario) error {
	log := slog.New(slog.DiscardHandler)
	server, err := bus.Open(bus.Config{Listen: "127.0.0.1:0"}, "bench", log)
	if err != nil {
		return err
	}
	var recorded [tapes][]frame
	for i := range recorded {
		if recorded[i], err = record(requests, i, s.blockSize); err != nil {
			return err
		}
	}
	var players []*player
	for i := range s.agents {
		connection, err := bus.Open(bus.Config{URL: server.URL()}, "bench", log)
		if err != nil {
			return err
		}
		p := &player{tape: recorded[i%tapes], offset: warmUp + warmUp*time.Duration(i)/time.Duration(s.agents), salt: kv.LocalHash(i)}
		p.Publisher, err = agent.Publish(connection)
		if err != nil {
			return err
		}
		p.play(0)
		id := "w" + strconv.Itoa(i)
		p.Update(func(r *agent.Reporter) {
			r.Register(wire.Registration{
				ID: id, URL: "http://" + id + ".invalid", Engine: engine.Generic, Tokenizer: builtin.Model, Events: true,
				Ranks: 1, BlockSize: s.blockSize, CacheTokens: cacheTokens, Models: []wire.Model{{ID: builtin.Model, Entry: []byte("{}")}},
			})
		})
		players = append(players, p)
	}
	// Real agents have a small heap each. Collecting all of theirs as one would stall the bus.
	runtime.GC()
	debug.SetGCPercent(-1)
	debug.SetMemoryLimit(3 << 30)
	lines := make(chan struct{})
	go func() {
		for input := bufio.NewScanner(os.Stdin); input.Scan(); {
			lines <- struct{}{}
		}
		close(lines)
	}()
	for {
		sum, err := sumDigests(players)
		if err != nil {
			return err
		}
		fmt.Println(server.URL(), sum)
		if _, open := <-lines; !open {
			return nil
		}
		for began, playing := time.Now(), true; playing; {
			select {
			case <-lines:
				playing = false
			case <-time.After(2 * time.Millisecond):
				for _, p := range players {
					p.play(time.Since(began))
				}
			}
		}
	}
}

func sumDigests(players []*player) (sum uint64, err error) {
	for _, p := range players {
		var parts [][]byte
		var reply wire.Reply
		p.Read(func(r *agent.Reporter) {
			parts, err = r.Answer(wire.Query{Topic: wire.AboutEvents, First: math.MaxInt64}.Append(nil))
		})
		if err == nil {
			err = reply.Decode(parts[0])
		}
		if err != nil {
			return 0, err
		}
		sum += reply.Position.Digest
	}
	return sum, nil
}
